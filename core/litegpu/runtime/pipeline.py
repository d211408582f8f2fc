"""Keeps two calls in flight, so that the host copies one's data while the device runs the other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from ..backend.interfaces import Recording
from .executable import Arrays, Executable
from .replay import Values
from .runner import Runner

_DEPTH = 2


class _Lane:
    """Recordings of its own, so that other calls of the model may come between its calls."""

    def __init__(self, runner: Runner, executable: Executable) -> None:
        assert executable.holdings is not None
        self.executable = executable
        self.pending: deque[tuple[Recording, Values]] = deque()
        self._runner = runner
        self._holdings = executable.holdings
        self._replay = executable.replays[0]
        self._idle: list[Recording] = []
        runner.pinned.append(executable)

    def submit(self, inputs: Arrays) -> None:
        if not self._idle:
            self._idle.append(self._holdings.own(self._holdings.context.device.record(self._replay.job)))
        graph = self.executable.graph
        # The caller may reuse an input's memory before an output that is that very input is handed back.
        values = {t: a.copy() if t in graph.outputs else a for t, a in zip(graph.inputs, inputs, strict=True)}
        self._replay.submit(self._idle[-1], values)
        self.pending.append((self._idle.pop(), values))
        self._holdings.unfinished[self.pending[-1][0]] = len(self._replay.job.downloads)

    def collect(self) -> Arrays:
        with self._runner.engine.lock:
            self._runner.engine.check_usable()
            recording, values = self.pending.popleft()
            self._idle.append(recording)
            del self._holdings.unfinished[recording]
            self._replay.collect(recording, values)
            return self.executable.results(values)

    def close(self) -> None:
        with self._runner.engine.lock:
            self._runner.pinned.remove(self.executable)
            for recording in self._idle + [recording for recording, _ in self.pending]:
                self._holdings.disown(recording)


def pipelined(runner: Runner, calls: Iterable[Arrays]) -> Iterator[Arrays]:
    """The results of `calls`, in order. If getting a call fails, those before it are still delivered."""
    lane: _Lane | None = None
    source = iter(calls)
    try:
        while True:
            try:
                inputs = next(source, None)
                with runner.engine.lock:
                    runner.engine.check_usable()
                    compiled = None if inputs is None else runner.prepare([array.shape for array in inputs])
            except Exception:
                while lane and lane.pending:
                    yield lane.collect()
                raise
            if lane and compiled is not lane.executable:
                while lane.pending:
                    yield lane.collect()
                lane, finished = None, lane
                finished.close()
            if inputs is None:
                return
            with runner.engine.lock:
                runner.engine.check_usable()
                compiled = runner.prepare([array.shape for array in inputs])
                if isinstance(compiled, Executable) and compiled.is_one_batch:
                    lane = lane or _Lane(runner, compiled)
                    lane.submit(inputs)
                else:
                    results = runner.run(inputs)
            if lane is None:
                yield results
            elif len(lane.pending) == _DEPTH:
                yield lane.collect()
    finally:
        if lane:
            lane.close()
