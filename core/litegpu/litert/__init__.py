"""What code written for LiteRT uses: a delegate for its interpreter, and an interpreter with its methods."""
