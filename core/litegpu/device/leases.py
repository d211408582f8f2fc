"""The buffers of arrays. Those of dropped ones are used again, so a loop finds the recordings of its earlier trips."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ..backend.interfaces import Buffer
from ..backend.process import new_lock, run_when_safe
from ..errors import UnsupportedError

if TYPE_CHECKING:
    from .opened import Context

_IDLE_BYTES = 64 << 20
_IDLE_COUNT = 256


class Pool:
    """One device's."""

    def __init__(self) -> None:
        # Oldest first.
        self.idle: list[Buffer] = []
        self.idle_bytes = 0
        # The others, by weak references to their leases; and the references that have died since.
        self.leased: dict[object, Buffer] = {}
        self.dropped: list[object] = []
        # Those that CUDA has been given.
        self.lent: set[Buffer] = set()
        self.cuda_places: dict[Buffer, tuple[int, int]] = {}
        self.lock = new_lock()
        # For reads and writes, which wait for the device.
        self.copying = new_lock()

    def take(self, size: int) -> Buffer | None:
        for position in reversed(range(len(self.idle))):
            if self.idle[position].size == size:
                self.idle_bytes -= size
                return self.idle.pop(position)
        return None


class Lease:
    """A buffer, which goes back to its device's idle ones with the last reference to this."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, pool, size = context, context.pool, -(-nbytes // 16) * 16
        with pool.lock:
            free_idle(context, _IDLE_BYTES)
            # Submissions run in order, so whatever still uses an idle buffer comes before its next use.
            self.buffer = pool.take(size) or self._allocate(size)
            # A callback in Python would swallow a Ctrl-C that lands in it, so only large buffers have one.
            dropped = partial(_drop_large, weakref.ref(context)) if size > _IDLE_BYTES // 4 else pool.dropped.append
            pool.leased[weakref.ref(self, dropped)] = self.buffer
            self.settle()
            pool.lent.discard(self.buffer)

    def _allocate(self, size: int) -> Buffer:
        with self._context.guard():
            return self._context.track(self._context.device.allocate_shared(size))

    def settle(self) -> None:
        """Comes before any use, since CUDA's work on a buffer that it was lent has no place in that order."""
        if self.buffer in self._context.pool.lent:
            with self._context.pool.lock, self._context.guard():
                self.buffer.wait_for_cuda()

    def cuda_place(self) -> tuple[int, int] | None:
        pool = self._context.pool
        if self.buffer not in pool.cuda_places:
            with pool.lock, suppress(UnsupportedError), self._context.guard():
                pool.cuda_places[self.buffer] = self.buffer.cuda_place()
        return pool.cuda_places.get(self.buffer)


def _drop_large(owner: weakref.ref[Context], lease: weakref.ref[Lease]) -> None:
    # As Python ends, a plugin's own threads are gone.
    if (context := owner()) and not context.forked and not sys.is_finalizing():
        context.pool.dropped.append(lease)
        run_when_safe(lambda: free_idle(context, _IDLE_BYTES))


def free_idle(context: Context, keep: int = 0) -> None:
    pool = context.pool
    with pool.lock:
        while pool.dropped:
            pool.idle.append(buffer := pool.leased.pop(pool.dropped.pop(0)))
            pool.idle_bytes += buffer.size
        while pool.idle and (len(pool.idle) > _IDLE_COUNT or pool.idle_bytes > keep):
            pool.idle_bytes -= (buffer := pool.idle.pop(0)).size
            pool.lent.discard(buffer)
            pool.cuda_places.pop(buffer, None)
            context.release(buffer, after_work=True)
