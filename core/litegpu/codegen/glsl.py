"""The GLSL that OpenGL, Vulkan and SPIR-V consumers share."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping

from ..backend.shader import Binding, Shader, spell
from ..descriptors import Access, DataType, GPUBufferDescriptor, GPUImage2DDescriptor, MemoryType
from ..descriptors.base import vector_of
from .dialect import Dialect
from .tokens import rewrite_calls

_PROGRAM = """\
{header}
layout(local_size_x = {threads}) in;
{declarations}
{functions}
void main() {{
{body}
}}
"""

# packHalf2x16 may round either way, and AMD's rounds toward zero. So it is given values that halves hold exactly.
_PACK_NEAREST = """\
uint pack_nearest(vec2 v) {
  uvec2 exponent = clamp(floatBitsToUint(v) & 0x7f800000u, 0x38800000u, 0x47000000u);
  v = roundEven(v * uintBitsToFloat(0x84000000u - exponent)) * uintBitsToFloat(exponent - 0x05000000u);
  return packHalf2x16(mix(v, v * 1e38f, greaterThan(abs(v), vec2(65504.0f))));
}"""

# The bits of an infinity, less one, are the largest half. A quiet NaN's remain a NaN.
_FINITE_HALF4 = """\
uvec2 finite_half4(uvec2 w) { return w - ((((w & 0x7c007c00u) + 0x04000400u) & 0x80008000u) >> 15); }"""

# Halves lie in 32-bit words, which needs no extension.
_HELPERS = {
    "pack_half2": "uint pack_half2(float a, float b) { return PACK(vec2(a, b)); }",
    "pack_half4": "uvec2 pack_half4(vec4 v) { return uvec2(PACK(v.xy), PACK(v.zw)); }",
    "finite_half4": _FINITE_HALF4,
    "unpack_half4": "vec4 unpack_half4(uvec2 v) { return vec4(unpackHalf2x16(v.x), unpackHalf2x16(v.y)); }",
    "pick_half": "float pick_half(uint w, int i) { return unpackHalf2x16(w >> uint(16 * (i & 1))).x; }",
    "pick_half4": "uvec2 pick_half4(uvec4 w, int i) { return (i & 1) == 0 ? w.xy : w.zw; }",
}
_WITHIN_HALVES = re.compile(r"^within_halves\(")


class GlslDialect(Dialect):
    """A subclass gives the header, and may change binding numbers and qualifiers."""

    words: Mapping[str, str] = {
        "LOCAL_ID": "int(gl_LocalInvocationID.x)",
        "GROUP_X": "int(gl_WorkGroupID.x)",
        "GROUP_Y": "int(gl_WorkGroupID.y)",
        "BARRIER": "barrier()",
        "UNROLL": "",
        "atan2": "atan",
        "shuffle_xor": "subgroupShuffleXor",
    }

    # The driver's packHalf2x16 is known to round to nearest.
    packs_to_nearest = False

    @abstractmethod
    def header(self, shader: Shader) -> str:
        """The #version line, and any extensions, precisions and macros."""

    def unrolls(self, shader: Shader) -> bool:
        """Whether to write out the loops over a thread's own arrays, for a compiler that would leave them rolled."""
        return False

    def slot(self, shader: Shader, position: int) -> str:
        """The layout qualifier that places `shader.bindings[position]`."""
        return f"binding = {position}"

    def qualifiers(self, buffer: GPUBufferDescriptor) -> str:
        """What stands before `buffer` in a storage block. No two bindings of a dispatch overlap a write."""
        return {Access.READ: "restrict readonly", Access.WRITE: "restrict writeonly"}.get(buffer.access, "restrict")

    def _in_pairs(self, buffer: GPUBufferDescriptor) -> bool:
        """A subclass that declares or reads buffers itself expects single elements."""
        own = type(self)
        return buffer.in_pairs and (own.declare, own.read_buffer) == (GlslDialect.declare, GlslDialect.read_buffer)

    def declare(self, binding: Binding, slot: str) -> str:
        name, resource = binding.name, binding.resource
        if isinstance(resource, GPUImage2DDescriptor):
            return f"layout({slot}) uniform highp sampler2D {name};"
        halves = resource.data_type is DataType.FLOAT16
        if resource.memory_type is MemoryType.CONSTANT:
            # std140 spaces array elements 16 bytes apart, so each holds two vectors of halves.
            array = f"uvec4 {name}[{-(-resource.length // 2)}]" if halves else f"vec4 {name}[{resource.length}]"
            return f"layout(std140, {slot}) uniform {name}_block {{ {array}; }};"
        element = vector_of(resource.data_type.scalar, resource.element_size)
        if halves:
            element = "uvec4" if self._in_pairs(resource) else "uvec2" if resource.element_size == 4 else "uint"
        block = f"{name}_block {{ {element} {name}[]; }}"
        return f"layout(std430, {slot}) {self.qualifiers(resource)} buffer {block};"

    def program(self, shader: Shader) -> str:
        declarations = [self.declare(binding, self.slot(shader, i)) for i, binding in enumerate(shader.bindings)]
        declarations += [f"shared {array.type} {array.name}[{array.length}];" for array in shader.shared]
        written_out = shader.outline and self.unrolls(shader)
        body = self.translate(spell(shader.outline, written_out=True) if written_out else shader.body, shader)
        functions = self.translate(shader.functions, shader)
        return _PROGRAM.format(
            header=self.header(shader),
            threads=shader.threads,
            declarations="\n".join(declarations),
            functions="\n".join([*self._half_helpers(functions + body), functions]),
            body=body,
        )

    def _half_helpers(self, code: str) -> list[str]:
        pack = "packHalf2x16" if self.packs_to_nearest else "pack_nearest"
        helpers = [source.replace("PACK", pack) for name, source in _HELPERS.items() if f"{name}(" in code]
        return [_PACK_NEAREST] * any("pack_nearest" in source for source in helpers) + helpers

    def read_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        if buffer.data_type is not DataType.FLOAT16:
            return f"{name}[{index}]"
        if buffer.element_size == 1:
            return f"pick_half({name}[({index}) >> 1], {index})"
        if buffer.memory_type is MemoryType.CONSTANT or self._in_pairs(buffer):
            return f"unpack_half4(pick_half4({name}[({index}) >> 1], {index}))"
        return f"unpack_half4({name}[{index}])"

    def write_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        return f"{name}[{index}] = " + (self._packed(value) if buffer.data_type is DataType.FLOAT16 else value)

    def _packed(self, value: str) -> str:
        """Halves are limited two at a time, which takes 4% off a large product."""
        if self.packs_to_nearest and not rewrite_calls(value, _WITHIN_HALVES, lambda *_: ""):
            return f"finite_half4({_WITHIN_HALVES.sub('pack_half4(', value)})"
        return f"pack_half4({value})"

    def read_image(self, name: str, image: GPUImage2DDescriptor, x: str, y: str) -> str:
        return f"texelFetch({name}, ivec2({x}, {y}), 0)"
