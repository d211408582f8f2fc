"""Ranks a product's variants for a device, by a weighted sum of the terms in costs.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from ...backend.info import GpuInfo
from ..toolkit.template import ceil_div
from .blocked import DIRECT, Blocking
from .coefficients import WEIGHTS
from .costs import Size, Terms, blocking_terms
from .lanes import Lanes
from .matrix_costs import fragment_terms, lane_terms
from .matrix_units import Fragments

Variant = Blocking | Fragments | Lanes
# Microseconds, and what takes them.
Estimate = tuple[float, Variant]
OptionT = TypeVar("OptionT")

# How many variants of a problem are offered for tuning.
OFFERED = 12
# Microseconds that a launch from the host takes, and the most of that which does not hide behind other kernels.
_LAUNCH, _MOST_UNHIDDEN = 7.0, 5.0
# Timestamps make each dispatch of a replay take this much longer.
_TIMESTAMP = 1.0
# Numbers of rows at which a variant for run-time sizes is judged.
_PROBES = 6
# Loop trips that one 4-vector of depth may cost on a driver that unrolls nothing.
_TRIPS_PER_STEP = 48

TERMS: dict[type[Variant], Callable[[Size, GpuInfo], tuple[np.ndarray, Terms]]] = {
    Blocking: blocking_terms,
    Fragments: fragment_terms,
    Lanes: lane_terms,
}


def launch_micros(info: GpuInfo, work: float = 0, kernels: int = 2) -> float:
    """What a dispatch costs beyond the time between its timestamps, which is what the weights are fitted to.

    It may be one of those that cut a kernel into several, which together take `work` microseconds.
    """
    unhidden = (kernels * _LAUNCH - work) / (kernels - 1)
    return -_TIMESTAMP if info.replays_recording else min(max(unhidden, -_TIMESTAMP), _MOST_UNHIDDEN)


def weighted(terms: Terms, weights: dict[str, float]) -> np.ndarray:
    return np.sum([weight * terms[name] for name, weight in weights.items()], axis=0)


def _timed(kind: type[Variant], size: Size, info: GpuInfo) -> tuple[np.ndarray, np.ndarray]:
    if size.most_rows:
        return _timed_for_all_rows(kind, size, info)
    table, terms = TERMS[kind](size, info)
    times = weighted(terms, WEIGHTS[kind.__name__])
    return table, times + launch_micros(info, times.min(initial=np.inf)) * (terms["join"] + terms["producer"])


def _timed_for_all_rows(kind: type[Variant], size: Size, info: GpuInfo) -> tuple[np.ndarray, np.ndarray]:
    """By the most that each loses against the best for any number of rows. The best for one number may just fill
    the device there, and take twice as long for a row more."""
    table, typical_times = _timed(kind, size._replace(most_rows=0), info)
    names, times, loss = _names(table), np.full(len(typical_times), np.inf), np.ones(len(typical_times))
    for rows in np.geomspace(size.most_rows, max(size.rows**2 / size.most_rows, 1), _PROBES):
        others, their_times = _timed(kind, size._replace(rows=round(rows), most_rows=0), info)
        # One that is not listed for fewer rows is no slower there than it was for more.
        _, ours, theirs = np.intersect1d(names, _names(others), return_indices=True)
        times[ours] = their_times[theirs]
        loss = np.maximum(loss, times / their_times.min(initial=np.inf)) if len(ours) else loss
    kept = np.isfinite(loss)
    if not kept.any():
        return table, typical_times
    return table[:, kept], loss[kept] / loss.min() * typical_times[loss.argmin()]


def _names(table: np.ndarray) -> np.ndarray:
    """A variant's fields as one value."""
    return np.ascontiguousarray(table.T, np.int16).view(f"S{2 * len(table)}").ravel()


@lru_cache(maxsize=4)
def timed_blockings(size: Size, info: GpuInfo) -> tuple[np.ndarray, np.ndarray]:
    """All that fit, one a column, and the estimate for each."""
    return _timed(Blocking, size, info)


def _kinds(size: Size, info: GpuInfo) -> list[type[Variant]]:
    if size.spread or not size.matrix_units:
        return [Lanes if size.spread else Blocking]
    plain_halves = size.a_bytes == 2 and not size.unpacking
    return [Blocking, Fragments, Lanes] if info.matrix_lanes and plain_halves else [Blocking, Fragments]


@lru_cache(maxsize=4096)
def estimates(size: Size, info: GpuInfo, count: int = OFFERED) -> list[Estimate]:
    """The likeliest variants, best first. There are none for a software device, which the weights do not fit."""
    best: list[Estimate] = []
    for kind in _kinds(size, info) if info.kind != "software" else ():
        table, times = timed_blockings(size, info) if kind is Blocking else _timed(kind, size, info)
        best += [(times[i], kind(*map(int, table[:, i]))) for i in np.argsort(times, kind="stable")[:count]]
    return sorted(best, key=lambda pair: pair[0])[:count]


def ranked(size: Size, info: GpuInfo, count: int = OFFERED) -> list[Variant]:
    return [variant for _, variant in estimates(size, info, count)] or for_processors(size, info)


def shortlist(favoured: Sequence[OptionT], others: Sequence[OptionT], count: int) -> list[OptionT]:
    """Mostly one form of a problem, but enough of another that tuning can overrule the estimate."""
    others = others[: count // 3]
    return [*favoured[: count - len(others)], *others]


def for_processors(size: Size, info: GpuInfo) -> list[Variant]:
    """A CPU gains nothing from shared memory, and compiles short kernels sooner."""
    if size.spread:
        return [Lanes(2, 1, 1, 1, 1, 1, 1, 1)]
    depth4, columns4 = ceil_div(size.depth, 4), ceil_div(size.columns, 4)
    split = ceil_div(depth4 * _TRIPS_PER_STEP, info.max_loop_trips) if info.max_loop_trips else 1
    across = 8 if columns4 > 4 else 2 if columns4 > 1 else 1
    if split > 1 and split * size.batches * size.rows * columns4 * 16 > info.max_buffer_bytes:
        return []
    heights = [rows for rows in (4, 2, 1) if rows == 1 or size.rows * across >= 32 * rows]
    others = size.batches * split * ceil_div(columns4, across)
    heights = [rows for rows in heights if others * ceil_div(size.rows, rows * 32 // across) <= info.max_work_groups**2]
    return [Blocking(DIRECT, rows, 1, across, 1, 32 // across, 1, split) for rows in heights]
