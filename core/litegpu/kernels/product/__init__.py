"""The matrix product that convolutions, dense layers and batched products all come down to."""

from .dense import emit_matmul
from .emit import emit_product
from .problem import Product

__all__ = ["Product", "emit_matmul", "emit_product"]
