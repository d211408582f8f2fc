"""The functions of ops/quantized/terms.py in the kernel language, which has no 64-bit type and no high product.

Wide values are those of toolkit/long_math.py. C leaves signed overflow undefined, so what may wrap is unsigned.
"""

from __future__ import annotations

import numpy as np

from ...codegen.functions import define_function
from ..toolkit import long_math  # noqa: F401

define_function("""
    int high_product(int a, int b) {
      int middle = (a >> 16) * (b & 65535) + int((uint(a & 65535) * uint(b & 65535)) >> 16u);
      int rest = (a & 65535) * (b >> 16) + (middle & 65535) + 16384;
      return int(uint((a >> 16) * (b >> 16) + (middle >> 16)) * 2u + uint(rest >> 15));
    }""")
# A float's exponent tells, of a number that is too short to be rounded.
define_function("""
    int leading_zeros(int x) {
      int high = int(uint(x) >> 16u);
      return x == 0 ? 32 : (high == 0 ? 158 : 142) - (floatBitsToInt(float(high == 0 ? x : high)) >> 23);
    }""")

# Floats settle all but the products near a half. For those the fraction is worked out to 96 bits, plus the half unit
# by which a double would round up.
define_function("""
    int times_double(ivec4 x, int estimate, int high, int middle, int low) {
      ivec4 size = long_size(x);
      float near = min((float(size.y) * 4294967296.0f + float(uint(size.x))) * intBitsToFloat(estimate), 131072.0f);
      int whole = int(near);
      float beyond = near - float(whole) - 0.5f;
      bool up = beyond > 0.0f;
      if (max(beyond, -beyond) <= near * 1e-6f) {
        ivec4 fraction = long_multiply(size, ivec4(middle, high, 0, 0));
        fraction = long_add(fraction, long_multiply(ivec4(size.y, 0, 0, 0), ivec4(low, 0, 0, 0)));
        fraction = long_add(fraction, ivec4(long_multiply(ivec4(size.x, 0, 0, 0), ivec4(low, 0, 0, 0)).y, 0, 0, 0));
        up = long_add(fraction, long_of(whole == 0 ? 512 : 1 << (42 - leading_zeros(whole)))).y < 0;
      }
      whole += up ? 1 : 0;
      return x.y < 0 ? -whole : whole;
    }""")


def double_parts(factor: np.ndarray) -> list[np.ndarray]:
    """As `times_double` takes it: the bits of a float near it, and three words of its fraction."""
    parts, rest = [np.minimum(factor, 2.0**17).astype(np.float32).view(np.int32)], factor
    for _ in range(3):
        rest = np.modf(rest)[0] * 2**32
        parts.append(rest.astype(np.int64).astype(np.int32))
    return parts


NARROW = {
    "+": "int(uint({0}) + uint({1}))",
    "-": "int(uint({0}) - uint({1}))",
    "*": "int(uint({0}) * uint({1}))",
    "&": "{0} & {1}",
    "<<": "int(uint({0}) << uint({1}))",
    ">>": "{0} >> {1}",
    "<": "{0} < {1}",
    "equal": "{0} == {1}",
    "where": "{0} ? {1} : {2}",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "narrowed": "{0}.x",
    "high_product": "high_product({0}, {1})",
    "quotient": "int_quotient({0}, {1})",
    "leading_zeros": "leading_zeros({0})",
    "times_double": "times_double({0}, {1}, {2}, {3}, {4})",
    "to_float": "floatBitsToInt(float({0}))",
    # Hidden, so that no compiler fuses or regroups them.
    "float_product": "floatBitsToInt(intBitsToFloat({0}) * intBitsToFloat({1})) + UNKNOWN_ZERO",
    "float_sum": "floatBitsToInt(intBitsToFloat({0}) + intBitsToFloat({1})) + UNKNOWN_ZERO",
    "truncated": "int(intBitsToFloat({0}))",
}

WIDE = {
    "+": "long_add({0}, {1})",
    "-": "long_subtract({0}, {1})",
    "*": "long_multiply({0}, {1})",
    "<<": "long_shift_left({0}, {1}.x)",
    ">>": "long_shift_right({0}, {1}.x)",
    "widened": "{0}",
}
