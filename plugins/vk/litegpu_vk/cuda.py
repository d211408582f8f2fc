"""Buffers that CUDA can see too, as external memory. CUDA's driver is started only when someone asks for that."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

from litegpu.plugin import DeviceError, UnsupportedError

from .api import check, fetch, ffi, new, vk
from .buffers import Courier, VulkanBuffer

_OPAQUE_FD = 1
_NON_BLOCKING = 1
# CUDA copies within a card on its compute engine, which takes 0.3 ms to switch from Vulkan and back. To and from pinned
# memory it uses the copy engines, which need no switch, and up to this size the detour is quicker even on a slow bus.
_MOST_RELAYED = 2 << 20


class _MemoryHandle(ctypes.Structure):
    """CUDA_EXTERNAL_MEMORY_HANDLE_DESC, in which `fd` starts a union of two pointers."""

    _fields_ = (("type", c_int), ("fd", c_uint64 * 2), ("size", c_uint64), ("flags", c_uint * 17))


class _MappedRange(ctypes.Structure):
    """CUDA_EXTERNAL_MEMORY_BUFFER_DESC."""

    _fields_ = (("offset", c_uint64), ("size", c_uint64), ("flags", c_uint * 17))


class _Cuda:
    """A card's primary context, which PyTorch and CuPy use too."""

    def __init__(self, uuid: str) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        count, device, found = c_int(), c_int(), ctypes.create_string_buffer(16)
        self.call("cuInit", 0)
        self.call("cuDeviceGetCount", byref(count))
        for self.ordinal in range(count.value):
            self.call("cuDeviceGet", byref(device), self.ordinal)
            self.call("cuDeviceGetUuid", found, device)
            if found.raw.hex() == uuid:
                self._context = c_void_p()
                self.call("cuDevicePrimaryCtxRetain", byref(self._context), device)
                return
        raise DeviceError("CUDA does not list this card")

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise DeviceError(f"CUDA's {name} failed with error {status}")

    @cached_property
    def _relay(self) -> tuple[c_void_p, c_void_p]:
        memory, stream = c_void_p(), c_void_p()
        self.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        self.call("cuMemAllocHost_v2", byref(memory), c_size_t(_MOST_RELAYED))
        return memory, stream

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """After all of CUDA's work, and waits for it."""
        self.call("cuCtxSynchronize")
        if nbytes > _MOST_RELAYED:
            self.call("cuMemcpyDtoD_v2", c_uint64(target), c_uint64(source), c_size_t(nbytes))
        else:
            memory, stream = self._relay
            self.call("cuMemcpyDtoHAsync_v2", memory, c_uint64(source), c_size_t(nbytes), stream)
            self.call("cuMemcpyHtoDAsync_v2", c_uint64(target), memory, c_size_t(nbytes), stream)
        self.call("cuCtxSynchronize")

    @contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def _started(uuid: str) -> _Cuda | str:
    try:
        return _Cuda(uuid)
    except (OSError, DeviceError) as error:
        return str(error)


class SharedBuffer(VulkanBuffer):
    def __init__(self, courier: Courier, size: int) -> None:
        self._external, self._address = c_void_p(), c_uint64()
        super().__init__(courier, size, vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT)

    @property
    def _cuda(self) -> _Cuda:
        cuda = _started(self._courier.context.physical.info.uuid)
        if isinstance(cuda, str):
            raise UnsupportedError(f"CUDA cannot be used: {cuda}")
        return cuda

    def cuda_place(self) -> tuple[int, int]:
        cuda = self._cuda
        if not self._address:
            with cuda.current():
                if not self._external:
                    self._import(cuda)
                whole = _MappedRange(0, self.size)
                cuda.call("cuExternalMemoryGetMappedBuffer", byref(self._address), self._external, byref(whole))
        return cuda.ordinal, self._address.value

    def _import(self, cuda: _Cuda) -> None:
        device, fd = self._courier.context.device, ffi.new("int*")
        needs = fetch("MemoryRequirements", vk.vkGetBufferMemoryRequirements, device, self.handle)
        export = ffi.cast("PFN_vkGetMemoryFdKHR", vk.vkGetDeviceProcAddr(device, b"vkGetMemoryFdKHR"))
        kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
        check(export(device, new("MemoryGetFdInfoKHR", memory=self.memory, handleType=kind), fd), "export memory")
        try:
            handle = _MemoryHandle(_OPAQUE_FD, (fd[0], 0), needs.size)
            cuda.call("cuImportExternalMemory", byref(self._external), byref(handle))
        except DeviceError:
            # CUDA owns it only once it has succeeded.
            os.close(fd[0])
            raise

    def copy_from_cuda(self, address: int, nbytes: int) -> None:
        cuda, (_, own) = self._cuda, self.cuda_place()
        with self._courier.context.alone(), cuda.current():
            cuda.copy(own, address, nbytes)

    def wait_for_cuda(self) -> None:
        with self._cuda.current():
            self._cuda.call("cuCtxSynchronize")

    def release(self) -> None:
        external, self._external = self._external, c_void_p()
        if external:
            with suppress(DeviceError), self._cuda.current():
                self._cuda.call("cuCtxSynchronize")
                self._cuda.call("cuMemFree_v2", self._address)
                self._cuda.call("cuDestroyExternalMemory", external)
        super().release()
