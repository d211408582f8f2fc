"""The matrix product that convolutions, dense layers and batched products all come down to."""

from .emit import emit_product
from .problem import Product

__all__ = ["Product", "emit_product"]
