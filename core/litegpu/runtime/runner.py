"""One graph at whatever shapes it is called with."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..device.arrays import DeviceArray
from ..device.holdings import Holdings
from ..device.opened import out_of_memory
from ..graph import Graph, Origin, Shape, Tensor
from ..passes import DynamicShape
from .engine import Engine
from .executable import Arrays, Executable
from .plan_cache import KeyedGraph
from .report import Report, combine, op_reports
from .resident import Given, Resident, Targets, deliver, to_host
from .sizing import Sizer
from .stage_sizes import StageSizers
from .stages import Staged

# Each keeps an arena and a recording; weights are shared. More are kept while their arenas are small in all.
SHAPES_KEPT, _MOST_SHAPES_KEPT, _ARENA_BYTES_KEPT = 8, 128, 256 << 20
_RECOMPILING = "calls come in more shapes than are kept, so some are loaded again; pad inputs to fewer sizes"
_DETOUR = "on_device passed arrays through the host, which reads or makes them, or which no kernel takes as they are"


class Runner:
    """The caller holds the engine's lock."""

    def __init__(self, engine: Engine, lowered: Graph | KeyedGraph) -> None:
        self.engine = engine
        self.latest: Executable | Staged | None = None
        # By the pipeline that uses each. They are not to be evicted.
        self.pinned: dict[object, Executable] = {}
        self._last_report = Report(engine.device)
        # By the last call: bytes up and down, and whether arrays on the device had to pass through the host.
        self.moved = 0, 0, False
        # For all later reports.
        self.notes: set[str] = set()
        self._sizer, self._stages = Sizer(engine, self.notes), StageSizers(engine, self.notes)
        self._resident: dict[Executable, Resident] = {}
        self._latest_shapes: tuple[Shape, ...] = ()
        self._graph: Graph | KeyedGraph | None = lowered
        self._compiled: OrderedDict[tuple[Shape, ...], Executable | Staged] = OrderedDict()

    def prepare(self, shapes: Sequence[Shape]) -> Executable | Staged:
        key = tuple(shapes)
        if self.latest is not None and key == self._latest_shapes:
            return self.latest
        if key in self._compiled:
            self._compiled.move_to_end(key)
        else:
            try:
                self._compiled[key] = self._compile(key)
            except MemoryError as error:
                raise out_of_memory(error) from error
            self._evict()
        self.latest, self._latest_shapes = self._compiled[key], key
        return self.latest

    def _evict(self) -> None:
        pinned = self.pinned.values()
        idle = [(shapes, compiled) for shapes, compiled in self._compiled.items() if compiled not in pinned]
        room = _ARENA_BYTES_KEPT
        for age, (shapes, compiled) in enumerate(reversed(idle)):
            room -= compiled.report.arena_bytes if isinstance(compiled, Executable) else _ARENA_BYTES_KEPT
            if age >= (_MOST_SHAPES_KEPT if room > 0 else SHAPES_KEPT):
                self._compiled.pop(shapes).close()
                self.notes.add(_RECOMPILING)

    @property
    def _keyed(self) -> KeyedGraph:
        assert self._graph is not None, "the graph was dropped"
        if isinstance(self._graph, Graph):
            self._graph = KeyedGraph.of(self._graph)
        return self._graph

    def _compile(self, shapes: Sequence[Shape]) -> Executable | Staged:
        engine = self.engine
        try:
            return self._sizer.compile(self._keyed, shapes)
        except DynamicShape:
            return Staged(self._keyed.make(), shapes, engine.variables.shapes, self._stages.compile)

    def drop_graph(self) -> None:
        """Frees the host's copy of the weights, when no other shapes will come."""
        self._graph = None

    def forget(self) -> None:
        """Lets go of all but the report, once the engine is closed."""
        self._last_report, self.latest, self._graph = self.report, None, None
        self._compiled.clear()
        self._resident.clear()
        self._sizer.close()
        self._stages.close()

    def close(self) -> None:
        """Frees what was compiled, while the engine goes on."""
        compiled = list(self._compiled.values())
        self.forget()
        for each in compiled:
            each.close()

    def run(self, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        self.engine.check_usable()
        return self.execute(self.prepare([array.shape for array in inputs]), inputs, out)

    def execute(self, compiled: Executable | Staged, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        """Runs what `prepare` gave. `out` is not used if the outputs' shapes depend on the data."""
        self.engine.traffic.take()
        try:
            return compiled.run(inputs, out) if isinstance(compiled, Executable) else self._run_staged(compiled, inputs)
        except MemoryError as error:
            raise out_of_memory(error) from error
        finally:
            self.moved = self.engine.traffic.take()

    def execute_on_device(
        self,
        compiled: Executable | Staged,
        inputs: Given,
        out: Targets,
        check: Callable[[Sequence[Tensor | np.ndarray]], None],
    ) -> list[DeviceArray]:
        """`check` sees the outputs' shapes and types as soon as they are known."""
        engine = self.engine
        engine.traffic.take()
        try:
            if isinstance(compiled, Staged):
                idle = Holdings(engine.context, engine.constants, engine.traffic)
                results = self._run_staged(compiled, [to_host(idle, array) for array in inputs], check)
                return deliver(idle, results, out)
            check(compiled.graph.outputs)
            if compiled not in self._resident:
                self._resident = {each: kept for each, kept in self._resident.items() if not each.closed}
                self._resident[compiled] = Resident(compiled, engine.cache, careful=not engine.half_caches)
            return self._resident[compiled].run(inputs, out)
        except MemoryError as error:
            raise out_of_memory(error) from error
        finally:
            self.moved = engine.traffic.take()

    def _run_staged(
        self, staged: Staged, inputs: Sequence[np.ndarray], check: Callable[[Arrays], object] | None = None
    ) -> Arrays:
        with self.engine.variables.undone():
            results = staged.run(inputs)
            self.engine.refuse_fallback(self._staged_reasons(staged))
            if check:
                check(results)
        return results

    @staticmethod
    def _staged_reasons(staged: Staged) -> dict[Origin, str]:
        reason = "its output's shape depends on the data"
        return {origin: reason for node in staged.host_nodes for origin in node.origins}

    @property
    def report(self) -> Report:
        """For the shapes that were used last."""
        compiled, device = self.latest, self.engine.device
        if compiled is None:
            return self._last_report
        if isinstance(compiled, Staged):
            host = Report(device, cpu_ops=op_reports(self._staged_reasons(compiled)))
            report = combine(device, [host, *(part.report for part in compiled.parts)])
        else:
            report = compiled.report
        up, down, detoured = self.moved
        notes = report.notes + sorted(self.notes) + [_DETOUR] * detoured
        return replace(report, notes=notes, bytes_up=up, bytes_down=down, programs_compiled=self.engine.cache.compiled)
