"""Orders a batch's kernels, and finds where they need barriers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..backend.interfaces import BufferView
from ..codegen.kernel import Kernel
from ..codegen.transformer import Hazards
from ..descriptors import Storage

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


def barriers(kernels: Sequence[Kernel], places: Mapping[Storage, BufferView]) -> list[bool]:
    """For each kernel, whether its bytes clash with those of any kernel since the last barrier."""

    def overlap(a: Storage, b: Storage) -> bool:
        x, y = places[a], places[b]
        return x.buffer is y.buffer and x.offset < y.offset + y.size and y.offset < x.offset + x.size

    found: list[bool] = []
    read: set[Storage] = set()
    written: set[Storage] = set()
    run = 0
    for kernel in kernels:
        reads, writes = [storage for storage in kernel.reads if storage.data is None], kernel.writes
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
