"""Tools for testing litegpu and its plugins: a model builder, operator cases and a comparison."""

from .builder import GraphBuilder, quantization
from .compare import assert_close
from .limited import RASPBERRY_PI_5, register_limited

__all__ = ["RASPBERRY_PI_5", "GraphBuilder", "assert_close", "quantization", "register_limited"]
