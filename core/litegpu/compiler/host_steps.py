"""The steps that run nodes on the host, control flow included."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph import Graph, Node, Tensor
from ..ops.control import assigned_variables
from ..passes.inference import describe
from .plan import Bind, Branch, HostStep, Loop, Once, Step


def own(tensor: Tensor) -> Tensor:
    """A constant becomes the plan's own, so that whoever runs the plan may unpack it once and for all."""
    return tensor.like() if tensor.is_constant else tensor


def node_steps(node: Node, static: bool, spent: tuple[Tensor, ...] = ()) -> list[Step]:
    inputs = [own(tensor) for tensor in node.present_inputs]
    if node.op == "CALL_ONCE":
        return [Once(sorted(assigned_variables(node.subgraphs[0])), graph_steps(node.subgraphs[0]))]
    if node.op == "IF":
        then, otherwise = (_call(graph, inputs[1:], node.outputs) for graph in node.subgraphs)
        return [Branch(inputs[0], then, otherwise)]
    if node.op == "WHILE":
        (cond, body), carried = node.subgraphs, node.outputs
        flag = cond.outputs[0].like(value=None)
        return [
            Bind(inputs, carried),
            Loop(describe(node), _call(cond, carried, [flag]), flag, _call(body, carried, carried)),
        ]
    return [HostStep(node.like(inputs=[tensor and own(tensor) for tensor in node.inputs]), static, spent)]


def graph_steps(graph: Graph) -> list[Step]:
    """`graph` need not be specialised."""
    last_reader = {tensor: node for node in graph.nodes for tensor in node.present_inputs if not tensor.is_constant}
    for tensor in graph.outputs:
        last_reader.pop(tensor, None)
    return [
        step
        for node in graph.nodes
        for step in node_steps(node, False, tuple(t for t in node.present_inputs if last_reader.get(t) is node))
    ]


def _call(graph: Graph, arguments: Sequence[Tensor], results: list[Tensor]) -> list[Step]:
    return [Bind(list(arguments), graph.inputs), *graph_steps(graph), Bind(list(map(own, graph.outputs)), results)]
