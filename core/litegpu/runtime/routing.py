"""Decides which buffer each array of a call on the device lies in, and what is copied for that.

A call's buffers go by number: those of its inputs, those of its `out` arrays, and then new ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.plan import Transfer
from ..graph import Tensor
from .executable import Executable

# The type of the values in a buffer, and its size.
Form = tuple[np.dtype, int]
# Bytes: a token, a class, a flag.
_MOST_MIRRORED = 16


class Move(NamedTuple):
    source: int
    target: int
    length: int
    wire: np.dtype
    wanted: np.dtype
    only_on_failure: bool = False


class Result(NamedTuple):
    tensor: Tensor
    # None if the host makes it.
    number: int | None
    wire: np.dtype
    # It is for an `out` that is an input too, and has that input's values if the call fails.
    keeps_values: bool = False


class Routing:
    """For all calls whose arrays have these `forms`, None for one on the host, and share these buffers' `numbers`.

    Unless it is `careful`, a call that fails may leave anything in an `out` that is also an input.
    """

    def __init__(self, plan: Executable, forms: Sequence[Form | None], numbers: Sequence[int], careful: bool) -> None:
        graph, batches, on_host = plan.graph, list(plan.batches), plan.read_on_host()
        self._inputs, self._forms, self._numbers = graph.inputs, forms, numbers
        self._uploads = {each.tensor: each for batch in batches for each in batch.uploads}
        downloads, outputs = [each for batch in batches for each in batch.downloads], set(graph.outputs) - on_host
        self._downloads = {t.tensor: t for t in downloads if t.tensor in outputs and t.region.space == "arena"}
        # The host has a part in the call, and so sees it fail before any array has changed hands.
        self.waits = not plan.is_one_batch or len(downloads) > len(self._downloads)
        flagged = any(batch.flag for batch in batches)
        self._restores = careful and flagged and not self.waits
        may_fail = careful and (flagged or not plan.is_one_batch)
        guarded = set(batches[0].guarded) if plan.is_one_batch else set()
        self._unsafe = {t for t, each in self._uploads.items() if may_fail and each.overwritten} - guarded

        self.new_sizes: list[int] = []
        self.before: list[Move] = []
        self.after: list[Move] = []
        # The buffers that stand in for blocks of the arena.
        self.blocks: dict[int, int] = {}
        self._readers = Counter(numbers[at] for at in range(len(graph.inputs)) if forms[at])
        # The positions of the inputs that stay on the device, and of the others.
        self._placed = {t: at for at, t in enumerate(graph.inputs) if t not in on_host and self._is_readable(t, at)}
        self.from_host = [(tensor, at) for at, tensor in enumerate(graph.inputs) if tensor not in self._placed]
        # These come down with the call too, so that reading one need not wait for the calls after it.
        tiny = {t for t, each in self._downloads.items() if each.region.size <= _MOST_MIRRORED and each.wire == t.dtype}
        self.mirrored = set() if self.waits else {t for t in tiny - self._uploads.keys() if t.dtype.itemsize == 4}
        self.staying = {*self._placed, *self._downloads} - self.mirrored
        offers = list(enumerate(graph.outputs, len(graph.inputs)))
        self._place_inputs(offers)
        self._taken = set(self._readers)
        self.results = [self._result(tensor, at) for at, tensor in offers]
        self.after.sort(key=lambda move: move.only_on_failure)

    def _is_readable(self, tensor: Tensor, at: int) -> bool:
        form, upload = self._forms[at], self._uploads.get(tensor)
        return form is not None and (upload is None or upload.wire == form[0])

    def _new(self, nbytes: int) -> int:
        self.new_sizes.append(nbytes)
        return len(self._forms) + len(self.new_sizes) - 1

    def _copy(self, moves: list[Move], source: int, length: int, wire: np.dtype, wanted: np.dtype) -> int:
        moves.append(Move(source, self._new(length * wanted.itemsize), length, wire, wanted))
        return moves[-1].target

    def _place_inputs(self, offers: Sequence[tuple[int, Tensor]]) -> None:
        """An input is written over only for the output that it is the `out` of, and if it is no other input too."""
        ends = {self._numbers[at]: self._downloads.get(tensor) for at, tensor in offers if self._forms[at]}
        for tensor, at in self._placed.items():
            if upload := self._uploads.get(tensor):
                number, end = self._numbers[at], ends.get(self._numbers[at])
                given_up = end and end.region.block == upload.region.block and self._readers[number] == 1
                if upload.overwritten and (not given_up or tensor in self._unsafe):
                    number = self._copy(self.before, number, tensor.size, upload.wire, upload.wire)
                self.blocks[upload.region.block] = number

    def _place_output(self, download: Transfer, at: int) -> int:
        if download.region.block not in self.blocks:
            form, size = self._forms[at], -(-download.region.size // 16) * 16
            # Any other `out` gets a new buffer in place of its own, which costs no copy.
            fits = form and form[1] == size and self._numbers[at] not in self._readers and not self.waits
            self.blocks[download.region.block] = self._numbers[at] if fits else self._new(size)
        return self.blocks[download.region.block]

    def _result(self, tensor: Tensor, at: int) -> Result:
        if download := self._downloads.get(tensor):
            number, wire = self._place_output(download, at), download.wire
        elif tensor in self._placed and (form := self._forms[self._placed[tensor]]):
            number, wire = self._numbers[self._placed[tensor]], form[0]
        else:
            return Result(tensor, None, tensor.dtype)
        offered, own, wanted = self._forms[at], self._numbers[at], _kept_as(tensor.dtype, wire)
        in_place = offered is not None and own in self._readers
        # No two arrays share a buffer.
        if wanted != wire or (number in self._taken and not (in_place and number == own)):
            number = self._copy(self.after, number, tensor.size, wire, wanted)
        self._taken.add(number)
        keeps_values = bool(self._restores and in_place and offered and offered[0] == wanted)
        if keeps_values and number != own:
            self.after.append(Move(own, number, tensor.size, wanted, wanted, only_on_failure=True))
        return Result(tensor, number, wanted, keeps_values)


def _kept_as(dtype: np.dtype, wire: np.dtype) -> np.dtype:
    """As models take their inputs: bytes packed, and all else in words."""
    if dtype.itemsize == 1:
        return dtype
    return np.dtype(np.float32 if dtype.kind == "f" else np.int32) if wire.itemsize == 1 else wire
