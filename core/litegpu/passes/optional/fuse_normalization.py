"""Replaces the many operators of a layer, group or RMS normalisation by one.

x -> MEAN -> SQUARED_DIFFERENCE -> MEAN -> ADD -> RSQRT -> MUL -> SUB -> MUL -> ADD
                                                      becomes      x -> NORMALIZE -> MUL(scale) -> ADD(shift)

Converters order the arithmetic in many ways, so it is the algebra that is matched, and not the operators.
"""

from __future__ import annotations

import heapq

import numpy as np

from ...descriptors import Layout
from ...graph import Constant, Graph, Node, Shape, Tensor, constant
from ...ops.reduce import reduced_axes
from ..families import RESHAPES
from .polynomials import VIEWS, Algebra, Powers, Value, are_opposite, moved
from .rewriting import fresh, has_constant_parameters, reshape_node, rewrite, transpose_node

_SCALED, _SCALED_MEAN = Powers(element=1, inverse_spread=1), Powers(mean=1, inverse_spread=1)
# No form in use has half as many.
_MOST_NODES = 64


def fuse_normalization(graph: Graph) -> Graph:
    finder = _Finder(graph)
    for node in graph.nodes:
        if node.op in ("MEAN", "SUM") and node.output.dtype == np.float32 and has_constant_parameters(node):
            finder.start_at(node)
    return rewrite(graph, lambda _, node: finder.found.get(node.output)) if finder.found else graph


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.found: dict[Tensor, list[Node]] = {}
        self._graph, self._producers, self._readers = graph, graph.producers(), graph.readers()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._outputs = set(graph.outputs)
        self._taken: set[Node] = set()

    def start_at(self, reduction: Node) -> None:
        if reduction in self._taken or reduction.input(0).size <= reduction.output.size:
            return
        source, views = self._source(reduction.input(0))
        rows = _rows(source, views, reduction)
        if rows is None:
            return
        algebra = Algebra(source, rows, source.size // reduction.output.size)
        result = self._first_normalised(algebra, source)
        inside = self._private_nodes(algebra, source, result) if result else None
        if result is None or inside is None:
            return
        # Made in the order that its reader wants, the result can take that reader in.
        while result not in self._outputs and len(self._readers[result]) == 1:
            reader = self._readers[result][0]
            if reader.op not in VIEWS or not algebra.follow(reader):
                break
            result = reader.output
        self._taken |= inside
        self.found[result] = _replacement(algebra, source, result, self._constants(inside))

    def _constants(self, nodes: set[Node]) -> list[Constant]:
        ordered = sorted(nodes, key=self._positions.__getitem__)
        return [tensor.value for node in ordered for tensor in node.present_inputs if tensor.value]

    def _source(self, tensor: Tensor) -> tuple[Tensor, list[Node]]:
        """What `tensor` is a view of, or the square of one; and the views in between."""
        views: list[Node] = []
        while tensor in self._producers and tensor not in self.found:
            node = self._producers[tensor]
            if node.op in VIEWS and has_constant_parameters(node):
                views.insert(0, node)
            elif not self._is_square(node):
                break
            tensor = node.input(0)
        return tensor, views

    def _is_square(self, node: Node) -> bool:
        if node.op == "POW":
            exponent = node.input(1).data
            return exponent is not None and exponent.size == 1 and exponent.item() == 2
        if node.op != "MUL" or node.input(0).size != node.output.size:
            return node.op == "SQUARE"
        return self._unreshaped(node.input(0)) is self._unreshaped(node.input(1))

    def _unreshaped(self, tensor: Tensor) -> Tensor:
        """A converter may leave a reshape on one of a square's factors alone."""
        while tensor in self._producers and self._producers[tensor].op in RESHAPES:
            tensor = self._producers[tensor].input(0)
        return tensor

    def _first_normalised(self, algebra: Algebra, source: Tensor) -> Tensor | None:
        waiting = sorted({self._positions[node] for node in self._readers[source]})
        seen = set(waiting)
        while waiting and len(algebra.values) < _MOST_NODES:
            node = self._graph.nodes[heapq.heappop(waiting)]
            value = algebra.follow(node)
            if value and algebra.spread and _is_normalised(value, algebra.spread.centred):
                return node.output
            for position in {self._positions[reader] for reader in self._readers[node.output]} - seen if value else ():
                seen.add(position)
                heapq.heappush(waiting, position)
        return None

    def _private_nodes(self, algebra: Algebra, source: Tensor, result: Tensor) -> set[Node] | None:
        """The nodes that compute `result` from views of `source`, unless anything else needs one of them."""
        views = {source}
        for tensor in algebra.values:
            node = self._producers.get(tensor)
            if node and node.op in VIEWS and node.input(0) in views:
                views.add(tensor)
        needed = {result}
        for tensor in reversed(algebra.values):
            if tensor in needed:
                needed.update(t for t in self._producers[tensor].present_inputs if t not in views and not t.is_constant)
        inside = {self._producers[tensor] for tensor in needed}
        shared = any(t in self._outputs or not inside.issuperset(self._readers[t]) for t in needed - {result})
        return None if shared else inside


def _rows(source: Tensor, views: list[Node], reduction: Node) -> Layout | None:
    """Which of the reduction's outputs each element of `source` goes into."""
    layout: Layout | None = Layout.dense(source.size)
    for view in views:
        layout = moved(layout, view)
    by_axis = layout.by_axis(reduction.input(0).shape) if layout else None
    if by_axis is None:
        return None
    axes, count, runs = reduced_axes(reduction), 1, []
    for axis in reversed(range(len(by_axis))):
        for size, stride in reversed(by_axis[axis]):
            runs.append((stride, size, 0 if axis in axes else count))
            count *= 1 if axis in axes else size
    return Layout.of((size, row_stride) for _, size, row_stride in sorted(runs, reverse=True))


def _is_normalised(value: Value, centred: bool) -> bool:
    if set(value.terms) - {Powers()} != ({_SCALED, _SCALED_MEAN} if centred else {_SCALED}):
        return False
    return not centred or are_opposite(value.terms[_SCALED], value.terms[_SCALED_MEAN])


def _replacement(algebra: Algebra, source: Tensor, result: Tensor, constants: list[Constant]) -> list[Node]:
    value = algebra.values[result]
    assert value.rows and value.elements and algebra.spread
    runs = value.elements.runs
    stored = sorted(runs, key=lambda run: -run[1])
    nodes = [reshape_node(source, fresh(source, [size for size, _ in stored]))]
    nodes.append(transpose_node(nodes[-1].output, tuple(stored.index(run) for run in runs)))
    shape = [size for size, _ in value.rows.runs]
    nodes.append(reshape_node(nodes[-1].output, fresh(source, shape)))
    axes = tuple(axis for axis, (_, stride) in enumerate(value.rows.runs) if not stride)
    attrs = {"axes": axes, **algebra.spread._asdict()}
    nodes.append(Node("NORMALIZE", [nodes[-1].output], [fresh(result, shape)], attrs))
    nodes.append(reshape_node(nodes[-1].output, fresh(result, result.shape)))
    for op, powers, neutral in (("MUL", _SCALED, 1), ("ADD", Powers(), 0)):
        factor = _compact(value.terms.get(powers, np.array(neutral)), result.shape)
        if (factor != neutral).any():
            operands: list[Tensor | None] = [nodes[-1].output, constant(_named(factor.astype(np.float32), constants))]
            nodes.append(Node(op, operands, [fresh(result, result.shape)], {"fused_activation_function": "NONE"}))
    nodes[-1].outputs = [result]
    return nodes


def _named(factor: np.ndarray, constants: list[Constant]) -> Constant:
    """Mostly it is one of the file's, which a plan can then name rather than hold."""
    alike = (each for each in constants if (each.size, each.dtype) == (factor.size, factor.dtype))
    found = next((each for each in alike if np.array_equal(each.array().ravel(), factor.ravel())), factor)
    return Constant.of(found).reshape(factor.shape)


def _compact(factor: np.ndarray, shape: Shape) -> np.ndarray:
    """The smallest array that broadcasts to the same values."""
    factor = factor.reshape((1,) * (len(shape) - factor.ndim) + factor.shape)
    for axis in range(factor.ndim):
        first = factor.take([0], axis)
        if (factor == first).all():
            factor = first
    return factor
