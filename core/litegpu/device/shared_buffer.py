"""Constants, gathered into few device buffers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..backend.interfaces import Buffer, BufferView
from ..graph import Constant
from ..graph.values import copy_into
from .opened import Context

# Small constants travel together, since each write waits for the device.
_WRITE_BYTES = 2 << 20
# Threads pack this far ahead of the upload, so the host never holds much more of the packed form.
_AHEAD_BYTES = 16 << 20
_MOST_THREADS, _WORTH_THREADS = 8, 1 << 20


@dataclass(eq=False)
class _Chunk:
    size: int = 0
    pending: list[tuple[int, Constant]] = field(default_factory=list)
    buffer: Buffer | None = None
    users: set[object] = field(default_factory=set)


@dataclass(frozen=True)
class SharedView:
    """A constant's place. It owns nothing, and can be bound once the buffers have been created."""

    chunk: _Chunk
    offset: int
    size: int

    def bind(self) -> BufferView:
        assert self.chunk.buffer is not None, "create_buffers has not been called"
        return self.chunk.buffer.view(self.offset, self.size)


class SharedBufferData:
    """Appends constants at the device's alignment, each distinct one once, spilling at its size limit.

    All shapes and signatures of a model share one, so a buffer lives until its last user leaves.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._chunks: list[_Chunk] = []
        self._known: dict[str, SharedView] = {}

    @property
    def empty(self) -> bool:
        return not self._chunks

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self._chunks)

    def add(self, data: np.ndarray | Constant, user: object = None, key: str | None = None) -> SharedView:
        """Only reserves its place. `key` spares working out that of the constant."""
        value = Constant.of(data)
        digest = key or value.key
        if digest not in self._known:
            info = self._context.info
            size = max(-(-value.nbytes // 16), 1) * 16
            chunk = self._chunks[-1] if self._chunks else None
            offset = -(-chunk.size // info.offset_alignment) * info.offset_alignment if chunk else 0
            if chunk is None or chunk.buffer is not None or offset + size > info.max_buffer_bytes:
                chunk, offset = _Chunk(), 0
                self._chunks.append(chunk)
            chunk.pending.append((offset, value))
            chunk.size = offset + size
            self._known[digest] = SharedView(chunk, offset, size)
        self._known[digest].chunk.users.add(user)
        return self._known[digest]

    def create_buffers(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Packs and uploads what has been added since the last call, a few at a time, and lets go of it.

        `meanwhile` is called once, before anything goes to the device, while threads pack the first few.
        """
        waiting = [meanwhile]

        def write(chunk: _Chunk, start: int, data: np.ndarray) -> None:
            with self._context.guard():
                chunk.buffer = chunk.buffer or self._context.track(self._context.device.allocate(chunk.size))
                chunk.buffer.write(start, data)

        for chunk in self._chunks:
            if chunk.pending:
                _pack(chunk, partial(write, chunk), partial(_call_once, waiting))
                chunk.pending = []
        _call_once(waiting)

    def leave(self, user: object = None) -> None:
        for chunk in self._chunks:
            chunk.users.discard(user)
            if not chunk.users and chunk.buffer is not None:
                self._context.release(chunk.buffer)
        self._chunks = [chunk for chunk in self._chunks if chunk.users]
        self._known = {digest: view for digest, view in self._known.items() if view.chunk.users}


def _call_once(waiting: list[Callable[[], None]]) -> None:
    while waiting:
        waiting.pop()()


def _pack(chunk: _Chunk, send: Callable[[int, np.ndarray], None], meanwhile: Callable[[], None]) -> None:
    pieces, blocks, first = chunk.pending, [], 0
    for position, end in enumerate([offset for offset, _ in pieces[1:]] + [chunk.size], start=1):
        if end - pieces[first][0] >= _WRITE_BYTES or position == len(pieces):
            blocks.append((pieces[first][0], end, pieces[first:position]))
            first = position
    # Fresh memory costs as much as the packing, so the host's blocks are used again.
    spare: list[np.ndarray] = []

    def packed(start: int, end: int, inside: list[tuple[int, Constant]], room: np.ndarray) -> np.ndarray:
        for (offset, value), stop in zip(inside, [*(offset for offset, _ in inside[1:]), end], strict=True):
            place = room[offset - start : stop - start]
            copy_into(place[: value.nbytes].view(value.dtype).reshape(value.shape), value.array())
            place[value.nbytes :] = 0
        return room

    def room_for(size: int) -> np.ndarray:
        spare.sort(key=len)
        fitting = next((at for at, room in enumerate(spare) if len(room) >= size), -1)
        room = spare.pop(fitting) if spare else None
        return room if room is not None and fitting >= 0 else np.empty(max(size, 2 * _WRITE_BYTES), np.uint8)

    def write(start: int, end: int, room: np.ndarray) -> None:
        send(start, room[: end - start])
        spare.append(room)

    if chunk.size < _WORTH_THREADS:
        meanwhile()
        for start, end, inside in blocks:
            write(start, end, packed(start, end, inside, room_for(end - start)))
        return
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "litegpu-pack")
    ahead: deque[tuple[int, int, Future[np.ndarray]]] = deque()
    try:
        for start, end, inside in blocks:
            while ahead and end - ahead[0][0] > _AHEAD_BYTES:
                meanwhile()
                write(*ahead[0][:2], ahead.popleft()[2].result())
            ahead.append((start, end, pool.submit(packed, start, end, inside, room_for(end - start))))
        meanwhile()
        for start, end, future in ahead:
            write(start, end, future.result())
    finally:
        pool.shutdown(cancel_futures=True)
