"""Layout operators whose results are strided views of one input: the first, but for SPLIT the second."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph import Node, Shape
from .operands import (
    ANY,
    broadcast,
    common_type,
    index_input,
    ints,
    keeps_type,
    normal_axis,
    returns,
    static_int,
    static_ints,
    static_shape,
    with_axis,
)
from .registry import OPS, NeedsValue, op, require

# Far above any real model; keeps a damaged count from exhausting memory.
_MAX_PARTS = 1 << 16


def _wanted_shape(node: Node) -> Shape:
    given, option = node.optional(1), tuple(node.attrs.get("new_shape") or ())
    if given and given.rank == 1 and (given.dtype == np.int32 or (given.dtype == np.int64 and not option)):
        return static_ints(node, 1)
    # Old converters wrote a scalar's shape as [0].
    return () if option == (0,) else option


def _infer_reshape(node: Node) -> list[Shape]:
    old, new = keeps_type(node).shape, _wanted_shape(node)
    problem = f"shape {old} cannot become {new}"
    require(all(n >= -1 for n in new) and new.count(-1) <= 1, problem)
    if -1 in new:
        # An empty axis on both sides cancels out.
        have = math.prod(n for n in old if n or 0 not in new)
        new = with_axis(new, new.index(-1), have // math.prod(n for n in new if n > 0))
    require(math.prod(new) == math.prod(old), problem)
    return [new]


def _infer_squeeze(node: Node) -> list[Shape]:
    shape = keeps_type(node).shape
    axes = {normal_axis(axis, len(shape)) for axis in node.attrs.get("squeeze_dims") or ()}
    require(all(shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {shape} do not all have size 1")
    return [tuple(n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1))]


def _infer_expand_dims(node: Node) -> list[Shape]:
    x = keeps_type(node)
    axis = normal_axis(static_int(node, 1), x.rank + 1)
    return [(*x.shape[:axis], 1, *x.shape[axis:])]


@op("RESHAPE", infer=_infer_reshape, inputs=(1, 2), moves_data=True)
@op("SQUEEZE", infer=_infer_squeeze, inputs=1, moves_data=True)
@op("EXPAND_DIMS", infer=_infer_expand_dims, inputs=2, moves_data=True)
def _reshape(node: Node, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    return x.reshape(node.output.shape)


def permutation(node: Node) -> Shape:
    """The input axis behind each output axis of a TRANSPOSE."""
    rank = node.input(0).rank
    order = tuple(normal_axis(axis, rank) for axis in static_ints(node, 1, rank))
    require(len(set(order)) == rank, f"{order} is no permutation")
    return order


def _infer_transpose(node: Node) -> list[Shape]:
    x = keeps_type(node)
    return [tuple(x.shape[axis] for axis in permutation(node))]


@op("TRANSPOSE", infer=_infer_transpose, inputs=2, moves_data=True)
def _transpose(node: Node, x: np.ndarray, order: np.ndarray) -> np.ndarray:
    return x.transpose(ints(order))


def _infer_broadcast_to(node: Node) -> list[Shape]:
    x = keeps_type(node)
    shape = static_shape(node, 1)
    require(broadcast(x.shape, shape) == shape, f"shape {x.shape} does not broadcast to {shape}")
    return [shape]


@op("BROADCAST_TO", infer=_infer_broadcast_to, inputs=2, moves_data=True)
def _broadcast_to(node: Node, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, ints(shape))


def _infer_broadcast_in_dim(node: Node) -> list[Shape]:
    """Only the file's output tensor says what the shape is."""
    x, shape = keeps_type(node), node.output.shape
    axes = [normal_axis(axis, len(shape)) for axis in node.attrs.get("broadcast_dimensions") or ()]
    require(len(set(axes)) == len(axes) == x.rank, f"{axes} does not name an output axis for each input axis")
    fits = all(n in (1, shape[axis]) for n, axis in zip(x.shape, axes, strict=True))
    require(fits, f"shape {x.shape} does not broadcast to axes {axes} of {shape}")
    return [shape]


@op("STABLEHLO_BROADCAST_IN_DIM", infer=_infer_broadcast_in_dim, inputs=1, moves_data=True)
def _broadcast_in_dim(node: Node, x: np.ndarray) -> np.ndarray:
    shape = node.output.shape
    x_axes = range(x.ndim)
    x = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    return np.broadcast_to(np.moveaxis(x, x_axes, node.attrs.get("broadcast_dimensions") or ()), shape)


def _infer_reverse(node: Node) -> list[Shape]:
    x = keeps_type(node)
    if index_input(node, 1).is_constant:
        for axis in static_ints(node, 1):
            normal_axis(axis, x.rank)
    return [x.shape]


def _infer_slice(node: Node) -> list[Shape]:
    """A start known only at run time leaves the shape static, unless a size is -1."""
    x = keeps_type(node)
    require(index_input(node, 1).size == x.rank, f"the start must hold {x.rank} values")
    size = static_ints(node, 2, x.rank)
    begin = static_ints(node, 1) if node.input(1).is_constant or -1 in size else (0,) * x.rank
    sizes = tuple(n - b if s == -1 else s for n, b, s in zip(x.shape, begin, size, strict=True))
    inside = all(0 <= b <= b + s <= n for n, b, s in zip(x.shape, begin, sizes, strict=True))
    require(inside, f"a slice of size {size} at {begin} reaches outside {x.shape}")
    return [sizes]


def masked(node: Node, mask: str, entry: int) -> bool:
    return bool(node.attrs.get(f"{mask}_mask", 0) >> entry & 1)


class Span(NamedTuple):
    """Indices along one axis. Unlike a range, it can hold run-time sizes."""

    start: int
    length: int
    step: int = 1


def _axis_selection(node: Node, entry: int, n: int, begin: int, end: int, stride: int) -> Span | int:
    require(stride != 0, "a stride cannot be 0")
    low, high = (0, n) if stride > 0 else (-1, n - 1)

    def bound(index: int) -> int:
        return max(index + n, low) if index < 0 else min(index, high)

    start, stop = (low, high) if stride > 0 else (high, low)
    start = start if masked(node, "begin", entry) else bound(begin)
    if masked(node, "shrink_axis", entry):
        return start
    if not masked(node, "end", entry):
        stop = bound(end + start if node.attrs.get("offset") else end)
    return Span(start, max(-((start - stop) // stride), 0), stride)


def strided_selection(
    node: Node, shape: Shape, begin: Sequence[int], end: Sequence[int], strides: Sequence[int]
) -> list[Span | int | None]:
    """What a STRIDED_SLICE takes of each axis: a span, or an index (the axis goes). None is a new axis."""
    entries = range(len(begin))
    ellipses = [e for e in entries if masked(node, "ellipsis", e)]
    require(len(ellipses) <= 1, "only one ellipsis is allowed")
    named = sum(e not in ellipses and not masked(node, "new_axis", e) for e in entries)
    require(named <= len(shape), f"it slices {named} axes of a tensor of rank {len(shape)}")
    sizes = iter(shape)
    selection: list[Span | int | None] = []
    for e in entries:
        if e in ellipses:
            selection += [Span(0, n) for n in itertools.islice(sizes, len(shape) - named)]
        elif masked(node, "new_axis", e):
            selection.append(None)
        else:
            n = next(sizes)
            taken = _axis_selection(node, e, n, begin[e], end[e], strides[e])
            require(isinstance(taken, Span) or 0 <= taken < n, f"index {begin[e]} is outside a size of {n}")
            selection.append(taken)
    return selection + [Span(0, n) for n in sizes]


def _bounds_decide_shape(node: Node, entry: int) -> bool:
    if any(masked(node, mask, entry) for mask in ("shrink_axis", "new_axis", "ellipsis")):
        return False
    return not (masked(node, "begin", entry) and masked(node, "end", entry))


def _infer_strided_slice(node: Node) -> list[Shape]:
    """Bounds known only at run time leave the shape static if each axis is indexed or whole: x[i, :]."""
    x = keeps_type(node)
    count = index_input(node, 1).size
    require(index_input(node, 2).size == count, "begin and end differ in length")
    strides = static_ints(node, 3, count)
    unknown = [tensor for tensor in (node.input(1), node.input(2)) if not tensor.is_constant]
    if unknown and any(_bounds_decide_shape(node, entry) for entry in range(count)):
        raise NeedsValue(*unknown)
    begin, end = (static_ints(node, i) if node.input(i).is_constant else (0,) * count for i in (1, 2))
    selection = strided_selection(node, x.shape, begin, end, strides)
    return [tuple(1 if taken is None else taken.length for taken in selection if not isinstance(taken, int))]


def _as_slice(taken: Span) -> slice:
    stop = taken.start + taken.length * taken.step
    return slice(taken.start, stop if stop >= 0 else None, taken.step) if taken.length else slice(0, 0)


def _parts(node: Node, position: int, count: int) -> None:
    require(0 < count <= _MAX_PARTS, f"it cannot make {count} parts")
    returns(node, *[common_type(ANY, node.input(position))] * count)


def _infer_split(node: Node) -> list[Shape]:
    x, count = node.input(1), node.attrs["num_splits"]
    _parts(node, 1, count)
    axis = normal_axis(static_int(node, 0), x.rank)
    require(x.shape[axis] % count == 0, f"a size of {x.shape[axis]} does not split into {count} equal parts")
    return [with_axis(x.shape, axis, x.shape[axis] // count)] * count


def _infer_split_v(node: Node) -> list[Shape]:
    x = node.input(0)
    _parts(node, 0, node.input(1).size)
    axis, given = normal_axis(static_int(node, 2), x.rank), static_ints(node, 1)
    total = x.shape[axis]
    sizes = with_axis(given, given.index(-1), total - sum(given) - 1) if -1 in given else given
    require(min(sizes) >= 0 and sum(sizes) == total, f"a size of {total} does not split into {given}")
    return [with_axis(x.shape, axis, n) for n in sizes]


def _infer_unpack(node: Node) -> list[Shape]:
    x = node.input(0)
    axis = normal_axis(node.attrs["axis"], x.rank)
    _parts(node, 0, x.shape[axis])
    return [with_axis(x.shape, axis)] * x.shape[axis]


def spans_taken(node: Node) -> list[list[Span]]:
    """For each output of a slice, a split or a reversal with constant parameters, what it takes of each axis."""
    shape = node.input(1 if node.op == "SPLIT" else 0).shape
    whole = [Span(0, n) for n in shape]
    if node.op == "SLICE":
        return [list(map(Span, static_ints(node, 1), node.output.shape))]
    if node.op == "STRIDED_SLICE":
        selection = strided_selection(node, shape, *(static_ints(node, position) for position in (1, 2, 3)))
        return [[taken if isinstance(taken, Span) else Span(taken, 1) for taken in selection if taken is not None]]
    if node.op == "REVERSE_V2":
        axes = {normal_axis(axis, len(shape)) for axis in static_ints(node, 1)}
        return [[Span(n - 1, n, -1) if axis in axes else whole[axis] for axis, n in enumerate(shape)]]
    named = node.attrs["axis"] if node.op == "UNPACK" else static_int(node, 0 if node.op == "SPLIT" else 2)
    axis = normal_axis(named, len(shape))
    lengths = [1 if node.op == "UNPACK" else output.shape[axis] for output in node.outputs]
    starts = itertools.accumulate(lengths, initial=0)
    return [[*whole[:axis], span, *whole[axis + 1 :]] for span in map(Span, starts, lengths)]


@op("REVERSE_V2", infer=_infer_reverse, inputs=2, moves_data=True)
@op("SLICE", infer=_infer_slice, inputs=3, moves_data=True)
@op("STRIDED_SLICE", infer=_infer_strided_slice, inputs=4, moves_data=True)
@op("SPLIT", infer=_infer_split, inputs=2, moves_data=True)
@op("SPLIT_V", infer=_infer_split_v, inputs=3, moves_data=True)
@op("UNPACK", infer=_infer_unpack, inputs=1, moves_data=True)
def _take(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    node = node.like(
        inputs=[tensor.like(data=array) for tensor, array in zip(node.present_inputs, arrays, strict=True)]
    )
    # A start or an axis that decides no shape is checked only now.
    shapes = OPS[node.op].infer(node)
    indices: list[Any] = [(*map(_as_slice, spans), ...) for spans in spans_taken(node)]
    return [arrays[node.op == "SPLIT"][index].reshape(shape) for index, shape in zip(indices, shapes, strict=True)]
