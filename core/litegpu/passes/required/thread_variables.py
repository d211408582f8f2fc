"""Makes the operators that update variable tensors in place purely functional.

y = LSTM(x, h, c)      becomes      h0 = READ_VARIABLE; c0 = READ_VARIABLE
                                    y, h1, c1 = LSTM(x, h0, c0)
                                    ASSIGN_VARIABLE(h1); ASSIGN_VARIABLE(c1)

Exposed variables are not read and assigned: h0 and c0 join the graph's inputs, h1 and c1 its outputs.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Origin, Tensor
from ...ops.recurrent import STATE_INPUTS
from ...ops.registry import require
from ..inference import blame, check_tensor_size


def thread_variables(graph: Graph, expose: bool) -> Graph:
    nodes: list[Node] = []
    # The latest value of each variable tensor. One that is an input of the graph is the caller's to set.
    latest = {} if expose else {tensor: tensor for tensor in graph.inputs if tensor.is_variable}
    exposed: dict[Tensor, Tensor] = {}

    def read(tensor: Tensor, origins: tuple[Origin, ...]) -> Tensor:
        if not tensor.is_variable:
            return tensor
        if tensor not in latest and expose:
            latest[tensor] = exposed[tensor] = tensor if tensor.data is None else tensor.like(data=None)
        elif tensor not in latest:
            latest[tensor] = _version(tensor)
            attrs = {"variable": _key(tensor, origins), "tensor": tensor.index, "initial": initial_value(tensor)}
            nodes.append(Node("READ_VARIABLE", [], [latest[tensor]], attrs, origins=origins))
        return latest[tensor]

    for node in graph.nodes:
        inputs = [tensor and read(tensor, node.origins) for tensor in node.inputs]
        states = _states(node)
        values = [_version(state) for state in states]
        nodes.append(node.like(inputs=inputs, outputs=node.outputs + values))
        for state, value in zip(states, values, strict=True):
            if not state.is_variable:
                continue
            latest[state] = value
            if not expose:
                attrs = {"variable": _key(state, node.origins), "tensor": state.index}
                nodes.append(Node("ASSIGN_VARIABLE", [value], [], attrs, origins=node.origins))
    outputs = [read(tensor, ()) for tensor in graph.outputs] + [latest[tensor] for tensor in exposed]
    return Graph(nodes, [*graph.inputs, *exposed.values()], outputs, graph.name)


def _states(node: Node) -> list[Tensor]:
    if node.op not in STATE_INPUTS:
        return []
    states = [node.optional(position) for position in STATE_INPUTS[node.op]]
    with blame(node):
        require(None not in states, "it lacks its state tensors")
        require(len(node.outputs) == 1, "it must have one output")
    return [state for state in states if state is not None]


def _version(tensor: Tensor) -> Tensor:
    return tensor.like(is_variable=False, data=None, index=-1)


def _key(tensor: Tensor, origins: tuple[Origin, ...]) -> str:
    subgraph = origins[-1].subgraph if origins else 0
    return f"tensor:{subgraph}:{tensor.index}:{tensor.name}"


def initial_value(tensor: Tensor) -> np.ndarray:
    """What LiteRT resets a variable tensor to."""
    check_tensor_size(tensor)
    quant = tensor.quant
    zero = quant.zero_point.flat[0] if quant is not None and tensor.dtype == np.int8 else 0
    return np.full(tensor.shape, zero).astype(tensor.dtype)
