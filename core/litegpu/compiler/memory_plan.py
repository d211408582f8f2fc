"""Places intermediates in an arena, so that those never alive together share bytes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import UnsupportedError
from ..graph.sizes import current, larger, varies

_REPAIRS = 12


class Usage(NamedTuple):
    """`size` bytes, alive from step `first` to step `last`."""

    size: int
    first: int
    last: int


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
    if varies(*(usage.size for usage in usages)):
        now = plan_memory([usage._replace(size=current(usage.size)) for usage in usages], alignment, buffer_limit)
        return _stretched(now, usages, alignment, buffer_limit)
    usages = [usage._replace(size=-(-usage.size // alignment) * alignment) for usage in usages]
    span = -(-buffer_limit // alignment) * alignment
    changes = np.zeros(max((usage.last for usage in usages), default=0) + 2, np.int64)
    for size, first, last in usages:
        changes[first] += size
        changes[last + 1] -= size
    breadth = changes.cumsum()
    peak = int(breadth.max())
    nodes = [_tree_nodes(first, last, len(breadth)) for _, first, last in usages]

    def attempt(order: Sequence[int]) -> MemoryPlan:
        places = [divmod(address, span) for address in _place(usages, nodes, order, span)]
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


def _stretched(now: MemoryPlan, usages: Sequence[Usage], alignment: int, buffer_limit: int) -> MemoryPlan:
    """For run-time sizes: each lies above all that it lies above now, so no two overlap that do not now."""
    starts = [(*place, True, i) for i, place in enumerate(now.places)]
    ends = [(buffer, offset + current(usages[i].size), False, i) for buffer, offset, _, i in starts]
    places, tops = list(now.places), [0] * len(now.buffer_sizes)
    for buffer, _, is_start, i in sorted(starts + ends):
        if is_start:
            places[i] = buffer, tops[buffer]
        else:
            tops[buffer] = larger(tops[buffer], places[i][1] + -(-usages[i].size // alignment) * alignment)
    if any(top > -(-buffer_limit // alignment) * alignment for top in tops):
        raise UnsupportedError("a buffer of the arena would be above the device's limit")
    return MemoryPlan(places, tops, now.peak)


def _orders(usages: Sequence[Usage], breadth: np.ndarray) -> Iterator[list[int]]:
    indices = range(len(usages))
    yield sorted(indices, key=lambda i: -usages[i].size)
    yield sorted(indices, key=lambda i: (-breadth[usages[i].first : usages[i].last + 1].max(), -usages[i].size))
    yield sorted(indices, key=lambda i: -usages[i].size * (usages[i].last - usages[i].first + 1))
    yield sorted(indices, key=lambda i: (usages[i].first - usages[i].last, -usages[i].size))
    yield sorted(indices, key=lambda i: (usages[i].first, -usages[i].size))
    yield sorted(indices, key=lambda i: (-usages[i].last, -usages[i].size))


def _tree_nodes(first: int, last: int, steps: int) -> tuple[list[int], list[int]]:
    """In a binary tree over the steps: the nodes that together cover `first` to `last`, and all above those."""
    leaves = 1 << (steps - 1).bit_length()
    low, high, covering = first + leaves, last + leaves + 1, []
    while low < high:
        covering += [low] * (low & 1) + [high - 1] * (high & 1)
        low, high = (low + 1) >> 1, high >> 1
    above: set[int] = set()
    for node in covering:
        while (node := node >> 1) and node not in above:
            above.add(node)
    return covering, sorted(above)


def _place(
    usages: Sequence[Usage], nodes: Sequence[tuple[list[int], list[int]]], order: Sequence[int], span: int
) -> list[int]:
    """The lowest free address for each in turn, in a space where a new buffer starts every `span` bytes."""
    addresses = [0] * len(usages)
    # For each node, the bytes taken during all of its steps and during any, as the sorted edges of merged ranges.
    throughout: dict[int, list[int]] = defaultdict(list)
    at_times: dict[int, list[int]] = defaultdict(list)
    for index in order:
        size, (covering, above) = usages[index].size, nodes[index]
        taken = [edges for edges in [*map(at_times.get, covering), *map(throughout.get, above)] if edges]
        address, tried = 0, -1
        while address != tried:
            tried = address
            for edges in taken:
                while (at := bisect_right(edges, address)) < len(edges) and (at & 1 or edges[at] < address + size):
                    address = edges[at | 1]
            if address % span and address % span + size > span:
                address += -address % span
        addresses[index] = address
        for edges in [*(throughout[node] for node in covering), *(at_times[node] for node in covering + above)]:
            low, high = bisect_left(edges, address), bisect_right(edges, address + size)
            edges[low:high] = [address] * (~low & 1) + [address + size] * (~high & 1)
    return addresses
