"""Attention's scores, which a file declares as tensors but which need never be held."""

from __future__ import annotations

from .graph import Graph
from .tensor import Tensor

# No exporter puts more between a product and its softmax.
_MOST_TENSORS = 32
_VIEWS = ("RESHAPE", "TRANSPOSE")


def possible_scores(graph: Graph) -> set[Tensor]:
    """What lies between each SOFTMAX and the products before and after it. It may be more than is fused later."""
    softmaxes = [node for node in graph.nodes if node.op == "SOFTMAX"]
    if not softmaxes:
        return set()
    producers, found = graph.producers(), set()
    for softmax in softmaxes:
        behind = softmax.outputs[:1]
        for tensor in behind:
            if producers[tensor].op != "BATCH_MATMUL" and len(behind) < _MOST_TENSORS:
                behind += [each for each in producers[tensor].present_inputs if each in producers]
        if any(producers[tensor].op == "BATCH_MATMUL" for tensor in behind):
            found.update(behind)
    for node in graph.nodes:
        if node.op in _VIEWS and not found.isdisjoint(node.inputs[:1]):
            found.update(node.outputs)
    return found - set(graph.outputs)
