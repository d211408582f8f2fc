"""Fixed-point arithmetic that rounds at each step exactly where LiteRT's does."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..quantization import round_half_away
from .terms import (
    INT,
    INT_MAX,
    Value,
    equal,
    high_product,
    is_known,
    is_wide,
    leading_zeros,
    maximum,
    minimum,
    narrowed,
    where,
    widened,
)


class Factor(NamedTuple):
    """mantissa * 2 ** (exponent - 31)."""

    mantissa: Value
    exponent: Value

    @staticmethod
    def of(real: Any) -> Factor:
        fraction, exponent = np.frexp(np.nan_to_num(np.asarray(real, np.float64)))
        mantissa = round_half_away(fraction * 2**31)
        exponent = exponent + (mantissa == 2**31)
        mantissa = np.where(exponent < -31, 0, np.where(mantissa == 2**31, 2**30, mantissa))
        # Zero's exponent is free, and a negative one takes the least code. No int32 survives one above 31.
        return Factor(mantissa.astype(INT), np.where(mantissa == 0, -1, np.minimum(exponent, 31)).astype(INT))

    def shifted(self, bits: Value) -> Factor:
        return Factor(self.mantissa, self.exponent + bits)

    @property
    def short_mantissa(self) -> Value:
        """Rounded to 15 bits."""
        return minimum(((self.mantissa >> 15) + 1) >> 1, 32767)

    def times(self, x: Value) -> Value:
        """An int32 is rounded twice. A wide value is rounded once, but meets only the short mantissa."""
        if is_wide(x):
            bits = maximum(15 - self.exponent, 1)
            return narrowed((((x * self.short_mantissa) >> (bits - 1)) + 1) >> 1)
        left, right = maximum(self.exponent, 0), maximum(-self.exponent, 0)
        return halved(high_product(x << left, self.mantissa), right)

    def times_shifted(self, small: Value, bits: int) -> Value:
        """`times(small << bits)` for a factor below one, in 32 bits. `small` has at most 31 - `bits` of them."""
        if np.all(self.mantissa == 2**30) and not np.any(self.exponent):
            return small << (bits - 1)
        cut = 31 - bits
        low = (small * (self.mantissa & (2**cut - 1)) + 2 ** (cut - 1)) >> cut
        return halved(small * (self.mantissa >> cut) + low, -self.exponent)


def halved(x: Value, times: Value) -> Value:
    """x / 2 ** times, with halves away from zero."""
    if is_known(times) and not np.any(times):
        return x
    if is_known(times) and np.min(times) > 0:
        return (((x + (x >> 31)) >> (times - 1)) + 1) >> 1
    mask = (np.int32(1) << times) - 1
    return (x >> times) + where((x & mask) > (mask >> 1) - (x >> 31), 1, 0)


def magnitude(x: Value) -> Value:
    return maximum(x, -x)


def nearest_power(scale: np.float32) -> tuple[int, bool]:
    """The exponent of the nearest power of two, and whether LiteRT takes the scale to be that."""
    exponent = math.log2(scale)
    return round(exponent), abs(exponent - round(exponent)) < 1e-3


class Fractions:
    """Signed numbers of `width` bits, of which some are before the point: `whole`, or else none."""

    def __init__(self, width: int) -> None:
        self._point = width - 1
        self.one = 2**self._point - 1

    def of(self, real: float, whole: int = 0) -> int:
        """A constant. Short ones are rounded from the long ones."""
        return int(halved(np.int64(round(real * 2 ** (31 - whole))), 31 - self._point))

    def times(self, a: Value, b: Value) -> Value:
        return high_product(a, b) if self._point == 31 else minimum((a * b + 2**14) >> 15, self.one)

    def doubled(self, x: Value, times: Value) -> Value:
        """It saturates."""
        most = np.int32(self.one) >> times
        return where(x > most, self.one, where(x < -most, -self.one - 1, x << times))

    def exp(self, x: Value, whole: int) -> Value:
        """For x <= 0: a polynomial for its last quarter, and a factor for each higher bit."""
        times, quarter = self.times, 1 << (self._point - whole - 2)
        last = (x & (quarter - 1)) - quarter
        y = self.doubled(last, whole) + self.of(1 / 8)
        square = times(y, y)
        higher = times(halved(times(square, square), 2) + times(square, y), self.of(1 / 3))
        centre = self.of(math.exp(-1 / 8))
        total = centre + times(centre, y + halved(higher + square, 1))
        total = total if self._point == 31 else minimum(total, self.one)
        for bit in range(min(whole, 5) + 2):
            factor = self.of(math.exp(-(2.0 ** (bit - 2))))
            total = where(equal((last - x) & (quarter << bit), 0), total, times(total, factor))
        if whole > 5:
            total = where(x < self.of(-32, whole), 0, total)
        return where(equal(x, 0), self.one, total)

    def _two_over_one_plus(self, x: Value) -> Value:
        """By Newton's method, with two bits before the point."""
        half = (x >> 1) + self.of(1 / 2)
        guess = self.of(48 / 17, 2) + self.times(half, self.of(-32 / 17, 2))
        for _ in range(3):
            guess = guess + self.doubled(self.times(guess, self.of(1, 2) - self.times(half, guess)), 2)
        return guess

    def over_one_plus(self, x: Value) -> Value:
        return self.doubled(self._two_over_one_plus(x), 1)

    def logistic(self, x: Value, whole: int) -> Value:
        upper = self.over_one_plus(self.exp(-magnitude(x), whole))
        return where(x > 0, upper, where(x < 0, self.one - upper, self.of(1 / 2)))

    def tanh(self, x: Value, whole: int) -> Value:
        size = self.doubled(self._two_over_one_plus(self.exp(-magnitude(x), whole + 1)) - self.of(1, 2), 2)
        return where(x > 0, size, where(x < 0, -size, 0))


LONG, SHORT = Fractions(32), Fractions(16)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For x > 0: the fraction 2 ** n / x, and n, the place of its highest bit."""
    zeros = leading_zeros(x)
    return LONG.over_one_plus((x << zeros) & INT_MAX), 31 - zeros


def inverse_root(x: Value) -> Factor:
    """1 / sqrt(x), by Newton's method with three bits before the point. Zero counts as one."""
    large = x > 2**29 - 1
    pairs = maximum((leading_zeros(where(large, x >> 2, x)) - 1 >> 1) - 1, 0)
    half = halved((where(large, x >> 2, x) << 2 * pairs) >> 1, 1)
    guess: Value = np.int32(LONG.of(1, 3))
    for _ in range(5):
        cube = LONG.doubled(high_product(high_product(guess, guess), guess), 6)
        guess = LONG.doubled(high_product(LONG.of(1.5, 3), guess) - high_product(half, cube), 3)
    right = where(large, 12, 11) - pairs
    mantissa = high_product(guess, LONG.of(0.5**0.5)) << maximum(-right, 0)
    return Factor(where(x > 1, mantissa, INT_MAX), where(x > 1, -maximum(right, 0), 0))


def logarithm(x: Value) -> Value:
    """Of x >= 1 with 12 bits before the point; the result has 5. A rational function, around a power of sqrt(2)."""
    of, times, root = LONG.of, high_product, 2**0.25
    zeros, other_zeros = leading_zeros(x), leading_zeros(times(x, of(0.5**0.5))) - 1
    r = minimum(LONG.doubled(times(LONG.doubled(x, zeros - 1), of(0.5**0.5)), 1), LONG.doubled(x, other_zeros))
    power = maximum(((12 - zeros) << 25) + of(1 / 4, 6), ((12 - other_zeros) << 25) - of(1 / 4, 6))
    p, q = narrowed((widened(r) + (of(1 / root) + 1)) >> 1), (r - of(1 / root)) * 2
    square = times(q, q)
    above = times(q, r) + times(times(q, square), of(11 / 240 * root))
    below = times(p, of(2 / root - root) + q + times(of(root / 20), square)) + times(of(root / 4), q)
    return LONG.doubled(times(power, of(math.log(2))) + times(halved(above, 6), LONG.over_one_plus(below)), 1)
