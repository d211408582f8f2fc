"""Makes one dispatch of small kernels that may run side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from ..backend.info import GpuInfo
from ..codegen.kernel import Kernel
from ..codegen.side_by_side import SideBySide
from ..codegen.size_reads import leaves_room
from ..codegen.transformer import Hazards
from ..descriptors import Storage
from ..graph.sizes import varies
from ..kernels.product.costs import compute_units
from .schedule import waves

_MOST_MEMBERS, _MOST_PLAIN_THREADS = 6, 1 << 15
# A product with more threads than this for each compute unit takes far longer than its launch.
_MOST_UNIT_THREADS = 1024
# With fewer registers a product may spill, and needs a program to itself to be told so.
_AMPLE_REGISTERS = 256
# Waves that a kernel may wait for a partner, if that delays no result.
_LONGEST_WAIT = 4


def merge_side_by_side(kernels: Sequence[Kernel], info: GpuInfo, timed: Container[str | None]) -> list[Kernel]:
    """`timed` has the keys of the tuning choices whose kernels must stay apart."""
    soonest = {kernel: number for number, wave in enumerate(waves(kernels)) for kernel in wave}
    after, hazards = _waves_after(kernels), Hazards()
    count = max(after.values(), default=-1) + 1
    sets: dict[int, list[list[Kernel]]] = defaultdict(list)
    # By wave and size of group, the latest set.
    open_sets: dict[tuple[int, int], list[Kernel]] = {}
    # Those with the least time to spare come first, so that the others can wait for them.
    for kernel in sorted(kernels, key=lambda each: (-after[each], -soonest[each])):
        first = hazards.latest(kernel) + 1
        small = kernel.choice not in timed and _is_small(kernel, info)
        wait = max(min(count - 1 - after[kernel] - first, _LONGEST_WAIT * _is_launch_bound(info)), 0)
        for wave in range(first, first + wait + 1) if small else ():
            if (members := open_sets.get((wave, kernel.threads))) and _fit_together(members, kernel, info):
                members.append(kernel)
                break
        else:
            sets[wave := first].append(members := [kernel])
            if small:
                open_sets[wave, kernel.threads] = members
        hazards.note(kernel, wave)
    ordered = [members for wave in sorted(sets) for members in sets[wave]]
    return [members[0] if len(members) == 1 else SideBySide.of(members) for members in ordered]


def _waves_after(kernels: Sequence[Kernel]) -> dict[Kernel, int]:
    """How many waves must follow each kernel: `Hazards` backwards."""
    read: dict[Storage, int] = defaultdict(lambda: -1)
    changed: dict[Storage, int] = defaultdict(lambda: -1)
    after = {}
    for kernel in reversed(kernels):
        reads, writes = kernel.reads, kernel.writes
        later = [*(read[storage] for storage in writes), *(changed[storage] for storage in reads + writes)]
        after[kernel] = max(later, default=-1) + 1
        for table, storages in ((read, reads), (changed, [storage for storage in writes if storage.mutable])):
            table.update({storage: max(table[storage], after[kernel]) for storage in storages})
    return after


def _is_launch_bound(info: GpuInfo) -> bool:
    """The host launches each dispatch, and the card is quick enough to wait for it."""
    return info.kind == "discrete" and not info.replays_recording


def _is_small(kernel: Kernel, info: GpuInfo) -> bool:
    threads = kernel.groups * kernel.threads
    if varies(threads, *(array.length for array in kernel.shared)):
        return False
    if not (kernel.shared or kernel.multiplies or kernel.choice):
        return threads <= _MOST_PLAIN_THREADS
    roomy = not 0 < info.thread_registers < _AMPLE_REGISTERS
    # Arrays of one name become one, so they must be of one type. That also keeps out matrix units, which do not mix.
    alike = all(array.type == "vec4" for array in kernel.shared)
    return _is_launch_bound(info) and roomy and alike and threads <= compute_units(info) * _MOST_UNIT_THREADS


def _fit_together(members: Sequence[Kernel], kernel: Kernel, info: GpuInfo) -> bool:
    # No two bindings of a dispatch may overlap a write.
    reads, writes = set(kernel.reads), set(kernel.writes)
    clash = any(writes.intersection(each.reads + each.writes) or reads.intersection(each.writes) for each in members)
    if clash or len(members) == _MOST_MEMBERS:
        return False
    joined = SideBySide.of([*members, kernel])
    has_room = sum(array.nbytes for array in joined.shared) <= info.shared_memory_bytes
    return has_room and leaves_room(joined.arguments, info) and joined.groups <= info.max_work_groups**2
