"""`litegpu.Delegate`, for the `experimental_delegates` of LiteRT's own interpreter."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..backend.choice import named_choice, usable_devices
from ..errors import InputError
from ..graph import Graph, Node, Origin
from ..options import Options
from ..runtime.engine import Engine, memory_needed, resolve_options
from ..runtime.gl_binding import GlBindings
from ..runtime.report import Report, combine, op_reports
from . import callbacks
from .claiming import Claims, claim, nodes_inside
from .cutting import check_bindings, cut
from .delegated_node import Partition
from .graph_reader import COMPOSITE, callee, read_subgraph
from .native import Subgraph, Subset


@dataclass
class _Taken:
    """What became of one subgraph."""

    left: dict[Origin, str]
    fallbacks: dict[Origin, str]
    partitions: list[Partition]
    # The subgraphs of the composites that LiteRT keeps, and those that the partitions have taken in.
    called: set[int]
    inlined: set[int]


def _callees(graph: Graph, claims: Claims) -> tuple[set[int], set[int]]:
    inlined = (each for node in graph.nodes if node not in claims.left for each in (node, *nodes_inside(node)))
    return _decompositions(claims.left), _decompositions(inlined)


def _decompositions(nodes: Iterable[Node]) -> set[int]:
    return {callee(node) for node in nodes if node.op == COMPOSITE}


def _in_use(taken: dict[int, _Taken]) -> list[_Taken]:
    """Without the decompositions that run only as part of their callers' partitions.

    They are delegated all the same, as nothing tells whether one is also a signature or the body of a loop.
    """
    inlined = {index for each in taken.values() for index in each.inlined} - {0}
    idle = {i: taken[i] for i in inlined & taken.keys() if not any(part.invoked for part in taken[i].partitions)}
    found = [each for index, each in taken.items() if index not in idle]
    for each in found:
        found += [idle.pop(index) for index in each.called & idle.keys()]
    return found


class Delegate:
    """Runs on the GPU each operator that it can, and leaves the others to LiteRT. Keywords set fields of `Options`."""

    def __init__(self, options: Options | None = None, **fields: Any) -> None:
        self.options = resolve_options(options, fields)
        # The device starts once the model's size is known, but a wrong name can be refused now.
        if named_choice(self.options) != (None, None):
            usable_devices(self.options)
        self._bindings = GlBindings(self.options)
        self._engine: Engine | None = None
        self._lock = threading.Lock()
        # The interpreter that came last, by the address of its first subgraph, and its subgraphs by index.
        self._interpreter = 0
        self._taken: dict[int, _Taken] = {}
        self._address = callbacks.register(self)

    def bind_gl_buffer(self, buffer: Any, tensor_index: int, dtype: Any = "float32", layout: str = "BHWC") -> None:
        """Makes a moderngl buffer, or a GL buffer's name, hold an input or output of the main graph.

        Call it before the delegate is given to an interpreter.
        """
        self._bindings.bind(buffer, tensor_index, dtype, layout)

    @property
    def report(self) -> Report:
        """For the interpreter that was given the delegate last, at its current shapes."""
        device = self._engine.device if self._engine else None
        taken = _in_use(dict(self._taken))
        left = [Report(device, cpu_ops=op_reports(each.left)) for each in taken]
        return combine(device, left + [partition.report for each in taken for partition in each.partitions])

    def get_serialized_binary_cache(self) -> bytes:
        """The kernels that `allocate_tensors` and later calls have compiled."""
        return self._engine.serialized_binary_cache() if self._engine else b""

    def __reduce__(self) -> NoReturn:
        raise InputError("a Delegate cannot be copied or pickled; make another from its options")

    def _get_native_delegate_pointer(self) -> int:
        """LiteRT's interpreter asks for this."""
        self._bindings.freeze()
        return self._address

    def _take(self, subgraph: Subgraph) -> dict[Subset, Partition]:
        index, interpreter = subgraph.locate()
        read = read_subgraph(subgraph, index)
        with self._lock:
            engine = self._engine_for(read.graph)
            # A new interpreter may lie where an old one did, but the old one's partitions are then all retired.
            ours = [partition for taken in self._taken.values() for partition in taken.partitions]
            if interpreter != self._interpreter or (index == 0 and all(partition.retired for partition in ours)):
                self._interpreter, self._taken = interpreter, {}
            claims = claim(subgraph, read, engine)
            taken = _Taken(claims.reasons, claims.fallbacks, [], *_callees(read.graph, claims))
            for each in _in_use(self._taken | {index: taken}):
                engine.refuse_fallback(each.fallbacks)
            parts = cut(read.graph, claims)
            bindings = self._bindings if index == 0 and self._bindings else None
            if bindings:
                check_bindings(bindings, read.graph, claims, parts)
            shape_values: dict[int, np.ndarray] = {}
            taken.partitions = [Partition(subgraph, part, engine, bindings, shape_values) for part in parts]
            self._taken[index] = taken
        return dict(zip(claims.subsets, taken.partitions, strict=True))

    def _engine_for(self, graph: Graph) -> Engine:
        """One serves all partitions, subgraphs and interpreters, which thus share equal weights."""
        if self._engine is None:
            self._engine = Engine(self.options, memory_needed([graph]))
            weakref.finalize(self, self._engine.close_when_safe).atexit = False
        self._engine.check_usable()
        return self._engine
