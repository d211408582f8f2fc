"""Constants, gathered into few device buffers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from ..backend.interfaces import Buffer, BufferView
from .opened import Context

# Small constants travel together, since each write waits for the device.
_WRITE_BYTES = 8 << 20


@dataclass(eq=False)
class _Chunk:
    size: int = 0
    pending: list[tuple[int, np.ndarray]] = field(default_factory=list)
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
        self._known: dict[bytes, SharedView] = {}

    @property
    def empty(self) -> bool:
        return not self._chunks

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self._chunks)

    def add(self, data: np.ndarray, user: object = None) -> SharedView:
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(raw.data).digest()
        if digest not in self._known:
            info = self._context.info
            size = max(-(-raw.size // 16), 1) * 16
            chunk = self._chunks[-1] if self._chunks else None
            offset = -(-chunk.size // info.offset_alignment) * info.offset_alignment if chunk else 0
            if chunk is None or chunk.buffer is not None or offset + size > info.max_buffer_bytes:
                chunk, offset = _Chunk(), 0
                self._chunks.append(chunk)
            chunk.pending.append((offset, raw))
            chunk.size = offset + size
            self._known[digest] = SharedView(chunk, offset, size)
        self._known[digest].chunk.users.add(user)
        return self._known[digest]

    def create_buffers(self) -> None:
        """Uploads what has been added since the last call, and lets go of the host copies."""
        for chunk in self._chunks:
            if chunk.buffer is None:
                with self._context.guard():
                    chunk.buffer = self._context.track(self._context.device.allocate(chunk.size))
                    _upload(chunk.buffer, chunk.pending)
                chunk.pending = []

    def leave(self, user: object = None) -> None:
        for chunk in self._chunks:
            chunk.users.discard(user)
            if not chunk.users and chunk.buffer is not None:
                self._context.release(chunk.buffer)
        self._chunks = [chunk for chunk in self._chunks if chunk.users]
        self._known = {digest: view for digest, view in self._known.items() if view.chunk.users}


def _upload(buffer: Buffer, pieces: list[tuple[int, np.ndarray]]) -> None:
    first = 0
    for position, end in enumerate([offset for offset, _ in pieces[1:]] + [buffer.size], start=1):
        start = pieces[first][0]
        if end - start >= _WRITE_BYTES or position == len(pieces):
            block = np.zeros(end - start, np.uint8)
            for offset, raw in pieces[first:position]:
                block[offset - start : offset - start + raw.size] = raw
            buffer.write(start, block)
            first = position
