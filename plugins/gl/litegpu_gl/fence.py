"""Bounded waits for the device."""

from __future__ import annotations

import time

from litegpu.plugin import DeviceError

from . import enums as GL
from .context import Context

# Most jobs end sooner than a sleeping thread wakes.
_SPIN_SECONDS = 0.002
# A long wait comes in slices, between which other threads' calls and Ctrl-C get their turn.
_SLICE_NANOSECONDS = 10_000_000


class Fence:
    """Marks the end of some work. All methods but `wait` need the context current."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._gl = context.gl
        self._sync: int | None = None

    def place(self) -> None:
        self.delete()
        self._sync = self._gl.FenceSync(GL.SYNC_GPU_COMMANDS_COMPLETE, 0)
        self._gl.Flush()

    def poll(self, spin: bool = True) -> bool:
        """Waits a little, and tells whether the work has ended."""
        gl, sync = self._gl, self._sync
        status = GL.TIMEOUT_EXPIRED if sync else None
        # NVIDIA's own wait is quicker than polling.
        if spin and not gl.software and not gl.nvidia:
            deadline = time.perf_counter() + _SPIN_SECONDS
            while status == GL.TIMEOUT_EXPIRED and time.perf_counter() < deadline:
                status = gl.ClientWaitSync(sync, 0, 0)
        if status == GL.TIMEOUT_EXPIRED:
            status = gl.ClientWaitSync(sync, 0, _SLICE_NANOSECONDS)
        gl.check("running a job")
        if status == GL.WAIT_FAILED:
            raise DeviceError(f"waiting for {gl.renderer} failed; the device may be lost")
        return status != GL.TIMEOUT_EXPIRED

    def wait(self) -> None:
        context = self._context
        deadline, spin = time.monotonic() + context.patience, True
        while not context.call(self.poll, spin):
            spin = False
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"{self._gl.renderer} has not finished a job in {context.patience:g} s; it may be hung"
                )

    def delete(self) -> None:
        sync, self._sync = self._sync, None
        if sync:
            self._gl.DeleteSync(sync)
