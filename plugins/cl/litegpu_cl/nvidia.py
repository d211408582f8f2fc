"""What NVIDIA's compiler adds through inline PTX: warp shuffles and matrix units."""

from __future__ import annotations

from .dialect import ClDialect

_PACK_HALF2 = """\
uint pack_half2(float a, float b) {
  uint bits;
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(bits) : "f"(a), "f"(b));
  return bits;
}"""

_SHUFFLE_XOR = """\
float shuffle_xor(float value, int mask) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(value), "r"(mask));
  return other;
}"""

# A and B are both 16 rows of 16 halves, held as four 8x8 quarters: top left, bottom left, top right and
# bottom right. Each lane gives the address of one row of one quarter.
_MATRIX_LOAD = """\
uint4 matrix_load(__local const uint4* tile, int stride) {
  int lane = get_local_id(0) & 31;
  uint address = (uint)(size_t)(tile + (lane & 15) * stride + (lane >> 4));
  uint x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
  return (uint4)(x, y, z, w);
}
#define matrix_load(m, tile, offset, stride) m = matrix_load((tile) + (offset), stride)"""

# The instruction makes 8 columns, so C is two halves of four floats a lane.
_MATRIX_MAD = """\
float4 matrix_mad8(float4 c, uint4 a, uint b0, uint b1) {
  float x = c.x, y = c.y, z = c.z, w = c.w;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return (float4)(x, y, z, w);
}
float8 matrix_mad16(float8 c, uint4 a, uint4 b) {
  return (float8)(matrix_mad8(c.lo, a, b.x, b.z), matrix_mad8(c.hi, a, b.y, b.w));
}
#define matrix_mad(c, a, b) c = matrix_mad16(c, a, b)"""

# A lane holds two neighbouring columns of one row in each quarter.
_MATRIX_STORE = """\
#define matrix_store(c, tile, offset, stride) matrix_store16(c, (__local uint4*)(tile), offset, stride)
void matrix_store16(float8 c, __local uint4* tile, int offset, int stride) {
  int lane = get_local_id(0) & 31;
  __local float2* top = (__local float2*)(tile + offset + (lane >> 2) * stride) + (lane & 3);
  __local float2* bottom = top + 16 * stride;
  top[0] = c.s01;
  bottom[0] = c.s23;
  top[4] = c.s45;
  bottom[4] = c.s67;
}"""


class NvidiaDialect(ClDialect):
    def __init__(self) -> None:
        super().__init__()
        self.words = {
            **self.words,
            "MATRIX_A": "uint4",
            "MATRIX_B": "uint4",
            "MATRIX_C": "float8",
            "matrix_load_a": "matrix_load",
            "matrix_load_b": "matrix_load",
        }
        self.helpers = {
            "pack_half2": _PACK_HALF2,
            "shuffle_xor": _SHUFFLE_XOR,
            "matrix_load": _MATRIX_LOAD,
            "matrix_zero": "#define matrix_zero(c) c = (float8)(0.0f)",
            "matrix_mad": _MATRIX_MAD,
            "matrix_store": _MATRIX_STORE,
        }
