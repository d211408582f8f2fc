"""Integer reductions, and the operators that rescale a row by its own statistics."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ...graph import Node
from ..quantization import zero_point
from ..reduce import reduced_axes
from .fixed_point import LONG, Factor, halved, inverse_root, logarithm, reciprocal
from .rules import centred, is_quantized, limits, one_type, result, rule, step
from .tables import interpolated, knots
from .terms import (
    INT,
    INT_MIN,
    Value,
    applied,
    clipped,
    counted,
    folded,
    high_product,
    is_known,
    leading_zeros,
    lookup,
    maximum,
    minimum,
    reshaped,
    stored,
    where,
    widened,
)

# Factors of a product that one kernel takes.
_FACTORS_AT_ONCE = 16


def _count(node: Node) -> int:
    return math.prod(node.input(0).shape[axis] for axis in reduced_axes(node))


@rule("MEAN", "SUM", suits=one_type())
def _total(node: Node, x: Value, _: Value) -> Value:
    count = _count(node)
    if not count:
        return np.zeros(node.output.shape, INT)
    factor = Factor.of(step(node.input(0)) / step(node.output))
    if node.op == "MEAN":
        bits = min(count.bit_length() - 1, 31 + int(factor.exponent))
        factor = Factor((int(factor.mantissa) << bits) // count, factor.exponent - bits)
    offset = (int(zero_point(node.input(0))) * count - INT_MIN) % 2**32 + INT_MIN
    return result(node, factor.times(folded("sum", x, reduced_axes(node)) - offset))


@rule("REDUCE_PROD", suits=one_type())
def _product(node: Node, x: Value, _: Value) -> Value:
    """It is rescaled after each factor, so their order counts."""
    axes, count, size = reduced_axes(node), _count(node), node.output.size
    if not count:
        return result(node, Factor.of(1 / step(node.output)).times(np.ones(size, INT)))
    factor = Factor.of(step(node.input(0)) / step(node.output) ** (1 / count))
    rows = applied("TRANSPOSE", x, [*axes, *(axis for axis in range(node.input(0).rank) if axis not in axes)])
    places = counted(size, known=is_known(x))
    total = centred(node, 0, lookup(rows, places))
    for k in range(1, count):
        total = factor.times(widened(total) * centred(node, 0, lookup(rows, places + k * size)))
        total = total if k % _FACTORS_AT_ONCE else stored(total)
    return result(node, factor.times(widened(total)))


def _rows(node: Node, x: Value) -> Value:
    length = node.output.shape[-1]
    return reshaped(x, node.output.size // length, length)


def _below_peak(node: Node, x: Value) -> Value:
    rows = _rows(node, x)
    return folded("max", rows, (1,)) - rows


class _Exponentials:
    """For each distance of a byte below its row's greatest: its real value, with 5 bits before the point; and exp."""

    def __init__(self, node: Node) -> None:
        self.factor = Factor.of(min(node.attrs.get("beta", 1.0) * step(node.input(0)) * 2**26, 2**31 - 1))
        self.reach = (31 << 26) >> max(int(self.factor.exponent), 0)
        distances = np.arange(256, dtype=INT)
        self.reals = self.factor.times(-np.minimum(distances, self.reach))
        self.values = where(distances <= self.reach, LONG.exp(self.reals, 5), 0)

    def total(self, distance: Value) -> Value:
        """With 12 bits before the point."""
        return folded("sum", lookup(halved(self.values, 12), distance), (1,))


def _softmax_suits(node: Node) -> bool:
    x, y = node.input(0), node.output
    return is_quantized(x) and is_quantized(y) and y.dtype in (x.dtype, np.int16) and node.attrs["beta"] > 0


@rule("SOFTMAX", suits=_softmax_suits)
def _softmax(node: Node, x: Value) -> Value:
    distance = _below_peak(node, x)
    if node.input(0).dtype == np.int16:
        return _short_softmax(node, distance)
    exponentials, (low, high) = _Exponentials(node), limits(node.output)
    total = exponentials.total(distance)
    bits = (12 - leading_zeros(total)) + (31 - 8 * node.output.dtype.itemsize)
    share = high_product(stored(reciprocal(total)[0]), lookup(exponentials.values, distance))
    # Beyond 31 bits LiteRT aborts, and every share is below half a step.
    return minimum(where(bits > 31, 0, halved(share, minimum(bits, 31))) + low, high)


@cache
def _short_tables() -> tuple[np.ndarray, np.ndarray]:
    """exp from -10 to 0, and 1 / (1 + x) from 0 to 1."""
    unit = np.float64(1) / 65535
    exp = knots(np.exp, np.float64(10) / 65535, 32767, 2 * unit, 0)
    return exp, knots(lambda x: 1 / (1 + x), unit, -32768, 2 * unit, 0)


def _short_softmax(node: Node, distance: Value) -> Value:
    factor = Factor.of(step(node.input(0)) * node.attrs["beta"] / (10 / 65535))
    exp, inverse = _short_tables()
    values = stored(interpolated(exp, clipped(factor.times(-distance) + 32767, -32768, 32767)))
    total = folded("sum", values, (1,))
    zeros = leading_zeros(total)
    mantissa = (((total << (zeros - 1)) >> 13) + 1) >> 1
    share = values * interpolated(inverse, clipped(mantissa - 3 * 2**15, -32768, 32767))
    return clipped(((share >> (30 - zeros)) + 1) >> 1, 0, 32767)


@rule("LOG_SOFTMAX", suits=one_type("int8", "uint8"))
def _log_softmax(node: Node, x: Value) -> Value:
    distance, exponentials, (low, high) = _below_peak(node, x), _Exponentials(node), limits(node.output)
    log, (mantissa, exponent) = stored(logarithm(exponentials.total(distance))), exponentials.factor
    least = maximum(
        Factor.of(2.0 ** (31 - int(exponent)) / max(int(mantissa), 1)).times(log + INT_MIN), -exponentials.reach - 1
    )
    steps = halved(lookup(exponentials.reals, distance) - log, 22) + high
    return where(-distance > least, clipped(steps, low, high), low)


@rule("L2_NORMALIZATION", suits=one_type("int8", "uint8"))
def _l2_normalization(node: Node, x: Value) -> Value:
    rows, whole = centred(node, 0, _rows(node, x)), np.iinfo(node.output.dtype)
    factor = inverse_root(folded("sum", rows * rows, (1,)))
    factor = Factor(stored(factor.mantissa), stored(factor.exponent))
    steps = factor.times(rows << 7) + 128 if whole.min == 0 else factor.shifted(7).times(rows)
    return clipped(steps, int(whole.min), int(whole.max))
