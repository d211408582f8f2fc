"""What the kernel families are written with."""

from . import float_math

__all__ = ["float_math"]
