"""Arrays for a large download, which the device writes to directly. Their memory is used again once they are gone.

It is NumPy's own memory, so an array outlives the model and the device, and a forked child can read it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import numpy as np

from ..backend.interfaces import Resource
from ..errors import DeviceError, UnsupportedError
from ..graph import Shape
from .holdings import Holdings

# In bytes. Less is copied as quickly, and more would keep too much of the host's memory pinned.
LARGE = range(1 << 17, (64 << 20) + 1)
ALIGNMENT = 1 << 16
# Two in flight, one that the caller has, and one that it is about to drop.
_MOST = 4
# While the caller keeps them all, arrays are plain ones. After this many, the oldest is left to it for good.
_PATIENCE = 16


def aligned_memory(nbytes: int) -> np.ndarray:
    size = -(-nbytes // ALIGNMENT) * ALIGNMENT
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


@dataclass
class _Landing:
    # Not an array, so that all views of one that is made from this refer to that one.
    memory: memoryview
    # None where the device cannot write to it. Using it again still spares the host new pages.
    pin: Resource | None
    user: weakref.ref[np.ndarray] | None = None


class Landings:
    def __init__(self, holdings: Holdings, shape: Shape, dtype: np.dtype) -> None:
        self._holdings, self._shape, self._dtype, self._count = holdings, shape, dtype, math.prod(shape)
        self._landings: list[_Landing] = []
        self._misses, self._refused = 0, False

    def take(self) -> np.ndarray:
        landing = next((each for each in self._landings if not each.user or each.user() is None), None) or self._add()
        if landing is None:
            return np.empty(self._shape, self._dtype)
        array = np.frombuffer(landing.memory, self._dtype, self._count)
        landing.user = weakref.ref(array)
        return array.reshape(self._shape)

    def _add(self) -> _Landing | None:
        if len(self._landings) == _MOST:
            self._misses += 1
            if self._misses % _PATIENCE:
                return None
            self._drop(0)
        memory = aligned_memory(self._count * self._dtype.itemsize)
        self._landings.append(_Landing(memory.data, None if self._refused else self._pinned(memory)))
        return self._landings[-1]

    def _pinned(self, memory: np.ndarray) -> Resource | None:
        context = self._holdings.context
        try:
            with context.guard():
                return self._holdings.own(context.device.pin(memory))
        except (UnsupportedError, DeviceError):
            self._refused = True
            return None

    def _drop(self, position: int) -> None:
        if pin := self._landings.pop(position).pin:
            self._holdings.disown(pin)

    def release(self) -> None:
        while self._landings:
            self._drop(-1)
