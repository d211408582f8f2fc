"""Small networks whose sizes change, with the shape arithmetic that converters leave in such files."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..graph import Tensor
from .builder import GraphBuilder

VOCABULARY, POSITIONS = 100, 512


def _size(b: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return b.op(
        "STRIDED_SLICE",
        b.op("SHAPE", x, dtype=np.int32, out_type=np.int32),
        [axis],
        [axis + 1],
        [1],
        shrink_axis_mask=1,
    )


def _packed(b: GraphBuilder, *sizes: Tensor | int) -> Tensor:
    return b.op("PACK", *sizes, values_count=len(sizes))


def _weights(b: GraphBuilder, *shape: int) -> np.ndarray:
    return b.random(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))


def _normalised(b: GraphBuilder, x: Tensor) -> Tensor:
    mean = b.op("MEAN", x, [2], keep_dims=True)
    variance = b.op("MEAN", b.op("SQUARED_DIFFERENCE", x, mean), [2], keep_dims=True)
    return b.op("MUL", b.op("SUB", x, mean), b.op("RSQRT", b.op("ADD", variance, 1e-5)))


def encoder(width: int = 32, heads: int = 2, layers: int = 1, length: int = 16) -> bytes:
    """A transformer. From ids and a mask of shape [batch, length] to each token's vector, and a summary."""
    b = GraphBuilder()
    ids = b.input(np.zeros((1, length), np.int32), name="ids", signature=(-1, -1))
    mask = b.input(np.ones((1, length), np.float32), name="mask", signature=(-1, -1))
    batch, tokens = _size(b, ids, 0), _size(b, ids, 1)
    places = b.op("GATHER", b.random(POSITIONS, width), b.op("RANGE", 0, tokens, 1, shape=(length,)))
    x = b.op("ADD", b.op("GATHER", b.random(VOCABULARY, width), ids), places)
    bias = b.op(
        "RESHAPE", b.op("MUL", b.op("SUB", mask, 1.0), 1e4), _packed(b, batch, 1, 1, tokens), shape=(1, 1, 1, length)
    )

    def dense(x: Tensor, units: int) -> Tensor:
        return b.op("FULLY_CONNECTED", x, _weights(b, units, x.shape[-1]), b.random(units), keep_num_dims=True)

    def by_head(x: Tensor) -> Tensor:
        split = b.op("RESHAPE", x, _packed(b, batch, tokens, heads, -1), shape=(1, length, heads, width // heads))
        return b.op("TRANSPOSE", split, [0, 2, 1, 3])

    for _ in range(layers):
        q, k, v = (by_head(dense(x, width)) for _ in "qkv")
        scores = b.op("MUL", b.op("BATCH_MATMUL", q, k, adj_y=True), (width // heads) ** -0.5)
        blend = b.op("TRANSPOSE", b.op("BATCH_MATMUL", b.op("SOFTMAX", b.op("ADD", scores, bias)), v), [0, 2, 1, 3])
        joined = b.op("RESHAPE", blend, _packed(b, batch, tokens, width), shape=x.shape)
        x = _normalised(b, b.op("ADD", x, dense(joined, width)))
        x = _normalised(b, b.op("ADD", x, dense(b.op("GELU", dense(x, 4 * width)), width)))
    first = b.op("STRIDED_SLICE", x, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
    return b.build(x, b.op("TANH", dense(first, width)))


def segmenter(channels: int = 8, side: int = 16) -> bytes:
    """It takes images of any batch, height and width, and gives a mask of their size and a vector for each."""
    b = GraphBuilder()
    image = b.input(np.zeros((1, side, side, 3), np.float32), name="image", signature=(-1, -1, -1, 3))

    def conv(x: Tensor, units: int, size: int, stride: int = 1) -> Tensor:
        window: dict[str, Any] = {"padding": "SAME", "stride_h": stride, "stride_w": stride}
        weights = _weights(b, units, size, size, x.shape[3])
        return b.op("CONV_2D", x, weights, b.random(units), fused_activation_function="RELU", **window)

    fine = conv(image, channels, 3)
    x = conv(
        b.op("MAX_POOL_2D", fine, filter_height=2, filter_width=2, stride_h=2, stride_w=2, padding="SAME"),
        2 * channels,
        3,
        2,
    )
    spread = b.op(
        "DEPTHWISE_CONV_2D",
        x,
        b.random(1, 3, 3, 2 * channels) / 3,
        b.random(2 * channels),
        padding="SAME",
        depth_multiplier=1,
    )
    x = b.op("ADD", x, conv(spread, 2 * channels, 1))
    extent = _packed(b, _size(b, image, 1), _size(b, image, 2))
    large = b.op("RESIZE_BILINEAR", x, extent, half_pixel_centers=True, shape=(1, side, side, 2 * channels))
    mask = b.op("SOFTMAX", conv(conv(b.op("CONCATENATION", fine, large, axis=3), channels, 3), 4, 1))
    return b.build(mask, b.op("MEAN", x, [1, 2]))
