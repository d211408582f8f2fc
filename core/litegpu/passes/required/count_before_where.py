"""Counts a WHERE's results first, so that the host needs only that number to know their shape.

WHERE(x)      becomes      FIND_TRUE(flags, SUM(flags)), where flags = CAST(x, bool)
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from .expanding import expand


def count_before_where(graph: Graph) -> Graph:
    return expand(graph, lambda node: node.op == "WHERE", _split)


def _split(node: Node) -> list[Node]:
    condition = node.input(0)
    flags, ones, flat, count = (
        Tensor(f"{node.output.name}/count", condition.shape, np.dtype(kind)) for kind in (bool, *[np.int32] * 3)
    )
    return [
        node.like(op="CAST", outputs=[flags], attrs={}),
        node.like(op="CAST", inputs=[flags], outputs=[ones], attrs={}),
        node.like(op="RESHAPE", inputs=[ones, constant([-1], np.int32)], outputs=[flat], attrs={}),
        node.like(op="SUM", inputs=[flat, constant([0], np.int32)], outputs=[count], attrs={"keep_dims": False}),
        node.like(op="FIND_TRUE", inputs=[flags, count]),
    ]
