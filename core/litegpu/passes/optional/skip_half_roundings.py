"""Where precision may be lost, leaves it to the device which of a model's float16 tensors are rounded.

x -> QUANTIZE(float16) -> DEQUANTIZE -> y      becomes      x -> y

The other passes then see their patterns, and an updated cache is not gone over again.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node
from .rewriting import Replacement, Sweep, rewrite


def skip_half_roundings(graph: Graph) -> Graph:
    outputs = set(graph.outputs)

    def skip(sweep: Sweep, node: Node) -> Replacement:
        if node.op == "QUANTIZE" and node.output.dtype == np.float16:
            is_cache = node.output in outputs and sweep.producer(node.input(0), "DYNAMIC_UPDATE_SLICE")
            return [node.like(attrs={"unrounded": True})] if is_cache else None
        if node.op == "DEQUANTIZE" and node.input(0).dtype == np.float16 and node.output not in outputs:
            rounding = sweep.producer(node.input(0), "QUANTIZE")
            return rounding.input(0) if rounding and rounding.input(0).dtype == node.output.dtype else None
        return None

    return rewrite(graph, skip, "QUANTIZE")
