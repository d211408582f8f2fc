"""Which outputs must equal those of LiteRT's reference kernels, bit for bit."""

from __future__ import annotations

from ..graph import Graph, Node, Tensor
from ..ops import OPS
from ..passes import lower

_CONVERSIONS = ("CAST", "DEQUANTIZE", "QUANTIZE", "READ_VARIABLE")


def _rounds_freely(node: Node) -> bool:
    """Float arithmetic may differ in its last bit, and a quantised value that follows from it by a step."""
    has_floats = any(tensor.dtype.kind in "fc" for tensor in node.outputs)
    return has_floats and not (node.op in _CONVERSIONS or node.subgraphs or OPS[node.op].moves_data)


def exact_outputs(graph: Graph) -> list[bool]:
    """For each output, whether no float arithmetic leads to it."""
    graph = lower(graph)
    anywhere = any(map(_rounds_freely, graph.walk()))
    loose: set[Tensor] = set()
    for node in graph.nodes:
        hidden = anywhere and (node.op == "READ_VARIABLE" or node.subgraphs)
        if hidden or _rounds_freely(node) or not loose.isdisjoint(node.present_inputs):
            loose.update(node.outputs)
    return [tensor not in loose for tensor in graph.outputs]
