"""2-D pools, and MediaPipe's pair of pooling with positions and unpooling."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..graph import CUSTOM, Node, Shape
from .operands import FLOAT, NUMBER, along, common_type, keeps_type, returns, with_axis
from .registry import op, require
from .window import Window, slide, window_2d

# The start of LiteRT's TfLitePoolParams: padding, stride and filter (width first), activation.
_POOL_PARAMS = struct.Struct("<6i")
_PADDINGS = {1: "SAME", 2: "VALID"}


def _pooled(shape: Shape, window: Window) -> Shape:
    return (shape[0], *window.output, shape[3])


def _infer_pool(node: Node) -> list[Shape]:
    x = keeps_type(node, NUMBER if node.op == "MAX_POOL_2D" else FLOAT)
    return [_pooled(x.shape, window_2d(node))]


def _fold(x: np.ndarray, window: Window, combine: np.ufunc, initial: Any) -> np.ndarray:
    """Combines the elements of each window that lie inside `x`, one spatial axis after the other."""
    for axis, count in enumerate(window.output, 1):
        result = np.full(with_axis(x.shape, axis, count), initial, x.dtype)
        for _, at, met in window.meetings(axis - 1, x.shape[axis], count):
            combine(result[along(axis, at)], x[along(axis, met)], out=result[along(axis, at)])
        x = result
    return x


@op("MAX_POOL_2D", infer=_infer_pool, inputs=1, moves_data=True)
def _max_pool(node: Node, x: np.ndarray) -> np.ndarray:
    return _fold(x, window_2d(node), np.maximum, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)


@op("AVERAGE_POOL_2D", infer=_infer_pool, inputs=1)
def _average_pool(node: Node, x: np.ndarray) -> np.ndarray:
    window = window_2d(node)
    counts = _fold(np.ones((1, *x.shape[1:3], 1), x.dtype), window, np.add, 0)
    return _fold(x, window, np.add, 0) / counts


@op("L2_POOL_2D", infer=_infer_pool, inputs=1)
def _l2_pool(node: Node, x: np.ndarray) -> np.ndarray:
    return np.sqrt(_average_pool(node, np.square(x)))


def mediapipe_window(node: Node) -> Window:
    """The window of a MaxPoolingWithArgmax2D. Of a MaxUnpooling2D's, only `size` matters."""
    options = node.attrs.get("custom_options") or b""
    require(len(options) >= _POOL_PARAMS.size, "its options are cut short")
    padding, stride_w, stride_h, width, height, activation = _POOL_PARAMS.unpack_from(options)
    require(padding in _PADDINGS, f"padding {padding} is unknown")
    require((stride_h, stride_w) == (height, width), "the stride must equal the filter size")
    require(activation == 0, "it cannot have a fused activation")
    require(node.input(0).rank == 4, "the input must have rank 4")
    return slide(node.input(0).shape[1:3], (height, width), (height, width), (1, 1), _PADDINGS[padding])


def _infer_argmax_pool(node: Node) -> list[Shape]:
    returns(node, common_type(FLOAT, node.input(0)), NUMBER)
    return [_pooled(node.input(0).shape, mediapipe_window(node))] * 2


@op(CUSTOM + "MaxPoolingWithArgmax2D", infer=_infer_argmax_pool, inputs=1, moves_data=True)
def _argmax_pool(node: Node, x: np.ndarray) -> list[np.ndarray]:
    """As in XNNPACK: a position is column * height + row, the first maximum wins, edges are repeated."""
    window = mediapipe_window(node)
    for axis, (size, before, count) in enumerate(zip(window.size, window.before, window.output, strict=True), 1):
        x = x.take(np.arange(count * size) - before, axis, mode="clip")
    (height, width), (n, rows, columns, c) = window.size, _pooled(x.shape, window)
    cells = x.reshape(n, rows, height, columns, width, c).transpose(0, 1, 3, 5, 4, 2)
    cells = cells.reshape(n, rows, columns, c, width * height)
    return [cells.max(-1), cells.argmax(-1)]


def _infer_unpool(node: Node) -> list[Shape]:
    x = keeps_type(node, FLOAT)
    common_type(NUMBER, node.input(1))
    require(node.input(1).shape == x.shape, "values and positions differ in shape")
    height, width = mediapipe_window(node).size
    return [(x.shape[0], x.shape[1] * height, x.shape[2] * width, x.shape[3])]


@op(CUSTOM + "MaxUnpooling2D", infer=_infer_unpool, inputs=2, moves_data=True)
def _unpool(node: Node, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    (height, width), (n, rows, columns, c) = mediapipe_window(node).size, x.shape
    result = np.zeros((n, rows * height, columns * width, c), x.dtype)
    for row, column in np.ndindex(height, width):
        result[:, row::height, column::width] = np.where(positions == column * height + row, x, 0)
    return result
