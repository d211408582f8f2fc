"""Turns the converters' forms of "change some rows of x" into one node, which touches only those rows.

With S(u) for SCATTER_ND(indices, u), each of these becomes UPDATE_ROWS(x, indices, u):

    x + S(u)      x - S(u)      (1 - S(1)) * x + S(u)      SELECT(S(true), S(u), x)
"""

from __future__ import annotations

import math

import numpy as np

from ...graph import Graph, Node, Tensor
from .rewriting import Replacement, Sweep, rewrite

# Each value of an update is compared with every index.
_MOST_INDICES, _MOST_COMPARISONS = 8192, 2**28


def fuse_scatters(graph: Graph) -> Graph:
    return rewrite(graph, _fuse, "SCATTER_ND")


def _fuse(sweep: Sweep, node: Node) -> Replacement:
    inputs, output = node.present_inputs, node.output
    if output.dtype not in (np.float32, np.int32) or any(each.shape != output.shape or each.quant for each in inputs):
        return None
    if node.op in ("SELECT", "SELECT_V2"):
        scatter = _few_rows(sweep, inputs[1])
        return _update(node, inputs[2], scatter, "SELECT") if scatter and _marks(sweep, inputs[0], scatter) else None
    for x, scattered in {"ADD": (inputs, inputs[::-1]), "SUB": (inputs,)}.get(node.op, ()):
        # A constant gains nothing, and may be the 1 of a form that is yet to come.
        if not x.is_constant and (scatter := _few_rows(sweep, scattered)):
            cleared = _cleared(sweep, x, scatter) if node.op == "ADD" else None
            return _update(node, cleared or x, scatter, "BLEND" if cleared else node.op)
    return None


def _update(node: Node, x: Tensor, scatter: Node, how: str) -> list[Node]:
    return [Node("UPDATE_ROWS", [x, *scatter.inputs[:2]], node.outputs, {"how": how})]


def _few_rows(sweep: Sweep, tensor: Tensor) -> Node | None:
    if not (scatter := sweep.private_producer(tensor, "SCATTER_ND")):
        return None
    count, size = math.prod(scatter.input(0).shape[:-1]), scatter.input(1).size
    return (
        scatter
        if 0 < 2 * size <= tensor.size and count <= _MOST_INDICES and count * size <= _MOST_COMPARISONS
        else None
    )


def _is_ones(tensor: Tensor) -> bool:
    return tensor.is_constant and bool(np.all(tensor.data == 1))


def _marks(sweep: Sweep, tensor: Tensor, scatter: Node) -> bool:
    """Whether it counts, for each element, the updates that `scatter` has for it."""
    cast = sweep.producer(tensor, "CAST") if tensor.dtype == bool else None
    # A count in bytes could come round to zero.
    counts = sweep.producer(cast.input(0) if cast and cast.input(0).dtype.itemsize > 1 else tensor, "SCATTER_ND")
    same = counts and counts.input(0) is scatter.input(0) and counts.output.shape == scatter.output.shape
    return bool(counts and same and _is_ones(counts.input(1)))


def _cleared(sweep: Sweep, tensor: Tensor, scatter: Node) -> Tensor | None:
    """The x of (1 - S(1)) * x."""
    product = sweep.private_producer(tensor, "MUL")
    for kept, x in (product.present_inputs, product.present_inputs[::-1]) if product else ():
        rest = sweep.producer(kept, "SUB")
        if rest and x.shape == tensor.shape and _is_ones(rest.input(0)) and _marks(sweep, rest.input(1), scatter):
            return x
    return None
