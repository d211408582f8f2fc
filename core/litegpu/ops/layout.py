"""Layout operators that copy: joining, tiling, padding and moving blocks between axes."""

from __future__ import annotations

import math

import numpy as np

from ..graph import Node, Shape
from .operands import (
    ANY,
    ARITHMETIC,
    NUMBER,
    common_type,
    ints,
    keeps_type,
    normal_axis,
    returns,
    static_shape,
    with_axis,
)
from .registry import op, require

Margins = tuple[tuple[int, int], ...]


def _infer_concatenation(node: Node) -> list[Shape]:
    returns(node, common_type(ANY, *node.inputs))
    shapes = [tensor.shape for tensor in node.present_inputs]
    axis = normal_axis(node.attrs["axis"], len(shapes[0]))
    agree = all((len(each), with_axis(each, axis)) == (len(shapes[0]), with_axis(shapes[0], axis)) for each in shapes)
    require(agree, f"shapes {shapes} cannot be joined along axis {axis}")
    return [with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))]


@op("CONCATENATION", infer=_infer_concatenation, inputs=(1, None), moves_data=True)
def _concatenation(node: Node, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, node.attrs["axis"])


def _infer_pack(node: Node) -> list[Shape]:
    returns(node, common_type(ANY, *node.inputs))
    shape = node.input(0).shape
    require(all(tensor.shape == shape for tensor in node.present_inputs), "the inputs differ in shape")
    axis = normal_axis(node.attrs["axis"], len(shape) + 1)
    return [(*shape[:axis], len(node.inputs), *shape[axis:])]


@op("PACK", infer=_infer_pack, inputs=(1, None), moves_data=True)
def _pack(node: Node, *parts: np.ndarray) -> np.ndarray:
    return np.stack(parts, node.attrs["axis"])


def _infer_tile(node: Node) -> list[Shape]:
    x = keeps_type(node)
    return [tuple(n * times for n, times in zip(x.shape, static_shape(node, 1, x.rank), strict=True))]


@op("TILE", infer=_infer_tile, inputs=2, moves_data=True)
def _tile(node: Node, x: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.tile(x, ints(times))


def _pairs(values: Shape) -> Margins:
    return tuple(zip(values[::2], values[1::2], strict=True))


def paddings(node: Node) -> Margins:
    """(before, after) for each axis of a PAD, PADV2 or MIRROR_PAD."""
    return _pairs(static_shape(node, 1, 2 * node.input(0).rank))


def _infer_pad(node: Node) -> list[Shape]:
    x, value = keeps_type(node, ARITHMETIC), node.optional(2)
    if value is not None:
        common_type(ANY, x, value)
        require(value.size == 1, "the padding value must be a single number")
    return [tuple(n + sum(margin) for n, margin in zip(x.shape, paddings(node), strict=True))]


def _infer_mirror_pad(node: Node) -> list[Shape]:
    mode = node.attrs["mode"]
    require(mode in ("REFLECT", "SYMMETRIC"), f"mode {mode} is unknown")
    for n, margin in zip(node.input(0).shape, paddings(node), strict=True):
        limit = max(n - (mode == "REFLECT"), 0)
        require(max(margin) <= limit, f"a size of {n} cannot be mirrored by {max(margin)}")
    return _infer_pad(node)


@op("PAD", "PADV2", infer=_infer_pad, inputs=(2, 3), moves_data=True)
@op("MIRROR_PAD", infer=_infer_mirror_pad, inputs=2, moves_data=True)
def _pad(node: Node, x: np.ndarray, margins: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    if node.op == "MIRROR_PAD" and x.ndim:
        return np.pad(x, paddings(node), node.attrs["mode"].lower())
    return np.pad(x, paddings(node), constant_values=0 if value is None else value.reshape(())) if x.ndim else x


def _infer_swap(node: Node) -> list[Shape]:
    x, block = keeps_type(node), node.attrs["block_size"]
    require(x.rank == 4, "the input must have rank 4")
    require(block > 0, "the block size must be positive")
    n, h, w, c = x.shape
    if node.op == "DEPTH_TO_SPACE":
        require(c % block**2 == 0, f"{c} channels do not fill blocks of {block} by {block}")
        return [(n, h * block, w * block, c // block**2)]
    require(h % block == w % block == 0, f"{h} by {w} does not divide into blocks of {block}")
    return [(n, h // block, w // block, c * block**2)]


def swapped_shape(node: Node) -> Shape:
    """The input of a DEPTH_TO_SPACE or SPACE_TO_DEPTH as four axes, of which the middle two change places."""
    (batch, height, width, depth), block = node.input(0).shape, node.attrs["block_size"]
    if node.op == "DEPTH_TO_SPACE":
        return batch * height, width, block, depth // block
    return batch * height // block, block, width // block, block * depth


@op("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", infer=_infer_swap, inputs=1, moves_data=True)
def _swap(node: Node, x: np.ndarray) -> np.ndarray:
    return x.reshape(swapped_shape(node)).swapaxes(1, 2).reshape(node.output.shape)


def batch_blocks(node: Node) -> tuple[Shape, Margins]:
    """The block and the paddings of a SPACE_TO_BATCH_ND, or the block and crops of a BATCH_TO_SPACE_ND."""
    block = static_shape(node, 1)
    require(0 < len(block) < node.input(0).rank and min(block) > 0, f"block {block} does not fit the input")
    return block, _pairs(static_shape(node, 2, 2 * len(block)))


def _infer_space_to_batch(node: Node) -> list[Shape]:
    shape = list(keeps_type(node, ARITHMETIC).shape)
    for axis, (size, margin) in enumerate(zip(*batch_blocks(node), strict=True), 1):
        padded = shape[axis] + sum(margin)
        require(padded % size == 0, f"a padded size of {padded} does not divide into blocks of {size}")
        shape[axis] = padded // size
        shape[0] *= size
    return [tuple(shape)]


@op("SPACE_TO_BATCH_ND", infer=_infer_space_to_batch, inputs=3, moves_data=True)
def _space_to_batch(node: Node, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    block, margins = batch_blocks(node)
    x = np.pad(x, [(0, 0), *margins, *[(0, 0)] * (x.ndim - 1 - len(block))])
    return np.concatenate([x[_phase(starts, block)] for starts in np.ndindex(block)])


def _phase(starts: Shape, block: Shape) -> tuple[slice, ...]:
    """The positions that lie at one place in their blocks."""
    return slice(None), *(slice(start, None, size) for start, size in zip(starts, block, strict=True))


def _infer_batch_to_space(node: Node) -> list[Shape]:
    shape = list(keeps_type(node).shape)
    block, crops = batch_blocks(node)
    require(shape[0] % math.prod(block) == 0, f"a batch of {shape[0]} does not fill blocks of {block}")
    shape[0] //= math.prod(block)
    for axis, (size, crop) in enumerate(zip(block, crops, strict=True), 1):
        shape[axis] = shape[axis] * size - sum(crop)
        require(shape[axis] >= 0, f"crops {crops} are larger than the output")
    return [tuple(shape)]


@op("BATCH_TO_SPACE_ND", infer=_infer_batch_to_space, inputs=3, moves_data=True)
def _batch_to_space(node: Node, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    (block, crops), (batch, *kept) = batch_blocks(node), node.output.shape
    whole = np.empty((batch, *np.multiply(x.shape[1 : len(block) + 1], block), *kept[len(block) :]), x.dtype)
    for starts, part in zip(np.ndindex(block), np.split(x, math.prod(block)), strict=True):
        whole[_phase(starts, block)] = part
    cropped = slice(None), *(slice(before, before + n) for (before, _), n in zip(crops, kept, strict=False))
    return whole[cropped]


def _infer_bitcast(node: Node) -> list[Shape]:
    x = node.input(0)
    common_type(NUMBER + "c", x)
    returns(node, NUMBER + "c")
    old, new = x.dtype.itemsize, node.output.dtype.itemsize
    if new > old:
        require(x.shape[-1:] == (new // old,), f"the last axis must have size {new // old}")
        return [x.shape[:-1]]
    return [x.shape if new == old else (*x.shape, old // new)]


@op("BITCAST", infer=_infer_bitcast, inputs=1, keeps_quantization=True)
def _bitcast(node: Node, x: np.ndarray) -> np.ndarray:
    return x.ravel().view(node.output.dtype).reshape(node.output.shape)
