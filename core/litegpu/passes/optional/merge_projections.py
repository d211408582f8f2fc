"""Computes the queries, keys and values of attention in one dense layer, where they come from one tensor.

x -> FULLY_CONNECTED(a) -> q                                                  -> SLICE -> q
x -> FULLY_CONNECTED(b) -> k      becomes      x -> FULLY_CONNECTED(a, b, c)  -> SLICE -> k
x -> FULLY_CONNECTED(c) -> v                                                  -> SLICE -> v

Attention reads the slices as views. Any other reader would lose its fusion into the layer, so it is left alone.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...graph import Constant, Graph, Node, Tensor, constant
from .polynomials import VIEWS
from .rewriting import fresh, has_constant_parameters, reshape_node, rewrite

# A larger layer fills the device alone.
_MOST_WEIGHTS = 1 << 20


def merge_projections(graph: Graph) -> Graph:
    readers, outputs = graph.readers(), set(graph.outputs)

    def only_attended(tensor: Tensor) -> bool:
        while len(readers[tensor]) == 1 and tensor not in outputs:
            (reader,) = readers[tensor]
            if reader.op not in VIEWS:
                return reader.op == "ATTENTION"
            tensor = reader.output
        return False

    siblings: dict[tuple[Tensor, int], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "FULLY_CONNECTED" and has_constant_parameters(node) and only_attended(node.output):
            weights = node.input(1)
            if weights.size <= _MOST_WEIGHTS and not weights.reused:
                siblings[node.input(0), weights.shape[1]].append(node)
    found = {tensor: nodes for layers in siblings.values() if len(layers) > 1 for tensor, nodes in _merged(layers)}
    return rewrite(graph, lambda _, node: found.get(node.output)) if found else graph


def _merged(layers: list[Node]) -> list[tuple[Tensor, list[Node]]]:
    """What replaces each layer. The first one's nodes include the merged layer."""
    first, widths = layers[0], [layer.input(1).shape[0] for layer in layers]
    weights = [layer.input(1).known for layer in layers]
    biases = [
        bias.known.reshape((width,)) if (bias := layer.optional(2)) else Constant.of(np.zeros(width, np.float32))
        for layer, width in zip(layers, widths, strict=True)
    ]
    rows = first.output.size // widths[0]
    inputs: list[Tensor | None] = [first.input(0), *(constant(head.join(rest, 0)) for head, *rest in (weights, biases))]
    whole = fresh(first.output, (rows, sum(widths)))
    replacements, starts = [], np.cumsum([0, *widths]).tolist()
    for position, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        begin, size = constant([0, starts[position]], np.int32), constant([rows, width], np.int32)
        piece = Node("SLICE", [whole, begin, size], [fresh(layer.output, (rows, width))])
        replacements.append((layer.output, [piece, reshape_node(piece.output, layer.output)]))
    replacements[0][1].insert(0, Node(first.op, inputs, [whole], {**first.attrs, "keep_num_dims": False}))
    return replacements
