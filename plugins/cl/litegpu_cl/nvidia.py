"""What NVIDIA's compiler adds through inline PTX: warp shuffles, dot products of bytes, and matrix units."""

from __future__ import annotations

from litegpu.plugin import GPUBufferDescriptor, Shader

from .dialect import KERNEL_NAME, ClDialect

# Left alone, the compiler saves registers by waiting for each load in turn, which can double a product's time. Given a
# budget, it loads ahead. It ignores the budget for a kernel that states its group's size.
_THREAD_REGISTERS, _GROUP_REGISTERS = 128, 65536
BUDGET = b" -cl-nv-maxrregcount=%d" % _THREAD_REGISTERS
_MATRIX_SUMS = {"lanes_mad", "MATRIX_C", "INT_MATRIX_C"}

_PACK_HALF2 = """\
uint pack_half2(float a, float b) {
  uint bits;
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(bits) : "f"(a), "f"(b));
  return bits;
}"""

# The compiler makes three or four accesses of one vloada_half4 or vstorea_half4.
_WIDEN_HALVES = """\
float4 widen_halves(uint2 bits) {
  float x, y, z, w;
  asm("{ .reg .b16 a, b, c, d; mov.b32 {a, b}, %4; mov.b32 {c, d}, %5; "
      "cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
      : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "r"(bits.x), "r"(bits.y));
  return (float4)(x, y, z, w);
}"""

_FROM_PAIR = """\
uint2 from_pair(__global const uint2* halves, int index) {
  uint4 both = ((__global const uint4*)halves)[index >> 1];
  return index & 1 ? both.zw : both.xy;
}"""

_NARROW_HALVES = """\
uint2 narrow_halves(float4 v) {
  uint low, high;
  asm("{ .reg .b16 a, b, c, d; cvt.rn.f16.f32 a, %2; cvt.rn.f16.f32 b, %3; cvt.rn.f16.f32 c, %4; "
      "cvt.rn.f16.f32 d, %5; mov.b32 %0, {a, b}; mov.b32 %1, {c, d}; }"
      : "=r"(low), "=r"(high) : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  return (uint2)(low, high);
}"""

_SHUFFLE_XOR = """\
float shuffle_xor(float value, int mask) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(value), "r"(mask));
  return other;
}"""

_DOT_BYTES = """\
int dot_bytes(int a, int b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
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

_LANES_MAD = """\
float4 lanes_mad(float4 c, uint4 a, uint b0, uint b1) {
  float x = c.x, y = c.y, z = c.z, w = c.w;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return (float4)(x, y, z, w);
}"""

# The instruction makes 8 columns, so C is two halves of four floats a lane.
_MATRIX_MAD = """\
float8 matrix_mad16(float8 c, uint4 a, uint4 b) {
  return (float8)(lanes_mad(c.lo, a, b.x, b.z), lanes_mad(c.hi, a, b.y, b.w));
}
#define matrix_mad(c, a, b) c = matrix_mad16(c, a, b)"""

# Bytes lie as halves do, two for one. The sums are kept as the bits of floats, so that they are stored alike.
_INT_MATRIX_MAD = """\
float4 int_matrix_mad8(float4 c, uint4 a, uint b0, uint b1) {
  int x = as_int(c.x), y = as_int(c.y), z = as_int(c.z), w = as_int(c.w);
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(x), "+r"(y), "+r"(z), "+r"(w)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return as_float4((int4)(x, y, z, w));
}
float8 int_matrix_mad16(float8 c, uint4 a, uint4 b) {
  return (float8)(int_matrix_mad8(c.lo, a, b.x, b.z), int_matrix_mad8(c.hi, a, b.y, b.w));
}
#define int_matrix_mad(c, a, b) c = int_matrix_mad16(c, a, b)"""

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
    # The arena and the weights. Each buffer argument adds 0.4 us to a launch of 6.
    homes = 2

    def signature(self, shader: Shader) -> str:
        # Matrix units' sums alone may take the whole budget.
        if shader.threads * _THREAD_REGISTERS > _GROUP_REGISTERS or _MATRIX_SUMS & shader.words:
            return super().signature(shader)
        return f"__kernel\nvoid {KERNEL_NAME}"

    def read_halves(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        if buffer.element_size == 1:
            return super().read_halves(name, buffer, index)
        return f"widen_halves(from_pair({name}, {index}))" if buffer.in_pairs else f"widen_halves({name}[{index}])"

    def write_halves(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        return f"{name}[{index}] = narrow_halves({value})"

    def __init__(self) -> None:
        super().__init__()
        self.words = {
            **self.words,
            "MATRIX_A": "uint4",
            "MATRIX_B": "uint4",
            "MATRIX_C": "float8",
            "INT_MATRIX_A": "uint4",
            "INT_MATRIX_B": "uint4",
            "INT_MATRIX_C": "float8",
            "matrix_load_a": "matrix_load",
            "matrix_load_b": "matrix_load",
        }
        self.helpers = {
            "pack_half2": _PACK_HALF2,
            "widen_halves": _WIDEN_HALVES,
            "from_pair": _FROM_PAIR,
            "narrow_halves": _NARROW_HALVES,
            "shuffle_xor": _SHUFFLE_XOR,
            "matrix_load": _MATRIX_LOAD,
            "matrix_zero": "#define matrix_zero(c) c = (float8)(0.0f)",
            "lanes_mad": _LANES_MAD,
            "matrix_mad": _MATRIX_MAD,
            "int_matrix_mad": _INT_MATRIX_MAD,
            "matrix_store": _MATRIX_STORE,
            "dot_bytes": _DOT_BYTES,
        }

    def translate(self, code: str, shader: Shader) -> str:
        code = code.replace("matrix_mad(", "int_matrix_mad(") if "INT_MATRIX_C" in shader.words else code
        return super().translate(code, shader)
