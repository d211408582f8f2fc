"""Drops the nodes that change nothing, and makes one RESHAPE of those that only change the shape.

x -> MUL(1) -> PAD(0) -> ABS                            becomes      x -> ABS
x[1, 1, 8] -> TRANSPOSE(0, 2, 1) -> EXPAND_DIMS(0)      becomes      x -> RESHAPE(1, 1, 8, 1)
"""

from __future__ import annotations

from ...graph import Graph, Node, Tensor
from ...graph.sizes import is_one, is_same
from ...ops.views import permutation
from ..families import RESHAPES
from .rewriting import Replacement, Sweep, has_constant_parameters, reshape_node, rewrite

# These keep the elements in their order whenever they keep their number.
_IDLE_AT_SAME_SIZE = {"BROADCAST_TO", "CONCATENATION", "MIRROR_PAD", "PACK", "PAD", "PADV2", "SLICE", "TILE", "UNPACK"}
_IDLE_AT_SAME_SIZE |= {"MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"}
_IDLE_AT_SAME_SHAPE = {"CAST", "RESIZE_BILINEAR"}
# The operand that changes nothing, and the positions at which it may stand.
_NEUTRAL = {"ADD": (0, (1, 0)), "SUB": (0, (1,)), "MUL": (1, (1, 0)), "DIV": (1, (1,)), "POW": (1, (1,))}


def remove_no_ops(graph: Graph) -> Graph:
    return rewrite(graph, _simplify)


def _simplify(sweep: Sweep, node: Node) -> Replacement:
    source = _unchanged_input(node)
    if source is None or source.dtype != node.output.dtype or not is_same(source.size, node.output.size):
        return None
    if earlier := sweep.producer(source, "RESHAPE"):
        source = earlier.input(0)
    # An integer tensor carries the scale that its readers use.
    if source.shape == node.output.shape and source.quant is node.output.quant:
        return source
    return [reshape_node(source, node.output)]


def _unchanged_input(node: Node) -> Tensor | None:
    """The input that the output equals, element for element, provided that their sizes and types agree."""
    if node.op in _NEUTRAL:
        neutral, positions = _NEUTRAL[node.op]
        for position in positions:
            value = node.input(position).value
            # The peak is worked out once, however many operators read the constant.
            if value is not None and not value.varies and value.peak == neutral and (value.array() == neutral).all():
                return node.input(1 - position)
        return None
    if not node.present_inputs or not has_constant_parameters(node):
        return None
    source = node.input(0)
    if node.op == "TRANSPOSE":
        moved = [axis for axis in permutation(node) if not is_one(source.shape[axis])]
        return source if moved == sorted(moved) else None
    if node.op == "STRIDED_SLICE":
        strides = node.input(3).data
        return source if strides is not None and (strides > 0).all() else None
    if node.op == "RESIZE_NEAREST_NEIGHBOR":
        # With both options, the half pixel is rounded up to the next one.
        shifts = node.attrs.get("align_corners") and node.attrs.get("half_pixel_centers")
        return source if source.shape == node.output.shape and not shifts else None
    if node.op in _IDLE_AT_SAME_SHAPE:
        return source if source.shape == node.output.shape else None
    return source if node.op in RESHAPES or node.op in _IDLE_AT_SAME_SIZE else None
