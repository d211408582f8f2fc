"""One model's share of a device: what its signatures and shapes have in common."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..backend.choice import Needs, candidates, named_choice
from ..backend.interfaces import BufferView
from ..backend.process import check_not_forked, fork_error, held_here, new_lock, run_when_safe
from ..compiler import Plan, Settings
from ..compiler.ports import Port
from ..device.cache import Cache, serialize
from ..device.holdings import Holdings, Traffic
from ..device.leases import free_idle
from ..device.opened import CompileError, Context, open_context, out_of_memory
from ..device.processor import HostContext
from ..device.shared_buffer import SharedBufferData
from ..errors import DeviceError, Error, FallbackWarning, InputError, UnsupportedError
from ..graph import Graph, Node, Origin, Shape, Tensor
from ..graph.scores import possible_scores
from ..options import Options
from ..passes import DynamicShape
from ..tflite.packing import stored_bits
from .executable import Executable, unpack_for_host
from .fitting import Fitter
from .loader import load_plan
from .plan_cache import Compiled, Encoder, KeyedGraph, through_cache, translate
from .report import Report, op_reports
from .tuning import Tuner
from .variables import Variables


def resolve_options(options: Options | None, fields: Mapping[str, Any]) -> Options:
    if options is not None and not isinstance(options, Options):
        raise InputError(f"options must be a litegpu.Options, not {type(options).__name__}")
    known = vars(options or Options())
    if unknown := sorted(fields.keys() - known.keys()):
        raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
    return Options(**{**known, **fields})


def memory_needed(graphs: Iterable[Graph]) -> Needs:
    """A lower bound (the constants, and the largest operator's tensors), and the largest tensor."""
    nodes, scores = list[Node](), set[Tensor]()
    for graph in graphs:
        nodes += graph.nodes
        scores |= possible_scores(graph)
    constants = {t.value: t.size * stored_bits(t.value) // 8 for node in nodes for t in node.present_inputs if t.value}
    held = [[t for t in node.present_inputs + node.outputs if t not in scores] for node in nodes]
    widest = max((sum(2 * t.size for t in tensors if not t.value) for tensors in held), default=0)
    largest = max((4 * t.size for tensors in held for t in tensors), default=0)
    return Needs(sum(constants.values()) // 2 + widest, largest)


def start_device(options: Options, needs: Needs | None = None, failed: Mapping[str, str] | None = None) -> Context:
    """The best device that starts, or else the host. `failed` says, by id, why some are to be passed over."""
    check_not_forked()
    named = named_choice(options) != (None, None)
    entries, reasons = candidates(options, needs)
    for entry in entries:
        if failed and entry.id in failed:
            reasons.append(f"{entry.id}: {failed[entry.id]}")
            continue
        try:
            context = open_context(entry)
        except DeviceError as error:
            reasons.append(f"{entry.id}: it failed to start: {error}")
            continue
        if entry.kind == "software":
            why = f" ({'; '.join(reasons)})" if reasons else ""
            _warn(f"running on the software driver {entry.name} ({entry.id}), which is far slower than a GPU{why}")
        return context
    why = "; ".join(reasons) or "no backend is installed"
    if named:
        raise DeviceError(f"the chosen device cannot be used: {why}")
    if not options.cpu_fallback:
        raise DeviceError(f"no GPU can be used, and cpu_fallback is off: {why}")
    _warn(f"no GPU can be used, so the model runs on the CPU through NumPy, slowly: {why}")
    return HostContext()


def open_likeliest(options: Options) -> None:
    """For another thread, ahead of `start_device`, which meets and reports any failure again."""
    if options.gl_context is None:
        for entry in candidates(options)[0][:1]:
            open_context(entry)


def _warn(problem: str) -> None:
    remedy = "Install your GPU's Vulkan, OpenCL or OpenGL driver; `litegpu devices` shows what is missing."
    warnings.warn(f"{problem}. {remedy}", FallbackWarning, stacklevel=2)


class Engine:
    """`optimized=False` leaves out every optional pass and all fusion, to check them against."""

    def __init__(
        self, options: Options, needs: Needs | None = None, optimized: bool = True, cache: Cache | None = None
    ) -> None:
        self.options, self._needs, self.optimized = options, needs, optimized
        # See `Settings`. Only for an owner that keeps the caches on the device, since the host converts slowly.
        self.half_caches = False
        # Graphs that its owner is about to ask for. Each is planned while the driver builds another's programs.
        self.soon: list[tuple[KeyedGraph, Sequence[Shape]]] = []
        self.cache = cache or Cache(options)
        self._take(start_device(options, needs))
        self.variables = Variables(self.context)
        # The devices that could not compile the model, with why. It can move on until it has put something on one.
        self._failed: dict[str, str] = {}
        self._may_move = named_choice(options) == (None, None)
        # What its owner wants in the blob too.
        self.records: dict[str, bytes] = {}
        # Held for the whole of a call, since calls share the arena and the state.
        self.lock = new_lock()
        self.closed = False
        self.traffic = Traffic()
        self._executables: set[Executable] = set()
        self._held: list[Holdings] = []
        self._unpacked: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()

    def _take(self, context: Context) -> None:
        self.context, self.device = context, context.listed
        self._planned_early: dict[str | None, tuple[Settings, Compiled]] = {}
        # Optional passes prepare for kernels, and would only hide operators from the host's report.
        self.optimized = self.optimized and self.device is not None
        self.constants = SharedBufferData(context)
        self.tuner = Tuner(self.cache, context.identity)

    def _move_on(self, error: CompileError) -> None:
        left = self.context.entry.id
        self._failed[left] = f"it failed to compile the model: {error}"
        context = start_device(self.options, self._needs, self._failed)
        self.variables.move_to(context)
        self._take(context)
        if self.device is not None:
            problem = f"{left} failed to compile the model, which runs on {self.device.id} instead: {error}"
            warnings.warn(problem, FallbackWarning, stacklevel=2)

    def check_usable(self) -> None:
        if self.closed:
            raise Error("this model has been closed; load it again")
        if self.context.forked:
            raise fork_error()

    def settings(self, shapes: Sequence[Shape] | None = None, ports: Iterable[Port] = ()) -> Settings:
        priority = self.options.inference_priority
        return Settings(
            shapes=None if shapes is None else tuple(shapes),
            variable_shapes=self.variables.shapes,
            ports=tuple(ports),
            half=bool(self.options.precision_loss_allowed) and priority != "max_precision",
            half_caches=self.half_caches,
            priority=priority,
            optimized=self.optimized,
            passes=self.context.own_passes(),
            kernels=self.context.own_kernels(),
        )

    def compile(
        self,
        graph: Graph | KeyedGraph,
        shapes: Sequence[Shape] | None = None,
        external: Mapping[Port, BufferView] | None = None,
    ) -> Executable:
        """`external` places some inputs and outputs in the caller's device memory. A plain graph is not cached."""
        keyed, external = KeyedGraph(lambda: graph) if isinstance(graph, Graph) else graph, external or {}
        with self.lock:
            self.check_usable()
            while True:
                try:
                    with self.planned(keyed, self.settings(shapes, external)) as (plan, sources, records):
                        return self.adopt(self.load(plan, sources, list(external.values())), records)
                except CompileError as error:
                    if external or not self._may_move:
                        raise
                    self._move_on(error)
                except MemoryError as error:
                    raise out_of_memory(error) from error

    def adopt(self, executable: Executable, records: dict[str, bytes]) -> Executable:
        """It is closed with the engine, and its records go in the blob."""
        executable.records = records
        self._executables = {each for each in self._executables if not each.closed} | {executable}
        return executable

    @contextmanager
    def planned(self, graph: KeyedGraph, settings: Settings) -> Iterator[Compiled]:
        """The programs that were built on the way last as long as the block."""
        known_settings, known = self._planned_early.pop(graph.key, (None, None))
        if known and known_settings == settings:
            yield known
            return
        meanwhile = partial(self._plan_early, *self.soon.pop()) if self.soon else None
        fitter = Fitter(self.context, self.cache, lambda plan: self.refuse_fallback(dict(plan.on_cpu)), meanwhile)
        with closing(fitter):
            compile = partial(self._plan, settings, fitter)
            yield through_cache(self.cache, self.context, graph, settings, compile, fitter.sources)

    def _plan_early(self, graph: KeyedGraph, shapes: Sequence[Shape]) -> None:
        """Whatever goes wrong comes up again when the graph is asked for."""
        settings = replace(self.settings(shapes), variable_shapes=dict(self.variables.shapes))
        with suppress(Error, DynamicShape), self.planned(graph, settings) as compiled:
            self.hold_programs(compiled.plan, compiled.sources)
            self._planned_early[graph.key] = settings, compiled

    def hold_programs(self, plan: Plan, sources: Sequence[str]) -> Holdings:
        """Until they are released, or the engine is closed."""
        holdings = Holdings(self.context, self.constants)
        self._held = [*(each for each in self._held if each.programs), holdings]
        holdings.programs = self.context.acquire_programs(dict(zip(sources, plan.shaders, strict=True)), self.cache)
        return holdings

    def _plan(self, settings: Settings, fitter: Fitter, graph: Graph, encoder: Encoder | None) -> Plan:
        plan, settings = fitter.without_spills(graph, settings, encoder)
        if settings.priority != "min_latency" or not plan.offered:
            return plan

        def trial(choices: Mapping[str, str], number: int) -> Executable:
            tried = fitter.runnable(graph, replace(settings, ports=(), choices=choices, trial=number))
            return self.load(tried, translate(tried, self.context, fitter.sources))

        # Trial runs must change neither the state nor the caller's memory.
        with self.variables.undone(always=True):
            choices = self.tuner.choices(plan.offered, trial)
        return fitter.runnable(graph, replace(settings, choices=choices))

    def refuse_fallback(self, reasons: Mapping[Origin, str]) -> None:
        if reasons and not self.options.cpu_fallback:
            listed = "; ".join(dict.fromkeys(f"{op.op} ({op.reason})" for op in op_reports(reasons)))
            raise UnsupportedError(f"cpu_fallback is off, but these would run on the CPU: {listed}")

    def load(self, plan: Plan, sources: Sequence[str], ports: Sequence[BufferView] = ()) -> Executable:
        """The caller closes what it gets."""
        self.refuse_fallback(dict(plan.on_cpu))
        holdings = Holdings(self.context, self.constants, self.traffic)

        def prepare() -> None:
            holdings.programs = self.context.acquire_programs(dict(zip(sources, plan.shaders, strict=True)), self.cache)
            self._may_move = False
            self.variables.adopt(plan)
            unpack_for_host(plan, self._unpacked)

        try:
            replays = load_plan(plan, sources, holdings, self.variables, ports, prepare)
        except BaseException:
            holdings.release()
            raise
        report = Report(
            self.device,
            op_reports(dict.fromkeys(plan.on_gpu, "")),
            op_reports(dict(plan.on_cpu)),
            sum(len(batch.launches) for batch in replays),
            sum(plan.arena),
            self.constants.nbytes,
        )
        return Executable(plan, replays, self.variables, holdings, report)

    def serialized_binary_cache(self) -> bytes:
        with self.lock:
            self.check_usable()
            records = self.records | self.tuner.entries()
            for each in self._executables:
                records |= {} if each.closed else each.records | self.context.binaries(each.holdings.programs)
            return serialize(sorted(records.items()))

    def close_when_safe(self) -> None:
        """For finalizers. Never waits for the lock, and frees everything at once if litegpu is idle."""
        self.closed = True
        run_when_safe(self.close)

    def interrupted(self) -> bool:
        """Whether this thread is in the middle of a call, as a signal handler or a custom operator is."""
        return held_here(self.lock)

    def close_after(self, cleanups: Sequence[Callable[[], None]]) -> None:
        """Runs an owner's cleanups and closes, once a call that is under way has ended."""
        if self.interrupted():
            run_when_safe(lambda: self.close_after(cleanups))
            return
        with self.lock:
            for cleanup in cleanups:
                cleanup()
            self.close()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            if self.context.forked:
                return
            while self._executables:
                self._executables.pop().close()
            while self._held:
                self._held.pop().release()
            self.variables.close()
            free_idle(self.context)
