"""Finds OpenGL devices, and opens them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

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
    skip_device,
)

from .buffers import GlBuffer, GlTexture, ImportedBuffer
from .context import Context, OwnContext
from .dialect import GlDialect
from .dispatch import GlRecording
from .guest import GuestContext
from .headless import Headless, context_makers, quiet_driver
from .info import describe
from .programs import compile_programs


class GlDevice(Device):
    def __init__(self, context: Context, info: GpuInfo) -> None:
        self.context = context
        self.info = info
        self.dialect = GlDialect(context.gl.es, unrolls=context.gl.nvidia, packs_to_nearest=context.gl.nvidia)

    def allocate(self, size: int) -> Buffer:
        if size > self.info.max_buffer_bytes:
            raise DeviceError(
                f"{self.info.name} has no memory for a buffer of {size} bytes; "
                f"its limit is {self.info.max_buffer_bytes}"
            )
        return GlBuffer(self.context, size)

    def create_texture(self, texels: np.ndarray) -> Texture:
        return GlTexture(self.context, texels)

    def import_gl_buffer(self, name: int) -> Buffer:
        if not self.context.borrowed:
            raise DeviceError("GL buffers can be shared only inside their context; pass it as gl_context")
        return ImportedBuffer(self.context, name)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        return compile_programs(self.context, sources)

    def record(self, job: Job) -> Recording:
        return GlRecording(self.context, job, self.info.kind)

    def release(self) -> None:
        self.context.close()


def own_adapters() -> list[Adapter]:
    """Limits can be read only in a context, which is dropped again so that listing holds no memory."""
    adapters: list[Adapter] = []
    failures = []
    with quiet_driver():
        for make in context_makers():
            try:
                info = _probe(make)
            except Exception as error:
                failures.append(str(error))
                continue
            # Mesa stands in with its software driver for each card that it cannot drive.
            if info.kind != "software" or all(info != adapter.info for adapter in adapters):
                adapters.append(Adapter(info, partial(_open, make, info)))
    if failures and not adapters:
        raise DeviceError("; ".join(dict.fromkeys(failures)))
    for failure in failures:
        skip_device(failure)
    return adapters


def _probe(make: Callable[[], Headless]) -> GpuInfo:
    with closing(OwnContext(make)) as context:
        return context.call(describe, context.gl, False)


def _open(make: Callable[[], Headless], info: GpuInfo) -> Device:
    return GlDevice(OwnContext(make), info)


def guest_adapter(gl_context: Any) -> Adapter:
    context = GuestContext(gl_context)
    info = context.call(describe, context.gl, True)
    return Adapter(info, partial(GlDevice, context, info))
