"""Follows run-time sizes through the operators with which a model works out shapes.

x[n, 6] -> PACK(SHAPE(x)[0] * 2, 3)      becomes the constant      [n * 2, 3]
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from ..graph import Constant, Node, Tensor
from ..graph.sizes import larger, smaller, varies
from ..graph.values import listed, listed_sizes
from ..ops.operands import broadcast, ints
from .families import RESHAPES
from .inference import compute

_BINARY: dict[str, Callable[[int, int], int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod,
    "MAXIMUM": larger,
    "MINIMUM": smaller,
}
# Each moves the elements of its first input, or of all.
_FIRST_MOVED = RESHAPES | {"SLICE", "STRIDED_SLICE", "GATHER", "TRANSPOSE", "UNPACK", "SPLIT_V", "REVERSE_V2", "CAST"}
_ALL_MOVED = {"PACK", "CONCATENATION"}
_MOST_ELEMENTS = 64


def fold_sizes(node: Node) -> list[Constant] | None:
    """The node's results, if it takes run-time sizes and is such an operator. It has been found to fold."""
    if node.op in ("SHAPE", "RANK"):
        shape = node.input(0).shape
        return _constants(node, [list(shape) if node.op == "SHAPE" else [len(shape)]]) if varies(*shape) else None
    tensors = node.present_inputs + node.outputs
    if not any(listed_sizes(tensor.value) for tensor in node.present_inputs) or not all(map(_is_plain, tensors)):
        return None
    operands = [list(listed_sizes(t.value) or ints(t.known.array())) if t.size else [] for t in node.present_inputs]
    if node.op in _FIRST_MOVED or node.op in _ALL_MOVED:
        return _constants(node, _moved(node, operands if node.op in _ALL_MOVED else operands[:1]))
    if node.op in _BINARY:
        places = [np.broadcast_to(_places(t, 0), node.output.shape).flat for t in node.present_inputs]
        pairs = [(operands[0][i], operands[1][j]) for i, j in zip(*places, strict=True)]
        divides_by_zero = node.op.startswith("FLOOR") and not all(b for _, b in pairs)
        return None if divides_by_zero else _constants(node, [[_BINARY[node.op](*pair) for pair in pairs]])
    if node.op in ("REDUCE_PROD", "SUM") and node.output.size == 1:
        return _constants(node, [[(sum if node.op == "SUM" else math.prod)(operands[0])]])
    if node.op == "UNSORTED_SEGMENT_PROD" and node.input(0).rank == node.input(1).rank == 1:
        # TensorFlow's converter joins an einsum's axes with it.
        pairs = list(zip(*operands[:2], strict=True))
        if all(segment < node.output.size for _, segment in pairs):
            return _constants(node, [[math.prod(n for n, at in pairs if at == k) for k in range(node.output.size)]])
    if node.op == "NEG":
        return _constants(node, [[-n for n in operands[0]]])
    if node.op == "BROADCAST_ARGS":
        return _constants(node, [list(broadcast(*map(tuple, operands)))])
    return None


def _is_plain(tensor: Tensor) -> bool:
    small = not varies(*tensor.shape) and tensor.size <= _MOST_ELEMENTS
    return small and tensor.dtype in (np.int32, np.int64) and tensor.quant is None


def _places(tensor: Tensor, first: int) -> np.ndarray:
    return np.arange(first, first + tensor.size, dtype=tensor.dtype).reshape(tensor.shape)


def _moved(node: Node, operands: list[list[int]]) -> list[list[int]]:
    """The operator is run on the elements' places."""
    elements: list[int] = []
    arrays: list[np.ndarray | None] = []
    for tensor, operand in zip(node.present_inputs, operands, strict=False):
        arrays.append(_places(tensor, len(elements)))
        elements += operand
    arrays += [tensor.data if tensor else None for tensor in node.inputs[len(arrays) :]]
    return [[elements[place] for place in result.flat] for result in compute(node, arrays)]


def _constants(node: Node, results: list[list[int]]) -> list[Constant] | None:
    made = []
    for tensor, sizes in zip(node.outputs, results, strict=True):
        # What would wrap around is left to the operator itself.
        if not all(np.iinfo(tensor.dtype).min <= size <= np.iinfo(tensor.dtype).max for size in sizes):
            return None
        constant = Constant(listed, tensor.shape, tensor.dtype, tensor.shape, tensor.dtype, *sizes)
        made.append(constant if varies(*sizes) else Constant.of(constant.array()))
    return made
