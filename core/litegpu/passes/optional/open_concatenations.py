"""Takes what follows a concatenation to its parts, whose producers can then do it as they write.

CONCATENATION(a, b) -> MUL(constant)           becomes      CONCATENATION(a -> MUL, b -> MUL)
CONCATENATION(CONCATENATION(a, b), c)          becomes      CONCATENATION(a, b, c)
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from ..families import ELEMENTWISE
from ..folding import folded
from .rewriting import Replacement, Sweep, fresh, rewrite

# Keeps the work, and the graph, linear in the graph's size.
_MOST_PARTS = 16


def open_concatenations(graph: Graph) -> Graph:
    return rewrite(graph, _open, "CONCATENATION")


def _open(sweep: Sweep, node: Node) -> Replacement:
    if node.output.dtype != np.float32:
        return None
    if node.op == "CONCATENATION":
        return _flatten(sweep, node)
    variable = [tensor for tensor in node.present_inputs if not tensor.is_constant]
    if node.op not in ELEMENTWISE or len(variable) != 1:
        return None
    join = sweep.private_producer(variable[0], "CONCATENATION")
    if join is None or (join.output.shape, join.output.dtype) != (node.output.shape, node.output.dtype):
        return None
    return _distribute(node, join) if len(join.inputs) <= _MOST_PARTS else None


def _axis(join: Node) -> int:
    return int(join.attrs["axis"] % join.output.rank)


def _flatten(sweep: Sweep, node: Node) -> Replacement:
    parts: list[Tensor | None] = []
    for tensor in node.present_inputs:
        inner = sweep.private_producer(tensor, "CONCATENATION")
        fits = inner and _axis(inner) == _axis(node) and len(inner.inputs) <= _MOST_PARTS
        parts += inner.inputs if inner and fits else [tensor]
    return None if parts == node.inputs else [node.like(inputs=parts)]


def _distribute(node: Node, join: Node) -> list[Node]:
    axis, start = _axis(join), 0
    nodes: list[Node] = []
    results: list[Tensor | None] = []
    for part in (tensor for tensor in join.present_inputs if tensor.size):
        span = slice(start, start + part.shape[axis])
        inputs = [part if t is join.output else _share(t, axis - part.rank, span) for t in node.present_inputs]
        piece = node.like(inputs=list(inputs), outputs=[fresh(node.output, part.shape)])
        if part.is_constant:
            results.append(constant(folded(piece, [tensor.value for tensor in inputs])[0]))
        else:
            nodes.append(piece)
            results.append(piece.output)
        start = span.stop
    return [*nodes, join.like(inputs=results, outputs=node.outputs)]


def _share(operand: Tensor, axis_from_end: int, span: slice) -> Tensor:
    """What one part meets of a constant that is broadcast to the whole."""
    axis = operand.rank + axis_from_end
    if operand.value is None or axis < 0 or operand.shape[axis] == 1:
        return operand
    return constant(operand.value.part(axis, span.start, span.stop - span.start), name=operand.name)
