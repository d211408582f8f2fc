"""Cuts work into submissions short enough for a system that resets a GPU which stays busy.

one kernel of 3 times the limit   ->   groups 0..n | groups n..2n | groups 2n..3n
many small kernels                ->   a b c | d e | f g h
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..backend.info import GpuInfo
from ..codegen.kernel import Kernel, within_binding_limits
from ..descriptors import BufferDescriptor, TensorDescriptor
from ..graph.sizes import varies

# On a small GPU, moving a value to or from memory takes as long as this many multiply-adds.
_MOVE = 8


def work_of(kernel: Kernel) -> int:
    """An estimate, in multiply-adds."""
    moved = sum(arg.view.layout.size for arg in kernel.args.values() if isinstance(arg, TensorDescriptor))
    loads = kernel.groups * kernel.threads * kernel.lanes * kernel.element_reads
    return (
        kernel.multiplies + loads + _MOVE * moved + sum(work_of(each) for each in (kernel.stage, kernel.tail) if each)
    )


def submissions(kernels: Iterable[Kernel], info: GpuInfo) -> Iterator[list[tuple[Kernel, bool]]]:
    """For each kernel its parts, and whether each starts a new submission. A work group is never cut."""
    limit, held = info.max_submission_work, 0
    for kernel in kernels:
        work = work_of(kernel) if limit else 0
        step = kernel.groups if work <= limit else max(kernel.groups * limit // work, 1)
        parts, first = [], 0
        while first < kernel.groups:
            part = kernel if step == kernel.groups else _part(kernel, first, step, info)
            first, share = first + step, work * part.groups // kernel.groups
            flush = held > 0 and held + share > limit
            held = share if flush else held + share
            parts.append((part, flush))
        yield parts


def _part(kernel: Kernel, first: int, count: int, info: GpuInfo) -> Kernel:
    """The parts share one program if there is a binding left to tell them apart."""
    part = replace(kernel, groups=min(count, kernel.groups - first), first_group="args.first_group.Read(0)")
    if varies(first):
        return replace(part, first_group=str(first))
    part.args = {**kernel.args, "first_group": BufferDescriptor(np.array([first], np.int32), 1)}
    return (
        part if within_binding_limits(part.arguments, info) else replace(part, args=kernel.args, first_group=str(first))
    )
