"""A device's one in-order command queue, and bounded waits on it."""

from __future__ import annotations

import threading
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import pyopencl as cl

from litegpu.plugin import DeviceError

from .api import check, handle, lib

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_STATUS_SIZE = c_size_t(4)


class Queue:
    def __init__(self, context: cl.Context, software: bool) -> None:
        self.context = context
        self.wrapper = cl.CommandQueue(context)
        self.handle = handle(self.wrapper)
        # Held while enqueueing, so that submissions do not interleave.
        self.lock = threading.RLock()
        # The caller's memory that the driver has pinned, by address.
        self.pinned: dict[int, Any] = {}
        # Seconds. A software device needs the core that a spin would take.
        self.spin = 0.0 if software else 0.003
        self.patience = 1800.0 if software else 120.0

    def wait(self, event: c_void_p, patience: float | None = None) -> None:
        """Polls a flushed command: OpenCL's own waits have no time limit, and Ctrl-C cannot end them."""
        patience = patience or self.patience
        status, start = c_int(), time.perf_counter()
        where = byref(status)
        while True:
            check(lib.clGetEventInfo(event, _STATUS, _STATUS_SIZE, where, None), "wait for the device")
            if status.value <= 0:
                return check(status.value, "finish its work")
            waited = time.perf_counter() - start
            if waited > patience:
                raise DeviceError(
                    f"the OpenCL device did not finish within {patience:g} s and may be hung; "
                    "try a smaller batch or another backend"
                )
            if waited >= self.spin:
                # Oversleeps by a small share of the wait at most.
                time.sleep(min(waited / 32, 0.01))

    def drain(self, patience: float | None = None) -> None:
        """Waits for everything enqueued so far."""
        event = c_void_p()
        check(lib.clEnqueueMarkerWithWaitList(self.handle, 0, None, byref(event)), "wait for the device")
        try:
            check(lib.clFlush(self.handle), "wait for the device")
            self.wait(event, patience)
        finally:
            lib.clReleaseEvent(event)
