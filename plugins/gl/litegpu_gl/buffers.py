"""Buffers, textures, and the staging memory that transfers go through."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from litegpu.plugin import Buffer, BufferView, DeviceError, Texture, copy_bytes

from . import enums as GL
from .api import Api, Step
from .context import Context
from .fence import Fence
from .guest import plain_unpacking


def create(context: Context, make: Callable[..., None], release: Callable[[], None], *args: Any) -> None:
    """Calls `make` in the context; if that fails or is interrupted, frees whatever it made."""
    try:
        context.call(make, *args)
    except BaseException:
        release()
        raise


def _host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)


class GlBuffer(Buffer):
    def __init__(self, context: Context, size: int) -> None:
        self._context = context
        self.size = size
        self.name = 0
        create(context, self._make, self.release)

    def _make(self) -> None:
        gl = self._context.gl
        self.name = gl.generate(gl.GenBuffers)
        gl.BindBuffer(GL.COPY_WRITE_BUFFER, self.name)
        if gl.buffer_storage:
            gl.BufferStorage(GL.COPY_WRITE_BUFFER, max(self.size, 4), None, GL.DYNAMIC_STORAGE_BIT)
        else:
            gl.BufferData(GL.COPY_WRITE_BUFFER, max(self.size, 4), None, GL.STATIC_DRAW)
        gl.check(f"allocating {self.size} bytes")

    def write(self, offset: int, data: np.ndarray) -> None:
        if data.nbytes:
            self._context.call(self._write, self.view(offset, data.nbytes), np.ascontiguousarray(data))

    def _write(self, view: BufferView, data: np.ndarray) -> None:
        gl = self._context.gl
        self.store(view.offset, data)
        gl.check("writing a buffer")

    def store(self, offset: int, data: np.ndarray) -> None:
        """Needs the context current."""
        gl = self._context.gl
        gl.BindBuffer(GL.COPY_WRITE_BUFFER, self.name)
        gl.BufferSubData(GL.COPY_WRITE_BUFFER, offset, data.nbytes, data.ctypes.data)

    def read(self, offset: int, out: np.ndarray) -> None:
        if not out.nbytes:
            return
        # Drivers move a buffer that is read directly into slow host memory.
        context = self._context
        staging, fence = Staging(context, [self.view(offset, out.nbytes)], download=True), Fence(context)

        def start() -> None:
            staging.allocate(mapped=False)
            context.gl.MemoryBarrier(GL.BUFFER_UPDATE_BARRIER_BIT)
            for step in staging.copies():
                step()
            fence.place()

        try:
            context.call(start)
            fence.wait()
            context.call(staging.fetch, [out.reshape(-1).view(np.uint8)])
        finally:
            context.dispose(staging.delete)
            context.dispose(fence.delete)

    def release(self) -> None:
        self._context.dispose(self._delete)

    def _delete(self) -> None:
        gl = self._context.gl
        name, self.name = self.name, 0
        gl.delete(gl.DeleteBuffers, name)


class ImportedBuffer(GlBuffer):
    """The caller's buffer."""

    def __init__(self, context: Context, name: int) -> None:
        self._context = context
        self.name = name
        self.size = context.call(self._measure)

    def _measure(self) -> int:
        gl = self._context.gl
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
        # Its storage may forbid glBufferSubData, but none forbids a copy.
        gl = self._context.gl
        self.verify()
        source = gl.generate(gl.GenBuffers)
        gl.BindBuffer(GL.COPY_READ_BUFFER, source)
        gl.BufferData(GL.COPY_READ_BUFFER, data.nbytes, data.ctypes.data, GL.STREAM_DRAW)
        gl.BindBuffer(GL.COPY_WRITE_BUFFER, self.name)
        gl.MemoryBarrier(GL.BUFFER_UPDATE_BARRIER_BIT)
        gl.CopyBufferSubData(GL.COPY_READ_BUFFER, GL.COPY_WRITE_BUFFER, 0, offset, data.nbytes)
        gl.delete(gl.DeleteBuffers, source)

    def read(self, offset: int, out: np.ndarray) -> None:
        self._context.call(self.verify)
        super().read(offset, out)

    def release(self) -> None:
        pass


def buffer_of(view: BufferView) -> GlBuffer:
    assert isinstance(view.buffer, GlBuffer)
    return view.buffer


class Staging:
    """One host buffer with a place for each of `views`. Every method needs the context current."""

    def __init__(self, context: Context, views: Sequence[BufferView], download: bool) -> None:
        self._gl: Api = context.gl
        self._views = views
        self._download = download
        self._name = 0
        self._offsets = []
        self._size = 0
        for view in views:
            self._offsets.append(self._size)
            self._size += -(-view.size // 256) * 256
        # The places, if they stay mapped. Any thread may use them while the device does not.
        self.arrays: list[np.ndarray] = []

    def allocate(self, mapped: bool) -> None:
        gl = self._gl
        if not self._views:
            return
        self._name = gl.generate(gl.GenBuffers)
        gl.BindBuffer(GL.COPY_WRITE_BUFFER, self._name)
        if mapped:
            access = GL.MAP_READ_BIT if self._download else GL.MAP_WRITE_BIT
            access |= GL.MAP_PERSISTENT_BIT | GL.MAP_COHERENT_BIT
            gl.BufferStorage(GL.COPY_WRITE_BUFFER, self._size, None, access | GL.CLIENT_STORAGE_BIT)
            self.arrays = self._map(access)
        else:
            gl.BufferData(GL.COPY_WRITE_BUFFER, self._size, None, GL.STREAM_READ)
            gl.check(f"allocating {self._size} bytes for transfers")

    def _map(self, access: int) -> list[np.ndarray]:
        address = self._gl.MapBufferRange(GL.COPY_WRITE_BUFFER, 0, self._size, access)
        self._gl.check(f"mapping {self._size} bytes for transfers")
        if not address:
            raise DeviceError(f"{self._gl.renderer} could not map {self._size} bytes for transfers")
        places = zip(self._offsets, self._views, strict=True)
        return [_host_bytes(address + offset, view.size) for offset, view in places]

    def copies(self) -> list[Step]:
        """The calls that move the data between here and the views."""
        gl, read, write = self._gl, GL.COPY_READ_BUFFER, GL.COPY_WRITE_BUFFER
        if not self._views:
            return []
        steps = [gl.step("BindBuffer", write if self._download else read, self._name)]
        bound = None
        for offset, view in zip(self._offsets, self._views, strict=True):
            if view.buffer is not bound:
                bound = buffer_of(view)
                steps.append(gl.step("BindBuffer", read if self._download else write, bound.name))
            offsets = (view.offset, offset) if self._download else (offset, view.offset)
            steps.append(gl.step("CopyBufferSubData", read, write, *offsets, view.size))
        return steps

    def fetch(self, outputs: Sequence[np.ndarray]) -> None:
        """Reads finished downloads, where the buffer does not stay mapped."""
        self._gl.BindBuffer(GL.COPY_WRITE_BUFFER, self._name)
        places = self._map(GL.MAP_READ_BIT)
        try:
            for out, place in zip(outputs, places, strict=True):
                copy_bytes(out, place)
        finally:
            self._gl.UnmapBuffer(GL.COPY_WRITE_BUFFER)

    def delete(self) -> None:
        name, self._name, self.arrays = self._name, 0, []
        self._gl.delete(self._gl.DeleteBuffers, name)


class GlTexture(Texture):
    def __init__(self, context: Context, texels: np.ndarray) -> None:
        self._context = context
        self.name = 0
        create(context, self._make, self.release, np.ascontiguousarray(texels))

    def _make(self, texels: np.ndarray) -> None:
        gl, (height, width, _) = self._context.gl, texels.shape
        stored, given = (GL.RGBA16F, GL.HALF_FLOAT) if texels.dtype == np.float16 else (GL.RGBA32F, GL.FLOAT)
        self.name = gl.generate(gl.GenTextures)
        with plain_unpacking(gl):
            gl.BindTexture(GL.TEXTURE_2D, self.name)
            gl.TexStorage2D(GL.TEXTURE_2D, 1, stored, width, height)
            gl.TexSubImage2D(GL.TEXTURE_2D, 0, 0, 0, width, height, GL.RGBA, given, texels.ctypes.data)
            # On ES, a float texture that may be filtered reads as zeros.
            gl.TexParameteri(GL.TEXTURE_2D, GL.TEXTURE_MIN_FILTER, GL.NEAREST)
            gl.TexParameteri(GL.TEXTURE_2D, GL.TEXTURE_MAG_FILTER, GL.NEAREST)
        gl.check(f"making a texture of {width} by {height}")

    def release(self) -> None:
        self._context.dispose(self._delete)

    def _delete(self) -> None:
        gl = self._context.gl
        name, self.name = self.name, 0
        gl.delete(gl.DeleteTextures, name)
