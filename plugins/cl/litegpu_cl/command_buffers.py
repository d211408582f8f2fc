"""A job's launches as one driver call, through cl_khr_command_buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_uint32, c_void_p
from typing import Any

import pyopencl as cl

from .api import check, create, handle, lib
from .queue import Queue

_REQUIRED_QUEUE_PROPERTIES = 0x12AA
_PROTOTYPE = getattr(ctypes, "WINFUNCTYPE", ctypes.CFUNCTYPE)


def has_command_buffers(device: cl.Device) -> bool:
    """For a plain queue."""
    if "cl_khr_command_buffer" not in device.extensions.split():
        return False
    needs = ctypes.c_uint64()
    status = lib.clGetDeviceInfo(handle(device), _REQUIRED_QUEUE_PROPERTIES, ctypes.c_size_t(8), byref(needs), None)
    return not status and not needs.value


class CommandBuffers:
    """The extension's functions, for one queue. Those used here are the same in all its revisions."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        platform = handle(queue.context.devices[0].platform)

        def function(name: str, result: Any = c_int) -> Any:
            return _PROTOTYPE(result)(lib.clGetExtensionFunctionAddressForPlatform(platform, name.encode()))

        self._create, self._add = function("clCreateCommandBufferKHR", c_void_p), function("clCommandNDRangeKernelKHR")
        self._finalize, self._release = function("clFinalizeCommandBufferKHR"), function("clReleaseCommandBufferKHR")
        self._enqueue = function("clEnqueueCommandBufferKHR")

    def record(self, launches: Sequence[tuple[Any, ...]], cleanup: ExitStack) -> c_void_p:
        """A buffer that runs them one after another, and lives until `cleanup` closes."""
        buffer = create(self._create, "record a job", 1, byref(self._queue.handle), None)
        cleanup.callback(self._release, buffer)
        # Early revisions order commands by their sync points alone.
        after: tuple[int, Any] = (0, None)
        for launch in launches:
            point = c_uint32()
            check(self._add(buffer, None, None, *launch, *after, byref(point), None), "record a job")
            after = (1, byref(point))
        check(self._finalize(buffer), "record a job")
        return buffer

    def enqueue(self, queue: c_void_p, buffer: c_void_p, launches: Sequence[tuple[Any, ...]], *events: Any) -> int:
        """Ends as any other enqueueing function does. A driver may still count the buffer's last run as pending."""
        if not self._enqueue(0, None, buffer, *events):
            return 0
        for launch in launches[:-1]:
            if status := lib.clEnqueueNDRangeKernel(queue, *launch, 0, None, None):
                return status
        return lib.clEnqueueNDRangeKernel(queue, *launches[-1], *events)
