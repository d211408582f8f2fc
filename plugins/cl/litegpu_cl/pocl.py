"""Quicker builds on PoCL's CPU device, where a small kernel otherwise takes a quarter of a second."""

from __future__ import annotations

from contextlib import suppress
from ctypes import byref, c_void_p

from litegpu.plugin import DeviceError, ProgramSource

from .api import create, handle, lib
from .programs import OPTIONS, ClProgram, Compiler

_FLOATS = ("float", "float4")
_NUMBERS = (*_FLOATS, "int", "int4", "uint", "uint4")
_VECTORS = (("float4", "float"), ("int4", "int"), ("uint4", "uint"))
_UNARY = ("fabs", "floor", "ceil", "trunc", "rint", "sqrt", "rsqrt", "exp", "log", "sin", "cos")
_SPACES = ("__global", "__constant")

# The built-in functions that the dialect calls, as (attribute, result, name, parameters).
_BUILT_INS = [
    *(("const", t, name, t) for name in _UNARY for t in _FLOATS),
    *(("const", t, name, f"{t}, {t}") for name in ("pow", "atan2") for t in _FLOATS),
    *(("const", t, name, f"{t}, {t}") for name in ("min", "max") for t in _NUMBERS),
    *(("const", t, name, f"{t}, {s}") for name in ("min", "max") for t, s in _VECTORS),
    *(("const", t, "clamp", f"{t}, {t}, {t}") for t in _NUMBERS),
    *(("const", t, "clamp", f"{t}, {s}, {s}") for t, s in _VECTORS),
    *(("const", "float", "dot", f"{t}, {t}") for t in _FLOATS),
    *(("const", "int", name, "float") for name in ("isnan", "isinf")),
    *(("const", "size_t", name, "uint") for name in ("get_local_id", "get_group_id")),
    *(("pure", "float", "vload_half", f"size_t, const {space} half*") for space in _SPACES),
    *(("pure", "float4", "vloada_half4", f"size_t, const {space} half*") for space in _SPACES),
    ("pure", "float4", "read_imagef", "__read_only image2d_t, int2"),
    ("nothrow", "void", "vstore_half_rte", "float, size_t, __private half*"),
    ("nothrow", "void", "vstorea_half4_rte", "float4, size_t, __global half*"),
    ("convergent", "void", "barrier", "cl_mem_fence_flags"),
]
_PRELUDE = " ".join(
    f"{result} __attribute__((overloadable, {attribute})) {name}({parameters});"
    for attribute, result, name, parameters in _BUILT_INS
)


class PoclCompiler(Compiler):
    """Compiles and links in two steps, and gives the compiled object as the binary.

    Asked for a linked program's binary, PoCL generates machine code for any work-group size, and then
    again for the real size at the first launch. The object costs nothing to fetch, and PoCL's own cache
    keeps the machine code.
    """

    def from_text(self, source: ProgramSource) -> ClProgram:
        # Most of a build goes on a header of all built-ins, which defining its include guard skips.
        # A kernel that calls one beyond the prelude fails here, and gets the whole header below.
        with suppress(DeviceError):
            return self._compile(source, f"{_PRELUDE} {source.text}", OPTIONS + b" -D_OPENCL_H_")
        return self._compile(source, source.text, OPTIONS)

    def from_binary(self, source: ProgramSource, binary: bytes) -> ClProgram:
        compiled = self.wrap_binary(source, binary)
        try:
            return self._link(compiled, binary)
        finally:
            compiled.release()

    def _compile(self, source: ProgramSource, text: str, options: bytes) -> ClProgram:
        compiled, device = self.wrap_text(source, text), byref(handle(self.device))
        try:
            status = lib.clCompileProgram(compiled.handle, 1, device, options, 0, None, None, None, None)
            self.check_build(compiled, status)
            return self._link(compiled, compiled.binary())
        finally:
            compiled.release()

    def _link(self, compiled: ClProgram, binary: bytes | None) -> ClProgram:
        args = handle(self.context), 1, byref(handle(self.device)), b"", 1, byref(compiled.handle), None, None
        linked = create(lib.clLinkProgram, "link a kernel", *args)
        return _Linked(linked, compiled.threads, compiled.from_binary, binary).verified()


class _Linked(ClProgram):
    def __init__(self, program: c_void_p, threads: int, from_binary: bool, binary: bytes | None) -> None:
        super().__init__(program, threads, from_binary)
        self._binary = binary

    def binary(self) -> bytes | None:
        return self._binary
