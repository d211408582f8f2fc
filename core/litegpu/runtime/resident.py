"""Runs a loaded plan on arrays that lie on the device. Their buffers stand in for blocks of the arena."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..backend.interfaces import Buffer, BufferView, Dispatch, Job
from ..codegen.selectors import grid
from ..compiler.movers import mover
from ..compiler.plan import Batch, Region, Transfer
from ..device.arrays import Contents, DeviceArray, Flight, Lease, contents_of, refill, still_open, upload
from ..device.cache import Cache
from ..device.holdings import Holdings
from ..graph import Tensor
from .executable import Executable
from .launcher import Launcher, Replays
from .replay import Replay
from .steps import value_of

Given = Sequence[np.ndarray | DeviceArray]
Targets = Sequence[DeviceArray | None]


def to_host(holdings: Holdings, array: np.ndarray | DeviceArray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    found = array.numpy()
    holdings.traffic.detour(down=_nbytes(contents_of(array), found.size))
    return found


def from_host(holdings: Holdings, array: np.ndarray) -> Contents:
    contents = upload(holdings.context, array)
    holdings.traffic.detour(up=_nbytes(contents, array.size))
    return contents


def _nbytes(contents: Contents, count: int) -> int:
    return count * contents.wire.itemsize if isinstance(contents.memory, Lease) else 0


def deliver(
    holdings: Holdings, results: Sequence[tuple[Tensor | np.ndarray, Contents]], out: Targets
) -> list[DeviceArray]:
    return [
        refill(target, contents) if target else DeviceArray(holdings.context, like.shape, like.dtype, contents)
        for (like, contents), target in zip(results, out, strict=True)
    ]


class Resident:
    def __init__(self, executable: Executable, cache: Cache) -> None:
        self._executable, self._holdings, self._cache = executable, executable.holdings, cache
        self._launcher = Launcher(executable.holdings)
        executable.before_close.append(self._launcher.close)
        self._batches = dict(executable.batches)
        self._read_on_host = on_host = executable.read_on_host()
        self._uploads = {t.tensor: t for batch in self._batches for t in batch.uploads}
        downloads = [t for batch in self._batches for t in batch.downloads]
        outputs = set(executable.graph.outputs) - on_host
        self._downloads = {t.tensor: t for t in downloads if t.tensor in outputs and t.region.space == "arena"}
        self._results = {transfer.region.block for transfer in self._downloads.values()}
        self._waits = not executable.is_one_batch or len(downloads) > len(self._downloads)

    def run(self, inputs: Given, out: Targets) -> list[DeviceArray]:
        """The caller has checked shapes, types and devices."""
        graph, holdings = self._executable.graph, self._holdings
        held = {t: contents_of(a) for t, a in zip(graph.inputs, inputs, strict=True) if isinstance(a, DeviceArray)}
        flights = [flight for contents in held.values() for flight in contents.flights]
        uses = Counter(contents.memory for contents in held.values() if isinstance(contents.memory, Lease))
        offered = [contents_of(target).memory if target else None for target in out]
        # An input that is also an `out` may be written over, unless it is read as another input too.
        given_up = {memory for memory in offered if isinstance(memory, Lease) and uses[memory] == 1}

        for memory in [*uses, *offered] if holdings.context.lent else ():
            if isinstance(memory, Lease):
                memory.settle()

        values: dict[Tensor, np.ndarray] = {}
        leases: dict[int, Lease] = {}
        for tensor, array in zip(graph.inputs, inputs, strict=True):
            transfer, contents = self._uploads.get(tensor), held.get(tensor)
            lease = contents.memory if contents else None
            if (
                not (contents and isinstance(lease, Lease))
                or tensor in self._read_on_host
                or (transfer and transfer.wire != contents.wire)
            ):
                values[tensor] = to_host(holdings, array)
            elif transfer:
                if (transfer.overwritten or transfer.region.block in self._results) and lease not in given_up:
                    lease = self._moved(lease, tensor.size, contents.wire, contents.wire, flights)
                leases[transfer.region.block] = lease
        placed = frozenset(tensor for tensor in held if tensor not in values)

        for tensor, memory in zip(graph.outputs, offered, strict=True):
            if (transfer := self._downloads.get(tensor)) and transfer.region.block not in leases:
                size = -(-transfer.region.size // 16) * 16
                # Any other `out` gets a new buffer in place of its own, which costs no copy.
                fits = isinstance(memory, Lease) and memory not in uses and memory.buffer.size == size
                leases[transfer.region.block] = (
                    memory if fits and isinstance(memory, Lease) else Lease(holdings.context, size)
                )

        buffers = {block: lease.buffer for block, lease in leases.items()}
        key = placed, tuple(buffers.items())
        if self._waits:
            self._executable.interpret(values, self._launcher.idle(key, lambda: self._bound(buffers, placed)))
        else:
            flights.append(self._launcher.start(key, lambda: self._bound(buffers, placed), values))

        results: list[Contents] = []
        # No two arrays share a buffer.
        taken = set(uses) - given_up
        for tensor in graph.outputs:
            if transfer := self._downloads.get(tensor):
                contents = Contents(leases[transfer.region.block], transfer.wire)
            elif tensor in placed:
                contents = Contents(held[tensor].memory, held[tensor].wire)
            else:
                results.append(from_host(holdings, value_of(tensor, values)))
                continue
            assert isinstance(contents.memory, Lease)
            wire = _kept_as(tensor.dtype, contents.wire)
            if contents.memory in taken or wire != contents.wire:
                contents = Contents(self._moved(contents.memory, tensor.size, contents.wire, wire, flights), wire)
            assert isinstance(contents.memory, Lease)
            taken.add(contents.memory)
            results.append(contents)
        pending = still_open(flights)
        for contents in results:
            contents.flights = pending
        return deliver(holdings, list(zip(graph.outputs, results, strict=True)), out)

    def _bound(self, buffers: Mapping[int, Buffer], placed: frozenset[Tensor]) -> Replays:
        def view(region: Region, own: BufferView) -> BufferView:
            return buffers[region.block].view(0, region.size) if region.block in buffers else own

        def kept(
            transfers: list[Transfer], views: Sequence[BufferView], gone: Mapping[Tensor, Transfer] | frozenset[Tensor]
        ) -> tuple[list[Transfer], tuple[BufferView, ...]]:
            pairs = [(t, view(t.region, own)) for t, own in zip(transfers, views, strict=False) if t.tensor not in gone]
            # The error flag comes last.
            return [t for t, _ in pairs], (*(own for _, own in pairs), *views[len(transfers) :])

        replays = {}
        for batch, replay in self._batches.items():
            dispatches = tuple(
                replace(each, bindings=tuple(map(view, launch.bindings, each.bindings)))  # type: ignore[arg-type]
                if any(region.block in buffers for region in launch.bindings)
                else each
                for launch, each in zip(batch.launches, replay.job.dispatches, strict=True)
            )
            uploads, up = kept(batch.uploads, replay.job.uploads, placed)
            downloads, down = kept(batch.downloads, replay.job.downloads, self._downloads)
            rest = replace(batch, uploads=uploads, downloads=downloads)
            replays[batch] = Replay(self._holdings, rest, Job(up, dispatches, down), replay.dispatches)
        return replays

    def _moved(self, source: Lease, count: int, wire: np.dtype, wanted: np.dtype, flights: list[Flight]) -> Lease:
        holdings, context = self._holdings, self._holdings.context
        target = Lease(context, count * wanted.itemsize)
        buffers = source.buffer, target.buffer

        def record() -> Replays:
            shader, written, groups = mover(context.info, count, wire, wanted)
            with context.guard():
                text = context.device.dialect.program(shader)
            if text not in holdings.programs:
                holdings.programs |= context.acquire_programs({text: shader}, self._cache)
            views = tuple(buffers[side].view(0, buffers[side].size) for side in written)
            dispatch = Dispatch(holdings.programs[text], views, grid(groups, context.info.max_work_groups), False)
            batch = Batch([], [], [], None, [])
            return {batch: Replay(holdings, batch, Job((), (dispatch,), ()), [])}

        flights.append(self._launcher.start((*buffers, count, wire, wanted), record, {}))
        return target


def _kept_as(dtype: np.dtype, wire: np.dtype) -> np.dtype:
    """As models take their inputs: bytes packed, and all else in words."""
    if dtype.itemsize == 1:
        return dtype
    return np.dtype(np.float32 if dtype.kind == "f" else np.int32) if wire.itemsize == 1 else wire
