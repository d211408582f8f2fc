"""The sweep of the passes that put several nodes in the place of one."""

from __future__ import annotations

from collections.abc import Callable

from ...graph import Graph, Node
from ..inference import blame


def expand(graph: Graph, applies: Callable[[Node], object], rule: Callable[[Node], list[Node]]) -> Graph:
    """Whatever goes wrong in `rule` names the node."""
    nodes = []
    for node in graph.nodes:
        if applies(node):
            with blame(node):
                nodes += rule(node)
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)
