"""One model's share of a device: what its signatures and shapes have in common."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..backend.choice import Needs, candidates, named_choice
from ..backend.interfaces import BufferView
from ..backend.process import check_not_forked, fork_error, held_here, new_lock, run_when_safe
from ..compiler.partition import HostStep, Replan
from ..compiler.plan import Plan, make_plan
from ..compiler.ports import Port, without_results
from ..descriptors import Storage
from ..device.cache import BinaryCache
from ..device.opened import Context, open_context, out_of_memory
from ..device.shared_buffer import SharedBufferData
from ..errors import DeviceError, Error, FallbackWarning, InputError, UnsupportedError
from ..graph import Graph, Node, Origin
from ..kernels.toolkit.context import Chooser, Lowering
from ..options import Options
from ..passes.optional import optimize
from ..passes.optional.keep_precision import ranks_floats
from .executable import Executable
from .loader import Holdings, Loader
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
    nodes = [node for graph in graphs for node in graph.nodes]
    constants = {t: t.data.nbytes for node in nodes for t in node.present_inputs if t.data is not None}
    widest = max((sum(2 * t.size for t in n.present_inputs + n.outputs if t.data is None) for n in nodes), default=0)
    largest = max((4 * t.size for node in nodes for t in node.present_inputs + node.outputs), default=0)
    return Needs(sum(constants.values()) // 2 + widest, largest)


def start_device(options: Options, needs: Needs | None = None) -> Context | None:
    """The best device that starts; None if the CPU must do."""
    check_not_forked()
    named = named_choice(options) != (None, None)
    entries, reasons = candidates(options, needs)
    for entry in entries:
        try:
            context = open_context(entry)
        except DeviceError as error:
            reasons.append(f"{entry.id}: it failed to start: {error}")
            continue
        if entry.kind == "software":
            _warn(f"running on the software driver {entry.name} ({entry.id}), which is far slower than a GPU")
        return context
    why = "; ".join(reasons) or "no backend is installed"
    if named:
        raise DeviceError(f"the chosen device cannot be used: {why}")
    if not options.cpu_fallback:
        raise DeviceError(f"no GPU can be used, and cpu_fallback is off: {why}")
    _warn(f"no GPU can be used, so the model runs on the CPU through NumPy, slowly: {why}")
    return None


def _warn(problem: str) -> None:
    remedy = "Install your GPU's Vulkan, OpenCL or OpenGL driver; `litegpu devices` shows what is missing."
    warnings.warn(f"{problem}. {remedy}", FallbackWarning, stacklevel=2)


class Engine:
    """`optimized=False` leaves out every optional pass and all fusion, to check them against."""

    def __init__(self, options: Options, needs: Needs | None = None, optimized: bool = True) -> None:
        self.options = options
        self.optimized = optimized
        self.context = start_device(options, needs)
        self.device = self.context.entry if self.context else None
        self.variables = Variables(self.context)
        # Held for the whole of a call, since calls share the arena and the state.
        self.lock = new_lock()
        self.closed = False
        self._executables: set[Executable] = set()
        if self.context is not None:
            self.constants = SharedBufferData(self.context)
            self.cache = BinaryCache(self.context.entry, options)
            self.tuner = Tuner(self.cache)

    @property
    def half(self) -> bool:
        return bool(self.options.precision_loss_allowed) and self.options.inference_priority != "max_precision"

    def check_usable(self) -> None:
        if self.closed:
            raise Error("this model has been closed; load it again")
        if self.context is not None and self.context.pid != os.getpid():
            raise fork_error()

    def compile(self, graph: Graph, external: Mapping[Port, BufferView] | None = None) -> Executable:
        """`graph` must be specialised. `external` places some inputs and outputs in the caller's device memory."""
        with self.lock:
            self.check_usable()
            try:
                return self._compile(graph, external)
            except MemoryError as error:
                raise out_of_memory(error) from error

    def _compile(self, graph: Graph, external: Mapping[Port, BufferView] | None) -> Executable:
        if self.context is None:
            reasons = {origin: "there is no usable GPU" for node in graph.walk() for origin in node.origins}
            steps = [HostStep(node) for node in graph.nodes]
            return Executable(graph, steps, {}, self.variables, Report(None, [], op_reports(reasons)))

        external = external or {}
        graph, executable = self.prepare(graph), None
        if self.options.inference_priority == "min_latency":
            # Trial runs must change neither the state nor the caller's memory.
            with self.variables.preserved():
                executable = self.tuner.tune(lambda chooser: self._load(graph, {}, chooser), keep=not external)
        executable = executable or self._load(graph, external, self.tuner.best if self.tuner.used else None)
        self._executables = {each for each in self._executables if not each.closed} | {executable}
        return executable

    def prepare(self, graph: Graph) -> Graph:
        """Runs the plugin's passes and the optional ones."""
        assert self.context is not None
        for own_pass in self.context.entry.plugin.hooks.litegpu_passes(info=self.context.info) or ():
            graph = own_pass(graph)
        return optimize(graph, self.context.info, self.half) if self.optimized else graph

    def plan(self, graph: Graph, external: Mapping[Port, Storage], chooser: Chooser | None = None) -> Plan:
        assert self.context is not None
        info = self.context.info
        own_kernels = self.context.entry.plugin.hooks.litegpu_kernels(info=info)
        priority = self.options.inference_priority
        side_by_side = priority != "min_memory_usage"
        refused: dict[Node, str] = {}
        while True:
            ctx = Lowering(info, self.half and not ranks_floats(graph), chooser, own_kernels, priority)
            try:
                return make_plan(graph, ctx, self.variables, external, self.optimized, side_by_side, refused)
            except Replan as late:
                refused[late.node] = str(late)

    def refuse_fallback(self, reasons: Mapping[Origin, str]) -> None:
        if reasons and not self.options.cpu_fallback:
            listed = "; ".join(dict.fromkeys(f"{op.op} ({op.reason})" for op in op_reports(reasons)))
            raise UnsupportedError(f"cpu_fallback is off, but these would run on the CPU: {listed}")

    def _load(self, graph: Graph, external: Mapping[Port, BufferView], chooser: Chooser | None) -> Executable:
        assert self.context is not None
        storages = {port: port.storage(graph) for port in external}
        plan = self.plan(graph, storages, chooser)
        self.refuse_fallback(plan.on_cpu)
        holdings = Holdings(self.context, self.constants)
        try:
            loader = Loader(holdings, self.variables, {storages[port]: place for port, place in external.items()})
            replays = loader.load(plan, self.cache)
        except BaseException:
            holdings.release()
            raise
        report = Report(
            self.device,
            op_reports(dict.fromkeys(plan.on_gpu, "")),
            op_reports(plan.on_cpu),
            sum(len(replay.dispatches) for replay in replays.values()),
            plan.memory.nbytes,
            self.constants.nbytes,
        )
        return Executable(without_results(graph, external), plan.steps, replays, self.variables, report, holdings)

    def serialized_binary_cache(self) -> bytes:
        with self.lock:
            self.check_usable()
            if self.context is None:
                return b""
            programs = {t: p for each in self._executables if each.holdings for t, p in each.holdings.programs.items()}
            with self.context.guard():
                binaries = [(text, program.binary()) for text, program in sorted(programs.items())]
            return self.cache.serialize([*((t, b) for t, b in binaries if b), *self.tuner.entries()])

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
            if self.context is not None and self.context.pid != os.getpid():
                return
            while self._executables:
                self._executables.pop().close()
            self.variables.close()
