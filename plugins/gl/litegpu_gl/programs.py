"""Compiles compute programs, or loads them from the driver's binaries."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint
from typing import Any

from litegpu.plugin import DeviceError, Program, ProgramSource

from . import enums as GL
from .api import Api
from .context import Context
from .dialect import target_of


class GlProgram(Program):
    def __init__(self, context: Context, source: ProgramSource) -> None:
        self._context = context
        self.targets = [target_of(binding) for binding in source.shader.bindings]
        self.name = 0
        self._shader = 0

    def start(self, source: ProgramSource, formats: Sequence[int]) -> None:
        """Asks for no result of the compiler, so that the driver may work on in the background."""
        gl = self._context.gl
        self.name = gl.CreateProgram()
        gl.ProgramParameteri(self.name, GL.PROGRAM_BINARY_RETRIEVABLE_HINT, 1)
        binary = source.binary or b""
        kind, code = int.from_bytes(binary[:4], "little"), binary[4:]
        if code and kind in formats:
            gl.ProgramBinary(self.name, kind, code, len(code))
            # Some drivers refuse a binary with an error as well.
            self.from_binary = not gl.take_errors() and bool(self._parameter(GL.LINK_STATUS))
        if not self.from_binary:
            self._shader = gl.CreateShader(GL.COMPUTE_SHADER)
            gl.ShaderSource(self._shader, 1, byref(c_char_p(source.text.encode())), None)
            gl.CompileShader(self._shader)
            gl.AttachShader(self.name, self._shader)
            gl.LinkProgram(self.name)
        gl.check("compiling a kernel")

    def finish(self) -> None:
        gl = self._context.gl
        if self.from_binary:
            return
        linked = self._parameter(GL.LINK_STATUS)
        gl.check("compiling a kernel")
        if not linked:
            log = _log(gl.GetShaderInfoLog, self._shader) or _log(gl.GetProgramInfoLog, self.name)
            raise DeviceError(f"{gl.renderer} could not compile a kernel:\n{log}")
        gl.DetachShader(self.name, self._shader)
        self._delete_shader()

    def _parameter(self, name: int) -> int:
        value = c_int()
        self._context.gl.GetProgramiv(self.name, name, byref(value))
        return value.value

    def binary(self) -> bytes | None:
        """The format's number in four bytes, then the driver's data."""
        return self._context.call(self._binary)

    def _binary(self) -> bytes | None:
        gl = self._context.gl
        if not _formats(gl) or not (size := self._parameter(GL.PROGRAM_BINARY_LENGTH)):
            return None
        code, length, kind = ctypes.create_string_buffer(size), c_int(), c_uint()
        gl.GetProgramBinary(self.name, size, byref(length), byref(kind), code)
        if gl.take_errors() or not length.value:
            return None
        return kind.value.to_bytes(4, "little") + code.raw[: length.value]

    def release(self) -> None:
        self._context.dispose(self._delete)

    def _delete(self) -> None:
        self._delete_shader()
        name, self.name = self.name, 0
        # A program that is in use outlives its deletion. A borrowed context is left with the caller's own.
        if not self._context.borrowed:
            self._context.gl.UseProgram(0)
        self._context.gl.DeleteProgram(name)

    def _delete_shader(self) -> None:
        shader, self._shader = self._shader, 0
        self._context.gl.DeleteShader(shader)


def _log(function: Any, name: int) -> str:
    text = ctypes.create_string_buffer(8192)
    function(name, len(text), None, text)
    return text.value.decode(errors="replace").strip()


def _formats(gl: Api) -> list[int]:
    formats = (c_uint * gl.integer(GL.NUM_PROGRAM_BINARY_FORMATS))()
    if len(formats):
        gl.GetIntegerv(GL.PROGRAM_BINARY_FORMATS, formats)
    return list(formats)


def use_compiler_threads(gl: Api) -> None:
    if gl.has("KHR_parallel_shader_compile"):
        gl.MaxShaderCompilerThreadsKHR(0xFFFFFFFF)
    elif gl.has("ARB_parallel_shader_compile"):
        gl.MaxShaderCompilerThreadsARB(0xFFFFFFFF)


def compile_programs(context: Context, sources: Sequence[ProgramSource]) -> list[Program]:
    """One call for each program, so that other models run and Ctrl-C is heard in between."""
    programs = [GlProgram(context, source) for source in sources]
    try:
        formats = context.call(_formats, context.gl)
        for program, source in zip(programs, sources, strict=True):
            context.call(program.start, source, formats)
        for program in programs:
            context.call(program.finish)
    except BaseException:
        for program in programs:
            program.release()
        raise
    return list(programs)
