"""Lets a residual addition pool and pad its shortcut as it reads it.

x -> MAX_POOL_2D -> PAD(channels) -> ADD(y)      becomes      ADD_SHORTCUT(x, y)

The result is still elementwise in y, and so fuses into the convolution that makes y.
"""

from __future__ import annotations

import math

import numpy as np

from ...graph import Graph, Node, Tensor
from ...ops.layout import paddings
from ...ops.shortcut import NO_POOL
from ...ops.window import window_2d
from .fold_padding import pad_value
from .rewriting import Replacement, Sweep, rewrite

# The few threads of a convolution make these reads one after the other.
_MOST_TAPS = 9


def fuse_shortcuts(graph: Graph) -> Graph:
    return rewrite(graph, _fuse, "PAD", "PADV2", "MAX_POOL_2D")


def _fuse(sweep: Sweep, node: Node) -> Replacement:
    if node.op != "ADD" or node.output.dtype != np.float32 or node.output.rank != 4:
        return None
    first, second = node.present_inputs
    if first.shape != second.shape:
        return None
    return _read_through(sweep, first, second, node) or _read_through(sweep, second, first, node)


def _read_through(sweep: Sweep, shortcut: Tensor, other: Tensor, add: Node) -> list[Node] | None:
    source, attrs = shortcut, {**NO_POOL, "channel_margins": (0, 0)}
    # Pooling leaves channels of zeros as they are, so the two may come in either order.
    for op in ("PAD", "MAX_POOL_2D", "PAD"):
        node = sweep.private_producer(source, *(("PAD", "PADV2") if op == "PAD" else (op,)))
        if node and op == "MAX_POOL_2D" and math.prod(window_2d(node).size) <= _MOST_TAPS:
            attrs.update({name: node.attrs[name] for name in NO_POOL})
            source = node.input(0)
        elif node and op == "PAD" and _adds_channels(node) and attrs["channel_margins"] == (0, 0):
            attrs["channel_margins"] = paddings(node)[3]
            source = node.input(0)
    return None if source is shortcut else [Node("ADD_SHORTCUT", [source, other], add.outputs, attrs)]


def _adds_channels(pad: Node) -> bool:
    return pad_value(pad) == 0 and pad.input(0).shape[:3] == pad.output.shape[:3]
