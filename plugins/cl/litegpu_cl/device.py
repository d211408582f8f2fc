"""Finding and opening OpenCL devices."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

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
    Resource,
    Texture,
    UnsupportedError,
    skip_device,
)

from .api import hold, let_go, translated
from .buffers import ClBuffer, ClTexture
from .command_buffers import CommandBuffers, has_command_buffers
from .dialect import ClDialect
from .dispatch import ClRecording
from .info import describe, is_usable, nvidia_capability
from .nvidia import NvidiaDialect
from .pinning import ClPin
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
        try:
            devices += platform.get_devices()
        except cl.Error as error:
            skip_device(f"{platform.name} cannot list its devices: {error}")
    adapters = []
    for device in devices:
        try:
            if not is_usable(device):
                raise ValueError("it is not available, or compiles no OpenCL C 1.2")
            info = describe(device)
            adapters.append(Adapter(info, partial(ClDevice, device, info)))
        except (cl.Error, ValueError, IndexError) as error:  # One that answers wrongly must not hide the others.
            skip_device(f"{device.name.strip()} cannot be used: {error}")
    if all(adapter.info.kind == "software" for adapter in adapters):
        _tell_of_silent_drivers(platforms)
    # The loader's order is that of a directory listing, and ids must not depend on it.
    return sorted(adapters, key=lambda adapter: (adapter.info.kind, adapter.info.name))


def _tell_of_silent_drivers(platforms: Sequence[cl.Platform]) -> None:
    """The loader drops a driver that fails to start without a word, and a driver may list no device without one."""
    folder = Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")
    installed, working = sorted(path.name for path in folder.glob("*.icd")), []
    installed += filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep))
    for platform in platforms:
        with suppress(cl.Error):
            working += [platform.name] if platform.get_devices() else []
    if len(installed) > len(working):
        names = ", ".join(working) or "none"
        skip_device(f"of the drivers {', '.join(installed)}, those that started with a device are: {names}")


class ClDevice(Device):
    def __init__(self, device: cl.Device, info: GpuInfo) -> None:
        software = info.kind == "software"
        self.info = info
        self.dialect: ClDialect = NvidiaDialect() if nvidia_capability(device) else ClDialect(unroll=not software)
        with translated(f"open {info.name}"):
            context = cl.Context([device])
            self._queue = Queue(context, software)
            is_pocl = software and device.platform.name == "Portable Computing Language"
            self._compiler = (PoclCompiler if is_pocl else Compiler)(context, software)
        self._recorder = CommandBuffers(self._queue) if has_command_buffers(device) else None
        hold(self._queue)
        self._process: int | None = os.getpid()
        atexit.register(self._settle)

    def allocate(self, size: int) -> Buffer:
        return ClBuffer(self._queue, size)

    def pin(self, memory: np.ndarray) -> Resource:
        if self.info.kind == "integrated":
            raise UnsupportedError("an integrated GPU copies to any memory directly")
        return ClPin(self._queue, memory)

    def create_texture(self, texels: np.ndarray) -> Texture:
        return ClTexture(self._queue.context, texels)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        return self._compiler.compile(sources)

    def record(self, job: Job) -> Recording:
        return ClRecording(self._queue, job, self.info.kind == "integrated", self.dialect.homes, self._recorder)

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
            del self._queue, self._compiler, self._recorder
