"""Times kernel variants on the device, each in its place in the model."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

from ..backend.interfaces import Job
from ..device.cache import BinaryCache
from ..errors import UnsupportedError
from ..kernels.product.variants import OFFERED, launch_micros
from ..kernels.toolkit.context import Chooser
from .executable import Executable

ROUNDS = OFFERED
_REPEATS = 7
_WARM_UP_SECONDS = 0.4
# Timer noise should not displace a variant that the heuristics prefer.
_MARGIN = 0.98


def _warm_up(executable: Executable, seconds: float) -> None:
    """Keeps the device busy. An idle one drops its clock, to a fifth on some cards, and raises it slowly."""
    holdings = executable.holdings
    if holdings is None or holdings.context.info.kind == "software":
        return
    dispatches = tuple(dispatch for replay in executable.replays for dispatch in replay.job.dispatches)
    recording = holdings.own(holdings.context.device.record(Job((), dispatches, ())))
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        recording.run([], [])
    holdings.disown(recording)


def time_choices(
    executables: Sequence[Executable], repeats: int = _REPEATS, warm_up: float = _WARM_UP_SECONDS
) -> list[dict[str, float]]:
    """For each executable, seconds by tuning key. They take turns, so that drift hits all alike."""
    _warm_up(executables[0], warm_up)
    runs = [[[t for replay in each.replays for t in replay.profile()] for each in executables] for _ in range(repeats)]
    holdings = executables[0].holdings
    launch = launch_micros(holdings.context.info) * 1e-6 if holdings else 0.0
    found = []
    for executable, profiles in zip(executables, zip(*runs, strict=True), strict=True):
        totals: dict[str, float] = defaultdict(float)
        dispatches = [dispatch for replay in executable.replays for dispatch in replay.dispatches]
        for dispatch, times in zip(dispatches, zip(*profiles, strict=True), strict=True):
            if dispatch.choice is not None:
                totals[dispatch.choice] += max(median(times) + launch, 0)
        found.append(totals)
    return found


class Tuner:
    """Round r loads the whole model with the r-th variant of every problem, so one profile times them all."""

    def __init__(self, cache: BinaryCache) -> None:
        self.used = False
        self._cache = cache
        # The winning variant's repr, by key.
        self._best: dict[str, str] = {}

    def best(self, key: str, variants: Sequence[Any]) -> int:
        names = [repr(variant) for variant in variants[:ROUNDS]]
        return names.index(self._best[key]) if self._best.get(key) in names else 0

    def entries(self) -> list[tuple[str, bytes]]:
        return [(f"tuning {key}", name.encode()) for key, name in sorted(self._best.items())]

    def tune(self, load: Callable[[Chooser], Executable], keep: bool) -> Executable | None:
        """With `keep`, returns the first load if there was nothing to time."""
        self.used = True
        unknown: dict[str, list[str]] = {}
        rounds: list[Executable] = []

        def choose(key: str, variants: Sequence[Any]) -> int:
            if key not in self._best and (stored := self._cache.get(f"tuning {key}")) is not None:
                self._best[key] = stored.decode()
            names = [repr(variant) for variant in variants[:ROUNDS]]
            # A stored winner that is no longer offered was found by another release.
            if self._best.get(key) in names or len(names) == 1:
                return self.best(key, variants)
            unknown[key] = names
            return min(len(rounds), len(unknown[key]) - 1)

        try:
            for _ in _progress(ROUNDS):
                rounds.append(load(choose))
                memory = rounds[0].report.device.info.memory_bytes if rounds[0].report.device else 0
                crowded = (len(rounds) + 1) * rounds[0].report.arena_bytes > (memory or 4 << 30) // 4
                if crowded or len(rounds) >= max(map(len, unknown.values()), default=0):
                    break
            if not unknown:
                return rounds.pop() if keep else None
            times = time_choices(rounds)
        except UnsupportedError:
            return None
        finally:
            for executable in rounds:
                executable.close()
        won = {}
        for key, names in unknown.items():
            seconds = [each[key] * (1 if position else _MARGIN) for position, each in enumerate(times[: len(names)])]
            won[key] = names[seconds.index(min(seconds))]
        self._best.update(won)
        self._cache.put({f"tuning {key}": name.encode() for key, name in won.items()})
        return None


def _progress(rounds: int) -> Iterator[int]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from range(rounds)
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(range(rounds), "Tuning kernels", console=Console(stderr=True), transient=True)
