"""Step 4: the dialect, which writes litegpu's kernels in a language that the API takes.

Every kernel is written once, in a small common language. `GlslDialect` turns that into GLSL, glslang
makes SPIR-V of it, and wgpu's translator, naga, goes on to Metal's or Direct3D's language. So all that
is left here is to keep clear of the SPIR-V that naga refuses or gets wrong. The conformance suite
finds those places.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from litegpu.plugin import GlslDialect, GPUBufferDescriptor, Shader, compile_glsl

# WebGPU has no isnan or isinf. Testing the bits also survives Metal's fast maths.
_HEADER = """\
#version 450
bool has_nan_bits(float x) { return (floatBitsToInt(x) & 0x7FFFFFFF) > 0x7F800000; }
bool has_inf_bits(float x) { return (floatBitsToInt(x) & 0x7FFFFFFF) == 0x7F800000; }"""

_SPIRV_HEADER_WORDS = 5
_OP_SREM, _OP_SMOD = 138, 139


class WgpuDialect(GlslDialect):
    words: Mapping[str, str] = {**GlslDialect.words, "isnan": "has_nan_bits", "isinf": "has_inf_bits"}

    def header(self, shader: Shader) -> str:
        return _HEADER

    def qualifiers(self, buffer: GPUBufferDescriptor) -> str:
        # wgpu has no write-only buffers, and refuses a read-only view beside a writable one of the same
        # buffer, which is what nearly every kernel makes of the arena. So all are read-write.
        return ""


def to_spirv(glsl: str) -> bytes:
    # glslang writes `%` as OpSMod, which naga works out in floats, and so wrongly for large numbers.
    # OpSRem stays in integers, and differs only for negative operands, which the kernel language forbids.
    words = array("I", compile_glsl(glsl))
    position = _SPIRV_HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        if opcode == _OP_SMOD:
            words[position] = length << 16 | _OP_SREM
        position += length
    return words.tobytes()
