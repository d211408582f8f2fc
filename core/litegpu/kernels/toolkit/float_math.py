"""Float functions for elementwise kernels, where a driver's own may overflow, be inexact or be undefined."""

from __future__ import annotations

from ...codegen.functions import define_function

define_function("float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }")

# These look at the bits, since a driver may assume that no float is NaN or infinite.
define_function("bool is_infinite(float x) { return (floatBitsToInt(x) & 2147483647) == 2139095040; }")
define_function("bool is_finite(float x) { return (floatBitsToInt(x) & 2147483647) < 2139095040; }")
define_function("bool either_nan(float a, float b) { return is_nan(a) || is_nan(b); }")
define_function("float keep_nan(float x, float result) { return is_nan(x) ? x : result; }")
define_function("float bounded(float x, float low, float high) { return keep_nan(x, clamp(x, low, high)); }")
# As ints, the floats from -0 to minus infinity lie below all others.
define_function("float rectified(float x) { return floatBitsToInt(x) <= -8388608 ? 0.0f : x; }")
# As in LiteRT, where either is NaN the result is the second.
define_function("float larger(float a, float b) { return either_nan(a, b) ? b : max(a, b); }")
define_function("float smaller(float a, float b) { return either_nan(a, b) ? b : min(a, b); }")
define_function("float not_a_number() { return intBitsToFloat(2143289344); }")
define_function("""
    float with_sign_of(float size, float x) {
      return intBitsToFloat(floatBitsToInt(size) | (floatBitsToInt(x) & (-2147483647 - 1)));
    }""")

# Near zero the closed forms cancel, so the next three use a Taylor series there.
define_function("""
    float hyperbolic_tangent(float x) {
      float s = x * x;
      float series = x * (1.0f + s * (-0.33333333f + s * (0.13333333f + s * (-0.05396825f + s * 0.02186949f))));
      float size = 1.0f - 2.0f / (exp(2.0f * abs(x)) + 1.0f);
      return s < 0.09f ? series : x < 0.0f ? -size : size;
    }""")
define_function("""
    float exponential_linear(float x) {
      float series = x * (1.0f + x * (0.5f + x * (0.16666667f + x * (0.04166667f + x * (0.00833333f + x / 720.0f)))));
      return x >= 0.0f ? x : x > -0.25f ? series : exp(x) - 1.0f;
    }""")
define_function("""
    float logarithm(float x) {
      float t = (x - 1.0f) / (x + 1.0f);
      float s = t * t;
      float series = t * (2.0f + s * (0.66666667f + s * (0.4f + s * (0.28571429f + s * 0.22222222f))));
      return x > 0.7f && x < 1.4f ? series : log(x);
    }""")

# The tail of the normal distribution is from formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
define_function("""
    float gelu_exact(float x) {
      float t = 1.0f / (1.0f + 0.23164189f * abs(x));
      float sum = t * (0.12741480f + t * (-0.14224837f + t * (0.71070687f + t * (-0.72657601f + t * 0.53070271f))));
      float tail = sum * exp(-0.5f * x * x);
      return x * (x < 0.0f ? tail : 1.0f - tail);
    }""")
define_function("float gelu_tanh(float x) { return x * logistic(x * (1.59576912f + 0.07135482f * x * x)); }")

# Whole quotients and powers must come out whole, or a FLOOR or CAST after them is off by one.
# The largest float, at which LiteRT's DIV stops, is one bit below infinity.
define_function("""
    float quotient_of(float a, float b) {
      float rough = a / b;
      if (is_finite(a) && is_infinite(rough)) return intBitsToFloat(floatBitsToInt(rough) - 1);
      return roundEven(rough) * b == a ? roundEven(rough) : rough;
    }""")
# Rounded as a CPU does, for positive operands: the remainder of the mantissas corrects a GPU's last bits.
define_function("""
    float nearest_quotient(float a, float b) {
      int top = (floatBitsToInt(a) & 8388607) | 8388608;
      int bottom = (floatBitsToInt(b) & 8388607) | 8388608;
      int shift = top < bottom ? 24 : 23;
      int twos = (floatBitsToInt(a) >> 23) - (floatBitsToInt(b) >> 23) + 149 - shift;
      if (twos < 0 || twos > 252 || !is_finite(a) || !is_finite(b)) return a / b;
      int digits = int(float(top) * float(1 << shift) / float(bottom));
      int rest = int((uint(top) << uint(shift)) - uint(digits) * uint(bottom));
      int steps = int(roundEven(float(rest) / float(bottom)));
      rest = 2 * (rest - steps * bottom);
      return intBitsToFloat((twos << 23) + digits + steps + (rest > bottom ? 1 : rest < -bottom ? -1 : 0));
    }""")
define_function("""
    float small_power(float x, int count) {
      float result = (count & 16) != 0 ? x : 1.0f;
      result *= result * ((count & 8) != 0 ? x : 1.0f);
      result *= result * ((count & 4) != 0 ? x : 1.0f);
      result *= result * ((count & 2) != 0 ? x : 1.0f);
      return result * result * ((count & 1) != 0 ? x : 1.0f);
    }""")
# A large logarithm has few bits after its point, so the base's exponent is raised apart from its mantissa.
define_function("""
    float positive_power(float x, float y) {
      int twos = (floatBitsToInt(x) - 1060439283) >> 23;
      float scaled = y * float(twos);
      if (x < 1e-37f || x > 1e38f || !(abs(scaled) < 126.0f)) return exp(y * logarithm(x));
      float whole = roundEven(scaled);
      float mantissa = intBitsToFloat(floatBitsToInt(x) - twos * 8388608);
      return exp(y * logarithm(mantissa) + (scaled - whole) * 0.69314718f) * intBitsToFloat((int(whole) + 127) << 23);
    }""")
define_function("""
    float real_power(float x, float y) {
      if (floatBitsToInt(x) == 1065353216) return 1.0f;
      if (!is_nan(y) && floor(y) == y && y >= 0.0f && y < 32.0f) return small_power(x, int(y));
      if (either_nan(x, y)) return not_a_number();
      float size = abs(x) == 1.0f ? 1.0f : positive_power(abs(x), y);
      if (floor(y) != y) return x < 0.0f && is_finite(x) ? not_a_number() : size;
      return floor(0.5f * y) != 0.5f * y ? with_sign_of(size, x) : size;
    }""")
# Unlike a root, a power of one half has no sign at -0 and at minus infinity.
define_function("float root_base(float x) { return x == 0.0f || is_infinite(x) ? abs(x) : x; }")
define_function("""
    float cube_root(float x) {
      if (x == 0.0f || !is_finite(x)) return x;
      float guess = exp(log(abs(x)) / 3.0f);
      return with_sign_of((2.0f * guess + abs(x) / (guess * guess)) / 3.0f, x);
    }""")

# The angle is reduced in integers, which no compiler may round differently: the mantissa times the 64 bits
# of 1 / 2 pi that its exponent selects is the fraction of a turn.
define_function("""
    uint turn_word(int i) {
      return i == 0 ? 0u : i == 1 ? 683565275u : i == 2 ? 2475754826u : i == 3 ? 2131351028u
           : i == 4 ? 2102212464u : i == 5 ? 920167782u : 1326507024u;
    }""")
define_function("""
    uint turn_bits(int place) {
      uint shift = uint(place & 31);
      return (turn_word(place >> 5) << shift) | ((turn_word((place >> 5) + 1) >> 1u) >> (31u - shift));
    }""")
define_function("""
    float shifted_sine(float size, uint quarters) {
      int bits = floatBitsToInt(size);
      int place = max((bits >> 23) - 118, 0);
      uint mantissa = uint((bits & 8388607) | 8388608);
      uint carry = uint(float(mantissa) * float(turn_bits(place + 32) >> 8u) * 5.96046448e-8f);
      uint phase = mantissa * turn_bits(place) + carry;
      uint quarter = size < 0.75f ? 0u : (phase + 536870912u) >> 30u;
      float r = size < 0.75f ? size : float(int(phase - (quarter << 30u))) * 1.46291808e-9f;
      float s = r * r;
      float odd = r * (1.0f + s * (-0.16666667f + s * (8.3333333e-3f + s * (-1.9841270e-4f + s * 2.7557319e-6f))));
      float even = 1.0f + s * (-0.5f + s * (4.1666667e-2f + s * (-1.3888889e-3f + s * 2.4801587e-5f)));
      quarter += quarters;
      float result = (quarter & 1u) == 0u ? odd : even;
      return !is_finite(size) ? not_a_number() : (quarter & 2u) == 0u ? result : -result;
    }""")
define_function("float sine(float x) { return shifted_sine(abs(x), x < 0.0f ? 2u : 0u); }")
define_function("float cosine(float x) { return shifted_sine(abs(x), 1u); }")

# The ratio is brought within tan(pi / 8) of zero, where the series is short.
define_function("""
    float angle_of(float y, float x) {
      float low = min(abs(x), abs(y));
      float high = max(abs(x), abs(y));
      float ratio = high == 0.0f ? 0.0f : low == high ? 1.0f : low / high;
      float t = ratio > 0.41421356f ? (ratio - 1.0f) / (ratio + 1.0f) : ratio;
      float s = t * t;
      float rest = -0.14285714f + s * (0.11111111f + s * (-0.09090909f + s * (0.07692308f - s * 0.06666667f)));
      float angle = t * (1.0f + s * (-0.33333333f + s * (0.2f + s * rest)));
      if (ratio > 0.41421356f) angle += 0.78539816f;
      if (abs(y) > abs(x)) angle = 1.57079633f - angle;
      if (floatBitsToInt(x) < 0) angle = 3.14159265f - angle;
      return either_nan(x, y) ? not_a_number() : with_sign_of(angle, y);
    }""")

# Long division of the mantissas: a GPU's quotient is not rounded well enough to take the floor of.
define_function("""
    float float_remainder(float a, float b) {
      if (!is_finite(a) || is_nan(b) || b == 0.0f) return not_a_number();
      if (abs(a) < abs(b)) return a;
      int top = floatBitsToInt(abs(a));
      int bottom = floatBitsToInt(abs(b));
      uint divisor = uint((bottom & 8388607) | 8388608);
      uint rest = uint((top & 8388607) | 8388608) % divisor;
      for (int gap = (top >> 23) - (bottom >> 23); gap > 0; gap -= 8) rest = (rest << uint(min(gap, 8))) % divisor;
      return with_sign_of(float(rest) * 1.1920929e-7f * intBitsToFloat(bottom & 2139095040), a);
    }""")
define_function("""
    float float_floor_mod(float a, float b) {
      float rest = float_remainder(a, b);
      return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
    }""")
define_function("""
    float float_floor_div(float a, float b) {
      if (!is_finite(a) || !is_finite(b) || b == 0.0f) return a / b;
      float rest = float_remainder(a, b);
      return roundEven((a - rest) / b) - (rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? 1.0f : 0.0f);
    }""")

define_function("""
    float round_half_away(float x) {
      float whole = trunc(x);
      return abs(x - whole) >= 0.5f ? whole + (x < 0.0f ? -1.0f : 1.0f) : whole;
    }""")
define_function("""
    float round_to_float16(float x) {
      if (!is_finite(x)) return x;
      if (abs(x) < 6.10351562e-5f) return roundEven(x * 16777216.0f) * 5.96046448e-8f;
      int bits = floatBitsToInt(abs(x));
      bits = abs(x) >= 65520.0f ? 2139095040 : (bits + 4095 + ((bits >> 13) & 1)) & -8192;
      return with_sign_of(intBitsToFloat(bits), x);
    }""")
