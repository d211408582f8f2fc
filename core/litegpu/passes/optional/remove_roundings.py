"""Drops a REQUANTIZE of values that already lie on its grid and within its range.

x -> REQUANTIZE(0.1) -> MAX_POOL_2D -> REQUANTIZE(0.1)      becomes      x -> REQUANTIZE(0.1) -> MAX_POOL_2D
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph import Graph, Node, Tensor
from ..families import SELECTIONS
from .rewriting import Replacement, Sweep, rewrite


class _Grid(NamedTuple):
    """The multiples of `scale` from `low` times to `high` times."""

    scale: np.float32
    low: int
    high: int

    def holds(self, other: _Grid) -> bool:
        return bool(self.scale == other.scale) and self.low <= other.low and other.high <= self.high


def remove_roundings(graph: Graph) -> Graph:
    grids: dict[Tensor, _Grid] = {}
    for node in graph.nodes:
        if grid := _grid_of(node, grids):
            grids.update(dict.fromkeys(node.outputs, grid))

    def simplify(sweep: Sweep, node: Node) -> Replacement:
        if node.op == "REQUANTIZE" and node.input(0) in grids and grids[node.output].holds(grids[node.input(0)]):
            return node.input(0)
        return None

    return rewrite(graph, simplify, "REQUANTIZE")


def _grid_of(node: Node, grids: dict[Tensor, _Grid]) -> _Grid | None:
    if node.op == "REQUANTIZE":
        attrs = node.attrs
        return _Grid(
            np.float32(attrs["scale"]), attrs["low"] - attrs["zero_point"], attrs["high"] - attrs["zero_point"]
        )
    if node.op == "DEQUANTIZE":
        stored = node.input(0)
        if stored.dtype.kind in "iu" and stored.quant and stored.quant.per_tensor:
            limits, zero = np.iinfo(stored.dtype), stored.quant.zero_point.item()
            return _Grid(np.float32(stored.quant.scale.item()), limits.min - zero, limits.max - zero)
    if node.op in SELECTIONS:
        sources = [tensor for tensor in node.present_inputs if tensor.dtype.kind == "f"]
        known = [grids[tensor] for tensor in sources if tensor in grids]
        if len(known) == len(sources) and len({grid.scale for grid in known}) == 1:
            return _Grid(known[0].scale, min(grid.low for grid in known), max(grid.high for grid in known))
    return None
