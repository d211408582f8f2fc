"""The kernel language as Vulkan's GLSL."""

from __future__ import annotations

from collections.abc import Mapping

from litegpu.plugin import GlslDialect, GpuInfo, Shader

_MATRIX_TYPES = {"MATRIX_A", "MATRIX_B", "MATRIX_C"}
_INT_MATRIX_TYPES = {f"INT_{name}" for name in _MATRIX_TYPES}
_MATRIX_WORDS = {*_MATRIX_TYPES, *_INT_MATRIX_TYPES, "lanes_mad"}

# OpSDot on packed bytes, spelt out because glslang has had a name for it only since 15.2.
_DOT_BYTES = """\
#extension GL_EXT_spirv_intrinsics : require
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(int a, int b, spirv_literal int packing);
#define dot_bytes(a, b, sum) (signed_dot(a, b, 0) + (sum))"""

_COOPERATIVE = """\
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_{values} : require
#pragma use_vulkan_memory_model"""

# Vulkan leaves the order of a fragment's elements to the driver. This is NVIDIA's, and the core tries it before use.
_LANES_MAD = """\
vec4 lanes_mad(vec4 c, uvec4 a, uint b0, uint b1) {
  coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> left;
  coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> right;
  coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator> sum;
  f16vec2 pair;
  pair = unpackFloat2x16(a.x); left[0] = pair.x; left[1] = pair.y;
  pair = unpackFloat2x16(a.z); left[2] = pair.x; left[3] = pair.y;
  pair = unpackFloat2x16(a.y); left[4] = pair.x; left[5] = pair.y;
  pair = unpackFloat2x16(a.w); left[6] = pair.x; left[7] = pair.y;
  pair = unpackFloat2x16(b0); right[0] = pair.x; right[1] = pair.y;
  pair = unpackFloat2x16(b1); right[2] = pair.x; right[3] = pair.y;
  sum[0] = c.x; sum[1] = c.y; sum[2] = c.z; sum[3] = c.w;
  sum = coopMatMulAdd(left, right, sum);
  return vec4(sum[0], sum[1], sum[2], sum[3]);
}"""

# A tile holds B as n rows of k, which is the k by n matrix in column-major order.
_MATRICES = """\
#define {prefix}MATRIX_A coopmat<{values}_t, gl_ScopeSubgroup, {m}, {k}, gl_MatrixUseA>
#define {prefix}MATRIX_B coopmat<{values}_t, gl_ScopeSubgroup, {k}, {n}, gl_MatrixUseB>
#define {prefix}MATRIX_C coopmat<{sums}, gl_ScopeSubgroup, {m}, {n}, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
#define matrix_load_a(a, tile, offset, stride) coopMatLoad(a, tile, uint(offset), uint(stride), BY_ROWS)
#define matrix_load_b(b, tile, offset, stride) coopMatLoad(b, tile, uint(offset), uint(stride), BY_COLUMNS)
#define matrix_store(c, tile, offset, stride) coopMatStore(c, tile, uint(offset), uint(stride), BY_ROWS)
#define matrix_zero(c) c = {prefix}MATRIX_C({sums}(0))
#define matrix_mad(c, a, b) c = coopMatMulAdd(a, b, c)"""
_TILED = (_COOPERATIVE, _MATRICES)


def uses_subgroups(shader: Shader) -> bool:
    # Not `shader.words`, which would split every text even when its binary is cached.
    return any(word in code for code in (shader.body, shader.functions) for word in ("shuffle_xor", *_MATRIX_WORDS))


class VulkanDialect(GlslDialect):
    words: Mapping[str, str] = {**GlslDialect.words, "UNROLL": "[[unroll]]"}

    def __init__(self, info: GpuInfo) -> None:
        self._matrix_shape, self._integer_matrix_shape = info.matrix_shape, info.integer_matrix_shape
        # The Raspberry Pi's driver moves a thread's arrays to memory before it unrolls the loops over them.
        self._unrolls = info.vendor == "Broadcom"
        self.packs_to_nearest = info.vendor == "NVIDIA"

    def unrolls(self, shader: Shader) -> bool:
        return self._unrolls or bool(_MATRIX_WORDS & shader.words)

    def header(self, shader: Shader) -> str:
        lines = ["#version 450"]
        if "UNROLL" in shader.words:
            lines.append("#extension GL_EXT_control_flow_attributes : require")
        if "shuffle_xor" in shader.words:
            lines.append("#extension GL_KHR_shader_subgroup_shuffle : require")
        if self._matrix_shape and _MATRIX_TYPES & shader.words:
            m, n, k = self._matrix_shape
            lines += [each.format(m=m, n=n, k=k, prefix="", values="float16", sums="float") for each in _TILED]
        if self._integer_matrix_shape and _INT_MATRIX_TYPES & shader.words:
            m, n, k = self._integer_matrix_shape
            lines += [each.format(m=m, n=n, k=k, prefix="INT_", values="int8", sums="int") for each in _TILED]
        if "lanes_mad" in shader.words:
            lines += [_COOPERATIVE.format(values="float16"), _LANES_MAD]
        if "dot_bytes" in shader.words:
            lines.append(_DOT_BYTES)
        return "\n".join(lines)
