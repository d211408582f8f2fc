"""Selector lowering: the kernel language as OpenCL C 1.2."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from litegpu.plugin import (
    Access,
    Binding,
    CDialect,
    DataType,
    GPUBufferDescriptor,
    GPUImage2DDescriptor,
    MemoryType,
    Shader,
    SharedArray,
)

KERNEL_NAME = "litegpu_kernel"

_PACK_HALF2 = """\
uint pack_half2(float a, float b) {
  ushort bits[2];
  vstore_half_rte(a, 0, (half*)bits);
  vstore_half_rte(b, 1, (half*)bits);
  return (uint)bits[0] | (uint)bits[1] << 16;
}"""

_HOMES = tuple(Binding(f"litegpu_home{n}", GPUBufferDescriptor(DataType.INT32, Access.READ, 1)) for n in range(3))

_DEFINITION = re.compile(r"^(?:#define|void|bool|float\d?|u?int\d?) (\w+)\(", re.MULTILINE)
_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*")

# Names that a kernel may give its variables, but that OpenCL C keeps for itself or that `words` brings in.
_RESERVED = re.findall(
    r"\w+",
    """
    kernel global local constant private generic read_only write_only read_write uniform pipe
    half quad complex imaginary signed unsigned char uchar short ushort long ulong
    auto register extern static typedef union enum goto sizeof inline restrict volatile asm typeof vec_step
    size_t ptrdiff_t intptr_t uintptr_t event_t sampler_t image1d_t image2d_t image3d_t
    NULL NAN INFINITY MAXFLOAT HUGE_VAL FLT_MAX FLT_MIN FLT_EPSILON INT_MAX INT_MIN UINT_MAX M_E M_PI
    barrier fabs rint rsqrt as_int as_float get_local_id get_group_id
    """,
)
_RESERVED += [
    f"{scalar}{lanes}"
    for scalar in re.findall(r"\w+", "bool char uchar short ushort int uint long ulong half float double")
    for lanes in (2, 3, 4, 8, 16)
]

_WORDS = {
    **{word: f"{word}_" for word in _RESERVED},
    **CDialect.words,
    "floatBitsToInt": "as_int",
    "intBitsToFloat": "as_float",
    "LOCAL_ID": "((int)get_local_id(0))",
    "GROUP_X": "((int)get_group_id(0))",
    "GROUP_Y": "((int)get_group_id(1))",
    "BARRIER": "barrier(CLK_LOCAL_MEM_FENCE)",
    # For the accesses below, whose text also passes through these words.
    "CL_HALF": "half",
    "CL_INT2": "int2",
}


class ClDialect(CDialect):
    # How many buffers a kernel takes after its bindings, up to 3. A view that lies in the nth of them is passed as a
    # null pointer, with n added to its offset. It is for drivers whose launches cost more for each buffer argument.
    homes = 0

    def __init__(self, unroll: bool = True) -> None:
        self.words = {**_WORDS, "UNROLL": '_Pragma("unroll")' if unroll else ""}
        self.helpers: dict[str, str] = {"pack_half2": _PACK_HALF2}

    def signature(self, shader: Shader) -> str:
        return f"__kernel __attribute__((reqd_work_group_size({shader.threads}, 1, 1)))\nvoid {KERNEL_NAME}"

    def program(self, shader: Shader) -> str:
        return super().program(replace(shader, bindings=shader.bindings + _HOMES[: self.homes]))

    def parameter(self, binding: Binding) -> str:
        name, resource = binding.name, binding.resource
        if binding in _HOMES:
            return f"__global char* {name}"
        if isinstance(resource, GPUImage2DDescriptor):
            return f"__read_only image2d_t {name}"
        return f"{_element(resource)}* restrict {name}" + (f", uint {name}_offset" if takes_offset(binding) else "")

    def shared_array(self, array: SharedArray) -> str:
        return f"__local {array.type} {array.name}[{array.length}] __attribute__((aligned(16)));"

    def prologue(self, shader: Shader) -> Sequence[str]:
        views = [binding.name for binding in shader.bindings if takes_offset(binding) and binding not in _HOMES]
        return [f"{name} += {self._bytes_before(f'{name}_offset')} / sizeof(*{name});" for name in views]

    def _bytes_before(self, offset: str) -> str:
        """An address is added to the null pointer, so that the compiler still knows that no two views overlap."""
        choices = [f"({offset} & 3) == {n} ? (ulong){home.name} : " for n, home in enumerate(_HOMES[: self.homes], 1)]
        return f"(({''.join(choices)}0) + ({offset} & ~3u))" if choices else offset

    def read_halves(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        load = "vloada_half4" if buffer.element_size == 4 else "vload_half"
        return f"{load}({index}, ({_space(buffer)} CL_HALF*){name})"

    def write_halves(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        return f"vstorea_half4_rte({value}, {index}, (__global CL_HALF*){name})"

    def read_image(self, name: str, image: GPUImage2DDescriptor, x: str, y: str) -> str:
        return f"read_imagef({name}, (CL_INT2)({x}, {y}))"


def rename_definitions(text: str, suffix: str) -> str:
    """Renames a program's functions and macros, which may clash with another's or with OpenCL's own."""
    names = set(_DEFINITION.findall(text))
    return _WORD.sub(lambda word: word[0] + suffix if word[0] in names else word[0], text)


def takes_offset(binding: Binding) -> bool:
    """A global buffer is passed as its memory, and then the byte offset of the view."""
    return isinstance(binding.resource, GPUBufferDescriptor) and binding.resource.memory_type is MemoryType.GLOBAL


def _element(buffer: GPUBufferDescriptor) -> str:
    if buffer.data_type is DataType.FLOAT16:
        return f"{_space(buffer)} {'uint2' if buffer.element_size == 4 else 'uint'}"
    return f"{_space(buffer)} {buffer.data_type.scalar}{'4' if buffer.element_size == 4 else ''}"


def _space(buffer: GPUBufferDescriptor) -> str:
    if buffer.memory_type is MemoryType.CONSTANT:
        return "__constant"
    return "__global const" if buffer.access is Access.READ else "__global"
