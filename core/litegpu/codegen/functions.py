"""Helper functions in the kernel language. A shader gets those that it names."""

from __future__ import annotations

import re
from collections.abc import Set
from textwrap import dedent

from ..backend.shader import words_in

_FUNCTIONS: dict[str, str] = {}


def define_function(source: str) -> None:
    """Makes one pure function available to every kernel. It may call those defined before it."""
    match = re.search(r"(\w+)\(", source)
    assert match is not None and match[1] not in _FUNCTIONS, "a function needs a name of its own"
    _FUNCTIONS[match[1]] = dedent(source).strip()


def functions_for(words: Set[str]) -> str:
    wanted, found = set(words), []
    for name in reversed(_FUNCTIONS):
        if name in wanted:
            found.append(_FUNCTIONS[name])
            wanted |= words_in(_FUNCTIONS[name])
    return "\n".join(reversed(found))


define_function("int pick_uint8(int word, int place) { return (word >> (8 * (place & 3))) & 255; }")
define_function("int pick_int8(int word, int place) { return (word << (24 - 8 * (place & 3))) >> 24; }")
for _type in ("uint8", "int8"):
    _lanes = ", ".join(f"pick_{_type}(word, {place})" for place in range(4))
    define_function(f"ivec4 unpack_{_type}x4(int word) {{ return ivec4({_lanes}); }}")
define_function("""
    int pack_bytes(ivec4 v) {
      return int(uint(v.x & 255) | uint(v.y & 255) << 8u | uint(v.z & 255) << 16u | uint(v.w) << 24u);
    }""")
define_function("int int_lane_of(ivec4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }")
define_function("vec4 to_vec4(ivec4 v) { return vec4(float(v.x), float(v.y), float(v.z), float(v.w)); }")
define_function("float lane_of(vec4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }")
# It looks at the bits, since a driver may assume that no float is NaN.
define_function("bool is_nan(float x) { return (floatBitsToInt(x) & 2147483647) > 2139095040; }")
# Unlike `clamp`, it keeps a NaN.
define_function("""
    float within_half(float x) {
      return abs(x) > 65504.0f ? intBitsToFloat((floatBitsToInt(x) & ~2147483647) | floatBitsToInt(65504.0f)) : x;
    }""")
define_function("""
    vec4 within_halves(vec4 v) {
      return vec4(within_half(v.x), within_half(v.y), within_half(v.z), within_half(v.w));
    }""")
define_function("""
    uvec4 pack_half8(vec4 a, vec4 b) {
      a = within_halves(a);
      b = within_halves(b);
      return uvec4(pack_half2(a.x, a.y), pack_half2(a.z, a.w), pack_half2(b.x, b.y), pack_half2(b.z, b.w));
    }""")

# Between an int64, which `descriptors.LONG` describes, and the other types.
define_function("ivec4 long_of(int a) { return ivec4(a, a >> 31, 0, 0); }")
define_function("int long_to_int(ivec4 a) { return a.y == a.x >> 31 ? a.x : (a.y >> 31) ^ 2147483647; }")
# The high word's size says how many bits to drop. They count as one low bit, so that it is rounded only once.
define_function("""
    float long_to_float(ivec4 a) {
      if (a.y == a.x >> 31) return float(a.x);
      uint by = uint(max((floatBitsToInt(float(a.y ^ (a.y >> 31))) >> 23) - 125, 1));
      bool whole = by >= 32u;
      uint kept = whole ? uint(a.y) : (uint(a.y) << ((32u - by) & 31u)) | (uint(a.x) >> (by & 31u));
      uint dropped = whole ? uint(a.x) : uint(a.x) << ((32u - by) & 31u);
      return float(int(kept | min(dropped, 1u))) * intBitsToFloat((127 + int(min(by, 32u))) << 23);
    }""")
