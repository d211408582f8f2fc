"""Marks the weights that several operators read, so that no pass or kernel makes a copy for each.

x -> FULLY_CONNECTED(w) -> FULLY_CONNECTED(w)      marks w, also where one of the two has it transposed
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from ...graph import Graph, Tensor
from ...parallel import in_parallel

# Copies of smaller ones are not worth a thought.
_FEWEST_ELEMENTS = 1 << 12


def mark_reused(graph: Graph) -> Graph:
    # Threads hash the large ones side by side.
    large = {
        t.value.unarranged for node in graph.walk() for t in node.present_inputs if t.value and not t.value.is_small
    }
    in_parallel(partial(getattr, value, "key") for value in large)
    return _marked(graph, Counter(_identity(tensor) for node in graph.walk() for tensor in node.present_inputs))


def _identity(tensor: Tensor) -> str | None:
    return tensor.value.unarranged.key if tensor.value and tensor.size >= _FEWEST_ELEMENTS else None


def _marked(graph: Graph, readers: Counter[str | None]) -> Graph:
    copies = {}
    for tensor in graph.readers():
        key = _identity(tensor)
        if (key is not None and (tensor.reused or readers[key] > 1)) != tensor.reused:
            copies[tensor] = tensor.like(reused=not tensor.reused)
    nodes = [
        node.like(
            inputs=[t and copies.get(t, t) for t in node.inputs],
            subgraphs=tuple(_marked(g, readers) for g in node.subgraphs),
        )
        for node in graph.nodes
    ]
    return graph.with_nodes(nodes)
