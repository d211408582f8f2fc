"""Arrays that stay on a device between calls."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..backend.interfaces import Buffer
from ..backend.process import fork_error, new_lock, run_when_safe
from ..errors import Error, InputError, UnsupportedError
from ..graph import Shape
from . import dlpack
from .opened import Context

# Buffers of dropped arrays are used again, so that a loop finds the recordings of its earlier trips.
_IDLE_BYTES = 64 << 20
_IDLE_COUNT = 256
_idle_lock = new_lock()


class Lease:
    """A buffer, which goes back to its device's idle ones with the last reference to this."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, size = context, -(-nbytes // 16) * 16
        with _idle_lock:
            free_idle(context, _IDLE_BYTES)
            # Submissions run in order, so whatever still uses an idle buffer comes before its next use.
            if found := next((buffer for buffer in context.idle[::-1] if buffer.size == size), None):
                context.idle.remove(found)
            with context.guard():
                self.buffer = found or context.track(context.device.allocate_shared(size))
            # A callback in Python would swallow a Ctrl-C that lands in it, so only large buffers have one.
            dropped = partial(_drop_large, weakref.ref(context)) if size > _IDLE_BYTES // 4 else context.dropped.append
            context.leased[weakref.ref(self, dropped)] = self.buffer
            self.settle()

    def settle(self) -> None:
        """Comes before any use, since CUDA's work on a buffer that it was lent has no place in that order."""
        if self.buffer in self._context.lent:
            with _idle_lock, self._context.guard():
                self.buffer.wait_for_cuda()

    def cuda_place(self) -> tuple[int, int] | None:
        with _idle_lock, suppress(UnsupportedError), self._context.guard():
            return self.buffer.cuda_place()
        return None


def _drop_large(owner: weakref.ref[Context], lease: weakref.ref[Lease]) -> None:
    # As Python ends, a plugin's own threads are gone.
    if (context := owner()) and not context.forked and not sys.is_finalizing():
        context.dropped.append(lease)
        run_when_safe(lambda: free_idle(context, _IDLE_BYTES))


def _too_many(idle: list[Buffer], nbytes: int) -> bool:
    return len(idle) > _IDLE_COUNT or sum(buffer.size for buffer in idle) > nbytes


def free_idle(context: Context, keep: int = 0) -> None:
    with _idle_lock:
        while context.dropped:
            context.idle.append(context.leased.pop(context.dropped.pop(0)))
        while _too_many(context.idle, keep):
            context.release(context.idle.pop(0), after_work=True)


class Flight:
    """A submission that nobody may have waited for yet. `land` waits, and raises what went wrong in it."""

    def __init__(self, lock: Any, land: Callable[[], None]) -> None:
        self.error: Error | None = None
        self._lock = lock
        self._land: Callable[[], None] | None = land

    @property
    def landed(self) -> bool:
        return self._land is None

    def wait(self) -> None:
        with self._lock:
            try:
                if self._land:
                    self._land()
            except Error as error:
                self.error = error.with_traceback(None)
            self._land = None


def still_open(flights: Iterable[Flight]) -> tuple[Flight, ...]:
    """Those that may yet fail, up to the first that has."""
    kept = []
    for flight in dict.fromkeys(flights):
        if not flight.landed or flight.error:
            kept.append(flight)
        if flight.error:
            break
    return tuple(kept)


class Contents:
    """What an array holds at one time: values of type `wire`, once `flights` have run. No GPU or no size, no lease."""

    def __init__(self, memory: Lease | np.ndarray, wire: np.dtype, flights: tuple[Flight, ...] = ()) -> None:
        self.memory, self.wire, self.flights = memory, wire, flights

    def wait(self) -> None:
        """For the calls that made it. Raises the first error among them."""
        for flight in self.flights:
            flight.wait()
            if flight.error:
                raise type(flight.error)(*flight.error.args) from flight.error.__cause__


class DeviceArray:
    """An array in a GPU's memory, from `litegpu.to_device` or from a model's `on_device`."""

    def __init__(self, context: Context, shape: Shape, dtype: np.dtype, contents: Contents) -> None:
        self._context, self._shape, self._dtype = context, shape, dtype
        self._contents: Contents | None = contents

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def device(self) -> str:
        """Its id, such as "vk:0"; "cpu" where no GPU can be used."""
        return self._context.entry.id

    def numpy(self) -> np.ndarray:
        """A copy on the host. Waits for the calls that made it, and raises the first error among them."""
        contents = contents_of(self)
        contents.wait()
        if isinstance(contents.memory, np.ndarray):
            return contents.memory.copy()
        contents.memory.settle()
        count = math.prod(self._shape)
        words = np.empty(-(-count * contents.wire.itemsize // 4), np.int32)
        with _idle_lock, self._context.guard():
            contents.memory.buffer.read(0, words)
        with np.errstate(over="ignore"):
            return (
                words.view(np.uint8)[: count * contents.wire.itemsize]
                .view(contents.wire)
                .reshape(self._shape)
                .astype(self._dtype, copy=False)
            )

    def __dlpack_device__(self) -> tuple[int, int]:
        memory = contents_of(self).memory
        place = memory.cuda_place() if isinstance(memory, Lease) else None
        return (dlpack.CUDA, place[0]) if place else (dlpack.CPU, 0)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Its own memory as a CUDA tensor where CUDA can see that, or else a copy on the host. It waits."""
        own = self.__dlpack_device__()
        wanted, contents = tuple(dl_device or own), contents_of(self)
        contents.wait()
        shares = wanted[0] == dlpack.CUDA and contents.wire == self._dtype and not copy
        if wanted not in (own, (dlpack.CPU, 0)) or (copy is False and not shares):
            raise BufferError(f"an array on {self.device} cannot be given to DLPack's device {wanted} in that way")
        if wanted[0] == dlpack.CPU:
            return self.numpy().__dlpack__(**({"max_version": max_version} if max_version else {}))
        lease = contents.memory if shares else _written(self._context, self.numpy())
        place = lease.cuda_place() if isinstance(lease, Lease) else None
        assert isinstance(lease, Lease) and place
        self._context.lent.add(lease.buffer)
        return dlpack.cuda_capsule(lease, *place, self._shape, self._dtype)

    def close(self) -> None:
        """Frees it now, as dropping the last reference to it would."""
        self._contents = None

    def __enter__(self) -> DeviceArray:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InputError("a DeviceArray cannot be seen from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> NoReturn:
        raise Error("a DeviceArray cannot be pickled or copied; use its .numpy()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self._dtype}{list(self._shape)} {'on ' + self.device if self._contents else 'closed'}>"


def contents_of(array: DeviceArray, context: Context | None = None, name: str = "this array") -> Contents:
    """With `context`, it must lie on that device."""
    own, contents = array._context, array._contents
    if contents is None:
        raise InputError(f"{name} has been closed")
    if own.forked:
        raise fork_error()
    if context is not None and context is not own and (context.listed or own.listed):
        if array.device == context.entry.id:
            raise InputError(f"{name} belongs to another context of {array.device}, or to one that was lost")
        raise InputError(
            f"{name} is on {array.device}, but the model runs on {context.entry.id}; "
            f"move it with litegpu.to_device(array, device={context.entry.id!r})"
        )
    return contents


def refill(array: DeviceArray, contents: Contents) -> DeviceArray:
    array._contents = contents
    return array


def upload(context: Context, array: np.ndarray, halves: bool = False) -> Contents:
    """In the type that kernels read. With `halves`, float16 stays as it is."""
    if context.listed is None or not array.size or array.dtype == object:
        return Contents(array.copy(), array.dtype)
    wire = array.dtype
    if wire == np.float16 and not halves:
        wire = np.dtype(np.float32)
    elif wire.kind in "iu" and wire.itemsize == 2:
        wire = np.dtype(np.int32)
    return Contents(_written(context, array.astype(wire, copy=False)), wire)


def _written(context: Context, array: np.ndarray) -> Lease:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    lease = Lease(context, data.size)
    with _idle_lock, context.guard():
        lease.buffer.write(0, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data)
    return lease


def from_cuda(context: Context, value: Any) -> DeviceArray | None:
    """A copy that never left the card. None if there can be none, or kernels could not read it as it is."""
    tensor = dlpack.dense_tensor(value) if context.info.shares_cuda_memory else None
    if tensor is None or not (tensor.dtype.itemsize in (1, 4) or tensor.dtype in (np.complex64, np.int64)):
        return None
    nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
    lease = Lease(context, nbytes)
    if (lease.cuda_place() or (None,))[0] != tensor.ordinal:
        return None
    with _idle_lock, context.guard():
        lease.buffer.copy_from_cuda(tensor.address, nbytes)
    return DeviceArray(context, tensor.shape, tensor.dtype, Contents(lease, tensor.dtype))
