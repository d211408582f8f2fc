"""int64 arithmetic out of 32-bit words, the same on every device. It wraps as in C.

Such a value has the type `LONG`: an ivec4 whose `.x` is the low word and whose `.y` is the high one.
"""

from __future__ import annotations

from ...codegen.functions import define_function
from ...codegen.selectors import literal


def long_lanes(value: int) -> str:
    low = (int(value) + 2**31) % 2**32 - 2**31
    return f"{literal(low)}, {literal(int(value) >> 32)}, 0, 0"


def long_literal(value: int) -> str:
    return f"ivec4({long_lanes(value)})"


define_function("ivec4 long_join(uint low, uint high) { return ivec4(int(low), int(high), 0, 0); }")
define_function("bool long_equal(ivec4 a, ivec4 b) { return a.x == b.x && a.y == b.y; }")
define_function("bool long_less(ivec4 a, ivec4 b) { return a.y < b.y || (a.y == b.y && uint(a.x) < uint(b.x)); }")
define_function("ivec4 long_max(ivec4 a, ivec4 b) { return long_less(a, b) ? b : a; }")
define_function("ivec4 long_min(ivec4 a, ivec4 b) { return long_less(a, b) ? a : b; }")
define_function("""
    ivec4 long_add(ivec4 a, ivec4 b) {
      uint low = uint(a.x) + uint(b.x);
      return long_join(low, uint(a.y) + uint(b.y) + (low < uint(a.x) ? 1u : 0u));
    }""")
define_function("""
    ivec4 long_subtract(ivec4 a, ivec4 b) {
      return long_join(uint(a.x) - uint(b.x), uint(a.y) - uint(b.y) - (uint(a.x) < uint(b.x) ? 1u : 0u));
    }""")
define_function("ivec4 long_signed(ivec4 a, bool negate) { return negate ? long_subtract(ivec4(0), a) : a; }")
define_function("ivec4 long_size(ivec4 a) { return long_signed(a, a.y < 0); }")
define_function("""
    ivec4 long_multiply(ivec4 a, ivec4 b) {
      uint x = uint(a.x);
      uint y = uint(b.x);
      uint middle = (x >> 16u) * (y & 65535u) + (((x & 65535u) * (y & 65535u)) >> 16u);
      uint carry = (middle >> 16u) + (((x & 65535u) * (y >> 16u) + (middle & 65535u)) >> 16u);
      return long_join(x * y, (x >> 16u) * (y >> 16u) + carry + x * uint(b.y) + uint(a.y) * y);
    }""")
define_function("ivec4 long_square(ivec4 a) { return long_multiply(a, a); }")
define_function("""
    ivec4 long_shift_left(ivec4 a, int count) {
      uint by = uint(count & 31);
      uint low = uint(a.x) << by;
      uint high = (uint(a.y) << by) | ((uint(a.x) >> 1u) >> (31u - by));
      return uint(count) < 32u ? long_join(low, high) : long_join(0u, uint(count) < 64u ? low : 0u);
    }""")
define_function("""
    ivec4 long_shift_right(ivec4 a, int count) {
      int by = count & 31;
      uint low = (uint(a.x) >> uint(by)) | ((uint(a.y) << 1u) << uint(31 - by));
      return count < 32 ? ivec4(int(low), a.y >> by, 0, 0) : long_of(a.y >> by);
    }""")
define_function("""
    ivec4 long_power(ivec4 base, ivec4 exponent) {
      ivec4 result = long_of(1);
      for (int step = 0; step < 63 && long_less(ivec4(0), exponent); step++) {
        if ((exponent.x & 1) != 0) result = long_multiply(result, base);
        base = long_square(base);
        exponent = long_shift_right(exponent, 1);
      }
      return result;
    }""")

# Of two unsigned values: the quotient in x and y, and the remainder in z and w.
define_function("""
    ivec4 long_divide_sizes(ivec4 a, ivec4 b) {
      uint divisor = max(uint(b.x), 1u);
      if (a.y == 0 && b.y == 0) return ivec4(int(uint(a.x) / divisor), 0, int(uint(a.x) % divisor), 0);
      ivec4 rest = ivec4(0);
      for (int step = 0; step < 64; step++) {
        rest = long_shift_left(rest, 1);
        rest.x |= a.y < 0 ? 1 : 0;
        a = long_shift_left(a, 1);
        if (uint(rest.y) > uint(b.y) || (rest.y == b.y && uint(rest.x) >= uint(b.x))) {
          rest = long_subtract(rest, b);
          a.x |= 1;
        }
      }
      return ivec4(a.x, a.y, rest.x, rest.y);
    }""")
# The same of signed values, towards zero or towards minus infinity.
define_function("""
    ivec4 long_divide(ivec4 a, ivec4 b, bool down) {
      ivec4 sizes = long_divide_sizes(long_size(a), long_size(b));
      bool negative = (a.y ^ b.y) < 0;
      ivec4 quotient = long_signed(sizes, negative);
      ivec4 rest = long_signed(ivec4(sizes.z, sizes.w, 0, 0), a.y < 0);
      if (down && negative && (rest.x | rest.y) != 0) {
        quotient = long_subtract(quotient, long_of(1));
        rest = long_add(rest, b);
      }
      return ivec4(quotient.x, quotient.y, rest.x, rest.y);
    }""")
define_function("ivec4 long_remainder(ivec4 division) { return ivec4(division.z, division.w, 0, 0); }")

# Towards zero, saturating. As in LiteRT, NaN becomes the largest integer.
define_function("""
    ivec4 long_from_float(float x) {
      int bits = floatBitsToInt(x);
      int twos = ((bits >> 23) & 255) - 150;
      bool negative = bits <= -8388608;
      if (twos >= 40) return negative ? long_join(0u, 2147483648u) : ivec4(-1, 2147483647, 0, 0);
      ivec4 digits = long_of((bits & 8388607) | 8388608);
      return long_signed(twos < 0 ? long_of(digits.x >> min(-twos, 31)) : long_shift_left(digits, twos), negative);
    }""")
