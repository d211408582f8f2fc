"""Drops the nodes that neither reach an output nor have an effect.

x -> ABS -> y (output)      becomes      x -> ABS -> y
x -> NEG -> z
"""

from __future__ import annotations

from ..graph import Graph
from ..ops import OPS


def remove_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if (node.op in OPS and OPS[node.op].has_effects) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.present_inputs)
    return graph.with_nodes(kept[::-1])
