"""The caller's own memory, made a buffer that downloads can land in."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np

from litegpu.plugin import Resource, UnsupportedError

from .api import check, ffi, new, vk
from .buffers import HOST_MEMORY, allocate_memory
from .context import Context, Handles

_HOST_POINTER = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT

# After a fork, a write may move the parent to other pages than those that the device knows.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=partial(_forks.append, None))


def _address(array: np.ndarray) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(array)))


class PinnedMemory(Resource):
    def __init__(self, context: Context, memory: np.ndarray) -> None:
        self._context, self._handles = context, Handles(context)
        self._memory: np.ndarray | None = memory
        self._address, self.size = _address(memory), memory.nbytes
        alignment = context.physical.host_alignment
        if not alignment or self._address % alignment or self.size % alignment:
            raise UnsupportedError(f"{context.physical.info.name} cannot write to this memory")
        self._pin()
        context.pinned[self._address] = self

    def buffer(self) -> Any:
        if self._forks != len(_forks):
            self._context.drain()
            self._handles.release()
            self._pin()
        return self._buffer

    def _pin(self) -> None:
        with self._handles.released_on_error():
            # It must outlive the driver's use of it.
            self._handles.adopt(lambda *_: None, self._memory)
            self._buffer, self._forks = self._import(), len(_forks)

    def _import(self) -> Any:
        context, handles, pointer = self._context, self._handles, ffi.cast("void*", self._address)
        name, kinds = "vkGetMemoryHostPointerPropertiesEXT", new("MemoryHostPointerPropertiesEXT")
        describe = ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(context.device, name.encode()))
        check(describe(context.device, _HOST_POINTER, pointer, kinds), "pin memory")
        external = new("ExternalMemoryBufferCreateInfo", handleTypes=_HOST_POINTER)
        buffer = handles.create("Buffer", pNext=external, size=self.size, usage=vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT)
        needs = new("MemoryRequirements")
        vk.vkGetBufferMemoryRequirements(context.device, buffer, needs)
        if needs.size > self.size:
            raise UnsupportedError(f"{context.physical.info.name} cannot write to this memory")
        needs.memoryTypeBits &= kinds.memoryTypeBits
        source = new("ImportMemoryHostPointerInfoEXT", handleType=_HOST_POINTER, pHostPointer=pointer)
        memory, _ = allocate_memory(handles, needs, HOST_MEMORY, source)
        check(vk.vkBindBufferMemory(context.device, buffer, memory, 0), "pin memory")
        return buffer

    def release(self) -> None:
        with self._context.lock:
            known = self._context.pinned.get(self._address) is self and self._context.pinned.pop(self._address)
        # Any recording may have been given this memory.
        if known and self._context.is_at_rest():
            self._handles.release()
        self._memory = None


def buffer_of(context: Context, array: np.ndarray) -> Any:
    """The buffer that starts where `array` does, or None. It lasts while the context's lock is held."""
    pinned = context.pinned.get(_address(array)) if context.pinned and len(array) and array.flags.c_contiguous else None
    return pinned.buffer() if pinned and len(array) <= pinned.size else None
