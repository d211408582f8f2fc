"""The kernel language, and the base class of what translates it.

Kernels are written once, in the part of C that GLSL and OpenCL C share:

- Types: `float`, `int`, `uint`, `bool`, `vec4`, `ivec4`, `uvec4`, and fixed-size arrays of them. Nothing
  converts implicitly: literals are `1.0f`, `1` or `1u`. `float(i)` converts a scalar; `vec4(s)` and
  `vec4(a, b, c, d)` build a vector from scalars of its own type. Lanes are `.x` to `.w`, never `[i]`.
  Vectors have arithmetic, also with a scalar, but no comparison. `/` and `%` need ints that are not negative.
- Functions of floats: `abs floor ceil trunc roundEven sqrt inversesqrt exp log sin cos pow atan2 isnan
  isinf`; `dot`; `min max clamp`, of ints too; `floatBitsToInt`, `intBitsToFloat`; and
  `pack_half2(a, b)`, a uint holding `a` in its low half.
- `LOCAL_ID` and `GROUP_ID` are ints. `BARRIER;` joins the work group and orders its shared memory.
  `UNROLL` may stand before a `for`. A template marks its slots and own arrays' loops as slots.py says.
- `UNKNOWN_ZERO` is an int whose value no compiler can work out. The core declares it, so no dialect sees to it.
- If `GpuInfo.subgroup_size` is set: `shuffle_xor(float, int)`.
- If `GpuInfo.matrix_shape` is set: the types `MATRIX_A`, `MATRIX_B` and `MATRIX_C`, and these statements,
  which a whole subgroup executes together. `tile` names a shared `uvec4` array, whose elements hold eight halves
  for the loads and the bits of four floats for the store; `offset` and `stride` count its elements.
  A has m rows of k, and B has n rows of k.
  `matrix_load_a(a, tile, offset, stride)`, `matrix_load_b(b, tile, offset, stride)`, `matrix_zero(c)`,
  `matrix_mad(c, a, b)`, `matrix_store(c, tile, offset, stride)`.
- If `GpuInfo.matrix_lanes` is set: `lanes_mad(vec4 c, uvec4 a, uint b0, uint b1)`, which 32 consecutive invocations
  call together. It gives C + A B, for halves A of 16 by 16 and B of 16 by 8. With r = lane / 4 and p the two places
  from lane % 4 * 2, `a` holds A[r, p], A[r + 8, p], A[r, p + 8] and A[r + 8, p + 8]; `b0` and `b1` hold B[p, r] and
  B[p + 8, r]; and `c` holds C[r, p] and C[r + 8, p].
- If `GpuInfo.integer_dot` is set: `dot_bytes(a, b, sum)`, the int `sum` plus the products of the four signed bytes of
  the int `a` with those of `b`.
- If `GpuInfo.integer_matrix_shape` is set: `INT_MATRIX_A`, `INT_MATRIX_B` and `INT_MATRIX_C`, with the same statements.
  A tile's element then holds sixteen signed bytes, or four ints. No shader has both kinds of matrix.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ..backend.shader import Shader
from ..descriptors import GPUBufferDescriptor, GPUImage2DDescriptor
from .tokens import replace_words, rewrite_calls

_ACCESSES = "READ_BUFFER|WRITE_BUFFER|READ_IMAGE|BUFFER_POINTER"
_ACCESS = re.compile(rf"({_ACCESSES})\(")
_ACCESS_OR_CONSTRUCTOR = re.compile(rf"\b({_ACCESSES}|float|u?int|[iu]?vec4)\(")


class Dialect(ABC):
    """Writes the kernel language and the primitive accesses in one API's language."""

    # Words of the kernel language that are spelt differently here. It must cover LOCAL_ID, GROUP_X and
    # GROUP_Y (the work group's place in the dispatch, as ints), BARRIER and UNROLL.
    words: Mapping[str, str] = {}

    @abstractmethod
    def program(self, shader: Shader) -> str:
        """The whole source. Use `translate` on the shader's functions and body."""

    @abstractmethod
    def read_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        """An expression for one element, with halves widened to floats."""

    @abstractmethod
    def write_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        """A statement, without its semicolon, that stores one element, narrowing floats to halves."""

    def read_image(self, name: str, image: GPUImage2DDescriptor, x: str, y: str) -> str:
        """An expression for one texel as a vec4. Needed if the device has textures."""
        raise NotImplementedError

    def buffer_pointer(self, name: str, buffer: GPUBufferDescriptor) -> str:
        """Something that can be indexed for the elements as they are stored."""
        return name

    def construct(self, type_name: str, args: Sequence[str]) -> str:
        """A scalar conversion, or a vector from one or four scalars."""
        return f"{type_name}({', '.join(args)})"

    def translate(self, code: str, shader: Shader) -> str:
        """`code` in this dialect. `words` are replaced last, also in what the methods above wrote."""
        resources = {binding.name: binding.resource for binding in shader.bindings}

        def write(call: re.Match[str], args: list[str]) -> str:
            if call[1].isupper():
                return getattr(self, call[1].lower())(args[0], resources[args[0]], *args[1:])
            return self.construct(call[1], args)

        calls = _ACCESS if type(self).construct is Dialect.construct else _ACCESS_OR_CONSTRUCTOR
        return replace_words(rewrite_calls(code, calls, write), self.words)
