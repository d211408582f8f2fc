"""What a call's copies to and from the device cost, apart from its kernels."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, replace

import numpy as np

from ..backend.interfaces import Job
from ..device.opened import Context
from .inspection import _executables
from .model import Function


@dataclass(frozen=True)
class Copies:
    """Those in one direction. Their time includes a round trip to the device for each batch of them."""

    count: int = 0
    nbytes: int = 0
    us: float = 0.0


def measure_copies(function: Function, runs: int) -> tuple[Copies, Copies]:
    """Up and down, at the shapes that were used last. It overwrites the inputs on the device."""
    totals = [Copies(), Copies()]
    for part in _executables(function):
        for replay in part.replays:
            assert part.holdings is not None
            alone = replace(replay.job, dispatches=(), private=frozenset())
            for way, job in enumerate([replace(alone, downloads=()), replace(alone, uploads=())]):
                if views := job.uploads + job.downloads:
                    us, total = _median_us(part.holdings.context, job, runs), totals[way]
                    totals[way] = Copies(
                        total.count + len(views), total.nbytes + sum(v.size for v in views), total.us + us
                    )
    return totals[0], totals[1]


def _median_us(context: Context, job: Job, runs: int) -> float:
    # Written to once, so that their pages exist.
    inputs, outputs = ([np.full(view.size, 0, np.uint8) for view in views] for views in (job.uploads, job.downloads))
    times = []
    with context.guard():
        recording = context.device.record(job)
        try:
            for _ in range(runs + 1):
                start = time.perf_counter()
                recording.run(inputs, outputs)
                times.append(time.perf_counter() - start)
        finally:
            recording.release()
    return statistics.median(times[1:]) * 1e6
