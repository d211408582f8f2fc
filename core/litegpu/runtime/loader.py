"""Puts a plan on a device: memory, weights, programs and recordings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..backend.interfaces import BufferView, Dispatch, Job, Texture
from ..codegen.selectors import grid
from ..compiler.plan import Batch, Plan, Region, walk
from ..descriptors import Access
from ..device.holdings import Holdings
from .replay import DispatchInfo, Replay
from .variables import Variables

# Up to this, kernels write across the bus sooner than a copy starts.
_WRITTEN_ACROSS = 1 << 16


def load_plan(
    plan: Plan,
    sources: Sequence[str],
    holdings: Holdings,
    variables: Variables,
    ports: Sequence[BufferView],
    prepare: Callable[[], None],
) -> dict[Batch, Replay]:
    """`sources` has what the device's dialect made of each shader. `prepare` gives `holdings` their programs."""
    context, batches = holdings.context, [step for step in walk(plan.steps) if isinstance(step, Batch)]
    regions = {region for batch in batches for region in _regions(batch)}
    numbers = sorted(region.number for region in regions if region.space == "weight")
    shared = {n: holdings.constants.add(plan.weights[n].value, holdings, plan.weights[n].key) for n in numbers}
    holdings.constants.create_buffers(meanwhile=prepare)
    with context.guard():
        holdings.arena = [holdings.own(context.device.allocate(size)) for size in plan.arena]
        if plan.sizes:
            sizes = holdings.own(context.device.allocate(4 * len(plan.sizes)))
            sizes.write(0, np.array(plan.sizes, np.int64).astype(np.int32))

    def bound(region: Region) -> BufferView | Texture:
        space, number, offset, size, block = region
        if space == "texture":
            texels = np.ascontiguousarray(plan.weights[number].value.array()).reshape(1, -1, 4)
            with context.guard():
                return holdings.own(context.device.create_texture(texels))
        if space == "arena":
            return replace(holdings.arena[number].view(offset, size), block=block)
        if space == "sizes":
            return sizes.view(offset, size)
        if space == "variable":
            return variables.place(plan.variables[number].key).view(offset, size)
        whole = shared[number].bind() if space == "weight" else ports[number]
        return whole.buffer.view(whole.offset + offset, size)

    places = {region: bound(region) for region in sorted(regions)}

    def views(regions: Sequence[Region | None]) -> tuple[BufferView, ...]:
        return tuple(view for region in regions if region and isinstance(view := places[region], BufferView))

    replays = {}
    for batch in batches:
        dispatches, infos = [], []
        for shader, bindings, groups, barrier, name, origins, choice, flush in batch.launches:
            text, counts = sources[shader], grid(groups, context.info.max_work_groups)
            bound_to = tuple(places[region] for region in bindings)
            dispatches.append(Dispatch(holdings.programs[text], bound_to, counts, barrier, flush))
            nbytes, threads = sum(region.size for region in bindings), plan.shaders[shader].threads
            infos.append(DispatchInfo(name, origins, text, groups, threads, nbytes, barrier, choice))
        uploads, downloads = (
            views([*(t.region for t in side), batch.flag]) for side in (batch.uploads, batch.downloads)
        )
        private = frozenset(views(_private(plan, batch)) if plan.steps == [batch] else ())
        replays[batch] = Replay(holdings, batch, Job(uploads, tuple(dispatches), downloads, private), infos)
    return replays


def _private(plan: Plan, batch: Batch) -> list[Region]:
    """As `Job.private`. Transfers are known by their places alone, so no two may share one."""

    def place(region: Region) -> tuple[int, int, int]:
        return region.number, region.offset, -(-region.size // 16)

    # An upload counts as a read of its own, and a download as a write.
    uses = [(t.region, Access.READ) for t in batch.uploads] + [(t.region, Access.WRITE) for t in batch.downloads]
    for launch in batch.launches:
        bindings = plan.shaders[launch.shader].bindings
        uses += [(region, each.resource.access) for region, each in zip(launch.bindings, bindings, strict=True)]
    kinds = {(region.block, place(region), access) for region, access in uses if region.space == "arena"}
    by_block = Counter(block for block, _, _ in kinds)
    by_place = Counter(place(each.region) for each in batch.uploads + batch.downloads)
    candidates = [each.region for each in batch.uploads]
    candidates += [each.region for each in batch.downloads if each.region.size <= _WRITTEN_ACROSS]
    alone = [
        each for each in candidates if each.space == "arena" and by_block[each.block] == by_place[place(each)] == 1
    ]
    return [*alone, batch.flag] if batch.flag else alone


def _regions(batch: Batch) -> list[Region]:
    regions = [region for launch in batch.launches for region in launch.bindings]
    return (
        regions
        + [transfer.region for transfer in batch.uploads + batch.downloads]
        + ([batch.flag] if batch.flag else [])
    )
