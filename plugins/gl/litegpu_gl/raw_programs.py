"""The programs that moderngl cannot make: from a binary, or compiled in the background."""

from __future__ import annotations

from ctypes import byref, c_char_p, c_int, c_uint, create_string_buffer

from litegpu.plugin import DeviceError

from . import enums as GL
from .api import Api


def _parameter(gl: Api, program: int, name: int) -> int:
    value = c_int()
    gl.GetProgramiv(program, name, byref(value))
    return value.value


def binary_of(gl: Api, program: int) -> bytes | None:
    """The format's number in four bytes, then the driver's data."""
    if not gl.integer(GL.NUM_PROGRAM_BINARY_FORMATS) or not (size := _parameter(gl, program, GL.PROGRAM_BINARY_LENGTH)):
        return None
    code, length, kind = create_string_buffer(size), c_int(), c_uint()
    gl.GetProgramBinary(program, size, byref(length), byref(kind), code)
    return None if gl.take_errors() or not length.value else kind.value.to_bytes(4, "little") + code.raw[: length.value]


class Linked:
    """Has `glo` and `release`, as a `moderngl.ComputeShader` does."""

    def __init__(self, gl: Api) -> None:
        self._gl, self.glo = gl, gl.CreateProgram()

    def load(self, binary: bytes) -> bool:
        gl, kind = self._gl, int.from_bytes(binary[:4], "little")
        formats = (c_uint * (gl.integer(GL.NUM_PROGRAM_BINARY_FORMATS) + 1))()
        gl.GetIntegerv(GL.PROGRAM_BINARY_FORMATS, formats)
        if kind in formats[:-1]:
            gl.ProgramBinary(self.glo, kind, binary[4:], len(binary[4:]))
        # Some drivers refuse a binary with an error as well.
        return not gl.take_errors() and bool(_parameter(gl, self.glo, GL.LINK_STATUS))

    def start(self, text: str) -> Linked:
        gl = self._gl
        self._shader = gl.CreateShader(GL.COMPUTE_SHADER)
        gl.ShaderSource(self._shader, 1, byref(c_char_p(text.encode())), None)
        gl.CompileShader(self._shader)
        gl.AttachShader(self.glo, self._shader)
        gl.LinkProgram(self.glo)
        # It stays for as long as it is attached.
        gl.DeleteShader(self._shader)
        return self

    def finish(self) -> Linked:
        if _parameter(self._gl, self.glo, GL.LINK_STATUS):
            return self
        log = create_string_buffer(8192)
        self._gl.GetShaderInfoLog(self._shader, len(log), None, log)
        if not log.value.strip():
            self._gl.GetProgramInfoLog(self.glo, len(log), None, log)
        self.release()
        raise DeviceError(log.value.decode(errors="replace"))

    def release(self) -> None:
        name, self.glo = self.glo, 0
        self._gl.DeleteProgram(name)
