"""Patterns of many operators, as converters write them, that optional passes turn into one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats


def layer_norm(b: GraphBuilder, x: Tensor) -> Tensor:
    """Of a tensor of shape (1, rows, depth)."""
    kept = [1, x.shape[1], 1]
    mean = b.op("MEAN", x, [0, 2])
    variance = b.op("MEAN", b.op("SQUARED_DIFFERENCE", x, b.op("RESHAPE", mean, kept)), [0, 2])
    scale = b.op("RSQRT", b.op("ADD", variance, 1e-5))
    shift = b.op("SUB", 0.0, b.op("MUL", scale, mean))
    return b.op("ADD", b.op("MUL", x, b.op("RESHAPE", scale, kept)), b.op("RESHAPE", shift, kept))


def group_norm(b: GraphBuilder, image: Tensor, groups: int) -> Tensor:
    batch, height, width, channels = image.shape
    x = b.op("TRANSPOSE", image, [0, 3, 1, 2])
    grouped = b.op("RESHAPE", x, [batch, groups, channels // groups, height * width])
    mean = b.op("MEAN", grouped, [2, 3], keep_dims=True)
    centred = b.op("SUB", grouped, mean)
    variance = b.op("MEAN", b.op("MUL", centred, centred), [2, 3], keep_dims=True)
    gamma, beta = b.random(2, 1, groups, channels // groups, 1)
    scale = b.op("MUL", b.op("RSQRT", b.op("ADD", variance, 1e-5)), gamma)
    shift = b.op("ADD", b.op("MUL", b.op("MUL", mean, -1.0), scale), beta)
    scale, shift = (b.op("RESHAPE", each, [batch, channels, 1, 1]) for each in (scale, shift))
    return b.op("TRANSPOSE", b.op("ADD", b.op("MUL", x, scale), shift), [0, 2, 3, 1])


def rms_norm(b: GraphBuilder, x: Tensor) -> Tensor:
    total = b.op("SUM", b.op("MUL", x, x), [-1], keep_dims=True)
    return b.op("DIV", x, b.op("SQRT", b.op("ADD", b.op("DIV", total, float(x.shape[-1])), 1e-6)))


def dense(b: GraphBuilder, x: Tensor, units: int) -> Tensor:
    weights = b.random(units, x.shape[-1]) / np.float32(x.shape[-1] ** 0.5)
    if x.rank == 4:
        return b.op("CONV_2D", x, weights[:, None, None], b.random(units), padding="VALID")
    return b.op("FULLY_CONNECTED", x, weights, b.random(units), keep_num_dims=True)


def rotated(b: GraphBuilder, x: Tensor, cos: Tensor, sin: Tensor, sign: float = -1.0, cut: int = 0) -> Tensor:
    *outer, length = x.shape
    cut = cut or length // 2
    low = b.op("SLICE", x, [0] * x.rank, [*outer, cut])
    high = b.op("SLICE", x, [*[0] * len(outer), cut], [*outer, length - cut])
    swapped = b.op("CONCATENATION", b.op("MUL", high, sign), low, axis=-1)
    return b.op("ADD", b.op("MUL", x, cos), b.op("MUL", swapped, sin))


def partly_rotated(b: GraphBuilder, x: Tensor, turned: int, factors: Sequence[float] = (), rest_at: int = -1) -> Tensor:
    *outer, length = x.shape
    first = b.op("SLICE", x, [0] * x.rank, [*outer, turned])
    rest = b.op("SLICE", x, [*[0] * len(outer), turned if rest_at < 0 else rest_at], [*outer, length - turned])
    parts = [rotated(b, first, floats(b, outer[-1], turned), floats(b, outer[-1], turned)), rest]
    scaled = [b.op("MUL", part, factor) for part, factor in zip(parts, factors, strict=False)]
    return b.op("CONCATENATION", *(scaled or parts), axis=-1)


@case("partial_rotary")
def _(b: GraphBuilder) -> list[Tensor]:
    normed = b.op("MUL", rms_norm(b, floats(b, 2, 3, 40)), b.random(40))
    return [partly_rotated(b, normed, 8), partly_rotated(b, floats(b, 3, 1, 32), 24, (0.3, 0.3))]


@case("decoder_layer")
def _(b: GraphBuilder) -> list[Tensor]:
    """One token, with two heads of queries on one cache that is a third full."""
    x, at = floats(b, 1, 1, 24), b.input(np.array([101], np.int32))
    cos, sin, normed = floats(b, 8), floats(b, 8), b.op("MUL", rms_norm(b, x), b.random(24))
    q, k = (b.op("RESHAPE", dense(b, normed, heads * 8), [1, heads, 8]) for heads in (2, 1))
    q, k = (rotated(b, b.op("MUL", rms_norm(b, each), b.random(8)), cos, sin) for each in (q, k))
    starts = [b.op("CONCATENATION", *parts, axis=0, dtype=np.int32) for parts in (([0], at, [0]), ([0], [0], at))]
    keys = b.op("DYNAMIC_UPDATE_SLICE", floats(b, 1, 300, 8), k, starts[0])
    v = b.op("RESHAPE", dense(b, normed, 8), [1, 8, 1])
    values = b.op("DYNAMIC_UPDATE_SLICE", floats(b, 1, 8, 300), v, starts[1])
    scores = b.op("BATCH_MATMUL", q, keys, adj_y=True)
    shares = b.op("SOFTMAX", b.op("SELECT_V2", b.input(np.arange(300) <= 101), scores, -1e4, dtype=np.float32))
    x = b.op("ADD", x, dense(b, b.op("RESHAPE", b.op("BATCH_MATMUL", shares, values, adj_y=True), [1, 1, 16]), 24))
    normed = rms_norm(b, x)
    return [dense(b, b.op("MUL", b.op("GELU", dense(b, normed, 36)), dense(b, normed, 36)), 7), keys, values]


@case("inverted_residuals")
def _(b: GraphBuilder) -> Tensor:
    """A GPU runs each projection and the expansion after it as one kernel."""
    x = floats(b, 1, 9, 7, 12)
    for _ in range(2):
        y = b.op("RELU6", dense(b, x, 40))
        y = b.op("DEPTHWISE_CONV_2D", y, b.random(1, 3, 3, 40), b.random(40), padding="SAME", depth_multiplier=1)
        x = b.op("ADD", x, dense(b, b.op("RELU6", y), 12))
    return x


@case("layer_norm")
def _(b: GraphBuilder) -> Tensor:
    normalised = layer_norm(b, b.input(b.random(1, 7, 40) + 3))
    return b.op("ADD", b.op("MUL", normalised, b.random(40)), b.random(40))


@case("group_norm")
def _(b: GraphBuilder) -> Tensor:
    return b.op("RELU", group_norm(b, floats(b, 2, 9, 7, 12), 3))


@case("rms_norm")
def _(b: GraphBuilder) -> Tensor:
    return rms_norm(b, b.input(400 * b.random(2, 3, 37)))


@case("attention_with_heads_and_mask")
def _(b: GraphBuilder) -> Tensor:
    x = floats(b, 2, 13, 24)
    q, k, v = (
        b.op("TRANSPOSE", b.op("RESHAPE", dense(b, x, 24), [2, 13, 3, 8]), order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mask = b.input(np.where(b.rng.random((2, 1, 1, 13)) < 0.3, -1e9, 0).astype(np.float32))
    shares = b.op("SOFTMAX", b.op("ADD", b.op("DIV", b.op("BATCH_MATMUL", q, k), 8**0.5), mask))
    return b.op("RESHAPE", b.op("TRANSPOSE", b.op("BATCH_MATMUL", shares, v), [0, 2, 1, 3]), [2, 13, 24])


@case("attention_transposed")
def _(b: GraphBuilder) -> Tensor:
    q, k, v = floats(b, 2, 5, 3), floats(b, 2, 71, 3), floats(b, 2, 71, 7)
    scores = b.op("BATCH_MATMUL", k, b.op("MUL", q, 0.7), adj_y=True)
    shares = b.op("SOFTMAX", b.op("TRANSPOSE", scores, [0, 2, 1]), beta=1.5)
    return b.op("BATCH_MATMUL", v, shares, adj_x=True, adj_y=True)


@case("squeeze_excite")
def _(b: GraphBuilder) -> Tensor:
    x = floats(b, 2, 5, 7, 24)
    pooled = b.op("AVERAGE_POOL_2D", x, filter_height=5, filter_width=7, padding="VALID")
    return b.op("MUL", x, b.op("LOGISTIC", dense(b, b.op("RELU", dense(b, pooled, 6)), 24)))


@case("squeeze_excite_large_image_swish")
def _(b: GraphBuilder) -> Tensor:
    hidden = dense(b, b.op("MEAN", b.input(b.random(2, 67, 53, 10) + b.random(2, 1, 1, 10)), [1, 2]), 8)
    return dense(b, b.op("MUL", hidden, b.op("LOGISTIC", hidden)), 10)
