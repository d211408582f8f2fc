"""Reductions, scans, rankings and normalisations."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats, integers


def _reduction(name: str, b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5, 4)
    return [b.op(name, x, [1, 2], keep_dims=True), b.op(name, x, [-1, 0, 3])]


for _name in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    case(_name.lower())(partial(_reduction, _name))


@case("reduce_every_axis_or_none")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(3, 5, 7) + 1)
    return [b.op("MEAN", x, [0, 1, 2]), b.op("SUM", x, np.zeros(0, np.int32)), b.op("SUM", x, 1)]


@case("reduce_rank_6")
def _(b: GraphBuilder) -> Tensor:
    return b.op("SUM", floats(b, 2, 3, 2, 3, 2, 3), [0, 2, 5])


@case("reduce_long_rows")
def _(b: GraphBuilder) -> list[Tensor]:
    # The sum passes half precision's largest number; no maximum is above zero.
    x = b.input(-np.abs(b.random(2, 70001)) - 1)
    return [b.op("MEAN", x, [1]), b.op("REDUCE_MAX", x, [1])]


@case("reduce_long_columns")
def _(b: GraphBuilder) -> Tensor:
    return b.op("MEAN", b.input(b.random(2, 33, 31, 12) + 100), [1, 2])


@case("reduce_empty_axis")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 0, 2)
    return [b.op("SUM", x, [1]), b.op("REDUCE_PROD", x, [1]), b.op("SUM", x, [0])]


@case("reduce_integers")
def _(b: GraphBuilder) -> list[Tensor]:
    big, small = integers(b, 7, 5, low=-(2**27), high=2**27), integers(b, 3, 5, low=-9, high=9)
    outputs = [b.op(name, big, [1]) for name in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN")]
    return [*outputs, b.op("REDUCE_PROD", small, [0])]


@case("reduce_booleans")
def _(b: GraphBuilder) -> list[Tensor]:
    rare = b.rng.random((3, 5, 7)) < 0.15
    return [b.op("REDUCE_ANY", b.input(rare), [1]), b.op("REDUCE_ALL", b.input(~rare), [-1], keep_dims=True)]


@case("arg_extremes_with_ties")
def _(b: GraphBuilder) -> list[Tensor]:
    x, long = b.input(b.random(3, 5, 7).round()), b.input(b.random(2, 1001).round())
    return [
        b.op("ARG_MAX", x, -1, dtype=np.int32, output_type=np.int32),
        b.op("ARG_MIN", x, [1], dtype=np.int64, output_type=np.int64),
        b.op("ARG_MAX", long, 1, dtype=np.int32, output_type=np.int32),
        b.op("ARG_MIN", integers(b, 9, low=2**30, high=2**30 + 4), 0, output_type=np.int32),
    ]


@case("cumsum")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 3, 5, 7)
    return [
        b.op("CUMSUM", x, -1),
        b.op("CUMSUM", x, 1, exclusive=True),
        b.op("CUMSUM", x, 0, reverse=True),
        b.op("CUMSUM", integers(b, 2, 700, high=2**20), 1, exclusive=True, reverse=True),
    ]


@case("top_k_with_ties")
def _(b: GraphBuilder) -> list[Tensor]:
    x, n = b.input((4 * b.random(2, 3, 301)).round()), integers(b, 7, low=-2, high=2)
    return [
        *b.op("TOPK_V2", x, 5, dtype=[np.float32, np.int32]),
        *b.op("TOPK_V2", n, 7, dtype=[np.int32] * 2),
    ]


@case("softmax")
def _(b: GraphBuilder) -> list[Tensor]:
    return [
        b.op("SOFTMAX", floats(b, 2, 3, 5)),
        b.op("SOFTMAX", floats(b, 2, 3, 2, 8), beta=0.3),
        b.op("SOFTMAX", floats(b, 1001), beta=2.0),
    ]


@case("softmax_of_large_logits")
def _(b: GraphBuilder) -> list[Tensor]:
    logits = (2 * b.random(3, 7)).round() + np.array([[1000], [-1000], [0]])
    # As an attention mask leaves it.
    logits[2, ::2] = -6e4
    x = b.input(logits)
    return [b.op("SOFTMAX", x), b.op("LOG_SOFTMAX", x)]


@case("log_softmax")
def _(b: GraphBuilder) -> list[Tensor]:
    return [b.op("LOG_SOFTMAX", floats(b, *shape)) for shape in ((2, 3, 5), (2, 600))]


@case("l2_normalization")
def _(b: GraphBuilder) -> list[Tensor]:
    rows = 300 * b.random(2, 3, 7)
    rows[1, 1] = 0
    return [b.op("L2_NORMALIZATION", x) for x in (b.input(rows), floats(b, 2, 512))]


@case("local_response_normalization")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 2, 7)
    return [
        b.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=2, bias=1.5, alpha=0.4, beta=0.75),
        b.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=20, bias=0.0, alpha=1.0, beta=0.5),
    ]
