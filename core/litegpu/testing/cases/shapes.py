"""Shape arithmetic, and tensors made from a few numbers."""

from __future__ import annotations

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats, integers


@case("shape_and_rank")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5)
    shapes = [b.op("SHAPE", x, dtype=dtype, out_type=dtype) for dtype in (np.int32, np.int64)]
    return [*shapes, b.op("RANK", x, dtype=np.int32)]


@case("shape_arithmetic")
def _(b: GraphBuilder) -> Tensor:
    x, y = floats(b, 2, 1, 5), floats(b, 3, 1)
    shapes = [b.op("SHAPE", tensor, dtype=np.int32, out_type=np.int32) for tensor in (x, y)]
    return b.op("BROADCAST_TO", y, b.op("BROADCAST_ARGS", *shapes), shape=(2, 3, 5))


@case("fill")
def _(b: GraphBuilder) -> list[Tensor]:
    return [b.op("FILL", [2, 3, 5], floats(b)), b.op("FILL", np.array([7], np.int64), integers(b))]


@case("zeros_like")
def _(b: GraphBuilder) -> list[Tensor]:
    return [b.op("ZEROS_LIKE", floats(b, 3, 5)), b.op("ZEROS_LIKE", integers(b, 2))]


@case("range")
def _(b: GraphBuilder) -> list[Tensor]:
    rising, falling = b.op("RANGE", 0.1, 1.0, 0.1), b.op("RANGE", 7, -4, -3)
    return [b.op("ADD", x, y) for x, y in ((rising, floats(b)), (falling, integers(b)))]


@case("broadcast_args_at_run_time")
def _(b: GraphBuilder) -> Tensor:
    return b.op("BROADCAST_ARGS", b.input([2, 1, 5, 1]), b.input([3, 1, 1]))
