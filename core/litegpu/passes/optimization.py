"""The optional passes, which make a specialised graph quicker and leave its results as they are."""

from __future__ import annotations

from ..backend.info import GpuInfo
from ..graph import Graph
from .remove_dead_nodes import remove_dead_nodes


def optimize(graph: Graph, info: GpuInfo, half: bool = False) -> Graph:
    return remove_dead_nodes(graph)
