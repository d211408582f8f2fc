"""Constants, gathered into few device buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..backend.interfaces import Buffer, BufferView
from ..graph import Constant
from ..parallel import Task, in_parallel
from .opened import Context
from .uploading import upload_tasks

# More upload no sooner, and hold up the loading of programs.
_THREADS = 8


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
        """Packs and uploads what has been added since the last call, and lets go of it.

        The calling thread runs `meanwhile` while others do that.
        """
        tasks = (task for chunk in self._chunks if chunk.pending for task in self._create(chunk))
        # A caller's GL context cannot be entered from other threads.
        in_parallel(tasks, meanwhile, 1 if self._context.info.shares_gl_buffers else _THREADS)

    def _create(self, chunk: _Chunk) -> Iterator[Task]:
        context = self._context
        with context.guard():
            buffer = chunk.buffer = context.track(context.device.allocate_constants(chunk.size))

        def send(start: int, data: np.ndarray) -> None:
            with context.guard():
                buffer.write(start, data)

        placed, chunk.pending = chunk.pending, []
        return upload_tasks(placed, chunk.size, send)

    def leave(self, user: object = None) -> None:
        for chunk in self._chunks:
            chunk.users.discard(user)
            if not chunk.users and chunk.buffer is not None:
                self._context.release(chunk.buffer)
        self._chunks = [chunk for chunk in self._chunks if chunk.users]
        self._known = {digest: view for digest, view in self._known.items() if view.chunk.users}
