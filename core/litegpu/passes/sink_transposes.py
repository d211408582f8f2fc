"""Moves transpositions after the elementwise operators and pads that read them, and merges those that meet.

CONV_2D -> TRANSPOSE(p) -> RELU -> TRANSPOSE(inverse of p) -> CONV_2D      becomes      CONV_2D -> RELU -> CONV_2D

A transposition costs no dispatch, but an operator only fuses into a producer whose order of elements it shares.
"""

from __future__ import annotations

import numpy as np

from ..graph import Graph, Node, Shape, Tensor, constant
from ..ops.layout import paddings
from ..ops.views import permutation
from .families import ELEMENTWISE
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite, transpose_node

_PADS = ("PAD", "PADV2", "MIRROR_PAD")


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sink)


def _transposition(sweep: Sweep, tensor: Tensor) -> tuple[Tensor, Shape] | None:
    node = sweep.producer(tensor, "TRANSPOSE")
    return (node.input(0), permutation(node)) if node and has_constant_parameters(node) else None


def _sink(sweep: Sweep, node: Node) -> Replacement:
    if node.op == "TRANSPOSE" and has_constant_parameters(node):
        if earlier := _transposition(sweep, node.input(0)):
            source, first = earlier
            order = tuple(first[axis] for axis in permutation(node))
            return source if order == tuple(sorted(order)) else [transpose_node(source, order, node.output)]
        return None
    pads = node.op in _PADS and has_constant_parameters(node)
    if not pads and not _is_elementwise(node):
        return None
    # Only the operand that is made last can take the operator into its producer.
    latest = max(node.present_inputs, key=lambda t: sweep.position((_transposition(sweep, t) or [t])[0]))
    found = _transposition(sweep, latest)
    if found is None or sweep.producer(found[0]) is None or (not pads and latest.shape != node.output.shape):
        return None

    source, order = found
    inverse = tuple(np.argsort(order).tolist())
    nodes: list[Node] = []
    if pads:
        inputs = [source, constant([paddings(node)[axis] for axis in inverse], np.int32), *node.inputs[2:]]
    else:
        inputs = [_transposed(sweep, tensor, inverse, nodes) for tensor in node.present_inputs]
    result = fresh(node.output, [node.output.shape[axis] for axis in inverse])
    return [*nodes, node.like(inputs=inputs, outputs=[result]), transpose_node(result, order, node.output)]


def _is_elementwise(node: Node) -> bool:
    tensors = node.present_inputs + node.outputs
    if any(tensor.dtype.kind not in "fiub" or (tensor.quant and not tensor.quant.per_tensor) for tensor in tensors):
        return False
    return node.op in ELEMENTWISE or node.op in ("QUANTIZE", "DEQUANTIZE")


def _transposed(sweep: Sweep, tensor: Tensor, order: Shape, nodes: list[Node]) -> Tensor:
    """`tensor`, widened to the rank of `order`, with its axes in that order. Adds to `nodes` what makes it."""
    shape = (1,) * (len(order) - tensor.rank) + tensor.shape
    if tensor.size == 1:
        return tensor
    if tensor.data is not None:
        return constant(tensor.data.reshape(shape).transpose(order), name=tensor.name)
    if shape != tensor.shape:
        nodes.append(reshape_node(tensor, fresh(tensor, shape)))
        tensor = nodes[-1].output
    elif earlier := _transposition(sweep, tensor):
        tensor, order = earlier[0], tuple(earlier[1][axis] for axis in order)
    if order == tuple(sorted(order)):
        return tensor
    nodes.append(transpose_node(tensor, order))
    return nodes[-1].output
