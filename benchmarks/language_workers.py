"""A contender in a process of its own, which gets ready at once and measures when it is asked to."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from language_contenders import Measure, Row


def _serve(prepare: Callable[[], Measure], parent: Connection, log: Path) -> None:
    # A group of its own, so that the programs that it starts end with it.
    os.setsid()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        begun = time.monotonic()
        measure = prepare()
        parent.send({"ready_seconds": time.monotonic() - begun})
        parent.recv()
        parent.send(measure())
    except Exception as error:
        traceback.print_exc()
        parent.send({"failed": f"{type(error).__name__}: {error}"})
    # Freeing a device would disturb whoever is timed next.
    parent.poll(None)


class Worker:
    def __init__(self, prepare: Callable[[], Measure], log: Path, timeout: float) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._child, theirs = spawning.Pipe()
        self._process = spawning.Process(target=_serve, args=(prepare, theirs, log))
        self._process.start()
        theirs.close()
        self._log, self._timeout, self._asked = log, timeout, time.monotonic()
        self._row: Row = {}

    def _answer(self) -> None:
        try:
            in_time = self._child.poll(max(self._asked + self._timeout - time.monotonic(), 0))
            self._row |= self._child.recv() if in_time else {"failed": f"no answer in {self._timeout:g} s"}
        except (EOFError, ConnectionError):
            self._row["failed"] = "its process died"
        if "failed" in self._row:
            self.close()
            self._row["log"] = self._log.read_text(errors="replace")[-1500:] if self._log.exists() else ""

    def wait_until_ready(self) -> None:
        if not self._row:
            self._answer()

    def measure(self) -> Row:
        self.wait_until_ready()
        if "failed" not in self._row:
            self._asked = time.monotonic()
            with suppress(ConnectionError):
                self._child.send(None)
            self._answer()
        return self._row

    def kill(self) -> None:
        if not self._child.closed:
            self._child.close()
            assert self._process.pid is not None
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
