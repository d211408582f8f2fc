"""Graph -> Graph, one pass a file. `lower` and `specialize` are the two that every graph needs."""

from .lowering import lower
from .specialization import DynamicShape, specialize

__all__ = ["DynamicShape", "lower", "specialize"]
