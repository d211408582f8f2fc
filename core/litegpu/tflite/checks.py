"""Checks that a file's graphs can run as they are ordered."""

from __future__ import annotations

import numpy as np

from ..graph import Graph, Node
from . import limits
from .flatbuffer import damaged


def _describe(node: Node) -> str:
    subgraph, position, op = node.origins[0]
    return f"operator {position} ({op}) of subgraph {subgraph}"


def sets_first_state(node: Node) -> bool:
    """With float16 weights, the converter dequantises an LSTM's state too. LiteRT does so only in the first call."""
    halves = [tensor is not None and tensor.is_constant and tensor.dtype == np.float16 for tensor in node.inputs]
    return node.op == "DEQUANTIZE" and halves == [True] and [t.is_variable for t in node.outputs] == [True]


def check_dataflow(graph: Graph) -> None:
    """Each tensor is defined once, before it is read. That also rules out cycles."""
    if len(set(graph.inputs)) != len(graph.inputs):
        raise damaged("a tensor is listed twice among a subgraph's inputs")
    produced = graph.producers()
    defined = set(graph.inputs)
    for tensor in graph.tensors:
        if tensor in defined:
            # Some converters store a sample value with an input.
            tensor.data = None
        elif tensor.is_variable or tensor.is_constant:
            defined.add(tensor)
        elif 0 in tensor.shape and tensor not in produced:
            # An empty constant has no bytes to tell it by.
            tensor.data = np.empty(tensor.shape, tensor.dtype)
            defined.add(tensor)

    for node in graph.nodes:
        for tensor in node.present_inputs:
            if tensor not in defined:
                why = "before it is computed" if tensor in produced else "which nothing defines"
                raise damaged(f"{_describe(node)} reads tensor {tensor.name!r}, {why}")
        for tensor in node.outputs:
            if tensor in defined:
                raise damaged(f"{_describe(node)} writes tensor {tensor.name!r}, which already has a value")
            defined.add(tensor)
    for tensor in graph.outputs:
        if tensor not in defined:
            raise damaged(f"nothing defines the output {tensor.name!r}")


def _check_call(node: Node) -> None:
    """The subgraphs take and give as many tensors as their caller does."""
    inputs, outputs = len(node.inputs), len(node.outputs)
    expected = {
        "WHILE": [(inputs, 1), (inputs, inputs)],
        "IF": [(inputs - 1, outputs)] * 2,
        "CALL_ONCE": [(0, 0)],
        "STABLEHLO_COMPOSITE": [(inputs, outputs)],
    }.get(node.op)
    if expected is None:
        return
    found = [(len(graph.inputs), len(graph.outputs)) for graph in node.subgraphs]
    if found != expected or None in node.inputs or (node.op == "WHILE" and inputs != outputs):
        raise damaged(f"the inputs and outputs of {_describe(node)} do not match those of its subgraphs")


def check_calls(graphs: list[Graph]) -> None:
    """No subgraph calls itself, and calls neither nest nor multiply without bound."""
    measured: dict[Graph, tuple[int, int]] = {}
    for graph in graphs:
        _measure(graph, (), graphs, measured)


# Not a closure, whose reference to itself would keep the file's bytes until the next garbage collection.
def _measure(
    graph: Graph, callers: tuple[Graph, ...], graphs: list[Graph], measured: dict[Graph, tuple[int, int]]
) -> tuple[int, int]:
    """The levels of subgraphs below `graph`, and its operators with every call inlined."""
    if graph in callers:
        raise damaged(f"subgraph {graphs.index(graph)} calls itself")
    limits.check_limit(len(callers), limits.MAX_NESTING, "the nesting of subgraphs")
    if graph not in measured:
        depth, size = 0, len(graph.nodes)
        for node in graph.nodes:
            if node.subgraphs:
                below = [_measure(subgraph, (*callers, graph), graphs, measured) for subgraph in node.subgraphs]
                depth = max(depth, 1 + max(levels for levels, _ in below))
                size += sum(operators for _, operators in below)
                _check_call(node)
        limits.check_limit(depth, limits.MAX_NESTING, "the nesting of subgraphs")
        limits.check_limit(size, limits.MAX_INLINED_OPERATORS, "the number of operators once inlined")
        measured[graph] = depth, size
    return measured[graph]
