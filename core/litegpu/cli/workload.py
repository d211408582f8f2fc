"""What each of a file's operators makes at given shapes, and how much arithmetic that takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import Graph, Node, Origin, Shape
from ..ops import OPS
from ..ops.quantized import plain
from ..ops.recurrent import STATE_INPUTS
from ..passes import DynamicShape, lower, specialize

# They round or clamp a result that another node of the same operator has made.
_BOOKKEEPING = ("QUANTIZE", "DEQUANTIZE", "READ_VARIABLE", "ASSIGN_VARIABLE")


@dataclass
class Work:
    shape: Shape
    # A multiplication and an addition are two.
    operations: int = 0


def work_by_operator(graph: Graph, shapes: Sequence[Shape]) -> dict[Origin, Work]:
    """Empty if the shapes depend on the data. A loop's body counts once."""
    try:
        static = specialize(lower(graph), shapes, {})
    except DynamicShape:
        return {}
    found: dict[Origin, Work] = {}
    for node in static.walk():
        if node.outputs and node.origins:
            for origin in node.origins:
                found.setdefault(origin, Work(())).shape = node.output.shape
            found[node.origins[0]].operations += _operations(plain(node))
    return found


def _operations(node: Node) -> int:
    """By the operator's definition, whatever shorter way its kernel takes."""
    result = node.output
    if not result.size or node.subgraphs or node.op in _BOOKKEEPING:
        return 0
    if node.op in ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return 2 * result.size * (node.input(1).size // result.shape[-1])
    if node.op in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):
        return 2 * node.input(2).size * (node.input(1).size // node.input(2).shape[-1])
    if node.op == "BATCH_MATMUL":
        return 2 * result.size * node.input(0).shape[-2 if node.attrs["adj_x"] else -1]
    if node.op in STATE_INPUTS:
        steps = node.input(0).size // node.input(0).shape[-1]
        return 2 * steps * sum(t.size for t in node.present_inputs if t.is_constant and t.rank == 2)
    if "filter_width" in node.attrs:
        return int(result.size * node.attrs["filter_width"] * node.attrs["filter_height"])
    return 0 if OPS[node.op].moves_data else max(tensor.size for tensor in [result, *node.present_inputs])
