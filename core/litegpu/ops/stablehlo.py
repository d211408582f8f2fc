"""StableHLO's operators. Those that TFLite has under other names are rewritten, and have no function here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph import Node, Shape, Tensor
from .control import as_declared, steered
from .operands import ANY, BOOL, INTEGER, NUMBER, common_type, index_input, keeps_type, returns, static_ints
from .registry import op, require, same_shape
from .window import Window, slide

# By the names of REDUCE_WINDOW's option.
COMBINERS: dict[str, np.ufunc] = {
    "ADD": np.add,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ALL": np.logical_and,
    "ANY": np.logical_or,
}

op("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", infer=same_shape, inputs=2)(steered)
op("STABLEHLO_REDUCE_WINDOW", infer=as_declared, inputs=2)(steered)
op("STABLEHLO_CASE", infer=as_declared, inputs=(1, None), has_effects=True)(steered)


def _infer_and(node: Node) -> list[Shape]:
    returns(node, common_type(INTEGER + BOOL, *node.inputs))
    require(node.input(0).shape == node.input(1).shape, "the inputs differ in shape")
    return same_shape(node)


@op("STABLEHLO_AND", infer=_infer_and, inputs=2)
def _and(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a & b


def _with_scalar(node: Node, position: int, kinds: str = ANY) -> Tensor:
    returns(node, common_type(kinds, node.input(0), node.input(position)))
    require(node.input(position).size == 1, f"input {position} must be a single value")
    return node.input(0)


class Spacing(NamedTuple):
    """Along one axis, the input's element i goes to `first + i * step` of the output's `size`, if that is inside."""

    first: int
    step: int
    size: int


def filler(node: Node) -> int:
    """The position of the value that STABLEHLO_PAD or DILATE fills with."""
    return 2 if node.op == "DILATE" else 1


def spacings(node: Node) -> list[Spacing]:
    x = _with_scalar(node, filler(node))
    if node.op == "DILATE":
        low, high, steps = (0,) * x.rank, (0,) * x.rank, static_ints(node, 1, x.rank)
    else:
        low, high = node.attrs["edge_padding_low"], node.attrs["edge_padding_high"]
        steps = tuple(gap + 1 for gap in node.attrs["interior_padding"])
    require(len(low) == len(high) == len(steps) == x.rank, "it needs paddings for each axis")
    require(min(steps, default=1) > 0, "the padding between elements cannot be negative")
    require(max(map(abs, (0, *low, *high, *steps))) < 2**30, "a padding is too large")
    axes = zip(x.shape, low, high, steps, strict=True)
    return [Spacing(a, step, max(a + max((n - 1) * step + 1, 0) + b, 0)) for n, a, b, step in axes]


@op("STABLEHLO_PAD", infer=lambda node: [tuple(axis.size for axis in spacings(node))], inputs=2, moves_data=True)
@op("DILATE", infer=lambda node: [tuple(axis.size for axis in spacings(node))], inputs=3, moves_data=True)
def _pad(node: Node, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    known = node.like(inputs=[node.input(0), *(node.input(i).like(data=a) for i, a in enumerate(others, 1))])
    axes = spacings(known)
    places = [axis.first + axis.step * np.arange(n) for axis, n in zip(axes, x.shape, strict=True)]
    inside = [np.flatnonzero((at >= 0) & (at < axis.size)) for axis, at in zip(axes, places, strict=True)]
    result = np.full([axis.size for axis in axes], others[-1].reshape(()), x.dtype)
    result[np.ix_(*(at[kept] for at, kept in zip(places, inside, strict=True)))] = x[np.ix_(*inside)]
    return result


def reduced_window(node: Node) -> Window:
    x, how = _with_scalar(node, 1, NUMBER + BOOL), node.attrs["reduce_function"]
    require(how in COMBINERS and (x.dtype == bool or how not in ("ALL", "ANY")), f"it cannot reduce {x.dtype} by {how}")
    require(x.rank, "the input must have rank 1 or more")
    size, stride, dilation = (static_ints(node, position, x.rank) for position in (2, 3, 4))
    return slide(x.shape, size, stride, dilation, "VALID")


@op("REDUCE_WINDOW", infer=lambda node: [reduced_window(node).output], inputs=5, keeps_quantization=True)
def _reduce_window(node: Node, x: np.ndarray, initial: np.ndarray, *geometry: np.ndarray) -> np.ndarray:
    (size, stride, dilation), shape = (each.ravel().tolist() for each in geometry), node.output.shape
    result = np.full(shape, initial.reshape(()), x.dtype)
    for tap in itertools.product(*map(range, size)) if result.size else ():
        axes = zip(tap, dilation, stride, shape, strict=True)
        seen = x[tuple(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes)]
        result = COMBINERS[node.attrs["reduce_function"]](result, seen)
    return result


class Slices(NamedTuple):
    """How GATHER's result, or SCATTER's updates, are made of slices of the operand at some starts."""

    # The shape of the batch of starts; and the axis of the indices along which one lies, which may be one more.
    batch: Shape
    vector_axis: int
    # The operand's axis for each entry of a start.
    started: Shape
    # The axes of the sliced tensor that run along a slice, each with the operand's. The others run along the batch.
    window_axes: dict[int, int]

    @property
    def rank(self) -> int:
        return len(self.batch) + len(self.window_axes)

    @property
    def batch_axes(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.window_axes]

    def places(self, starts: np.ndarray, shape: Shape, rank: int) -> list[np.ndarray]:
        """For each of the operand's `rank` axes, where the elements of a sliced tensor of `shape` lie."""
        places = [np.zeros((1,) * len(shape), np.int64) for _ in range(rank)]
        spread = [1 if axis in self.window_axes else size for axis, size in enumerate(shape)]
        for entry, axis in enumerate(self.started):
            places[axis] = starts[..., entry].reshape(spread)
        for own, axis in self.window_axes.items():
            places[axis] = places[axis] + np.arange(shape[own]).reshape(-1, *[1] * (len(shape) - own - 1))
        return [np.broadcast_to(place, shape) for place in places]

    def starts(self, indices: np.ndarray) -> np.ndarray:
        whole = indices[..., None] if self.vector_axis == indices.ndim else np.moveaxis(indices, self.vector_axis, -1)
        return whole.astype(np.int64)


def _are_axes(axes: Sequence[int], rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def slices(node: Node) -> Slices:
    names = ("offset_dims", "collapsed_slice_dims", "start_index_map")
    if node.op == "STABLEHLO_SCATTER":
        names = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
    window, dropped, started = (node.attrs[name] for name in names)
    rank, shape, vector_axis = node.input(0).rank, index_input(node, 1).shape, node.attrs["index_vector_dim"]
    require(0 <= vector_axis <= len(shape), "index_vector_dim is out of range")
    require((*shape, 1)[vector_axis] == len(started), f"the indices do not have an entry for each of {names[2]}")
    batch = shape[:vector_axis] + shape[vector_axis + 1 :]
    fit = _are_axes(dropped, rank) and _are_axes(started, rank) and _are_axes(window, len(batch) + len(window))
    require(fit and len(window) + len(dropped) == rank, f"{', '.join(names)} do not fit the inputs' ranks")
    kept = [axis for axis in range(rank) if axis not in dropped]
    return Slices(batch, vector_axis, started, dict(zip(sorted(window), kept, strict=True)))


def _infer_gather(node: Node) -> list[Shape]:
    x, found, sizes = keeps_type(node), slices(node), node.attrs["slice_sizes"]
    require(len(sizes) == x.rank, "it needs a slice size for each axis")
    require(all(0 <= size <= n for size, n in zip(sizes, x.shape, strict=True)), "a slice is larger than the operand")
    require(all(sizes[axis] == 1 for axis in node.attrs["collapsed_slice_dims"]), "a collapsed axis must have size 1")
    batch, window = iter(found.batch), found.window_axes
    return [tuple(sizes[window[axis]] if axis in window else next(batch) for axis in range(found.rank))]


@op("STABLEHLO_GATHER", infer=_infer_gather, inputs=2, moves_data=True)
def _gather(node: Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """A slice that would stick out is moved inside."""
    found, shape = slices(node), node.output.shape
    last = np.array([x.shape[axis] - node.attrs["slice_sizes"][axis] for axis in found.started], np.int64)
    places = found.places(np.clip(found.starts(indices), 0, last), shape, x.ndim)
    return np.broadcast_to(x[tuple(places)], shape)


def _infer_scatter(node: Node) -> list[Shape]:
    returns(node, common_type(NUMBER + BOOL, node.input(0), node.input(2)))
    found, updates = slices(node), node.input(2).shape
    fit = len(updates) == found.rank and tuple(updates[axis] for axis in found.batch_axes) == found.batch
    require(fit, "the updates do not fit the indices")
    return same_shape(node)


@op("STABLEHLO_SCATTER", infer=_infer_scatter, inputs=3, keeps_quantization=True)
def _scatter(node: Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Updates that fall outside are skipped. Of those that replace one element, the last start's wins."""
    found = slices(node)
    order = [*found.batch_axes, *found.window_axes]
    targets, inside = np.zeros(updates.shape, np.int64), np.ones(updates.shape, bool)
    for axis, place in enumerate(found.places(found.starts(indices), updates.shape, x.ndim)):
        inside &= (place >= 0) & (place < x.shape[axis])
        targets += place * math.prod(x.shape[axis + 1 :])
    inside, result = inside.transpose(order), x.flatten()
    targets, values = targets.transpose(order)[inside], updates.transpose(order)[inside]
    if how := node.attrs["combine"]:
        COMBINERS[how].at(result, targets, values)
    else:
        result[targets] = values
    return result.reshape(x.shape)
