"""What the plugin uses of moderngl, for the platforms on which that has no wheel, such as Linux on Arm."""

from __future__ import annotations

from ctypes import byref, c_uint
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import enums as GL
from .api import Api
from .raw_programs import Linked


def _generate(function: Any) -> c_uint:
    name = c_uint()
    function(1, byref(name))
    return name


class Buffer:
    def __init__(self, gl: Api, size: int) -> None:
        self._gl, name = gl, _generate(gl.GenBuffers)
        self.glo, self.release = name.value, partial(gl.DeleteBuffers, 1, byref(name))
        self.bind_to_storage_buffer = partial(self._bind, GL.SHADER_STORAGE_BUFFER)
        self.bind_to_uniform_block = partial(self._bind, GL.UNIFORM_BUFFER)
        gl.BindBuffer(GL.ARRAY_BUFFER, self.glo)
        gl.BufferData(GL.ARRAY_BUFFER, size, None, GL.STATIC_DRAW)

    def _bind(self, target: int, binding: int, offset: int, size: int) -> None:
        self._gl.BindBufferRange(target, binding, self.glo, offset, size)

    def write(self, data: np.ndarray, offset: int) -> None:
        self._gl.BindBuffer(GL.ARRAY_BUFFER, self.glo)
        self._gl.BufferSubData(GL.ARRAY_BUFFER, offset, data.nbytes, data.ctypes.data)


class Query:
    def __init__(self, gl: Api) -> None:
        self._gl, self._name = gl, _generate(gl.GenQueries)

    def __enter__(self) -> None:
        self._gl.BeginQuery(GL.TIME_ELAPSED, self._name)

    def __exit__(self, *_: object) -> None:
        self._gl.EndQuery(GL.TIME_ELAPSED)

    @property
    def elapsed(self) -> int:
        nanoseconds = c_uint()
        self._gl.GetQueryObjectuiv(self._name, GL.QUERY_RESULT, byref(nanoseconds))
        return nanoseconds.value


class Context:
    def __init__(self, gl: Api, native: Any) -> None:
        gl.declare(
            "GenBuffers(ip) DeleteBuffers(ip) BufferData(uzpu) BufferSubData(uzzp) CopyBufferSubData(uuzzz)",
            "GenTextures(ip) DeleteTextures(ip) TexImage2D(uiiiiiuup) TexParameteri(uui)",
            "GenQueries(ip) BeginQuery(uu) EndQuery(u) GetQueryObjectuiv(uup)",
        )
        self._gl, self.release, self.memory_barrier = gl, native.release, gl.MemoryBarrier

    def buffer(self, reserve: int) -> Buffer:
        return Buffer(self._gl, reserve)

    def copy_buffer(self, target: Buffer, source: Buffer, size: int, read_offset: int, write_offset: int) -> None:
        self._gl.BindBuffer(GL.COPY_READ_BUFFER, source.glo)
        self._gl.BindBuffer(GL.COPY_WRITE_BUFFER, target.glo)
        self._gl.CopyBufferSubData(GL.COPY_READ_BUFFER, GL.COPY_WRITE_BUFFER, read_offset, write_offset, size)

    def texture(self, size: tuple[int, int], components: int, data: np.ndarray, dtype: str) -> SimpleNamespace:
        """Always of four components, and never filtered."""
        gl, name = self._gl, _generate(self._gl.GenTextures)

        def use(unit: int) -> None:
            gl.ActiveTexture(GL.TEXTURE0 + unit)
            gl.BindTexture(GL.TEXTURE_2D, name)

        use(0)
        stored, given = (GL.RGBA16F, GL.HALF_FLOAT) if dtype == "f2" else (GL.RGBA32F, GL.FLOAT)
        gl.TexImage2D(GL.TEXTURE_2D, 0, stored, *size, 0, GL.RGBA, given, data.ctypes.data)
        for setting in (GL.TEXTURE_MIN_FILTER, GL.TEXTURE_MAG_FILTER):
            gl.TexParameteri(GL.TEXTURE_2D, setting, GL.NEAREST)
        return SimpleNamespace(use=use, release=partial(gl.DeleteTextures, 1, byref(name)))

    def compute_shader(self, source: str) -> Linked:
        return Linked(self._gl).start(source).finish()

    def query(self, time: bool) -> Query:
        return Query(self._gl)
