"""Orders the kernels, and finds where they need barriers and how long each storage lives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..codegen.kernel import Kernel
from ..codegen.transformer import Hazards
from ..descriptors import Storage
from ..kernels.toolkit.context import Draft
from .plan import Batch, Branch, Loop, Region, Step

# Bounds the quadratic search for overlaps; a barrier this rarely costs nothing.
_LONGEST_RUN = 64


def waves(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    """Groups of kernels that may run side by side, each as early as it can."""
    hazards = Hazards()
    groups: list[list[Kernel]] = []
    for kernel in kernels:
        wave = hazards.latest(kernel) + 1
        hazards.note(kernel, wave)
        if wave == len(groups):
            groups.append([])
        groups[wave].append(kernel)
    return groups


def barriers(kernels: Sequence[Kernel], places: Mapping[Storage, Region]) -> list[bool]:
    """For each kernel, whether its bytes clash with those of any kernel since the last barrier."""

    def overlap(a: Storage, b: Storage) -> bool:
        x, y = places[a], places[b]
        return x[:2] == y[:2] and x.offset < y.offset + y.size and y.offset < x.offset + x.size

    found: list[bool] = []
    read: set[Storage] = set()
    written: set[Storage] = set()
    run = 0
    for kernel in kernels:
        reads, writes = [storage for storage in kernel.reads if storage.value is None], kernel.writes
        clash = (
            run >= _LONGEST_RUN
            or any(overlap(a, b) for a in reads for b in written)
            or any(overlap(a, b) for a in writes for b in read)
            # Writers of one concatenation fill different elements.
            or any(overlap(a, b) and (a is not b or a.mutable) for a in writes for b in written)
        )
        if clash:
            read, written, run = set(), set(), 0
        read.update(reads)
        written.update(writes)
        run += 1
        found.append(clash)
    return found


class Timeline:
    """The kernels of each batch in order, and the first and last step at which each storage is used."""

    def __init__(self, steps: Sequence[Step], drafts: Mapping[Batch, Draft], side_by_side: bool) -> None:
        self.orders: dict[Batch, list[Kernel]] = {}
        self.spans: dict[Storage, tuple[int, int]] = {}
        self._drafts, self._side_by_side = drafts, side_by_side
        self._now = 0
        self._used: list[Storage] = []
        self._add(steps)

    def _add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Batch):
                self._add_batch(step, self._drafts[step])
            elif isinstance(step, Branch):
                self._add(step.then + step.otherwise)
            elif isinstance(step, Loop):
                start, earlier = self._now, len(self._used)
                self._add(step.cond + step.body)
                # What a loop takes from outside must survive every trip.
                self._use(
                    [storage for storage in dict.fromkeys(self._used[earlier:]) if self.spans[storage][0] < start]
                )
                self._now += 1

    def _add_batch(self, batch: Batch, draft: Draft) -> None:
        flag = [draft.flag] if draft.flag else []
        groups = waves(draft.kernels) if self._side_by_side else [[kernel] for kernel in draft.kernels]
        self.orders[batch] = [kernel for group in groups for kernel in group]
        self._use([*draft.uploads.values(), *flag])
        for position, group in enumerate(groups):
            self._now += position > 0
            self._use([storage for kernel in group for storage in kernel.reads + kernel.writes])
        self._use([*draft.downloads.values(), *flag])
        self._now += 1

    def _use(self, storages: Sequence[Storage]) -> None:
        self._used += storages
        for storage in storages:
            self.spans[storage] = (self.spans.get(storage, (self._now,))[0], self._now)
