"""Times a model once on litegpu and on the real LiteRT, and remembers both times."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...device.cache import Cache

Call = Callable[[], object]

_SECONDS = 0.1
_FEWEST_RUNS = 3


class Times(NamedTuple):
    litegpu_ms: float
    litert_ms: float


def race(cache: Cache, conditions: Sequence[object], *entrants: Callable[[], Call]) -> Times:
    """`conditions` are all that the times depend on. Each entrant loads a model of its own, and gives one call."""
    name = f"race {conditions!r}"
    if (known := cache.get(name)) is not None:
        return Times(*json.loads(known))
    times = Times(*(_median_ms(enter()) for enter in entrants))
    cache.put({name: json.dumps(times).encode()})
    return times


def _median_ms(call: Call) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while (begun := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
        call()
        times.append(time.perf_counter() - begun)
    return statistics.median(times) * 1e3
