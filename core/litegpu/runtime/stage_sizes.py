"""Gives run-time sizes to the stages of a graph whose shapes depend on the data.

What earlier stages have found, such as a count, comes as the shape of one more input, which has no elements:

SLICE(x, 0, [7])      becomes      SLICE(x, 0, SHAPE(sizes[7, 0])[:1])
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Graph, Node, Shape, Tensor, constant
from ..tflite.limits import MAX_RANK
from .engine import Engine
from .executable import Arrays, Executable
from .plan_cache import KeyedGraph
from .report import Report
from .sizing import Sizer

_GRAPHS_KEPT = 64


@dataclass
class _Stage:
    executable: Executable
    carriers: Arrays

    @property
    def report(self) -> Report:
        return self.executable.report

    def run(self, inputs: Arrays) -> Arrays:
        return self.executable.run(inputs + self.carriers)

    def close(self) -> None:
        self.executable.close()


class StageSizers:
    def __init__(self, engine: Engine, notes: set[str]) -> None:
        self._engine, self._notes = engine, notes
        self._sizers: OrderedDict[str, Sizer] = OrderedDict()

    def compile(self, graph: Graph, shapes: Sequence[Shape], found: Container[Tensor]) -> _Stage:
        """`graph` is not specialised. `found` holds the constants that may be others in the next call."""
        graph, carriers = _lifted(graph, found)
        shapes, key = [*shapes, *(each.shape for each in carriers)], KeyedGraph.of(graph).key
        if key is None:
            return _Stage(self._engine.compile(graph, shapes), carriers)
        sizer = self._sizers.setdefault(key, Sizer(self._engine, self._notes))
        self._sizers.move_to_end(key)
        if len(self._sizers) > _GRAPHS_KEPT:
            self._sizers.popitem(last=False)[1].close()
        return _Stage(sizer.compile(KeyedGraph(lambda: graph), shapes), carriers)

    def close(self) -> None:
        while self._sizers:
            self._sizers.popitem()[1].close()


def _lifted(graph: Graph, found: Container[Tensor]) -> tuple[Graph, Arrays]:
    """The graph with its further inputs, and arrays for those."""
    nodes: list[Node] = []
    inputs, carriers, computed = list(graph.inputs), [], {}
    for tensor in dict.fromkeys([*graph.readers(), *graph.outputs]):
        is_few_ints = tensor in found and tensor.dtype in (np.int32, np.int64) and 0 < tensor.size < MAX_RANK
        if not is_few_ints or not all(0 <= size < 1 << 31 for size in tensor.known.array().flat):
            continue
        # NumPy refuses a shape whose other axes multiply to too much, even if it is empty.
        if np.prod(np.maximum(tensor.known.array(), 1), dtype=float) > 1 << 60:
            continue
        carriers.append(np.empty((*tensor.known.array().flat, 0), np.uint8))
        inputs.append(Tensor("sizes", (0,) * (tensor.size + 1), np.dtype(np.uint8)))
        whole, part = (Tensor("sizes", (count,), tensor.dtype) for count in (tensor.size + 1, tensor.size))
        computed[tensor] = tensor.like(value=None)
        nodes += [
            Node("SHAPE", [inputs[-1]], [whole]),
            Node("SLICE", [whole, constant([0], np.int32), constant(part.shape, np.int32)], [part]),
            Node("RESHAPE", [part, constant(tensor.shape, np.int32)], [computed[tensor]]),
        ]
    return Graph([], inputs, graph.outputs, graph.name).with_nodes(nodes + graph.nodes, computed), carriers
