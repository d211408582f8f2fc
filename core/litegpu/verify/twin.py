"""A model's twin, whose quantised weights are floats wherever they meet float activations.

On the file itself LiteRT rounds those activations to eight bits, so it cannot judge an engine that does not.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..graph import Graph, Node, Tensor, constant
from ..ops import OPS
from ..ops.quantization import dequantize


def rounds_activations(node: Node) -> bool:
    """Whether it computes a quantised result, which moving stored values about does not."""
    if node.subgraphs or (node.op in OPS and OPS[node.op].moves_data and node.op != "CONCATENATION"):
        return False
    return any(tensor.quant and tensor.dtype.itemsize <= 2 for tensor in node.outputs)


def quantized_weights(node: Node) -> list[Tensor]:
    """Those that it combines with floats."""
    if node.op == "DEQUANTIZE" or node.subgraphs or not node.outputs or node.output.dtype.kind != "f":
        return []
    if node.op != "EMBEDDING_LOOKUP" and all(t.is_constant or t.dtype.kind != "f" for t in node.present_inputs):
        return []
    return [tensor for tensor in node.present_inputs if tensor.quant and tensor.dtype.itemsize == 1]


def dequantized_twin(graph: Graph) -> Graph:
    """It has the inputs and outputs of `graph`."""
    floats: dict[Tensor, Tensor] = {}
    nodes = []
    for node in graph.nodes:
        weights = quantized_weights(node)
        for tensor in weights:
            if tensor in floats:
                continue
            if tensor.value is None:
                floats[tensor] = tensor.like(dtype=np.dtype(np.float32), quant=None)
                nodes.append(Node("DEQUANTIZE", [tensor], [floats[tensor]]))
            else:
                floats[tensor] = constant(_real_values(node, tensor, tensor.value.array()), name=tensor.name)
        inputs = [floats[tensor] if tensor in weights else tensor for tensor in node.inputs]
        twin = node.like(inputs=inputs, subgraphs=tuple(map(dequantized_twin, node.subgraphs)))
        nodes += _between_casts(twin) if weights and node.output.dtype == np.float16 else [twin]
    return graph.with_nodes(nodes)


def _between_casts(node: Node) -> list[Node]:
    """An operator of float16 as one of float32, the type that its weights now have."""
    halves = [tensor for tensor in (*node.present_inputs, node.output) if tensor.dtype == np.float16]
    wide = {tensor: tensor.like(dtype=np.dtype(np.float32), data=None) for tensor in halves}
    inputs = [tensor and wide.get(tensor, tensor) for tensor in node.inputs]
    return [
        *(Node("CAST", [tensor], [wide[tensor]]) for tensor in wide if tensor is not node.output),
        node.like(inputs=inputs, outputs=[wide[node.output]]),
        Node("CAST", [wide[node.output]], [node.output]),
    ]


def _real_values(node: Node, tensor: Tensor, stored: np.ndarray) -> np.ndarray:
    assert tensor.quant is not None
    if stored.dtype == np.uint8 and node.op != "EMBEDDING_LOOKUP":
        # Early converters labelled their signed weights so, and LiteRT reads them as signed.
        return dequantize(stored.view(np.int8), replace(tensor.quant, zero_point=0 * tensor.quant.zero_point))
    return dequantize(stored, tensor.quant)
