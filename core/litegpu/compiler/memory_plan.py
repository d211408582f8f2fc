"""Places intermediates in an arena, so that those never alive together share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_REPAIRS = 12


class Usage(NamedTuple):
    """`size` bytes, alive from step `first` to step `last`."""

    size: int
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True)
class MemoryPlan:
    # (buffer, offset) for each usage.
    places: list[tuple[int, int]]
    buffer_sizes: list[int]
    # The largest sum of aligned sizes alive at once, which no plan can beat.
    peak: int

    @property
    def nbytes(self) -> int:
        return sum(self.buffer_sizes)


def plan_memory(usages: Sequence[Usage], alignment: int, buffer_limit: int) -> MemoryPlan:
    """Tries several greedy orders and keeps the smallest result."""
    usages = [usage._replace(size=-(-usage.size // alignment) * alignment) for usage in usages]
    span = -(-buffer_limit // alignment) * alignment
    breadth: dict[int, int] = defaultdict(int)
    for usage in usages:
        for step in usage.steps:
            breadth[step] += usage.size
    peak = max(breadth.values(), default=0)

    def attempt(order: Sequence[int]) -> MemoryPlan:
        places = [divmod(address, span) for address in _place(usages, order, span)]
        sizes = [0] * (1 + max((buffer for buffer, _ in places), default=-1))
        for (buffer, offset), usage in zip(places, usages, strict=True):
            sizes[buffer] = min(max(sizes[buffer], offset + usage.size), span)
        return MemoryPlan(places, sizes, peak)

    tried: list[tuple[MemoryPlan, list[int]]] = []
    for order in _orders(usages, breadth):
        tried.append((attempt(order), order))
        if tried[-1][0].nbytes <= peak:
            break
    best, order = min(tried, key=lambda pair: pair[0].nbytes)
    plan = best
    # Then whatever ended above the peak goes first, in the hope that the rest fits around it.
    for _ in range(_REPAIRS):
        if best.nbytes <= peak:
            break
        ends = [
            buffer * span + offset + usage.size for (buffer, offset), usage in zip(plan.places, usages, strict=True)
        ]
        order = [i for i in order if ends[i] > peak] + [i for i in order if ends[i] <= peak]
        plan = attempt(order)
        best = min(best, plan, key=lambda each: each.nbytes)
    return best


def _orders(usages: Sequence[Usage], breadth: dict[int, int]) -> Iterator[list[int]]:
    indices = range(len(usages))
    yield sorted(indices, key=lambda i: -usages[i].size)
    yield sorted(indices, key=lambda i: (-max(breadth[step] for step in usages[i].steps), -usages[i].size))
    yield sorted(indices, key=lambda i: -usages[i].size * len(usages[i].steps))
    yield sorted(indices, key=lambda i: (-len(usages[i].steps), -usages[i].size))
    yield sorted(indices, key=lambda i: (usages[i].first, -usages[i].size))
    yield sorted(indices, key=lambda i: (-usages[i].last, -usages[i].size))


def _place(usages: Sequence[Usage], order: Sequence[int], span: int) -> list[int]:
    """The lowest free address for each in turn, in a space where a new buffer starts every `span` bytes."""
    addresses = [0] * len(usages)
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in order:
        usage, address = usages[index], 0
        for start, end in sorted({block for step in usage.steps for block in taken[step]}):
            if address + usage.size <= start:
                break
            address = max(address, end)
            if address % span + usage.size > span:
                address = -(-address // span) * span
        addresses[index] = address
        for step in usage.steps:
            taken[step].append((address, address + usage.size))
    return addresses
