"""Moves transpositions after the elementwise operators, pads and joins that read them, and merges those that meet.

CONV_2D -> TRANSPOSE(p) -> RELU -> TRANSPOSE(inverse of p) -> CONV_2D      becomes      CONV_2D -> RELU -> CONV_2D

A transposition costs no dispatch, but an operator only fuses into a producer whose order of elements it shares.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...descriptors import Layout
from ...graph import Graph, Node, Shape, Tensor, constant
from ...ops.layout import paddings
from ...ops.quantized import plain
from ...ops.views import permutation
from ..families import ELEMENTWISE
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite, transpose_node


class _Transposition(NamedTuple):
    """`source`, taken to have `shape`, with its axes in `order`."""

    source: Tensor
    shape: Shape
    order: Shape

    def then(self, order: Shape) -> _Transposition:
        return self._replace(order=tuple(self.order[axis] for axis in order))

    @property
    def moved(self) -> list[int]:
        """The order without the axes of one, which may go anywhere."""
        return [axis for axis in self.order if self.shape[axis] > 1]

    def make(self, nodes: list[Node]) -> Tensor:
        """The transposed tensor. Adds to `nodes` what makes it."""
        tensor, in_order = self.source, self.moved == sorted(self.moved)
        if tensor.value is not None:
            value = tensor.value.reshape(self.shape).transpose(self.order)
            return tensor.like(shape=value.shape, value=value)
        shape = tuple(self.shape[axis] for axis in self.order) if in_order else self.shape
        if shape != tensor.shape:
            nodes.append(reshape_node(tensor, fresh(tensor, shape)))
            tensor = nodes[-1].output
        if not in_order:
            nodes.append(transpose_node(tensor, self.order))
            tensor = nodes[-1].output
        return tensor


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sink, "TRANSPOSE")


def _sink(sweep: Sweep, node: Node) -> Replacement:
    tensors = node.present_inputs + node.outputs
    if any(t.dtype.kind not in "fiub" or (t.quant and not t.quant.per_tensor) for t in tensors):
        return None
    if node.op == "TRANSPOSE" and has_constant_parameters(node):
        return _merge(sweep, node)
    if node.op in ("PAD", "PADV2", "MIRROR_PAD") and has_constant_parameters(node):
        return _sink_operator(sweep, node, node.present_inputs[:1])
    op = plain(node).op
    if op in ELEMENTWISE or op in ("QUANTIZE", "DEQUANTIZE") or node.op in ("CONCATENATION", "PACK"):
        return _sink_operator(sweep, node, node.present_inputs)
    return None


def _merge(sweep: Sweep, node: Node) -> Replacement:
    earlier = _transposition(sweep, node.input(0), node.output.rank)
    if earlier.source is node.input(0):
        return None
    nodes: list[Node] = []
    result = earlier.then(permutation(node)).make(nodes)
    return [*nodes[:-1], nodes[-1].like(outputs=node.outputs)] if nodes else result


def _sink_operator(sweep: Sweep, node: Node, operands: list[Tensor]) -> Replacement:
    rank = node.output.rank - (node.op == "PACK")
    found = [_transposition(sweep, tensor, rank) for tensor in operands]
    # Only the operand that is made last can take the operator into its producer.
    latest = max(found, key=lambda each: sweep.position(each.source))
    if latest.moved == sorted(latest.moved) or sweep.producer(latest.source) is None:
        return None
    order = latest.order
    inverse = tuple(np.argsort(order).tolist())
    found = [each.then(inverse) for each in found]

    attrs, rest = node.attrs, node.inputs[len(operands) :]
    if node.op in ("CONCATENATION", "PACK"):
        # Each part is written by its own producer, so all must agree.
        if any(each.moved != sorted(each.moved) and not each.source.is_constant for each in found):
            return None
        axis = attrs["axis"] % node.output.rank
        if node.op == "PACK":
            order = (*(old + 1 for old in order[:axis]), 0, *(old + 1 for old in order[axis:]))
            inverse = tuple(np.argsort(order).tolist())
        attrs = {**attrs, "axis": order[axis]}
    elif rest:
        rest = [constant([paddings(node)[axis] for axis in inverse], np.int32), *rest[1:]]
    elif latest.source.size != node.output.size:
        return None

    nodes: list[Node] = []
    inputs = [each.make(nodes) for each in found]
    result = fresh(node.output, [node.output.shape[axis] for axis in inverse])
    sunk = node.like(inputs=[*inputs, *rest], outputs=[result], attrs=attrs)
    return [*nodes, sunk, transpose_node(result, order, node.output)]


def _transposition(sweep: Sweep, tensor: Tensor, rank: int) -> _Transposition:
    """`tensor`, widened to `rank`, as a transposition of an earlier one; failing that, of itself."""
    shape = (1,) * (rank - tensor.rank) + tensor.shape
    reshape = sweep.producer(tensor, "RESHAPE")
    node = sweep.producer(reshape.input(0) if reshape else tensor, "TRANSPOSE")
    if node and has_constant_parameters(node):
        source = node.input(0)
        if node.output.shape == shape:
            return _Transposition(source, source.shape, permutation(node))
        layout = Layout.dense(source.size).transposed(source.shape, permutation(node))
        axes = layout and layout.by_axis(shape)
        if axes and all(len(runs) <= 1 for runs in axes):
            stored = sorted(range(rank), key=lambda axis: -(axes[axis][0][1] if axes[axis] else source.size))
            return _Transposition(source, tuple(shape[axis] for axis in stored), tuple(np.argsort(stored).tolist()))
    return _Transposition(tensor, shape, tuple(range(rank)))
