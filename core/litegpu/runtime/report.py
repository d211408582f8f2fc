"""Where a model runs, and what it takes there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..backend.discovery import DeviceEntry
from ..graph import CUSTOM, Origin


@dataclass(frozen=True)
class OpReport:
    """An operator of the file: number `index` of its subgraph."""

    op: str
    index: int
    subgraph: int = 0
    # Why it is not on the GPU.
    reason: str = ""


@dataclass(frozen=True)
class Report:
    # None if everything runs on the CPU.
    device: DeviceEntry | None
    # Operators that were folded into constants, or whose results nothing needs, are in neither list.
    gpu_ops: list[OpReport] = field(default_factory=list)
    cpu_ops: list[OpReport] = field(default_factory=list)
    dispatches: int = 0
    arena_bytes: int = 0
    weight_bytes: int = 0
    # Costs that a caller might not expect, such as a GL buffer that is copied through the host.
    notes: list[str] = field(default_factory=list)
    # Of the last call. Counters say nothing of the model, so reports are equal without them.
    bytes_up: int = field(default=0, compare=False)
    bytes_down: int = field(default=0, compare=False)
    # By the driver, since loading began. Those that came from a cache do not count.
    programs_compiled: int = field(default=0, compare=False)


def op_reports(reasons: Mapping[Origin, str]) -> list[OpReport]:
    return [
        OpReport(origin.op.removeprefix(CUSTOM), origin.position, origin.subgraph, reason)
        for origin, reason in sorted(reasons.items())
    ]


def combine(device: DeviceEntry | None, reports: Iterable[Report]) -> Report:
    """One report for the parts of a model, which share their weights."""
    parts = list(reports)
    on_cpu = {(op.subgraph, op.index): op for part in parts for op in part.cpu_ops}
    on_gpu = {(op.subgraph, op.index): op for part in parts for op in part.gpu_ops}
    return Report(
        device,
        [op for key, op in sorted(on_gpu.items()) if key not in on_cpu],
        [op for _, op in sorted(on_cpu.items())],
        sum(part.dispatches for part in parts),
        sum(part.arena_bytes for part in parts),
        max((part.weight_bytes for part in parts), default=0),
        list(dict.fromkeys(note for part in parts for note in part.notes)),
    )
