"""Reads and writes .tflite files, without LiteRT or TensorFlow."""

from .reader import read_model
from .writer import write_model

__all__ = ["read_model", "write_model"]
