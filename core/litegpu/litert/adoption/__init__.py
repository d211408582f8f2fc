"""Puts programs that were written for LiteRT on the GPU, without a change to them."""
