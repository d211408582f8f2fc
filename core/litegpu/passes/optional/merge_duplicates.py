"""Computes once what a graph computes several times, as each layer of a decoder does its angles and cache positions.

x -> COS -> a      becomes      x -> COS -> a, read in place of b too
x -> COS -> b
"""

from __future__ import annotations

from collections.abc import Hashable

from ...graph import CUSTOM, Graph, Node, Tensor
from ...graph.sizes import varies
from ...ops import OPS
from .rewriting import Replacement, Sweep, rewrite

# A larger result could cost more memory by being kept than time by being made again.
_MOST_ELEMENTS = 1 << 16


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[Hashable, Tensor] = {}
    outputs = set(graph.outputs)

    def merge(_: Sweep, node: Node) -> Replacement:
        definition, result = OPS.get(node.op), node.output
        is_pure = definition and not definition.has_effects and not node.op.startswith(CUSTOM) and not node.subgraphs
        if not is_pure or "variable" in node.attrs or result in outputs:
            return None
        if varies(*result.shape) or result.size > _MOST_ELEMENTS:
            return None
        if not all(isinstance(value, Hashable) for value in node.attrs.values()):
            return None
        made = (result.shape, result.dtype, result.quant, result.needs_fp32)
        found = first.setdefault((node.op, *map(_identity, node.inputs), repr(node.attrs), made), result)
        return None if found is result else found

    return rewrite(graph, merge)


def _identity(tensor: Tensor | None) -> Hashable:
    if tensor is None or tensor.value is None or tensor.value.varies or tensor.size > 256 or tensor.dtype.kind == "O":
        return tensor
    return tensor.shape, tensor.dtype, tensor.quant, tensor.value.array().tobytes()
