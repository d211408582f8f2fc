"""Times kernel variants on the device, each in its place in the model."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

from ..errors import UnsupportedError
from ..kernels.lowering import Chooser
from .cache import BinaryCache
from .executable import Executable

ROUNDS = 12
_REPEATS = 9
# Timer noise should not displace a variant that the heuristics prefer.
_MARGIN = 0.98


def time_choices(executable: Executable, repeats: int = _REPEATS) -> dict[str, float]:
    """Seconds of device time for each tuning key."""
    totals: dict[str, float] = defaultdict(float)
    for replay in executable.replays:
        runs = [replay.profile() for _ in range(repeats)]
        for dispatch, times in zip(replay.dispatches, zip(*runs, strict=True), strict=True):
            if dispatch.choice is not None:
                totals[dispatch.choice] += median(times)
    return totals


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

    def tune(self, load: Callable[[Chooser], Executable]) -> None:
        self.used = True
        unknown: dict[str, list[str]] = {}
        times: dict[str, list[float]] = defaultdict(list)

        def choose(key: str, variants: Sequence[Any]) -> int:
            if key not in self._best and (stored := self._cache.get(f"tuning {key}")) is not None:
                self._best[key] = stored.decode()
            if key in self._best or len(variants) == 1:
                return self.best(key, variants)
            unknown[key] = [repr(variant) for variant in variants[:ROUNDS]]
            return min(len(times[key]), len(unknown[key]) - 1)

        for _ in _progress(ROUNDS):
            executable = load(choose)
            try:
                open_keys = [key for key in unknown if len(times[key]) < len(unknown[key])]
                measured = time_choices(executable) if open_keys else {}
            except UnsupportedError:
                return
            finally:
                executable.close()
            for key in open_keys:
                times[key].append(measured.get(key, 0.0) * (1 if times[key] else _MARGIN))
            if all(len(times[key]) == len(names) for key, names in unknown.items()):
                break
        won = {key: names[times[key].index(min(times[key]))] for key, names in unknown.items()}
        self._best.update(won)
        self._cache.put({f"tuning {key}": name.encode() for key, name in won.items()})


def _progress(rounds: int) -> Iterator[int]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from range(rounds)
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(range(rounds), "Tuning kernels", console=Console(stderr=True), transient=True)
