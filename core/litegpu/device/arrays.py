"""Arrays that stay on a device between calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..backend.process import fork_error
from ..errors import Error, InputError
from ..graph import Shape
from . import dlpack
from .flights import Pending, wait_for
from .leases import Lease
from .opened import Context


class Contents:
    """What an array holds: values of type `wire`, once `pending` has run. With no GPU or no size, `host` has them."""

    __slots__ = ("form", "host", "lease", "mirror", "pending", "wire")

    def __init__(self, memory: Lease | np.ndarray | None, wire: np.dtype, pending: Pending = ()) -> None:
        self.lease = memory if isinstance(memory, Lease) else None
        self.host = None if self.lease else memory
        self.wire, self.pending = wire, pending
        # A copy that the call itself brings to the host.
        self.mirror: np.ndarray | None = None
        self.form = (wire, self.lease.buffer.size) if self.lease else None

    def wait(self) -> None:
        """For the calls that made it. Raises the first error among them."""
        wait_for(self.pending)


_NOTHING = Contents(None, np.dtype(np.uint8))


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
        if contents.lease is None or contents.mirror is not None:
            contents.wait()
            return np.array(contents.host if contents.mirror is None else contents.mirror)
        contents.lease.settle()
        count, wire = math.prod(self._shape), contents.wire
        words = np.empty(-(-count * wire.itemsize // 4), np.int32)
        # The read is queued behind the calls while they still run.
        with self._context.pool.copying, self._context.guard():
            contents.lease.buffer.read(0, words)
        contents.wait()
        values = words.view(np.uint8)[: count * wire.itemsize].view(wire).reshape(self._shape)
        if wire == self._dtype:
            return values
        with np.errstate(over="ignore"):
            return values.astype(self._dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        lease = contents_of(self).lease
        place = lease.cuda_place() if lease else None
        return (dlpack.CUDA, place[0]) if place else (dlpack.CPU, 0)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Its own memory as a CUDA tensor where CUDA can see that, or else a copy on the host. It waits."""
        own = self.__dlpack_device__()
        wanted, contents = tuple(dl_device or own), contents_of(self)
        shares = wanted[0] == dlpack.CUDA and contents.wire == self._dtype and not copy
        if wanted not in (own, (dlpack.CPU, 0)) or (copy is False and not shares):
            raise BufferError(f"an array on {self.device} cannot be given to DLPack's device {wanted} in that way")
        if wanted[0] == dlpack.CPU:
            return self.numpy().__dlpack__(**({"max_version": max_version} if max_version else {}))
        lease = contents.lease if shares else _written(self._context, self.numpy())
        place = lease.cuda_place() if lease else None
        assert lease and place
        # All else is done while the device still works.
        self._context.pool.lent.add(lease.buffer)
        contents.mirror = None
        capsule = dlpack.cuda_capsule(lease, *place, self._shape, self._dtype)
        contents.wait()
        return capsule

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


def all_usable(arrays: Iterable[object], context: Context) -> bool:
    """Whether `contents_of` is sure to take each DeviceArray among them. A decoder has scores of them in every call."""
    return not [a for a in arrays if isinstance(a, DeviceArray) and (a._context is not context or not a._contents)]


def all_contents(arrays: Sequence[object]) -> list[Contents]:
    """With neither a lease nor values for what is no DeviceArray."""
    return [a._contents or contents_of(a) if isinstance(a, DeviceArray) else _NOTHING for a in arrays]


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
    with context.pool.copying, context.guard():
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
    # The copy waits for all of CUDA's work, so the buffers that are idle now need no wait of their own.
    with context.pool.copying, context.pool.lock, context.guard():
        lease.buffer.copy_from_cuda(tensor.address, nbytes)
        context.pool.lent.difference_update(context.pool.idle)
    return DeviceArray(context, tensor.shape, tensor.dtype, Contents(lease, tensor.dtype))
