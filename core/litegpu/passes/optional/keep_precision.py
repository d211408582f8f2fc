"""Marks the tensors that must stay float32 when the others become halves.

x -> SQUARE -> a -> MEAN -> b -> RSQRT -> c -> MUL -> d      marks a, b and c

Values that may leave the range of a half stay wide through plain arithmetic, until some other operator tames them.
An angle may be thousands of turns, and needs its fraction of one: it stays wide back to the positions that make it.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.sizes import is_one
from ...ops import OPS
from ...ops.detection import POSTPROCESS
from ...ops.warping import CROP_MATRIX, RESAMPLER, TRANSFORM_IMAGE, TRANSFORM_POINTS
from ..families import ELEMENTWISE
from ..folding import peak_of

_HALF = np.finfo(np.float16)
# Their results may be too large or too small for a half.
_UNBOUNDED = {
    "COMPLEX_ABS",
    "CUMSUM",
    "EXP",
    "IMAG",
    "POW",
    "REAL",
    "REDUCE_PROD",
    "SQUARE",
    "SQUARED_DIFFERENCE",
    "SUM",
}
# Their results may be as large as their operands.
_PLAIN = {"ABS", "ADD", "ADD_N", "CAST", "CEIL", "DIV", "FLOOR", "MEAN", "MUL", "NEG", "RELU", "ROUND", "SUB"}
# They make much of the last bits of their operands. A subgraph may do anything with its own.
_SENSITIVE = {"CEIL", "COS", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "IF", "LOG", "RFFT2D", "ROUND", "RSQRT", "SIN", "WHILE"}
# Their operands are places in an image.
_SENSITIVE |= {CROP_MATRIX, RESAMPLER, TRANSFORM_IMAGE, TRANSFORM_POINTS}
# They rank scores, and compare overlaps.
_SENSITIVE |= {"DECODE_BOXES", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", POSTPROCESS, "SUPPRESS_BOXES"}
_ORDERS = {"GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
_PERIODIC = {"COS", "FLOOR_MOD", "SIN"}
_PRODUCTS = {"BATCH_MATMUL", "FULLY_CONNECTED"}


def keep_precision(graph: Graph) -> Graph:
    unbounded: set[Tensor] = set()
    wide: set[Tensor] = set()
    for node in graph.nodes:
        passes_on = node.op in _PLAIN or OPS[node.op].moves_data
        extreme = _has_extreme_constant(node) or _has_extreme_grid(node)
        if extreme or _leaves_range(node) or (passes_on and not unbounded.isdisjoint(node.present_inputs)):
            unbounded.update(tensor for tensor in node.outputs if tensor.dtype.kind == "f")
        if extreme or _is_sensitive(node):
            wide.update(node.present_inputs + node.outputs)
    angles, factors = _angles(graph)
    wide |= unbounded | angles | factors
    # A view has no storage of its own, and a copy cannot restore what its source has lost.
    for node in reversed(graph.nodes):
        if (OPS[node.op].moves_data or node.op == "REDUCE_MAX") and not wide.isdisjoint(node.outputs):
            wide.update(node.present_inputs)

    marked = {t: t.like(needs_fp32=True) for node in graph.nodes for t in node.outputs if t in wide}
    nodes = [node.like(outputs=[marked.get(t, t) for t in node.outputs]) for node in graph.nodes]
    for position, node in enumerate(graph.nodes):
        if node.op in _PRODUCTS and node.output in angles:
            nodes[position].attrs = {**node.attrs, "exact": True}
    return graph.with_nodes(nodes, marked)


def _angles(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """What the operands of periodic functions are made of, back to the nearest products; and what the operands of
    those are made of, such as positions and frequencies. The network that may lie before them stays in halves."""
    angles: set[Tensor] = set()
    factors: set[Tensor] = set()
    for node in reversed(graph.nodes):
        floats = [tensor for tensor in node.present_inputs if tensor.dtype.kind == "f"]
        passes_on = node.op in ELEMENTWISE or node.op == "CUMSUM" or OPS[node.op].moves_data
        if node.op in _PERIODIC or (passes_on and not angles.isdisjoint(node.outputs)):
            angles.update(floats)
        elif (node.op in _PRODUCTS and node.output in angles) or (passes_on and not factors.isdisjoint(node.outputs)):
            factors.update(floats)
    return angles, factors


def ranks_floats(graph: Graph) -> bool:
    """Whether the graph uses the order of floats. Rounding anything before, weights too, would shuffle close ones."""
    used = {*graph.outputs, *(tensor for node in graph.nodes for tensor in node.present_inputs)}
    rankings = [node for node in graph.nodes if node.op == "TOPK_V2" and node.input(0).dtype.kind == "f"]
    shuffles = any(node.outputs[1] in used and not node.attrs.get("ties_may_swap") for node in rankings)
    return shuffles or any(map(_runs_until_close, graph.walk()))


def _runs_until_close(node: Node) -> bool:
    """A loop that compares one float with another may wait for a tolerance that halves never meet."""
    inner = [each for graph in node.subgraphs for each in graph.nodes] if node.op == "WHILE" else []
    return any(n.op in _ORDERS and n.input(0).dtype.kind == "f" and is_one(n.output.size) for n in inner)


def _leaves_range(node: Node) -> bool:
    if node.op == "CAST":
        return node.input(0).dtype.kind in "iuc" and node.input(0).dtype.itemsize > 1
    squares = node.op == "MUL" and node.input(0) is node.input(1)
    return squares or node.op in _UNBOUNDED


def _is_sensitive(node: Node) -> bool:
    if node.op in ("CAST", "QUANTIZE", "DEQUANTIZE"):
        integers = [t for t in (node.input(0), node.output) if t.dtype.kind in "iu"]
        return any(node.op == "CAST" or tensor.dtype.itemsize > 1 for tensor in integers)
    return node.op in _SENSITIVE


def _has_extreme_constant(node: Node) -> bool:
    direct = node.op in ELEMENTWISE or OPS[node.op].moves_data
    tensors = [t for t in node.present_inputs if t.dtype.kind == "f" and t.size]
    largest = [peak_of(tensor.value) for tensor in tensors if tensor.value]
    return any(size > float(_HALF.max) or (direct and 0 < size < float(_HALF.smallest_normal)) for size in largest)


def _has_extreme_grid(node: Node) -> bool:
    """Whether the steps of an 8-bit quantisation are too fine for a half, or reach too far."""
    ends = (node.input(0), node.output) if node.op in ("QUANTIZE", "DEQUANTIZE") else ()
    scales = [tensor.quant.scale for tensor in ends if tensor.quant]
    return any(np.min(scale) < _HALF.smallest_normal or np.max(scale) > _HALF.max / 255 for scale in scales)
