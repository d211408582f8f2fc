"""Runs one plan on flat tensors of any length up to its own, for kernels that learn the length from another input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backend.interfaces import Buffer, BufferView, Job
from ..compiler.plan import Transfer
from ..graph import Tensor
from .executable import Executable
from .replay import Replay


def with_prefixes(whole: Executable, lengths: Mapping[Tensor, int], placed: Mapping[Tensor, Buffer]) -> Executable:
    """Only the first `lengths` values of those inputs and outputs move. `placed` inputs are read where they lie.

    Call `rest` on its replays when it is no longer wanted.
    """

    def nbytes(transfer: Transfer) -> int:
        return -(-lengths[transfer.tensor] * transfer.wire.itemsize // 4) * 4

    def moved(transfers: Sequence[Transfer], views: Sequence[BufferView]) -> tuple[BufferView, ...]:
        pairs = [(each, view) for each, view in zip(transfers, views, strict=False) if each.tensor not in placed]
        kept = [view.buffer.view(view.offset, nbytes(each)) if each.tensor in lengths else view for each, view in pairs]
        # The error flag comes last.
        return (*kept, *views[len(transfers) :])

    uploads = [each for batch in whole.batches for each in batch.uploads if each.tensor in placed]
    blocks = {each.region.block: placed[each.tensor].view(0, placed[each.tensor].size) for each in uploads}
    replays = {}
    for batch, replay in whole.batches.items():
        dispatches = tuple(
            replace(each, bindings=tuple(map(blocks.get, (region.block for region in launch.bindings), each.bindings)))
            for launch, each in zip(batch.launches, replay.job.dispatches, strict=True)
        )
        job = Job(moved(batch.uploads, replay.job.uploads), dispatches, moved(batch.downloads, replay.job.downloads))
        rest = replace(batch, uploads=[each for each in batch.uploads if each.tensor not in placed])
        replays[batch] = Replay(whole.holdings, rest, job, replay.dispatches)
        replays[batch].shapes |= {tensor: (length,) for tensor, length in lengths.items()}
    made = whole.with_batches(replays)
    # There is no upload to overlap with the kernels, and a pipeline would record anew for each buffer.
    made.is_one_batch &= not placed
    return made
