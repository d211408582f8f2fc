"""Makes one dense layer of those that read one tensor: queries, keys and values, or a gate and what it weighs.

x -> FULLY_CONNECTED(a) -> q                                                  -> SLICE -> q
x -> FULLY_CONNECTED(b) -> k      becomes      x -> FULLY_CONNECTED(a, b, c)  -> SLICE -> k
x -> FULLY_CONNECTED(c) -> v                                                  -> SLICE -> v

Their readers take the slices as views. Other elementwise readers would lose their fusion, so are left alone.
"""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from ...graph import Constant, Dequantized, Graph, Node, Tensor, constant
from ..families import ELEMENTWISE
from .polynomials import VIEWS
from .rewriting import fresh, has_constant_parameters, reshape_node, rewrite

# In all. A larger layer fills the device alone, and a much larger one might not fit a buffer.
_MOST_WEIGHTS = 1 << 25
_READ_VIEWS = {"ATTENTION", "DYNAMIC_UPDATE_SLICE", "NORMALIZE", "ROTARY"}
# No activation is written with more.
_MOST_GATE_NODES = 12


def merge_projections(graph: Graph) -> Graph:
    readers, producers, outputs = graph.readers(), graph.producers(), set(graph.outputs)

    def only_attended(tensor: Tensor) -> bool:
        while len(readers[tensor]) == 1 and tensor not in outputs:
            (reader,) = readers[tensor]
            if reader.op not in VIEWS:
                return reader.op in _READ_VIEWS
            tensor = reader.output
        return False

    def layers_behind(tensor: Tensor) -> set[Node]:
        """Those that an elementwise function of them alone gives `tensor`."""
        found, waiting = set(), [tensor]
        for each in waiting:
            node = producers.get(each)
            if node is None or len(waiting) > _MOST_GATE_NODES or node.op not in ELEMENTWISE | {"FULLY_CONNECTED"}:
                return set()
            if node.op == "FULLY_CONNECTED":
                found.add(node)
            else:
                waiting += [t for t in node.present_inputs if not t.is_constant and t not in waiting]
        return found

    gates = (layers_behind(node.output) for node in graph.nodes if node.op == "MUL")
    gated = {node for pair in gates if len(pair) == 2 and len({n.input(0) for n in pair}) == 1 for node in pair}
    # Another signature merges alike, and so shares the result. Another reader here would need a second copy.
    uses = Counter(t.known.unarranged.key for node in graph.walk() for t in node.present_inputs if t.reused)
    siblings: dict[tuple[Tensor, int], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "FULLY_CONNECTED" and has_constant_parameters(node) and node.output.dtype == np.float32:
            weights = node.input(1)
            alone = not weights.reused or uses[weights.known.unarranged.key] == 1
            if alone and (node in gated or only_attended(node.output)):
                siblings[node.input(0), weights.shape[1]].append(node)
    mergeable = (layers for layers in siblings.values() if len(layers) > 1 and _stay_as_stored(layers))
    found = {tensor: nodes for layers in mergeable for tensor, nodes in _merged(layers)}
    return rewrite(graph, lambda _, node: found.get(node.output)) if found else graph


def _stay_as_stored(layers: list[Node]) -> bool:
    first, *others = weights = [layer.input(1).known for layer in layers]
    whole = first.join(others, 0)
    widens = not isinstance(whole, Dequantized) and any(isinstance(each, Dequantized) for each in weights)
    return whole.size <= _MOST_WEIGHTS and not widens


def _merged(layers: list[Node]) -> list[tuple[Tensor, list[Node]]]:
    """What replaces each layer. The first one's nodes include the merged layer."""
    first, widths = layers[0], [layer.input(1).shape[0] for layer in layers]
    weights = [layer.input(1).known for layer in layers]
    biases = [
        bias.known.reshape((width,)) if (bias := layer.optional(2)) else Constant.of(np.zeros(width, np.float32))
        for layer, width in zip(layers, widths, strict=True)
    ]
    rows = first.output.size // widths[0]
    matrix, bias = (constant(head.join(rest, 0)) for head, *rest in (weights, biases))
    matrix.reused = any(layer.input(1).reused for layer in layers)
    inputs = [first.input(0), matrix, bias if any(layer.optional(2) for layer in layers) else None]
    whole = fresh(first.output, (rows, sum(widths)))
    replacements, starts = [], np.cumsum([0, *widths]).tolist()
    for position, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        begin, size = constant([0, starts[position]], np.int32), constant([rows, width], np.int32)
        piece = Node("SLICE", [whole, begin, size], [fresh(layer.output, (rows, width))])
        replacements.append((layer.output, [piece, reshape_node(piece.output, layer.output)]))
    replacements[0][1].insert(0, Node(first.op, inputs, [whole], {**first.attrs, "keep_num_dims": False}))
    return replacements
