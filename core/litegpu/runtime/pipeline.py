"""Keeps two calls in flight, so that the host copies one's data while the device runs the other."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ..backend.interfaces import Recording
from ..backend.process import run_when_safe
from ..device.holdings import Holdings
from .executable import Arrays, Executable
from .replay import Values
from .runner import Runner
from .stages import Staged

_DEPTH = 2


class _Lane:
    """Recordings of its own, so that other calls of the model may come between its calls."""

    def __init__(self, runner: Runner, executable: Executable) -> None:
        self.executable = executable
        self.pending: deque[tuple[Recording, Values, Callable[[], None]]] = deque()
        self._runner = runner
        self._traffic = executable.holdings.traffic
        # Apart from the executable's, so that `close` finds them all wherever Ctrl-C has come.
        self._holdings = Holdings(executable.holdings.context, executable.holdings.constants)
        self._replay = executable.replays[0]
        self._idle: list[Recording] = []
        self._passed_through = set(executable.graph.inputs) & set(executable.graph.outputs)

    def submit(self, inputs: Arrays) -> None:
        if self not in self._runner.pinned:
            self._runner.pinned[self] = self.executable
            self.executable.before_close.append(self._holdings.release)
        if not self._idle:
            self._idle.append(self._holdings.record(self._replay.job))
        graph = self.executable.graph
        # The caller may reuse an input's memory before an output that is that very input is handed back.
        values = {t: a.copy() if t in self._passed_through else a for t, a in zip(graph.inputs, inputs, strict=True)}
        self._traffic.take()
        land = self._replay.submit(self._idle[-1], values, streamed=True)
        self._runner.moved = self._traffic.take()
        self.pending.append((self._idle.pop(), values, land))
        self._holdings.unfinished[self.pending[-1][0]] = len(self._replay.job.downloads)

    def collect(self) -> Arrays:
        with self._runner.engine.lock:
            self._runner.engine.check_usable()
            recording, values, land = self.pending.popleft()
            self._idle.append(recording)
            del self._holdings.unfinished[recording]
            land()
            return self.executable.results(values)

    def drain(self) -> Iterator[Arrays]:
        while self.pending:
            yield self.collect()

    def close(self) -> None:
        """May be called again, and then does what an interrupt has left undone."""
        with self._runner.engine.lock:
            self._runner.pinned.pop(self, None)
            # A closed engine frees them itself, and a forked child must not wait for its parent's work.
            if self._runner.engine.closed or self._holdings.context.forked:
                return
            self._holdings.release()
            with suppress(ValueError):
                self.executable.before_close.remove(self._holdings.release)


def pipelined(
    runner: Runner, prepare: Callable[[Arrays], Executable | Staged], calls: Iterable[Arrays]
) -> Iterator[Arrays]:
    """The results of `calls`, in order. If a call fails, those before it are still delivered."""
    engine, source = runner.engine, iter(calls)
    lane: _Lane | None = None
    inputs: Arrays | None = None
    try:
        while True:
            results = None
            try:
                inputs = next(source, None) if inputs is None else inputs
                if inputs is None:
                    break
                with engine.lock:
                    engine.check_usable()
                    compiled = prepare(inputs)
                    if lane is None and isinstance(compiled, Executable) and compiled.may_overlap:
                        lane = _Lane(runner, compiled)
                    if lane is None:
                        results, inputs = runner.execute(compiled, inputs), None
                    elif compiled is lane.executable:
                        lane.submit(inputs)
                        inputs = None
            except Exception:
                yield from lane.drain() if lane else ()
                raise
            if results is not None:
                yield results
            elif lane and inputs is not None:
                # The shapes have changed, so this item waits for the lane to empty.
                yield from lane.drain()
                lane.close()
                lane = None
            elif lane and len(lane.pending) == _DEPTH:
                yield lane.collect()
        if lane:
            yield from lane.drain()
            # Here rather than below, where nothing would finish it after an interrupt.
            lane.close()
            lane = None
    finally:
        # The garbage collector may be what ends this generator.
        if lane:
            run_when_safe(lane.close)
