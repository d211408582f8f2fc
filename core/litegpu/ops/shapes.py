"""Operators that read shapes, or make a tensor from a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..graph import Node, Shape
from .operands import (
    ARITHMETIC,
    INTEGER,
    NUMBER,
    broadcast,
    common_type,
    ints,
    keeps_type,
    returns,
    static_int,
    static_shape,
)
from .registry import op, require, static


def _infer_shape(node: Node) -> list[Shape]:
    returns(node, INTEGER)
    return [(node.input(0).rank,) if node.op == "SHAPE" else ()]


@op("SHAPE", "RANK", infer=_infer_shape, inputs=1)
def _shape(node: Node, x: np.ndarray) -> np.ndarray:
    return np.array(x.shape if node.op == "SHAPE" else x.ndim, np.int64)


@op("ZEROS_LIKE", infer=lambda node: [keeps_type(node, ARITHMETIC).shape], inputs=1)
def _zeros_like(node: Node, x: np.ndarray) -> np.ndarray:
    return np.zeros(x.shape, x.dtype)


def _infer_fill(node: Node) -> list[Shape]:
    require(keeps_type(node, position=1).size == 1, "the value must be a single number")
    return [static_shape(node, 0)]


@op("FILL", infer=_infer_fill, inputs=2, moves_data=True)
def _fill(node: Node, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    return np.full(ints(shape), value.reshape(()))


def _range_length(*bounds: Any) -> int:
    start, limit, delta = (bound.item() if isinstance(bound, np.ndarray) else bound for bound in bounds)
    problem = f"steps of {delta} do not lead from {start} to {limit}"
    require((delta > 0 and start <= limit) or (delta < 0 and start >= limit), problem)
    if isinstance(delta, int):
        return -((start - limit) // delta)
    # In the tensors' own precision, which decides whether the limit is reached.
    with np.errstate(all="ignore"):
        steps = ((bounds[1] - bounds[0]) / bounds[2]).item()
    require(math.isfinite(steps), problem)
    return math.ceil(steps)


def _infer_range(node: Node) -> list[Shape]:
    returns(node, common_type(NUMBER, *node.inputs))
    require(all(tensor.size == 1 for tensor in node.present_inputs), "each input must be a single number")
    read = static_int if node.output.dtype.kind in INTEGER else static
    return [(_range_length(*(read(node, position) for position in range(3))),)]


@op("RANGE", infer=_infer_range, inputs=3)
def _range(node: Node, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
    # A running sum, which rounds as LiteRT's does.
    steps = np.full(_range_length(start, limit, delta), delta.reshape(()))
    steps[:1] = start.reshape(())
    return np.cumsum(steps, dtype=steps.dtype)


def _infer_broadcast_args(node: Node) -> list[Shape]:
    returns(node, common_type(INTEGER, *node.inputs))
    require(node.input(0).rank == node.input(1).rank == 1, "the inputs must be vectors")
    return [(max(node.input(0).size, node.input(1).size),)]


@op("BROADCAST_ARGS", infer=_infer_broadcast_args, inputs=2)
def _broadcast_args(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array(broadcast(ints(a), ints(b)), a.dtype)
