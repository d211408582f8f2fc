"""Serves a graph's changing shapes from a few plans whose kernels take the sizes as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..compiler import Plan
from ..compiler.binding import Binder
from ..device.holdings import Holdings
from ..errors import DeviceError, Error
from ..graph import Shape
from ..graph.sizes import MARK
from .engine import Engine
from .executable import Executable
from .plan_cache import KeyedGraph, uses_registered_operators

_PLANS_KEPT = 32
_BAKED = "each size is compiled anew, since {}"


@dataclass
class _Family:
    """A plan with run-time sizes."""

    binder: Binder
    sources: list[str]
    variable_shapes: dict[str, Shape]
    # Its programs, which outlast the sizes that are loaded.
    holdings: Holdings
    records: dict[str, bytes]


class Sizer:
    """The first shapes are baked. An axis is a run-time size once it has been seen to change."""

    def __init__(self, engine: Engine, notes: set[str]) -> None:
        self._engine, self._notes = engine, notes
        # The last used comes last.
        self._families: list[_Family] = []
        # For each input and axis: a number that it shares with those that have always been equal to it. And the
        # sizes of the first call, of which those that have changed since are gone.
        self._groups: dict[tuple[int, int], int] = {}
        self._steady: dict[tuple[int, int], int] = {}

    def compile(self, graph: KeyedGraph, shapes: Sequence[Shape]) -> Executable:
        engine = self._engine
        engine.check_usable()
        if found := self._known(shapes):
            return self._load(*found)
        groups, steady = self._regrouped(shapes)
        varying = tuple(
            tuple(0 if (at, axis) in steady or not size else groups[at, axis] for axis, size in enumerate(shape))
            for at, shape in enumerate(shapes)
        )
        executable, why = None, ""
        if any(map(any, varying)) and engine.device is not None and not (why := self._obstacle(graph)):
            try:
                found = self._trace(graph, shapes, varying)
            except (DeviceError, MemoryError):
                raise
            # Compiling with plain numbers either gives the proper error, or shows that there is none.
            except Exception as error:
                why = MARK.sub("?", str(error) if isinstance(error, Error) else f"run-time sizes led to {error!r}")
        executable = self._load(*found) if found else engine.compile(graph, shapes)
        self._notes.update([_BAKED.format(why)] if why else [])
        self._groups, self._steady = groups, steady
        return executable

    def _regrouped(self, shapes: Sequence[Shape]) -> tuple[dict[tuple[int, int], int], dict[tuple[int, int], int]]:
        sizes = {(at, axis): size for at, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        numbers: dict[tuple[int, int], int] = {}
        groups = {
            place: numbers.setdefault((self._groups.get(place, 0), size), len(numbers) + 1)
            for place, size in sizes.items()
        }
        return groups, dict(sizes.items() & self._steady.items()) if self._groups else sizes

    def _obstacle(self, graph: KeyedGraph) -> str:
        settings = self._engine.settings()
        if settings.priority == "min_latency":
            return "min_latency tunes each"
        if settings.passes:
            return "a plugin's own passes need known shapes"
        return "a registered operator needs known shapes" if uses_registered_operators(graph.make()) else ""

    def _known(self, shapes: Sequence[Shape]) -> tuple[_Family, Plan] | None:
        for family in reversed(self._families):
            if family.variable_shapes == self._engine.variables.shapes and (plan := family.binder.bind(shapes)):
                self._families.sort(key=lambda each: each is family)
                return family, plan
        return None

    def _trace(self, graph: KeyedGraph, shapes: Sequence[Shape], varying: tuple[Shape, ...]) -> tuple[_Family, Plan]:
        engine = self._engine
        with engine.planned(graph, replace(engine.settings(shapes), varying=varying)) as (plan, sources, records):
            holdings = engine.hold_programs(plan, sources)
        self._families.append(
            family := _Family(Binder(plan), sources, dict(engine.variables.shapes), holdings, records)
        )
        if len(self._families) > _PLANS_KEPT:
            self._families.pop(0).holdings.release()
        bound = family.binder.bind(shapes)
        assert bound is not None, "a plan holds for the shapes that it was made for"
        return family, bound

    def _load(self, family: _Family, plan: Plan) -> Executable:
        return self._engine.adopt(self._engine.load(plan, family.sources), family.records)

    def close(self) -> None:
        while self._families:
            self._families.pop().holdings.release()
