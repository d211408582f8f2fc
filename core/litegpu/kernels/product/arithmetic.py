"""What a product multiplies: floats, or bytes with int sums. The kernels are the same but for these pieces of code."""

from __future__ import annotations

import numpy as np

from ...backend.info import GpuInfo
from ...codegen.functions import define_function
from ...codegen.selectors import literal
from ...graph import Tensor
from ...ops.quantization import zero_point

_LANES = ", ".join(f"intBitsToFloat(int(v.{lane}))" for lane in "xyzw")
define_function(f"vec4 as_floats(uvec4 v) {{ return vec4({_LANES}); }}")
define_function("ivec4 as_ints(uvec4 v) { return ivec4(int(v.x), int(v.y), int(v.z), int(v.w)); }")

_TERMS = " + ".join(f"pick_int8(a, {place}) * pick_int8(b, {place})" for place in range(4))
define_function(f"int dot_unpacked(int a, int b, int sum) {{ return sum + {_TERMS}; }}")
for _dot in ("dot_bytes", "dot_unpacked"):
    _sums = ", ".join(f"{_dot}(a, b.{lane}, sums.{lane})" for lane in "xyzw")
    define_function(f"ivec4 {_dot}4(int a, ivec4 b, ivec4 sums) {{ return ivec4({_sums}); }}")


class Arithmetic:
    """That of floats."""

    scalar, vector, zero = "float", "vec4", "0.0f"
    sum_type: np.dtype = np.dtype(np.float32)
    # The type that holds four of A along the depth, its value past the depth, and that type from a `vector`.
    four, idle, packed = "vec4", "vec4(0.0f)", "{0}"
    # The vectors b0, b1... that hold four of B along the depth, for four columns.
    right_rows = 4
    # Adds the products of `left[i]` and those to `sum`.
    step = "\n".join(f"sum += left[i].{lane} * b{row};" for row, lane in enumerate("xyzw"))
    # For matrix units: the values in a uvec4, what precedes the names of the types, and a `vector` from a uvec4.
    wide, units, as_sums = 8, "", "as_floats"
    lane_of = "lane_of"

    def read(self, count: int, place: str) -> str:
        """One, four or `wide` of A."""
        return f"args.src.{ {1: 'Read', 4: 'Read4', 8: 'ReadHalf8'}[count] }({place})"

    def outside(self, count: int) -> str:
        """What `read` would give for an image's padding."""
        return {1: "0.0f", 4: "vec4(0.0f)", 8: "uvec4(0u)"}[count]

    def lane_by_lane(self, statements: str) -> str:
        """Sets `a` from statements that set those lanes of `lanes` that lie within the depth."""
        return f"{{\nvec4 lanes = vec4(0.0f);\n{statements}\na = lanes;\n}}"


def signed_zero_point(tensor: Tensor) -> int:
    """Unsigned bytes are multiplied as signed ones, less 128."""
    return zero_point(tensor) - (128 if tensor.dtype == np.uint8 else 0)


def repeated(byte: int) -> str:
    """An int of four such bytes."""
    return literal(np.full(4, byte & 255, np.uint8).view(np.int32)[0])


def signed_bytes(word: str, tensor: Tensor) -> str:
    return f"({word} ^ {repeated(128)})" if tensor.dtype == np.uint8 else word


class Bytes(Arithmetic):
    """The sum of (a - its zero point) * (b - its zero point), for int8 or uint8, with four of them in an int.

    If B is constant, the terms without `a` are left to the bias.
    """

    scalar, vector, zero, four = "int", "ivec4", "0", "int"
    sum_type = np.dtype(np.int32)
    right_rows = 1
    wide, units, as_sums = 16, "INT_", "as_ints"
    lane_of = "int_lane_of"

    def __init__(self, a: Tensor, b: Tensor, info: GpuInfo) -> None:
        self._a, self.a_zero, self.b_zero = a, signed_zero_point(a), signed_zero_point(b)
        self._filler = 0 if b.is_constant else self.a_zero
        self.idle, self.packed = repeated(self._filler), signed_bytes("pack_bytes({0})", a)
        dot, ones = "dot_bytes" if info.integer_dot else "dot_unpacked", repeated(1)
        lines = [f"sum = {dot}4(left[i], b0, sum);"]
        if self.b_zero:
            lines.append(
                f"sum -= ivec4({dot}(left[i], {ones}, {literal(-4 * self._filler)}) * {literal(self.b_zero)});"
            )
        if self._filler:
            lines.append(f"sum -= {dot}4({ones}, b0, ivec4(0)) * {literal(self.a_zero)};")
        self.step = "\n".join(lines)

    def read(self, count: int, place: str) -> str:
        unsigned = self._a.dtype == np.uint8
        if count == 4:
            return signed_bytes(f"args.src.ReadBytes4({place})", self._a)
        if count == 1:
            return f"args.src.Read({place})" + " - 128" * unsigned
        return f"args.src.ReadBytes16({place})" + " ^ uvec4(2155905152u)" * unsigned

    def outside(self, count: int) -> str:
        word = repeated(self.a_zero)
        return {1: literal(self.a_zero), 4: word, 16: f"uvec4(uint({word}))"}[count]

    def lane_by_lane(self, statements: str) -> str:
        return f"{{\nivec4 lanes = ivec4({literal(self._filler)});\n{statements}\na = pack_bytes(lanes);\n}}"


FLOATS = Arithmetic()


def arithmetic_of(a: Tensor, b: Tensor, info: GpuInfo) -> Arithmetic:
    return FLOATS if a.dtype.kind == "f" else Bytes(a, b, info)
