"""Finding and opening OpenCL devices."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyopencl as cl

from litegpu.plugin import (
    Adapter,
    Buffer,
    Device,
    DeviceError,
    GpuInfo,
    Job,
    Program,
    ProgramSource,
    Recording,
    Texture,
)

from .api import hold, let_go, translated
from .buffers import ClBuffer, ClTexture
from .dialect import ClDialect
from .dispatch import ClRecording
from .info import describe, is_usable, nvidia_capability
from .nvidia import NvidiaDialect
from .pocl import PoclCompiler
from .programs import Compiler
from .queue import Queue

_EXIT_PATIENCE = 10.0


def find_adapters() -> list[Adapter]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise DeviceError("no OpenCL driver is installed") from None
    devices = []
    for platform in platforms:
        with suppress(cl.Error):
            devices += platform.get_devices()
    adapters = []
    for device in devices:
        # A device that answers wrongly must not hide the others.
        with suppress(cl.Error, ValueError, IndexError):
            if is_usable(device):
                info = describe(device)
                adapters.append(Adapter(info, partial(ClDevice, device, info)))
    # The loader's order is that of a directory listing, and ids must not depend on it.
    return sorted(adapters, key=lambda adapter: (adapter.info.kind, adapter.info.name))


class ClDevice(Device):
    def __init__(self, device: cl.Device, info: GpuInfo) -> None:
        software = info.kind == "software"
        self.info = info
        self.dialect = NvidiaDialect() if nvidia_capability(device) else ClDialect(unroll=not software)
        with translated(f"open {info.name}"):
            context = cl.Context([device])
            self._queue = Queue(context, software)
            is_pocl = software and device.platform.name == "Portable Computing Language"
            self._compiler = (PoclCompiler if is_pocl else Compiler)(context, software)
        hold(self._queue)
        self._process: int | None = os.getpid()
        atexit.register(self._settle)

    def allocate(self, size: int) -> Buffer:
        return ClBuffer(self._queue, size)

    def create_texture(self, texels: np.ndarray) -> Texture:
        return ClTexture(self._queue.context, texels)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        return self._compiler.compile(sources)

    def record(self, job: Job) -> Recording:
        return ClRecording(self._queue, job, shares_memory=self.info.kind == "integrated")

    def _settle(self) -> None:
        """A driver that is torn down while its threads work can crash the exiting process."""
        if self._process == os.getpid():
            with suppress(DeviceError):
                self._queue.drain(_EXIT_PATIENCE)

    def release(self) -> None:
        if self._process is not None:
            self._settle()
            self._process = None
            atexit.unregister(self._settle)
            let_go(self._queue)
            del self._queue, self._compiler
