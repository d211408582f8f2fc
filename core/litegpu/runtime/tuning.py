"""Times kernel variants on the device, each in its place in the model."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from ..backend.interfaces import Job
from ..device.cache import Cache
from ..errors import UnsupportedError
from ..kernels.product.variants import OFFERED, launch_micros
from .executable import Executable

ROUNDS = OFFERED
_REPEATS = 7
_WARM_UP_SECONDS = 0.4
# Timer noise should not displace a variant that the heuristics prefer.
_MARGIN = 0.98


def _warm_up(executable: Executable, seconds: float) -> None:
    """Keeps the device busy. An idle one drops its clock, to a fifth on some cards, and raises it slowly."""
    holdings = executable.holdings
    if holdings.context.info.kind == "software":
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
    launch = launch_micros(executables[0].holdings.context.info) * 1e-6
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

    def __init__(self, cache: Cache, identity: str) -> None:
        self._cache, self._prefix = cache, f"{identity}tuning "
        # The winning variant's name, by key.
        self._best: dict[str, str] = {}

    def entries(self) -> dict[str, bytes]:
        return {self._prefix + key: name.encode() for key, name in sorted(self._best.items())}

    def choices(
        self, offered: Mapping[str, Sequence[str]], load: Callable[[Mapping[str, str], int], Executable]
    ) -> dict[str, str]:
        """The quickest of each problem's variants. `load` takes the choices made so far, and the round."""
        for key, stored in zip(offered, self._cache.get_all(self._prefix + key for key in offered), strict=True):
            if stored is not None:
                self._best.setdefault(key, stored.decode())
        # A stored winner that is no longer offered was found by another release.
        unknown = {key: names for key, names in offered.items() if len(names) > 1 and self._best.get(key) not in names}
        rounds: list[Executable] = []
        try:
            for trial in _progress(min(max(map(len, unknown.values())), ROUNDS)) if unknown else ():
                rounds.append(load(self._best, trial))
                memory = rounds[0].holdings.context.info.memory_bytes
                if (len(rounds) + 1) * rounds[0].report.arena_bytes > (memory or 4 << 30) // 4:
                    break
            times = time_choices(rounds) if rounds else []
        except UnsupportedError:
            return dict(self._best)
        finally:
            for executable in rounds:
                executable.close()
        for key, names in unknown.items():
            seconds = [each[key] * (1 if position else _MARGIN) for position, each in enumerate(times[: len(names)])]
            self._best[key] = names[seconds.index(min(seconds))]
        self._cache.put({self._prefix + key: self._best[key].encode() for key in unknown})
        return dict(self._best)


def _progress(rounds: int) -> Iterable[int]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(range(rounds), "Tuning kernels", console=console, transient=True, disable=not console.is_terminal)
