"""Refuses operators whose operands make no sense at any shape. Changes nothing.

The reader has checked what needs no knowledge of operators: order, constants' sizes, scales and nesting.
"""

from __future__ import annotations

from ...graph import Graph, Node
from ...ops import OPS
from ...ops.control import check_call
from ...ops.registry import require
from ..inference import blame
from .check_support import reachable


def check_graph(graph: Graph) -> None:
    for part in reachable(graph):
        for node in part.nodes:
            with blame(node):
                _check_node(node)


def _check_node(node: Node) -> None:
    definition = OPS[node.op]
    fewest, most = definition.inputs
    count = len(node.inputs)
    require(count >= fewest, f"it needs at least {fewest} inputs, not {count}")
    require(most is None or count <= most, f"it takes at most {most} inputs, not {count}")
    require(None not in node.inputs[:fewest], f"none of its first {fewest} inputs may be omitted")
    require(node.outputs or definition.has_effects, "it has no output")
    check_call(node)
    for tensor in node.present_inputs:
        data = tensor.value
        fits = data is None or (data.shape, data.dtype) == (tensor.shape, tensor.dtype)
        require(fits, f"the data of {tensor.name!r} does not fit its shape and type")
