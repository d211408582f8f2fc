"""Operators that combine the elements along axes: reductions, scans, rankings and normalisations."""

from __future__ import annotations

import math

import numpy as np

from ..graph import Node, Shape
from .operands import (
    BOOL,
    FLOAT,
    INTEGER,
    NUMBER,
    along,
    common_type,
    index_input,
    keeps_type,
    normal_axis,
    returns,
    static_int,
    static_ints,
    with_axis,
)
from .registry import op, require

L2_EPSILON = 1e-6
COMBINE: dict[str, np.ufunc] = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
COMBINE |= {"ANY": np.logical_or, "ALL": np.logical_and}


def neutral(how: str, dtype: np.dtype) -> np.generic:
    """What combining no values gives."""
    if how not in ("MAX", "MIN"):
        return dtype.type(COMBINE[how].identity)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return dtype.type(limits.min if how == "MAX" else limits.max)


def reduced_axes(node: Node) -> Shape:
    """The axes of a SUM, a MEAN or a REDUCE_*: ascending, and each once. LiteRT ignores those of a scalar."""
    axes, rank = static_ints(node, 1), node.input(0).rank
    return tuple(sorted({normal_axis(axis, rank) for axis in axes})) if rank else ()


def _infer_reduction(node: Node) -> list[Shape]:
    x = keeps_type(node, BOOL if node.op in ("REDUCE_ANY", "REDUCE_ALL") else NUMBER)
    axes = reduced_axes(node)
    if node.attrs.get("keep_dims"):
        return [tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))]
    return [tuple(n for axis, n in enumerate(x.shape) if axis not in axes)]


@op("SUM", "MEAN", infer=_infer_reduction, inputs=2)
def _sum(node: Node, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
    # NumPy sums pairwise only along the last axis, so float32 would drift.
    total = x.sum(reduced_axes(node), np.float64 if x.dtype.kind == "f" else np.int64).reshape(node.output.shape)
    if node.op == "SUM":
        return total
    count = math.prod(x.shape[axis] for axis in reduced_axes(node))
    return total / count if x.dtype.kind == "f" else np.sign(total) * (np.abs(total) // count)


@op("REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL", infer=_infer_reduction, inputs=2)
@op("REDUCE_MAX", "REDUCE_MIN", infer=_infer_reduction, inputs=2, moves_data=True)
def _reduce(node: Node, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
    how = node.op.removeprefix("REDUCE_")
    if not x.size:
        return np.full(node.output.shape, neutral(how, x.dtype))
    return COMBINE[how].reduce(x, reduced_axes(node)).reshape(node.output.shape)


def single_axis(node: Node) -> int:
    """The axis of an ARG_MAX, an ARG_MIN or a CUMSUM."""
    return normal_axis(static_int(node, 1), node.input(0).rank)


def _infer_arg(node: Node) -> list[Shape]:
    x = node.input(0)
    common_type(NUMBER + BOOL, x)
    returns(node, INTEGER)
    axis = single_axis(node)
    require(x.shape[axis] > 0, "the axis is empty")
    return [with_axis(x.shape, axis)]


@op("ARG_MAX", "ARG_MIN", infer=_infer_arg, inputs=2)
def _arg(node: Node, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """As in LiteRT, any number beats a NaN."""
    extreme, along = np.fmax if node.op == "ARG_MAX" else np.fmin, normal_axis(axis, x.ndim)
    return np.argmax(x == extreme.reduce(x, along, keepdims=True), along)


def _infer_cumsum(node: Node) -> list[Shape]:
    require(index_input(node, 1).size == 1, "the axis must be a single number")
    if node.input(1).is_constant:
        single_axis(node)
    return [keeps_type(node, NUMBER).shape]


@op("CUMSUM", infer=_infer_cumsum, inputs=2)
def _cumsum(node: Node, x: np.ndarray, position: np.ndarray) -> np.ndarray:
    axis = normal_axis(position, x.ndim)
    direction = along(axis, slice(None, None, -1 if node.attrs.get("reverse") else 1))
    sums = np.cumsum(x[direction], axis, x.dtype)
    if node.attrs.get("exclusive"):
        sums = np.roll(sums, 1, axis)
        sums[along(axis, slice(1))] = 0
    return sums[direction]


def _infer_top_k(node: Node) -> list[Shape]:
    x = node.input(0)
    returns(node, common_type(NUMBER, x), INTEGER)
    k = static_int(node, 1)
    require(x.rank > 0 and 0 <= k <= x.shape[-1], f"cannot take the top {k} of shape {x.shape}")
    return [(*x.shape[:-1], k)] * 2


@op("TOPK_V2", infer=_infer_top_k, inputs=2, moves_data=True)
def _top_k(node: Node, x: np.ndarray, k: np.ndarray) -> list[np.ndarray]:
    # Among equals the lower index wins. Unlike negation, ~ cannot overflow.
    order = np.argsort(-x if x.dtype.kind == "f" else ~x, kind="stable")[..., : k.item()]
    return [np.take_along_axis(x, order, -1), order]


def _infer_rows(node: Node) -> list[Shape]:
    x = node.input(0)
    common_type(FLOAT, x)
    # A softmax may turn 8 bits into 16.
    returns(node, FLOAT)
    require(x.rank > 0, "the input cannot be a scalar")
    return [x.shape]


@op("SOFTMAX", "LOG_SOFTMAX", infer=_infer_rows, inputs=1)
def _softmax(node: Node, x: np.ndarray) -> np.ndarray:
    x = (x - x.max(-1, keepdims=True, initial=-np.inf)) * np.float32(node.attrs.get("beta", 1))
    total = np.exp(x).sum(-1, keepdims=True)
    return np.exp(x) / total if node.op == "SOFTMAX" else x - np.log(total)


@op("L2_NORMALIZATION", infer=_infer_rows, inputs=1)
def _l2_normalization(node: Node, x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.sqrt(np.square(x).sum(-1, keepdims=True)), L2_EPSILON)


def _infer_local_response(node: Node) -> list[Shape]:
    require(node.attrs["radius"] >= 0, "the radius cannot be negative")
    return _infer_rows(node)


@op("LOCAL_RESPONSE_NORMALIZATION", infer=_infer_local_response, inputs=1)
def _local_response(node: Node, x: np.ndarray) -> np.ndarray:
    attrs = node.attrs
    squares = np.square(x)
    energy = squares.copy()
    for distance in range(1, min(attrs["radius"] + 1, x.shape[-1])):
        energy[..., distance:] += squares[..., :-distance]
        energy[..., :-distance] += squares[..., distance:]
    return x * (attrs["bias"] + attrs["alpha"] * energy) ** -attrs["beta"]
