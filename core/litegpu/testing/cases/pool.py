"""2-D pools."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

import numpy as np

from ...graph import CUSTOM, Shape, Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats


def _pool(b: GraphBuilder, name: str, x: Tensor, size: Shape, stride: Shape, **attrs: Any) -> Tensor:
    return b.op(name, x, filter_height=size[0], filter_width=size[1], stride_h=stride[0], stride_w=stride[1], **attrs)


def _windows(name: str, b: GraphBuilder) -> list[Tensor]:
    # Below zero, so that padding taken for a value shows in a maximum too.
    odd, even = b.input(b.random(2, 7, 6, 3) - 2), b.input(4 * b.random(1, 8, 9, 8))
    return [
        _pool(b, name, odd, (3, 4), (2, 1), padding="SAME"),
        _pool(b, name, even, (2, 2), (2, 3), padding="VALID", fused_activation_function="RELU6"),
    ]


for _name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
    case(_name.lower())(partial(_windows, _name))


@case("pool_whole_image")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(2, 33, 31, 12) + 100)
    return [
        _pool(b, "AVERAGE_POOL_2D", x, (33, 31), (33, 31), padding="VALID"),
        _pool(b, "MAX_POOL_2D", floats(b, 1, 13, 11, 5), (13, 11), (1, 1), padding="VALID"),
    ]


@case("pool_window_larger_than_image")
def _(b: GraphBuilder) -> Tensor:
    return _pool(b, "AVERAGE_POOL_2D", floats(b, 1, 3, 4, 5), (8, 5), (1, 2), padding="SAME")


def _pool_and_unpool(shape: Shape, size: Shape, padding: int, b: GraphBuilder) -> list[Tensor]:
    """The positions are no output: LiteRT keeps them as integer bits in a float tensor."""
    height, width = size
    options = [struct.pack("<6i16x", mode, width, height, width, height, 0) for mode in (padding, 2)]
    # Rounded, so that there are ties.
    x = b.input(b.random(*shape).round())
    pooled, positions = b.op(CUSTOM + "MaxPoolingWithArgmax2D", x, dtype=[np.float32] * 2, custom_options=options[0])
    values = floats(b, *pooled.shape)
    return [pooled, b.op(CUSTOM + "MaxUnpooling2D", values, positions, custom_options=options[1])]


case("max_unpooling")(partial(_pool_and_unpool, (2, 6, 4, 8), (2, 2), 2))
case("max_unpooling_padded")(partial(_pool_and_unpool, (1, 7, 5, 3), (3, 2), 1))
