"""Operators on int8, uint8 and int16 activations, with the very arithmetic of LiteRT's reference kernels.

Each is written once, as a rule over the values of terms.py: given arrays it computes, and given terms it describes
what kernels/quantized/ is to emit.
"""

from . import binary, cells, curves, images, layers, row_statistics
from .rules import INTEGER, in_integers, plain

__all__ = ["INTEGER", "binary", "cells", "curves", "images", "in_integers", "layers", "plain", "row_statistics"]
