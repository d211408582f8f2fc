"""Convolutions in two and three dimensions, and their transposes. Channels come last."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..graph import CUSTOM, Node, Shape
from .control import steered
from .matmul import add_bias, require_bias, require_real
from .operands import static_ints
from .registry import op, require
from .window import Window, slide, window_2d

TRANSPOSE_BIAS = CUSTOM + "Convolution2DTransposeBias"

Index = tuple[slice, ...]


def window_3d(node: Node) -> Window:
    """The window of a CONV_3D."""
    require(node.input(0).rank == node.input(1).rank == 5, "the input and the filter must have rank 5")
    return _slide(node, node.input(0).shape[1:4], node.input(1).shape[:3])


def transposed_window(node: Node, output: Shape | None = None) -> Window:
    """The window of the convolution that a TRANSPOSE_CONV or CONV_3D_TRANSPOSE is the transpose of.

    It slides over the node's output: tap k of input position i adds to i * stride + k * dilation - before.
    """
    weights = node.input(1).shape
    size = weights[:3] if node.op == "CONV_3D_TRANSPOSE" else weights[1:3]
    return _slide(node, (output or node.output.shape)[1:-1], size)


def _slide(node: Node, extent: Shape, size: Shape) -> Window:
    axes = "dhw"[-len(size) :]
    stride = tuple(node.attrs[f"stride_{axis}"] for axis in axes)
    dilation = tuple(node.attrs.get(f"dilation_{axis}_factor", 1) for axis in axes)
    return slide(extent, size, stride, dilation, node.attrs["padding"])


def _taps(window: Window, extent: Shape, positions: Shape) -> Iterator[tuple[Shape, Index, Index]]:
    """As `Window.meetings`, for all axes at once."""
    axes = [window.meetings(axis, n, count) for axis, (n, count) in enumerate(zip(extent, positions, strict=True))]
    for meetings in itertools.product(*axes):
        taps, at, met_at = zip(*meetings, strict=True)
        yield taps, (slice(None), *at), (slice(None), *met_at)


def _product(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """x @ matrix over the last axis, as one matrix product rather than a stack of them."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (rows @ matrix).reshape(*x.shape[:-1], matrix.shape[1])


def _convolve(x: np.ndarray, weights: np.ndarray, window: Window) -> np.ndarray:
    """`weights` is [taps..., inputs, outputs]."""
    result = np.zeros((x.shape[0], *window.output, weights.shape[-1]), x.dtype)
    for tap, at, met in _taps(window, x.shape[1:-1], window.output):
        result[at] += _product(x[met], np.ascontiguousarray(weights[tap]))
    return result


def _convolved(node: Node, window: Window, units: int) -> list[Shape]:
    require_real(*node.inputs, *node.outputs)
    require_bias(node.optional(2), units)
    return [(node.input(0).shape[0], *window.output, units)]


def _infer_conv_2d(node: Node) -> list[Shape]:
    window, channels, (units, *_, depth) = window_2d(node), node.input(0).shape[3], node.input(1).shape
    require(0 < depth <= channels and channels % depth == 0, f"the input needs a multiple of {depth} channels")
    require(units % (channels // depth) == 0, "the filters do not divide among the groups")
    return _convolved(node, window, units)


@op("CONV_2D", infer=_infer_conv_2d, inputs=(2, 3))
def _conv_2d(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    window, groups = window_2d(node), x.shape[3] // weights.shape[3]
    pairs = zip(np.split(x, groups, 3), np.split(weights.transpose(1, 2, 3, 0), groups, 3), strict=True)
    return add_bias(np.concatenate([_convolve(part, kernel, window) for part, kernel in pairs], 3), bias)


def _infer_depthwise(node: Node) -> list[Shape]:
    """As in LiteRT, the shapes give the multiplier; the option of that name is ignored."""
    window, channels, (one, *_, units) = window_2d(node), node.input(0).shape[3], node.input(1).shape
    require(one == 1, "the filter's first axis must have size 1")
    require(channels > 0 and units % channels == 0, f"the filter needs a multiple of {channels} channels")
    return _convolved(node, window, units)


@op("DEPTHWISE_CONV_2D", infer=_infer_depthwise, inputs=(2, 3))
def _depthwise(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    window, units = window_2d(node), weights.shape[3]
    if units != x.shape[3]:
        x = np.repeat(x, units // x.shape[3], axis=3)
    result = np.zeros((x.shape[0], *window.output, units), x.dtype)
    for tap, at, met in _taps(window, x.shape[1:3], window.output):
        result[at] += x[met] * weights[0][tap]
    return add_bias(result, bias)


def _infer_conv_3d(node: Node) -> list[Shape]:
    window, (*_, depth, units) = window_3d(node), node.input(1).shape
    require(node.input(0).shape[4] == depth, f"the input must have {depth} channels")
    return _convolved(node, window, units)


@op("CONV_3D", infer=_infer_conv_3d, inputs=(2, 3))
def _conv_3d(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    return add_bias(_convolve(x, weights, window_3d(node)), bias)


def _infer_transposed(node: Node) -> list[Shape]:
    sizes, weights, x = node.input(0), node.input(1), node.input(2)
    rank = 5 if node.op == "CONV_3D_TRANSPOSE" else 4
    require_real(*node.inputs[1:], *node.outputs)
    require(x.rank == weights.rank == rank, f"the input and the filter must have rank {rank}")
    require(sizes.shape == (rank,) and sizes.dtype.kind == "i", f"the output shape must be {rank} integers")
    units, depth = weights.shape[3 if rank == 5 else 0], weights.shape[-1]
    require(x.shape[-1] == depth, f"the input must have {depth} channels")
    require_bias(node.optional(3), units)
    batch, *extent, channels = static_ints(node, 0)
    require(channels == units, f"the output shape must have {units} channels")
    require(batch == x.shape[0], f"the output shape fixes the batch at {batch}")
    shape = (batch, *extent, units)
    window = transposed_window(node, shape)
    require(window.output == x.shape[1:-1], f"the output shape {list(shape)} does not fit the input")
    return [shape]


@op("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", infer=_infer_transposed, inputs=(3, 4))
def _transposed(
    node: Node, sizes: np.ndarray, weights: np.ndarray, x: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    weights = weights.transpose(1, 2, 3, 0) if weights.ndim == 4 else weights.swapaxes(3, 4)
    result = np.zeros(node.output.shape, x.dtype)
    for tap, at, met in _taps(transposed_window(node), result.shape[1:-1], x.shape[1:-1]):
        result[met] += _product(x[at], np.ascontiguousarray(weights[tap]))
    return add_bias(result, bias)


def transpose_bias_attrs(node: Node) -> dict[str, Any]:
    """The options of MediaPipe's operator, which are a C struct, as those of a TRANSPOSE_CONV."""
    options = node.attrs.get("custom_options") or b""
    require(len(options) >= 12, "its options must hold a padding and two strides")
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    require(padding in (1, 2), "its padding must be SAME or VALID")
    require(min(stride_w, stride_h) > 0, "its strides must be positive")
    return {
        "padding": "SAME" if padding == 1 else "VALID",
        "stride_w": stride_w,
        "stride_h": stride_h,
        "fused_activation_function": "NONE",
    }


def _infer_transpose_bias(node: Node) -> list[Shape]:
    attrs = transpose_bias_attrs(node)
    batch, *extent, _ = node.input(0).shape
    units, *size, _ = node.input(1).shape
    axes = zip(extent, size, (attrs["stride_h"], attrs["stride_w"]), strict=True)
    return [(batch, *(n * s if attrs["padding"] == "SAME" else (n - 1) * s + k for n, k, s in axes), units)]


# `lower` turns it into a TRANSPOSE_CONV.
op(TRANSPOSE_BIAS, infer=_infer_transpose_bias, inputs=(2, 3))(steered)
