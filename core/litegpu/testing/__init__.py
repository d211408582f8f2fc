"""Tools for testing litegpu and its plugins: a model builder, operator cases and a comparison."""

from .builder import GraphBuilder, quantization
from .compare import assert_close

__all__ = ["GraphBuilder", "assert_close", "quantization"]
