"""Image resizing. Coordinates are float32, as LiteRT's are: that decides which pixel is nearest."""

from __future__ import annotations

import numpy as np

from ..graph import Node, Shape
from ..graph.sizes import float_ratio
from .operands import ANY, FLOAT, ints, keeps_type, static_shape
from .registry import op, require


def resize_scale(node: Node, old: int, new: int) -> np.float32:
    """Input pixels per output pixel."""
    return np.int32(scale_bits(node, old, new)).view(np.float32)


def scale_bits(node: Node, old: int, new: int) -> int:
    return float_ratio(old - 1, new - 1) if node.attrs.get("align_corners") and new > 1 else float_ratio(old, new)


def _centre(node: Node) -> np.float32:
    return np.float32(0.5 if node.attrs.get("half_pixel_centers") else 0)


def _scaled(node: Node, old: int, new: int) -> np.ndarray:
    return (np.arange(new, dtype=np.float32) + _centre(node)) * resize_scale(node, old, new)


def nearest_sources(node: Node, old: int, new: int) -> np.ndarray:
    """The input index for each output index of one axis."""
    scaled = _scaled(node, old, new).astype(np.float64)
    rounded = np.floor(scaled + 0.5 if node.attrs.get("align_corners") else scaled)
    return np.minimum(rounded.astype(np.int32), old - 1)


def bilinear_sources(node: Node, old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each output index of one axis: the two input indices, and the weight of the second."""
    position = np.clip(_scaled(node, old, new) - _centre(node), 0, old - 1)
    low = np.floor(position)
    return low.astype(np.int32), np.ceil(position).astype(np.int32), position - low


def _infer_resize(node: Node) -> list[Shape]:
    x = keeps_type(node, FLOAT if node.op == "RESIZE_BILINEAR" else ANY)
    require(x.rank == 4, "the input must have rank 4")
    size = static_shape(node, 1, 2)
    require(min(*size, *x.shape[1:3]) > 0, f"cannot resize {x.shape[1:3]} to {size}")
    return [(x.shape[0], *size, x.shape[3])]


@op("RESIZE_NEAREST_NEIGHBOR", infer=_infer_resize, inputs=2, moves_data=True)
def _nearest(node: Node, x: np.ndarray, size: np.ndarray) -> np.ndarray:
    for axis, new in enumerate(ints(size), 1):
        x = x.take(nearest_sources(node, x.shape[axis], new), axis)
    return x


@op("RESIZE_BILINEAR", infer=_infer_resize, inputs=2)
def _bilinear(node: Node, x: np.ndarray, size: np.ndarray) -> np.ndarray:
    for axis, new in enumerate(ints(size), 1):
        low, high, weight = bilinear_sources(node, x.shape[axis], new)
        weight = weight.reshape(new, *[1] * (3 - axis))
        x = x.take(low, axis) * (1 - weight) + x.take(high, axis) * weight
    return x
