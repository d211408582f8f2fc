"""Quicker builds on PoCL's CPU device, where a small kernel otherwise takes a quarter of a second."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import byref

from litegpu.plugin import DeviceError

from .api import handle, lib
from .programs import OPTIONS, Compiler, Module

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

    # PoCL's cache works by module, and machine code is most of the cost, so batching would lose.
    kernels_per_module = 1

    def from_text(self, text: str, cleanup: ExitStack) -> Module:
        try:
            # Most of a build goes on a header of all built-ins, which defining its include guard skips.
            compiled = self._compile(f"{_PRELUDE}\n{text}", OPTIONS + b" -D_OPENCL_H_", cleanup)
        except DeviceError:
            # The kernel may call a built-in beyond the prelude.
            compiled = self._compile(text, OPTIONS, cleanup)
        return self._link(compiled, compiled.binary() or b"", cleanup)

    def from_binary(self, binary: bytes, cleanup: ExitStack) -> Module:
        return self._link(self.wrap_binary(binary, cleanup), binary, cleanup)

    def _compile(self, text: str, options: bytes, cleanup: ExitStack) -> Module:
        compiled, device = self.wrap_text(text, cleanup), byref(handle(self.device))
        status = lib.clCompileProgram(compiled.handle, 1, device, options, 0, None, None, None, None)
        self.check_build(compiled, status)
        return compiled

    def _link(self, compiled: Module, binary: bytes, cleanup: ExitStack) -> Module:
        device, inputs = byref(handle(self.device)), byref(compiled.handle)
        linked = self.create(lib.clLinkProgram, cleanup, 1, device, b"", 1, inputs, None, None)
        linked.saved = binary
        return linked
