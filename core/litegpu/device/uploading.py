"""Cuts the packing and uploading of constants into tasks that threads can take side by side."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..graph import Constant, Shape
from ..graph.values import PARTS, copy_into
from ..parallel import Task

# With smaller blocks, threads spend their time handing the GIL round. Larger ones would raise the host's peak.
_BLOCK_BYTES = 2 << 20

Send = Callable[[int, np.ndarray], None]


class _Elements:
    """A constant's slabs. What they are made from is made once; mostly it is a view of the file, and costs nothing."""

    def __init__(self, value: Constant) -> None:
        self.dtype = value.dtype
        self._part = PARTS.get(value.function, lambda index, whole: whole[index])
        self._sources: Sequence[Any] = value.args if value.function in PARTS else [value]
        self._lock = threading.Lock()

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        with self._lock:
            self._sources = [each.array() if isinstance(each, Constant) else each for each in self._sources]
        return self._part(index, *self._sources)


class _Slab(NamedTuple):
    start: int
    elements: _Elements
    part: tuple[Any, ...]


def upload_tasks(placed: Sequence[tuple[int, Constant]], size: int, send: Send) -> Iterator[Task]:
    """Together they send all `size` bytes: each constant at its offset, and zeros between."""
    block: list[_Slab] = []
    # Fresh memory costs as much as the packing, so the host's blocks are used again.
    spare: list[np.ndarray] = []
    for offset, value in placed:
        elements, itemsize = _Elements(value), value.dtype.itemsize
        for first, count, index in _slabs(value.shape, _BLOCK_BYTES // itemsize):
            start = offset + first * itemsize
            # Buffers are written in whole words.
            if block and start + count * itemsize - block[0].start > _BLOCK_BYTES and start % 4 == 0:
                yield partial(_send_block, block, start, spare, send)
                block = []
            block.append(_Slab(start, elements, index))
    yield partial(_send_block, block, size, spare, send)


def _slabs(shape: Shape, most: int) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
    """Runs of at most `most` elements, in order: where each starts, its length, and the index that picks it."""
    if math.prod(shape) <= most:
        yield 0, math.prod(shape), (...,)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner = math.prod(shape[axis + 1 :])
    rows = most // inner
    for number, outer in enumerate(np.ndindex(shape[:axis])):
        for row in range(0, shape[axis], rows):
            count = min(rows, shape[axis] - row) * inner
            yield (number * shape[axis] + row) * inner, count, (*outer, slice(row, row + rows))


def _send_block(block: Sequence[_Slab], end: int, spare: list[np.ndarray], send: Send) -> None:
    start = block[0].start
    try:
        room = spare.pop()
    except IndexError:
        room = np.empty(_BLOCK_BYTES, np.uint8)
    if len(room) < end - start:
        room = np.empty(end - start, np.uint8)
    with np.errstate(all="ignore"):
        for slab, stop in zip(block, [*(slab.start for slab in block[1:]), end], strict=True):
            source, dtype = slab.elements[slab.part], slab.elements.dtype
            place, nbytes = room[slab.start - start : stop - start], source.size * dtype.itemsize
            copy_into(place[:nbytes].view(dtype).reshape(source.shape), source)
            place[nbytes:] = 0
    send(start, room[: end - start])
    spare.append(room)
