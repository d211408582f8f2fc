"""Records a loaded plan's dispatches again, on other buffers and with other transfers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..backend.interfaces import Buffer, BufferView, Job
from ..compiler.plan import Region, Transfer
from ..graph import Tensor
from .executable import Executable
from .replay import Replay


def redirected(
    whole: Executable,
    buffers: Mapping[int, Buffer],
    staying: Collection[Tensor],
    lengths: Mapping[Tensor, int] | None = None,
) -> Executable:
    """`buffers` stand in for those blocks of the arena, and the inputs and outputs in `staying` do not move.

    Of a flat tensor in `lengths` only that many values move, for kernels that learn the length from another input.
    Call `rest` on the result when it is no longer wanted.
    """
    counts = lengths or {}

    def view(region: Region, own: BufferView) -> BufferView:
        buffer = buffers.get(region.block)
        return own if buffer is None else buffer.view(0, min(region.size, buffer.size))

    def moving(transfer: Transfer, own: BufferView) -> BufferView:
        place = view(transfer.region, own)
        if transfer.tensor not in counts:
            return place
        return place.buffer.view(place.offset, -(-counts[transfer.tensor] * transfer.wire.itemsize // 4) * 4)

    def kept(transfers: list[Transfer], views: Sequence[BufferView]) -> tuple[list[Transfer], tuple[BufferView, ...]]:
        pairs = [pair for pair in zip(transfers, views, strict=False) if pair[0].tensor not in staying]
        # The error flag comes last.
        return [transfer for transfer, _ in pairs], (*(moving(*pair) for pair in pairs), *views[len(transfers) :])

    replays = {}
    for batch, replay in whole.batches.items():
        dispatches = tuple(
            replace(each, bindings=tuple(map(view, launch.bindings, each.bindings)))  # type: ignore[arg-type]
            if any(region.block in buffers for region in launch.bindings)
            else each
            for launch, each in zip(batch.launches, replay.job.dispatches, strict=True)
        )
        uploads, up = kept(batch.uploads, replay.job.uploads)
        downloads, down = kept(batch.downloads, replay.job.downloads)
        rest = replace(batch, uploads=uploads, downloads=downloads)
        replays[batch] = Replay(whole.holdings, rest, Job(up, dispatches, down), replay.dispatches, counts)
    made = whole.with_batches(replays)
    # There is little to overlap with the kernels, and a pipeline would record anew for each buffer.
    made.may_overlap &= not buffers
    return made
