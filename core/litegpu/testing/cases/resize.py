"""Image resizing, with every combination of flags that LiteRT takes."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats, integers

_FLAGS = {"": {}, "_align_corners": {"align_corners": True}, "_half_pixel": {"half_pixel_centers": True}}


def _resize(name: str, flags: dict[str, Any], b: GraphBuilder) -> list[Tensor]:
    # 3 to 5 with aligned corners puts pixels exactly halfway.
    odd, even = floats(b, 2, 3, 14, 3), floats(b, 1, 6, 4, 8)
    return [b.op(name, x, size, **flags) for x, size in ((odd, [5, 6]), (even, [1, 8]))]


for _suffix, _flags in _FLAGS.items():
    case(f"resize_bilinear{_suffix}")(partial(_resize, "RESIZE_BILINEAR", _flags))
    case(f"resize_nearest{_suffix}")(partial(_resize, "RESIZE_NEAREST_NEIGHBOR", _flags))


@case("resize_nearest_both_flags")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 1, 4, 7, 2)
    resize = partial(b.op, "RESIZE_NEAREST_NEIGHBOR", x, align_corners=True, half_pixel_centers=True)
    # At its own size it is no copy, but a shift.
    return [resize([7, 3]), resize([4, 7])]


@case("resize_nearest_bytes")
def _(b: GraphBuilder) -> Tensor:
    return b.op("RESIZE_NEAREST_NEIGHBOR", integers(b, 1, 3, 5, 3, low=0, high=256, dtype=np.uint8), [6, 7])


@case("resize_bilinear_one_pixel")
def _(b: GraphBuilder) -> Tensor:
    return b.op("RESIZE_BILINEAR", floats(b, 2, 1, 1, 5), [3, 4], align_corners=True)


@case("nearest_to_the_same_size")
def _(b: GraphBuilder) -> list[Tensor]:
    x, options = floats(b, 1, 3, 5, 2), itertools.product((False, True), repeat=2)
    return [b.op("RESIZE_NEAREST_NEIGHBOR", x, [3, 5], align_corners=a, half_pixel_centers=h) for a, h in options]
