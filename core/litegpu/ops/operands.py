"""Checks on a node's operands that many families share."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph import Node, Shape, Tensor
from ..graph.sizes import is_one, varies
from ..graph.values import listed_sizes
from .registry import InvalidNode, require, static

# Sets of NumPy's type kinds.
FLOAT = "f"
INTEGER = "iu"
NUMBER = "fiu"
BOOL = "b"
STRING = "O"
# Those that have a zero.
ARITHMETIC = "fiubc"
ANY = ARITHMETIC + STRING


def _has_kind(tensor: Tensor, kinds: str) -> bool:
    # A graph that is still being built has quantised tensors where a lowered one has floats.
    return tensor.dtype.kind in kinds or (tensor.quant is not None and FLOAT in kinds)


def common_type(kinds: str, *tensors: Tensor | None) -> np.dtype:
    """The one type of all `tensors`, which must be of one of `kinds`."""
    present = [tensor for tensor in tensors if tensor is not None]
    require(len(present) == len(tensors), "an input is missing")
    names = list(dict.fromkeys(tensor.dtype.name for tensor in present))
    require(len(names) == 1, f"the inputs must have one type, not {' and '.join(names)}")
    require(_has_kind(present[0], kinds), f"an input cannot have type {names[0]}")
    return present[0].dtype


def returns(node: Node, *types: np.dtype | str) -> None:
    """Checks the outputs against `types`, each a dtype or a set of kinds."""
    require(len(node.outputs) == len(types), f"it has {len(node.outputs)} outputs, not {len(types)}")
    for tensor, wanted in zip(node.outputs, types, strict=True):
        fits = _has_kind(tensor, wanted) if isinstance(wanted, str) else tensor.dtype == wanted
        require(fits, f"output {tensor.name!r} cannot have type {tensor.dtype.name}")


def keeps_type(node: Node, kinds: str = ANY, position: int = 0) -> Tensor:
    """The input at `position`, checked to have the type of the only output."""
    returns(node, common_type(kinds, node.input(position)))
    return node.input(position)


def index_input(node: Node, position: int) -> Tensor:
    tensor = node.input(position)
    require(tensor.dtype.kind in INTEGER, f"input {position} must hold integers, not {tensor.dtype.name}")
    return tensor


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A model's strings are bytes, but a caller's may be text."""
    if array.dtype != object:
        return array
    return np.array([each.encode() if isinstance(each, str) else each for each in array.flat], object).reshape(
        array.shape
    )


def ints(values: np.ndarray) -> tuple[int, ...]:
    """Python integers, whose arithmetic cannot overflow."""
    return tuple(values.reshape(-1).tolist())


def static_ints(node: Node, position: int, count: int | None = None) -> tuple[int, ...]:
    """The integers of an input that decides a shape."""
    size = index_input(node, position).size
    require(count in (None, size), f"input {position} must hold {count} values, not {size}")
    value = node.input(position).value
    return listed_sizes(value) or ints(static(node, position))


def static_int(node: Node, position: int) -> int:
    return static_ints(node, position, 1)[0]


def static_shape(node: Node, position: int, count: int | None = None) -> Shape:
    sizes = static_ints(node, position, count)
    require(all(n >= 0 for n in sizes), f"sizes cannot be negative: {sizes}")
    return sizes


def normal_axis(axis: Any, rank: int) -> int:
    """`axis`, a number or an array of one, counted from the front."""
    number = int(np.asarray(axis).item())
    require(-rank <= number < rank, f"axis {number} is out of range for rank {rank}")
    return number % rank


def broadcast(*shapes: Shape) -> Shape:
    rank = max(len(shape) for shape in shapes)
    aligned = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    result = []
    for sizes in zip(*aligned, strict=True):
        # A run-time size comes first, so that the result is one too.
        given = sorted((size for size in sizes if not is_one(size)), key=lambda size: not varies(size))
        stretched = given if all(size == given[0] for size in given) else [size for size in given if size != 1]
        if any(size != stretched[0] for size in stretched):
            raise InvalidNode(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(stretched[0] if stretched else 1)
    return tuple(result)


def with_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """Indexes one axis. The Ellipsis keeps a 0-d result a view."""
    return (*[slice(None)] * axis, index, ...)
