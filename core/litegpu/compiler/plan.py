"""Everything about running a graph that can be worked out without touching the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..codegen.fuse_chained import FuseChainedProducts
from ..codegen.fuse_inplace import FuseInplaceUpdate, RemoveUnusedInplaceUpdates
from ..codegen.fuse_staged import FuseStagedInput
from ..codegen.kernel import Kernel
from ..codegen.selectors import selectors_used
from ..codegen.transformer import KernelGraph
from ..descriptors import Access, DataType, Storage, TensorDescriptor
from ..graph import Graph, Node, Origin
from ..kernels.toolkit.context import Batch, Lowering
from ..runtime.variables import Variables
from .memory_plan import MemoryPlan, Usage, plan_memory
from .partition import Branch, Loop, Partitioner, Step, batches_in
from .ports import Port
from .schedule import waves


@dataclass
class Plan:
    steps: list[Step]
    on_gpu: set[Origin]
    on_cpu: dict[Origin, str]
    # What lies in the arena, in the order of `memory.places`.
    usages: dict[Storage, Usage]
    memory: MemoryPlan


def make_plan(
    graph: Graph,
    ctx: Lowering,
    variables: Variables,
    external: Mapping[Port, Storage],
    fuse: bool = True,
    side_by_side: bool = True,
    refused: Mapping[Node, str] | None = None,
) -> Plan:
    """Without `side_by_side`, kernels keep the file's order if that needs less memory, at the price of barriers."""
    partitioner = Partitioner(ctx, variables, refused)
    steps = partitioner.run(graph, external)
    batches = list(batches_in(steps))
    outside = set(external.values())

    uses = Counter(storage for batch in batches for storage in _needs(batch))
    for batch in batches:
        own = Counter(storage for kernel in batch.kernels for storage in kernel.reads)
        kernels = KernelGraph(batch.kernels, [*outside, *(s for s in _made(batch) if uses[s] > own[s])])
        if fuse:
            kernels.apply(FuseInplaceUpdate(ctx.info))
            kernels.apply(FuseStagedInput(ctx.info, kernels))
            kernels.apply(FuseChainedProducts(ctx.info))
        kernels.apply(RemoveUnusedInplaceUpdates())
        batch.kernels = kernels.kernels
    if ctx.half:
        _narrow(batches)

    def arrange(in_waves: bool) -> tuple[MemoryPlan, dict[Storage, Usage], list[list[Kernel]]]:
        timeline = _Timeline(in_waves)
        timeline.add(steps)
        usages = {
            storage: Usage(storage.nbytes, first, last)
            for storage, (first, last) in timeline.spans.items()
            if storage.data is None and storage not in outside and not variables.holds(storage)
        }
        memory = plan_memory(list(usages.values()), max(ctx.info.offset_alignment, 16), ctx.info.max_buffer_bytes)
        return memory, usages, [batch.kernels for batch in batches]

    # The file's order comes first, since waves replace it.
    arrangements = [arrange(in_waves) for in_waves in ([True] if side_by_side else [False, True])]
    memory, usages, orders = min(reversed(arrangements), key=lambda arrangement: arrangement[0].nbytes)
    for batch, order in zip(batches, orders, strict=True):
        batch.kernels = order
    on_gpu = partitioner.on_gpu - partitioner.on_cpu.keys()
    return Plan(steps, on_gpu, partitioner.on_cpu, usages, memory)


def _needs(batch: Batch) -> list[Storage]:
    return [*batch.downloads.values(), *(storage for kernel in batch.kernels for storage in kernel.reads)]


def _made(batch: Batch) -> set[Storage]:
    return {storage for kernel in batch.kernels for storage in kernel.writes}


def _narrow(batches: Sequence[Batch]) -> None:
    """Stores as halves what may be, if each writer owns whole words: no device then needs 16-bit stores."""
    wide = {storage for batch in batches for storage in batch.downloads.values()}
    for kernel in (kernel for batch in batches for kernel in batch.kernels):
        used = selectors_used(kernel.code)
        for name, arg in kernel.args.items():
            if not isinstance(arg, TensorDescriptor) or Access.WRITE not in arg.access:
                continue
            if arg.for_selectors(used[name]).lanes != 4:
                wide.add(arg.view.storage)
    for storage in (storage for batch in batches for storage in _made(batch)):
        if storage.may_narrow and not storage.mutable and storage not in wide:
            storage.data_type = DataType.FLOAT16


class _Timeline:
    """Puts kernels in their final order, and notes the first and last step at which each storage is used."""

    def __init__(self, side_by_side: bool) -> None:
        self.spans: dict[Storage, tuple[int, int]] = {}
        self._side_by_side = side_by_side
        self._now = 0

    def add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Batch):
                self._add_batch(step)
            elif isinstance(step, Branch):
                self.add(step.then + step.otherwise)
            elif isinstance(step, Loop):
                start = self._now
                self.add(step.cond + step.body)
                # What a loop takes from outside must survive every trip.
                self._use([storage for storage, (first, last) in self.spans.items() if first < start <= last])
                self._now += 1

    def _add_batch(self, batch: Batch) -> None:
        flag = [batch.flag] if batch.flag else []
        groups = waves(batch.kernels) if self._side_by_side else [[kernel] for kernel in batch.kernels]
        batch.kernels = [kernel for group in groups for kernel in group]
        self._use([*batch.uploads.values(), *flag])
        for position, group in enumerate(groups):
            self._now += position > 0
            self._use([storage for kernel in group for storage in kernel.reads + kernel.writes])
        self._use([*batch.downloads.values(), *flag])
        self._now += 1

    def _use(self, storages: Sequence[Storage]) -> None:
        for storage in storages:
            self.spans[storage] = (self.spans.get(storage, (self._now,))[0], self._now)
