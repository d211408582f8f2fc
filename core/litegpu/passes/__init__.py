"""Graph -> Graph, one pass a file. Every graph needs `lower` and `specialize`; `optimize` only makes it faster."""

from .optional import optimize
from .required import lower
from .required.specialization import DynamicShape, specialize

__all__ = ["DynamicShape", "lower", "optimize", "specialize"]
