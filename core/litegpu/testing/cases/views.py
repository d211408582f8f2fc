"""Reshaping, transposing, slicing and splitting."""

from __future__ import annotations

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import booleans, floats, integers


@case("reshape")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 10)
    return [
        b.op("RESHAPE", x, [5, -1, 2]),
        b.op("RESHAPE", x, new_shape=[-1, 4]),
        b.op("RESHAPE", floats(b, 1, 1), np.zeros(0, np.int32)),
        b.op("RESHAPE", floats(b, 0, 6), [-1, 3]),
    ]


@case("squeeze_and_expand_dims")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 1, 3, 1, 5)
    squeezed = [b.op("SQUEEZE", x), b.op("SQUEEZE", x, squeeze_dims=[-2])]
    return [*squeezed, b.op("EXPAND_DIMS", x, -1), b.op("EXPAND_DIMS", x, [2])]


@case("transpose")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5, 8)
    outputs = [b.op("TRANSPOSE", x, order) for order in ([0, 3, 1, 2], [2, 0, 1, -1])]
    return [*outputs, b.op("TRANSPOSE", floats(b, 37, 70), [1, 0])]


@case("transpose_rank_6")
def _(b: GraphBuilder) -> Tensor:
    return b.op("TRANSPOSE", integers(b, 2, 3, 1, 4, 2, 5, high=2**30), [5, 3, 0, 2, 4, 1])


@case("broadcast_to")
def _(b: GraphBuilder) -> list[Tensor]:
    return [b.op("BROADCAST_TO", floats(b, 3, 1), [2, 3, 5]), b.op("BROADCAST_TO", integers(b), [2, 4])]


@case("reverse")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 5, 4)
    return [b.op("REVERSE_V2", x, axes) for axes in ([-1], [0, 1])]


@case("slice")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 5, 8)
    return [
        b.op("SLICE", x, [1, 0, 1], [2, -1, 4]),
        b.op("SLICE", x, np.array([1, 0, 0], np.int64), np.array([1, 5, -1], np.int64)),
        b.op("SLICE", x, [0, 5, 0], [3, 0, 8]),
        b.op("SLICE", booleans(b, 3, 7), [1, 2], [2, 3]),
    ]


@case("slice_at_run_time")
def _(b: GraphBuilder) -> Tensor:
    return b.op("SLICE", floats(b, 4, 5, 7), b.input([2, 1, 3]), [2, 3, 4])


@case("strided_slice")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 4, 7, 8)
    return [
        b.op("STRIDED_SLICE", x, [1, -6, -99], [3, 99, -1], [1, 2, 3]),
        b.op("STRIDED_SLICE", x, [2, 3, 4], [3, 5, 1], [1, 1, 1], begin_mask=0b010, end_mask=0b101),
        b.op("STRIDED_SLICE", x, [1], [3], [1]),
        b.op("STRIDED_SLICE", x, [3, 0, 0], [1, 7, 8], [1, 1, 1]),
    ]


@case("strided_slice_backwards")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 4, 7, 8)
    return [
        b.op("STRIDED_SLICE", x, [99, -2, 6], [-99, 0, 1], [-1, -2, -3]),
        b.op("STRIDED_SLICE", x, [1, 4, 0], [1, 0, 0], [-1, -3, -1], begin_mask=0b101, end_mask=0b110),
    ]


@case("strided_slice_changes_rank")
def _(b: GraphBuilder) -> list[Tensor]:
    x, ones = floats(b, 3, 4, 5, 6), [1, 1, 1, 1]
    return [
        b.op("STRIDED_SLICE", x, [0, -1, 1, 2], [3, 0, 4, 3], ones, shrink_axis_mask=0b1010),
        b.op("STRIDED_SLICE", x, [2, 1, -2, 3], [3, 2, -1, 4], ones, shrink_axis_mask=0b1111),
        b.op("STRIDED_SLICE", x, [1, 0, 0, 2], [3, 0, 0, 5], ones, ellipsis_mask=0b010, new_axis_mask=0b100),
        b.op("STRIDED_SLICE", x, [0, 4], [0, 5], [1, 1], ellipsis_mask=0b01, shrink_axis_mask=0b10),
    ]


@case("strided_slice_offset")
def _(b: GraphBuilder) -> Tensor:
    return b.op("STRIDED_SLICE", floats(b, 5, 7, 9), [1, -4, 7], [3, 2, -4], [1, 1, -1], offset=True)


@case("strided_slice_row_at_run_time")
def _(b: GraphBuilder) -> Tensor:
    x, begin, end = floats(b, 3, 5, 7), b.input([0, -2, 0]), b.input([0, -1, 0])
    return b.op("STRIDED_SLICE", x, begin, end, [1, 1, 1], begin_mask=0b101, end_mask=0b101, shrink_axis_mask=0b010)


@case("split")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 5, 9)
    return [*b.op("SPLIT", -1, x, num_splits=3), *b.op("SPLIT", 0, x, num_splits=2)]


@case("split_v")
def _(b: GraphBuilder) -> list[Tensor]:
    return b.op("SPLIT_V", floats(b, 2, 7, 4), [2, -1, 0, 1], -2, num_splits=4)


@case("unpack")
def _(b: GraphBuilder) -> list[Tensor]:
    return [*b.op("UNPACK", floats(b, 2, 3, 5), num=3, axis=-2), *b.op("UNPACK", integers(b, 2), num=2)]
