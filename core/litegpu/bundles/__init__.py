"""What comes packed with a model: its TFLite metadata, and containers of several models."""
