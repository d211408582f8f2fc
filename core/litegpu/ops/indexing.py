"""Operators that read or write at positions held in a tensor."""

from __future__ import annotations

import numpy as np

from ..errors import InputError
from ..graph import Node, Shape
from .operands import (
    ANY,
    ARITHMETIC,
    BOOL,
    INTEGER,
    NUMBER,
    common_type,
    index_input,
    ints,
    keeps_type,
    normal_axis,
    returns,
    static_int,
    static_shape,
    with_axis,
)
from .reduce import COMBINE, neutral
from .registry import op, require, static


def checked(node: Node, indices: np.ndarray, limits: int | Shape) -> np.ndarray:
    """`indices`, each known to be below its limit. As in LiteRT, none counts from the end."""
    bounds = np.broadcast_to(np.asarray(limits, np.int64), indices.shape)
    outside = (indices < 0) | (indices >= bounds)
    if outside.any():
        index, bound = indices[outside][0], bounds[outside][0]
        raise InputError(f"{node.op}: index {index} is outside 0 to {bound - 1}; check the model's inputs")
    return indices.astype(np.intp, copy=False)


def gather_axes(node: Node) -> tuple[int, int]:
    """A GATHER's axis and its number of batch axes, neither negative."""
    rank = node.input(1).rank
    axis, batch = normal_axis(node.attrs["axis"], node.input(0).rank), node.attrs.get("batch_dims", 0)
    batch += rank if batch < 0 else 0
    require(0 <= batch <= min(axis, rank), f"{batch} batch axes do not fit axis {axis} and the indices")
    return axis, batch


def _infer_gather(node: Node) -> list[Shape]:
    x, indices = keeps_type(node), index_input(node, 1)
    axis, batch = gather_axes(node)
    require(x.shape[:batch] == indices.shape[:batch], "the input and the indices differ in their batch axes")
    return [with_axis(x.shape, axis, *indices.shape[batch:])]


@op("GATHER", infer=_infer_gather, inputs=2, moves_data=True)
def _gather(node: Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    axis, batch = gather_axes(node)
    indices = checked(node, indices, x.shape[axis])
    result = np.empty(with_axis(x.shape, axis, *indices.shape[batch:]), x.dtype)
    for item in np.ndindex(x.shape[:batch]):
        result[item] = x[item].take(indices[item], axis - batch)
    return result


def _infer_embedding_lookup(node: Node) -> list[Shape]:
    ids, table = index_input(node, 0), keeps_type(node, position=1)
    require(ids.rank == 1 and table.rank >= 2, "it needs a vector of ids and a table of rank 2 or more")
    return [with_axis(table.shape, 0, ids.size)]


@op("EMBEDDING_LOOKUP", infer=_infer_embedding_lookup, inputs=2, moves_data=True)
def _embedding_lookup(node: Node, ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    return table[checked(node, ids, len(table))]


def _addressed(indices: Shape, shape: Shape) -> Shape:
    """The shape of what `indices`, whose last axis holds coordinates, address in a tensor of `shape`."""
    require(indices and indices[-1] <= len(shape), f"indices of shape {indices} cannot address shape {shape}")
    return indices[:-1] + shape[indices[-1] :]


def _coordinates(node: Node, indices: np.ndarray, shape: Shape) -> tuple[np.ndarray, ...]:
    """Indexes `array[None]`. The extra axis keeps the indices' shape when they hold no coordinate."""
    indices = checked(node, indices, shape[: indices.shape[-1]])
    return (np.zeros(indices.shape[:-1], np.intp), *np.moveaxis(indices, -1, 0))


def _infer_gather_nd(node: Node) -> list[Shape]:
    return [_addressed(index_input(node, 1).shape, keeps_type(node).shape)]


@op("GATHER_ND", infer=_infer_gather_nd, inputs=2, moves_data=True)
def _gather_nd(node: Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return x[None][_coordinates(node, indices, x.shape)]


def _infer_scatter_nd(node: Node) -> list[Shape]:
    updates, shape = keeps_type(node, NUMBER + BOOL, 1), static_shape(node, 2)
    wanted = _addressed(index_input(node, 0).shape, shape)
    require(updates.shape == wanted, f"the updates must have shape {wanted}, not {updates.shape}")
    return [shape]


@op("SCATTER_ND", infer=_infer_scatter_nd, inputs=3)
def _scatter_nd(node: Node, indices: np.ndarray, updates: np.ndarray, shape: np.ndarray) -> np.ndarray:
    result = np.zeros(ints(shape), updates.dtype)
    np.add.at(result[None], _coordinates(node, indices, result.shape), updates)
    return result


def _infer_sparse_to_dense(node: Node) -> list[Shape]:
    indices, values, default = index_input(node, 0), node.input(2), node.input(3)
    returns(node, common_type(ANY, values, default))
    require(indices.rank <= 2 and default.size == 1, "it needs indices of rank 0 to 2 and one default value")
    count, rank = (*indices.shape, 1, 1)[:2]
    require(rank > 0 and values.shape in ((), (count,)), f"it needs one value, or one for each of {count}")
    return [static_shape(node, 1, rank)]


@op("SPARSE_TO_DENSE", infer=_infer_sparse_to_dense, inputs=4, moves_data=True)
def _sparse_to_dense(
    node: Node, indices: np.ndarray, shape: np.ndarray, values: np.ndarray, default: np.ndarray
) -> np.ndarray:
    result = np.full(ints(shape), default.reshape(()))
    result[None][_coordinates(node, indices.reshape(-1, result.ndim), result.shape)] = values
    return result


def one_hot_axis(node: Node) -> int:
    return normal_axis(node.attrs["axis"], node.input(0).rank + 1)


def _infer_one_hot(node: Node) -> list[Shape]:
    shape, on, off = index_input(node, 0).shape, node.input(2), node.input(3)
    returns(node, common_type(ANY, on, off))
    require(on.size == off.size == 1, "the on and off values must be single numbers")
    axis = one_hot_axis(node)
    return [shape[:axis] + static_shape(node, 1, 1) + shape[axis:]]


@op("ONE_HOT", infer=_infer_one_hot, inputs=4, moves_data=True)
def _one_hot(node: Node, indices: np.ndarray, depth: np.ndarray, on: np.ndarray, off: np.ndarray) -> np.ndarray:
    hits = np.moveaxis(indices[..., None] == np.arange(depth.item()), -1, one_hot_axis(node))
    return np.where(hits, on.reshape(()), off.reshape(()))


def _infer_update_slice(node: Node) -> list[Shape]:
    x, update = node.input(0), node.input(1)
    returns(node, common_type(ANY, x, update))
    require(index_input(node, 2).size == x.rank, f"the start must hold {x.rank} values")
    fits = update.rank == x.rank and all(u <= n for u, n in zip(update.shape, x.shape, strict=True))
    require(fits, f"an update of shape {update.shape} does not fit in {x.shape}")
    return [x.shape]


@op("DYNAMIC_UPDATE_SLICE", infer=_infer_update_slice, inputs=3, moves_data=True)
def _update_slice(node: Node, x: np.ndarray, update: np.ndarray, start: np.ndarray) -> np.ndarray:
    # An update that would stick out is moved inside.
    corner = np.clip(ints(start), 0, np.subtract(x.shape, update.shape))
    result = x.copy()
    result[tuple(slice(c, c + n) for c, n in zip(corner, update.shape, strict=True))] = update
    return result


def sequence_axes(node: Node) -> tuple[int, int]:
    """The batch axis and the sequence axis of a REVERSE_SEQUENCE."""
    rank = node.input(0).rank
    batch, sequence = normal_axis(node.attrs["batch_dim"], rank), normal_axis(node.attrs["seq_dim"], rank)
    require(batch != sequence, "the batch and sequence axes must differ")
    return batch, sequence


def _infer_reverse_sequence(node: Node) -> list[Shape]:
    x, (batch, _) = keeps_type(node), sequence_axes(node)
    require(index_input(node, 1).shape == (x.shape[batch],), f"it needs {x.shape[batch]} lengths")
    return [x.shape]


@op("REVERSE_SEQUENCE", infer=_infer_reverse_sequence, inputs=2, moves_data=True)
def _reverse_sequence(node: Node, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    axes = sequence_axes(node)
    x = np.moveaxis(x, axes, (0, 1))
    ends, steps = checked(node, lengths, x.shape[1] + 1)[:, None], np.arange(x.shape[1])
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    return np.moveaxis(x[np.arange(len(x))[:, None], sources], (0, 1), axes)


def _infer_matrix_diag(node: Node) -> list[Shape]:
    x = keeps_type(node, ARITHMETIC)
    require(x.rank > 0, "the input cannot be a scalar")
    return [(*x.shape, x.shape[-1])]


def _infer_matrix_set_diag(node: Node) -> list[Shape]:
    x, diagonal = node.input(0), node.input(1)
    returns(node, common_type(ANY, x, diagonal))
    require(x.rank >= 2, "the input must have rank 2 or more")
    wanted = (*x.shape[:-2], min(x.shape[-2:]))
    require(diagonal.shape == wanted, f"the diagonal must have shape {wanted}, not {diagonal.shape}")
    return [x.shape]


@op("MATRIX_DIAG", infer=_infer_matrix_diag, inputs=1, moves_data=True)
@op("MATRIX_SET_DIAG", infer=_infer_matrix_set_diag, inputs=2, moves_data=True)
def _set_diagonal(node: Node, *arrays: np.ndarray) -> np.ndarray:
    *x, diagonal = arrays
    result, steps = x[0].copy() if x else np.zeros(node.output.shape, diagonal.dtype), np.arange(diagonal.shape[-1])
    result[..., steps, steps] = diagonal
    return result


def _segment_shape(node: Node, count: int) -> Shape:
    x, ids = keeps_type(node, NUMBER), index_input(node, 1)
    require(x.shape[: ids.rank] == ids.shape, f"ids of shape {ids.shape} do not fit shape {x.shape}")
    return (count, *x.shape[ids.rank :])


def _infer_segment_sum(node: Node) -> list[Shape]:
    require(index_input(node, 1).rank == 1, "the ids must be a vector")
    ids = static(node, 1)
    require(ids.min(initial=0) == 0 and (ids[1:] >= ids[:-1]).all(), "the ids must be sorted and not negative")
    return [_segment_shape(node, int(ids[-1]) + 1 if ids.size else 0)]


@op("SEGMENT_SUM", infer=_infer_segment_sum, inputs=2)
@op(
    *(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")),
    infer=lambda node: [_segment_shape(node, *static_shape(node, 2, 1))],
    inputs=3,
)
def _segments(node: Node, x: np.ndarray, ids: np.ndarray, *count: np.ndarray) -> np.ndarray:
    how = node.op.rpartition("_")[2]
    result = np.full(node.output.shape, neutral(how, x.dtype))
    # A negative id drops its values.
    kept = ids >= 0
    COMBINE[how].at(result, checked(node, ids[kept], len(result)), x[kept])
    return result


def _infer_where(node: Node) -> list[Shape]:
    common_type(ARITHMETIC, node.input(0))
    returns(node, INTEGER)
    return [(int(np.count_nonzero(static(node, 0))), node.input(0).rank)]


def _infer_find_true(node: Node) -> list[Shape]:
    returns(node, INTEGER)
    return [(static_int(node, 1), node.input(0).rank)]


@op("WHERE", infer=_infer_where, inputs=1)
@op("FIND_TRUE", infer=_infer_find_true, inputs=2)
def _where(node: Node, flags: np.ndarray, *count: np.ndarray) -> np.ndarray:
    """FIND_TRUE is a WHERE that is told how many of its flags are true. No file holds it."""
    return np.argwhere(flags)


def _infer_unique(node: Node) -> list[Shape]:
    x = node.input(0)
    returns(node, common_type(NUMBER, x), INTEGER)
    require(x.rank == 1, "the input must be a vector")
    return [np.unique(static(node, 0)).shape, x.shape]


@op("UNIQUE", infer=_infer_unique, inputs=1, moves_data=True)
def _unique(node: Node, x: np.ndarray) -> list[np.ndarray]:
    _, firsts, inverse = np.unique(x, return_index=True, return_inverse=True)
    # From sorted order to the order of first appearance.
    order = np.argsort(firsts)
    return [x[firsts[order]], np.argsort(order)[inverse]]


def _infer_bucketize(node: Node) -> list[Shape]:
    common_type(NUMBER, node.input(0))
    returns(node, INTEGER)
    boundaries = list(node.attrs.get("boundaries") or ())
    require(boundaries == sorted(boundaries), "the boundaries must be sorted")
    return [node.input(0).shape]


@op("BUCKETIZE", infer=_infer_bucketize, inputs=1)
def _bucketize(node: Node, x: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.array(node.attrs.get("boundaries") or (), np.float32), x, side="right")
