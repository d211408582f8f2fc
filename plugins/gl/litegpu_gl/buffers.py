"""Buffers, textures, and the staging memory that transfers go through."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, cast

import numpy as np

from litegpu.plugin import Buffer, BufferView, DeviceError, Texture, copy_bytes

from . import enums as GL
from .api import Api, Step
from .context import Context, Holder
from .fence import Fence
from .guest import plain_unpacking


def _host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)


def fetch(gl: Api, buffer: Any, offset: int, size: int, out: np.ndarray) -> None:
    """Reads as much of a range of moderngl's buffer as the bytes `out` hold. Needs the context current."""
    gl.BindBuffer(GL.COPY_READ_BUFFER, buffer.glo)
    if not (address := gl.MapBufferRange(GL.COPY_READ_BUFFER, offset, size, GL.MAP_READ_BIT)):
        gl.check("reading a buffer")
        raise DeviceError(f"{gl.renderer} could not map {size} bytes")
    try:
        copy_bytes(out, _host_bytes(address, size))
    finally:
        gl.UnmapBuffer(GL.COPY_READ_BUFFER)


class GlBuffer(Holder, Buffer):
    def __init__(self, context: Context, size: int) -> None:
        self.context, self.size = context, size
        self.create(self._make)

    def _make(self) -> None:
        self.held = self.context.mgl.buffer(reserve=max(self.size, 4))
        self.name: int = self.held.glo
        self.context.gl.check(f"allocating {self.size} bytes")

    def write(self, offset: int, data: np.ndarray) -> None:
        if data.nbytes:
            self.context.call(self._write, self.view(offset, data.nbytes), np.ascontiguousarray(data))

    def _write(self, view: BufferView, data: np.ndarray) -> None:
        self.store(view.offset, data)
        self.context.gl.check("writing a buffer")

    def store(self, offset: int, data: np.ndarray) -> None:
        """Needs the context current."""
        self.held.write(data, offset)

    def read(self, offset: int, out: np.ndarray) -> None:
        if not out.nbytes:
            return
        # Drivers move a buffer that is read directly into slow host memory.
        context = self.context
        staging, fence = Staging(context, [self.view(offset, out.nbytes)], download=True), Fence(context)

        def start() -> None:
            staging.allocate(mapped=False)
            context.mgl.memory_barrier(GL.BUFFER_UPDATE_BARRIER_BIT)
            staging.copies[0]()
            fence.place()

        try:
            context.call(start)
            fence.wait()
            context.call(staging.fetch, [out.reshape(-1).view(np.uint8)])
        finally:
            staging.release()
            context.dispose(fence.delete)


class ImportedBuffer(GlBuffer):
    """The caller's buffer."""

    def __init__(self, context: Context, name: int) -> None:
        self.context, self.name = context, name
        self.size = context.call(self._measure)
        self.held = context.mgl.external_buffer(name, min(self.size, 2**31 - 1))

    def _measure(self) -> int:
        gl = self.context.gl
        if not 0 < self.name < 2**32 or not gl.IsBuffer(self.name):
            raise DeviceError(f"{self.name} is not the name of a buffer in gl_context; was it released?")
        size = ctypes.c_int64()
        gl.BindBuffer(GL.COPY_READ_BUFFER, self.name)
        gl.GetBufferParameteri64v(GL.COPY_READ_BUFFER, GL.BUFFER_SIZE, ctypes.byref(size))
        return size.value

    def verify(self) -> None:
        """The caller may have deleted or shrunk it since. Needs the context current."""
        if (size := self._measure()) < self.size:
            raise DeviceError(f"GL buffer {self.name} has shrunk from {self.size} to {size} bytes; bind it anew")

    def store(self, offset: int, data: np.ndarray) -> None:
        # Its storage may forbid a write, but none forbids a copy.
        mgl = self.context.mgl
        self.verify()
        source = mgl.buffer(data)
        mgl.memory_barrier(GL.BUFFER_UPDATE_BARRIER_BIT)
        mgl.copy_buffer(self.held, source, write_offset=offset)
        source.release()

    def read(self, offset: int, out: np.ndarray) -> None:
        self.context.call(self.verify)
        super().read(offset, out)

    def release(self) -> None:
        pass


def buffer_of(view: BufferView) -> GlBuffer:
    assert isinstance(view.buffer, GlBuffer)
    return view.buffer


class Staging(Holder):
    """One host buffer with a place for each of `views`. `allocate` and `fetch` need the context current."""

    def __init__(self, context: Context, views: Sequence[BufferView], download: bool) -> None:
        self.context, self._download = context, download
        *offsets, self._size = accumulate((-(-view.size // 256) * 256 for view in views), initial=0)
        self._places = list(zip(offsets, views, strict=True))
        # The places, if they stay mapped. Any thread may use them while the device does not.
        self.arrays: list[np.ndarray] = []
        # The calls that move the data between here and the views.
        self.copies: list[Step] = []

    def allocate(self, mapped: bool, bound: Container[BufferView] = ()) -> dict[BufferView, BufferView]:
        """Returns the places of those views that are `bound` here by the kernels, and so need no copy."""
        gl, mgl, size = self.context.gl, self.context.mgl, self._size
        if not size:
            return {}
        access = GL.MAP_READ_BIT if self._download else GL.MAP_WRITE_BIT
        access |= (GL.MAP_PERSISTENT_BIT | GL.MAP_COHERENT_BIT) * mapped
        self.held = mgl.buffer(reserve=size)
        if gl.buffer_storage:
            gl.BindBuffer(GL.COPY_WRITE_BUFFER, self.held.glo)
            gl.BufferStorage(GL.COPY_WRITE_BUFFER, size, None, access | GL.CLIENT_STORAGE_BIT)
        address = mapped and gl.MapBufferRange(GL.COPY_WRITE_BUFFER, 0, size, access)
        gl.check(f"allocating {size} bytes for transfers")
        if mapped and not address:
            raise DeviceError(f"{gl.renderer} could not map {size} bytes for transfers")
        for at, view in self._places:
            near, far = (self.held, at), (buffer_of(view).held, view.offset)
            (target, to), (source, start) = (near, far) if self._download else (far, near)
            if view not in bound:
                self.copies.append(partial(mgl.copy_buffer, target, source, view.size, start, to))
            if mapped:
                self.arrays.append(_host_bytes(address + at, view.size))
        return {view: BufferView(cast(Buffer, self), at, view.size) for at, view in self._places if view in bound}

    def fetch(self, outputs: Sequence[np.ndarray]) -> None:
        """Reads finished downloads, where the buffer does not stay mapped."""
        for out, (offset, view) in zip(outputs, self._places, strict=True):
            fetch(self.context.gl, self.held, offset, view.size, out)

    def delete(self) -> None:
        self.arrays = []
        super().delete()


class GlTexture(Holder, Texture):
    def __init__(self, context: Context, texels: np.ndarray) -> None:
        self.context = context
        self.create(self._make, np.ascontiguousarray(texels))

    def _make(self, texels: np.ndarray) -> None:
        gl, mgl, (height, width, _) = self.context.gl, self.context.mgl, texels.shape
        with plain_unpacking(gl, mgl.default_texture_unit) if self.context.borrowed else nullcontext():
            self.held = mgl.texture((width, height), 4, texels, dtype=f"f{texels.itemsize}")
            # On ES, a float texture that may be filtered reads as zeros.
            self.held.filter = GL.NEAREST, GL.NEAREST
        gl.check(f"making a texture of {width} by {height}")
