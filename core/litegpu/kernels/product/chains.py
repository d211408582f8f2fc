"""Ranks the ways to run two products, of which the first's rows go straight into the second.

A group that makes whole rows of the first can go on to multiply them, which saves a dispatch and a trip through
memory. But each group must then read all weights of both, so it pays for narrow layers only.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...backend.info import GpuInfo
from ..toolkit.template import ceil_div
from .blocked import Blocking
from .coefficients import WEIGHTS
from .costs import Size, Terms, blocking_terms, shared_bytes, whole_rows
from .variants import OFFERED, Variant, estimates, launch_micros, shortlist, timed_blockings, weighted

# A chain estimated to be slower by more than this is not worth tuning.
_DOUBT = 1.15


class Chained(NamedTuple):
    first: Blocking
    second: Blocking


class Apart(NamedTuple):
    first: Variant
    # The place of the second product's variant in its own ranking.
    rank: int


def tail_terms(size: Size, info: GpuInfo) -> tuple[np.ndarray, Terms]:
    """As `blocking_terms`, for the second product of a chain."""
    return blocking_terms(size, info, whole_rows(ceil_div(size.depth, 4), ceil_div(size.columns, 4)))


def _group_shape(table: np.ndarray) -> np.ndarray:
    """A number for a group's rows and threads, which the two products must agree on."""
    _, rows, _, across, deep, down, *_, spare = table
    return rows * down * 1024 + across * deep * down + spare


def timed_chains(first: Size, second: Size, info: GpuInfo, count: int) -> list[tuple[float, Chained]]:
    # The second product's indices may be worked out early, and then take a few registers from the first.
    leaner = replace(info, thread_registers=info.thread_registers - 4) if info.thread_registers else info
    heads, head_times = timed_blockings(first, leaner)
    whole = (heads[2] * heads[3] * 4 >= first.columns) & (heads[7] == 1)
    if not whole.any():
        return []
    heads, head_times = heads[:, whole], head_times[whole]
    tails, terms = tail_terms(second, info)
    i, j = np.nonzero(_group_shape(heads)[:, None] == _group_shape(tails))
    fits = shared_bytes(heads, first)[i] + shared_bytes(tails, second)[j] <= info.shared_memory_bytes
    i, j = i[fits], j[fits]
    times = head_times[i] + weighted(terms, WEIGHTS["Chained"])[j]
    return [
        (times[at], Chained(Blocking(*map(int, heads[:, i[at]])), Blocking(*map(int, tails[:, j[at]]))))
        for at in np.argsort(times, kind="stable")[:count]
    ]


@lru_cache(maxsize=4096)
def ranked_pairs(first: Size, second: Size, info: GpuInfo, count: int = OFFERED) -> list[Chained | Apart]:
    """The likeliest first; none if the two are better left to themselves."""
    alone = estimates(first, info, count)
    chains = timed_chains(first, second, info, count) if alone and not first.spread else []
    if not chains:
        return []
    apart_time = alone[0][0] + min((time for time, _ in estimates(second, info)), default=np.inf)
    apart_time += launch_micros(info, apart_time)
    chained: list[Chained | Apart] = [chain for _, chain in chains]
    apart: list[Chained | Apart] = [Apart(variant, rank) for rank, (_, variant) in enumerate(alone)]
    if chains[0][0] < apart_time:
        return shortlist(chained, apart, count)
    return shortlist(apart, chained, count) if chains[0][0] < _DOUBT * apart_time else []
