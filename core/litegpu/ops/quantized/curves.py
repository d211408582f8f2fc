"""Integer operators of one input: changes of scale, and activations."""

from __future__ import annotations

import math

import numpy as np

from ...graph import Node
from ..quantization import zero_point
from .fixed_point import SHORT, Factor, halved, inverse_root, magnitude, nearest_power
from .rules import ACTIVATION_RANGES, centred, is_quantized, limits, one_type, result, rule, scale, step
from .tables import Curve, c_function, held, logistic_knots, tabulated, through_table
from .terms import Value, checked, clipped, lookup, minimum, quotient, where

_F = np.float32


def _rescales(node: Node) -> bool:
    return all(is_quantized(t, "int8", "uint8", "int16", "int32") for t in (node.input(0), node.output))


@rule("QUANTIZE", suits=_rescales)
def _requantize(node: Node, x: Value) -> Value:
    ratio = step(node.input(0)) / step(node.output)
    return result(node, centred(node, 0, x) if ratio == 1 else Factor.of(ratio).times(centred(node, 0, x)))


def _ratio(node: Node) -> Factor:
    return Factor.of(step(node.input(0)) / step(node.output))


@rule(*ACTIVATION_RANGES, suits=one_type())
def _rectify(node: Node, x: Value) -> Value:
    return clipped(_ratio(node).times(centred(node, 0, x)) + zero_point(node.output), *limits(node.output, node.op))


@rule("ABS", suits=one_type())
def _abs(node: Node, x: Value) -> Value:
    return result(node, _ratio(node).times(magnitude(centred(node, 0, x))))


@rule("LEAKY_RELU", suits=one_type())
def _leaky_relu(node: Node, x: Value) -> Value:
    x, slope = centred(node, 0, x), step(node.input(0)) * node.attrs["alpha"] / step(node.output)
    below = Factor.of(abs(slope)).times(x)
    return result(node, where(x < 0, -below if slope < 0 else below, _ratio(node).times(x)))


@rule("HARD_SWISH", suits=one_type("int8", "uint8"))
def _hard_swish(node: Node, x: Value) -> Value:
    unit = scale(node.input(0)) / _F(128)
    to_output, to_gate = Factor.of(unit / scale(node.output)), Factor.of(unit / _F(3 / 32768))
    exponent = int(to_gate.exponent)

    def entries(stored: np.ndarray) -> np.ndarray:
        fine = centred(node, 0, stored) << 7
        gate = SHORT.times(SHORT.doubled(fine, min(max(exponent - 1, 0), 15)), to_gate.short_mantissa)
        gate = SHORT.doubled(gate, 1) if exponent > 0 else halved(gate, -exponent)
        product = quotient(((gate + 2**15) >> 1) * SHORT.times(fine, to_output.short_mantissa), 2**15)
        left = min(int(to_output.exponent), 15)
        return result(node, product << left if left > 0 else halved(product, -left))

    return tabulated(node.input(0), x, entries)


def _gelu(x: np.ndarray) -> np.ndarray:
    return _F(0.5) * x * c_function("erfcf")(x * _F(-(0.5**0.5)))


def _gelu_by_tanh(x: np.ndarray) -> np.ndarray:
    return _F(0.5) * x * (_F(1) + c_function("tanhf")(_F(math.sqrt(2 / math.pi)) * (x + _F(0.044715) * x * x * x)))


def _curve(node: Node) -> Curve:
    unit, zero = scale(node.output), zero_point(node.output)
    curves: dict[str, Curve] = {
        "ELU": lambda x: np.where(x < 0, c_function("expm1f")(x), x),
        "EXP": lambda x: c_function("expf")(x),
        "GELU": _gelu_by_tanh if node.attrs.get("approximate") else _gelu,
        "LOG": lambda x: np.where(x > 0, c_function("logf")(x), _F(np.iinfo(node.output.dtype).min - zero) * unit),
        "LOGISTIC": lambda x: _F(1) / (_F(1) + c_function("expf")(-x)),
        "RSQRT": lambda x: np.where(x > 0, _F(1) / np.sqrt(x), _F(32767) * unit),
        "TANH": lambda x: c_function("tanhf")(x),
    }
    return curves[node.op]


@rule("ELU", "EXP", "GELU", "LOG", suits=one_type())
def _by_table(node: Node, x: Value) -> Value:
    return through_table(_curve(node), node.input(0), x, node.output)


def _has_sigmoid_scales(node: Node) -> bool:
    if not one_type()(node) or node.output.dtype != np.int16:
        return one_type()(node)
    centred = zero_point(node.input(0)) == zero_point(node.output) == 0
    return centred and nearest_power(scale(node.output)) == (-15, True)


@rule("LOGISTIC", "TANH", suits=_has_sigmoid_scales)
def _sigmoid(node: Node, x: Value) -> Value:
    """In 16 bits both interpolate one table, since tanh(x) = 2 * logistic(2 * x) - 1."""
    if node.output.dtype != np.int16:
        return _by_table(node, x)
    is_tanh, (exponent, is_power) = node.op == "TANH", nearest_power(scale(node.input(0)))
    if is_power and exponent in (-12, -12 + is_tanh):
        x = x * (3 << (exponent + 12))
    else:
        factor, shift = step(node.input(0)) * 4096 * 3, 0
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = factor * 2, shift + 1
        x = (x * int(min(factor, 2**31 - 1)) + (1 << shift >> 1)) >> shift
    bits, table = 8 if is_tanh else 9, logistic_knots()
    size = magnitude(x)
    index = clipped(size >> bits, 0, 254)
    upper = (lookup(table, index) << bits) + (size & (2**bits - 1)) * lookup(np.diff(table), index)
    upper = where((size >> bits) > 254, 0xFFFF << 8 if is_tanh else 0x7FFF << 10, upper)
    if is_tanh:
        return minimum(where(x < 0, 2**23 + 127 - upper, upper - (2**23 - 128)) >> 8, 32767)
    return where(x < 0, 2**25 + 511 - upper, upper + 512) >> 10


def _not_negative(node: Node, x: Value) -> Value:
    return checked(x, x < zero_point(node.input(0)), f"{node.op}: a quantised input is negative")


@rule("SQRT", suits=one_type())
def _sqrt(node: Node, x: Value) -> Value:
    def entries(stored: np.ndarray) -> np.ndarray:
        root = np.sqrt(scale(node.input(0)) * centred(node, 0, stored).astype(_F))
        return held(np.trunc(root / scale(node.output)) + zero_point(node.output), node.output.dtype)

    return tabulated(node.input(0), _not_negative(node, x), entries)


@rule("RSQRT", suits=one_type())
def _rsqrt(node: Node, x: Value) -> Value:
    if node.output.dtype == np.int16:
        return _by_table(node, _not_negative(node, x))
    factor = Factor.of(1 / (math.sqrt(step(node.input(0))) * step(node.output))).shifted(-20)

    def entries(stored: np.ndarray) -> np.ndarray:
        steps = centred(node, 0, stored)
        root = inverse_root(np.maximum(steps, 0)).shifted(20).times(np.int32(1))
        return where(steps > 0, result(node, factor.times(root)), limits(node.output)[1])

    return tabulated(node.input(0), _not_negative(node, x), entries)
