"""The caller's own memory, pinned so that the device copies to it as quickly as to staging."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

import numpy as np

from litegpu.plugin import DeviceError, Resource

from .buffers import Staging
from .queue import Queue

# The pages that a driver has pinned may not be the parent's any more after a fork.
_FORKS: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=partial(_FORKS.append, None))


class ClPin(Resource):
    def __init__(self, queue: Queue, memory: np.ndarray) -> None:
        self._queue, self._address = queue, memory.ctypes.data
        self._memory, self._staging, self._forks = memory, Staging(queue, len(memory), memory), len(_FORKS)
        queue.pinned[self._address] = self

    def holds(self, array: np.ndarray) -> bool:
        if self._forks != len(_FORKS):
            self._unpin()
            self._staging, self._forks = Staging(self._queue, len(self._memory), self._memory), len(_FORKS)
        return 0 < len(array) <= len(self._memory) and array.flags.c_contiguous

    def _unpin(self) -> None:
        # If the device is stuck, the memory is kept for good.
        self._queue.drain()
        self._staging.release()
        self._queue.drain()

    def release(self) -> None:
        with self._queue.lock, suppress(DeviceError):
            if self._queue.pinned.get(self._address) is self:
                del self._queue.pinned[self._address]
                self._unpin()


def is_pinned(queue: Queue, array: np.ndarray) -> bool:
    """It stays so while the queue's lock is held."""
    pin = queue.pinned.get(array.ctypes.data)
    return bool(pin and pin.holds(array))
