"""Joining, tiling, padding and moving blocks between axes."""

from __future__ import annotations

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import booleans, floats, integers


@case("concatenation")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 4)
    return [
        b.op("CONCATENATION", x, floats(b, 2, 3, 3), b.random(2, 3, 2), x, axis=-1),
        b.op("CONCATENATION", floats(b, 2, 0, 4), x, floats(b, 2, 5, 4), axis=1),
        b.op("CONCATENATION", x, x, axis=0),
    ]


@case("concatenation_of_many")
def _(b: GraphBuilder) -> Tensor:
    return b.op("CONCATENATION", *(floats(b, 3, 1 + i % 2) for i in range(18)), axis=1)


@case("concatenation_of_other_types")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("CONCATENATION", booleans(b, 3, 3), booleans(b, 3, 2), axis=1),
        b.op("CONCATENATION", integers(b, 3, dtype=np.int64), np.array([-4, 2**30 + 1], np.int64)),
    ]


@case("pack")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = floats(b, 3, 5), floats(b, 3, 5)
    packed = [b.op("PACK", x, y, values_count=2, axis=axis) for axis in (1, -1)]
    return [*packed, b.op("PACK", integers(b), 7, integers(b), values_count=3)]


@case("tile")
def _(b: GraphBuilder) -> list[Tensor]:
    wide = np.array([1, 3], np.int64)
    return [b.op("TILE", floats(b, 2, 1, 3), [2, 4, 3]), b.op("TILE", integers(b, 3, 4), wide)]


@case("pad")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("PAD", floats(b, 2, 3, 5, 4), [[0, 0], [1, 2], [0, 1], [0, 4]]),
        b.op("PAD", floats(b, 2, 1, 3, 2, 3), [[1, 0], [0, 1], [2, 0], [0, 0], [1, 1]]),
        b.op("PAD", integers(b, 5), np.array([[2, 1]], np.int64)),
    ]


@case("pad_with_value")
def _(b: GraphBuilder) -> list[Tensor]:
    x, margins = floats(b, 2, 3, 5), [[1, 0], [0, 2], [1, 1]]
    return [b.op("PADV2", x, margins, value) for value in (-2.5, floats(b))]


@case("mirror_pad")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5)
    return [
        b.op("MIRROR_PAD", x, [[1, 0], [2, 2], [1, 4]], mode="REFLECT"),
        b.op("MIRROR_PAD", x, [[0, 2], [3, 1], [2, 5]], mode="SYMMETRIC"),
    ]


@case("depth_to_space")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5, 36)
    return [b.op("DEPTH_TO_SPACE", x, block_size=size) for size in (2, 3)]


@case("space_to_depth")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("SPACE_TO_DEPTH", floats(b, 2, 6, 4, 3), block_size=2),
        b.op("SPACE_TO_DEPTH", floats(b, 1, 3, 6, 4), block_size=3),
    ]


@case("space_to_batch")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("SPACE_TO_BATCH_ND", floats(b, 2, 5, 7, 3), [2, 3], [[1, 2], [2, 0]]),
        b.op("SPACE_TO_BATCH_ND", floats(b, 2, 7, 4), [4], [[0, 1]]),
    ]


@case("batch_to_space")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("BATCH_TO_SPACE_ND", floats(b, 12, 4, 3, 3), [2, 3], [[1, 2], [2, 0]]),
        b.op("BATCH_TO_SPACE_ND", floats(b, 8, 2, 4), [4], [[0, 1]]),
    ]


@case("bitcast")
def _(b: GraphBuilder) -> Tensor:
    # Exact in half precision too.
    return b.op("BITCAST", b.input(np.arange(-7, 8).reshape(3, 5) / 4), dtype=np.int32)


@case("bitcast_changes_width")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("BITCAST", integers(b, 3, low=-(2**31), high=2**31), dtype=np.uint8),
        b.op("BITCAST", integers(b, 3, 2, dtype=np.int16), dtype=np.int32),
    ]


@case("chains_of_layout_changes")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.op("NEG", floats(b, 1, 2, 3, 16))
    wide = b.op("DEPTH_TO_SPACE", b.op("TILE", x, [1, 1, 2, 1]), block_size=2)
    padded = b.op("PAD", wide, [[0, 0], [1, 0], [0, 0], [4, 0]])
    batched = b.op("SPACE_TO_BATCH_ND", padded, [1, 3], [[0, 0], [0, 0]])
    return [b.op("BATCH_TO_SPACE_ND", batched, [3, 1], [[0, 0], [0, 0]]), b.op("SPACE_TO_DEPTH", wide, block_size=4)]
