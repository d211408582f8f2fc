"""Integer operators of two inputs."""

from __future__ import annotations

import numpy as np

from ...graph import Node
from .as_xnnpack import AS_XNNPACK, added
from .fixed_point import SHORT, Factor, halved, nearest_power, reciprocal
from .rules import centred, is_quantized, one_type, result, rule, scale, step
from .terms import Value, checked, equal, high_product, leading_zeros, maximum, where

_TWO = one_type(inputs=2)


def _aligned(node: Node, a: Value, b: Value, bits: int) -> tuple[Value, Value, float]:
    """Both in one unit, which is 2 ** -bits of the number that is returned too."""
    unit = float(2 * max(scale(node.input(0)), scale(node.input(1))))
    found = []
    for position, x in enumerate((a, b)):
        factor, x = Factor.of(step(node.input(position)) / unit), centred(node, position, x)
        found.append(factor.times_shifted(x, bits) if bits == 20 else factor.times(x << bits))
    return found[0], found[1], unit


@rule("ADD", "SUB", suits=_TWO)
def _add(node: Node, a: Value, b: Value) -> Value:
    if AS_XNNPACK in node.attrs:
        return result(node, added(node, a, b))
    powers = [nearest_power(scale(tensor)) for tensor in (node.input(0), node.input(1), node.output)]
    shifts = [powers[2][0] - exponent for exponent, _ in powers[:2]]
    is_short = node.output.dtype == np.int16
    if is_short and node.attrs.get("pot_scale_int16") and all(fits for _, fits in powers) and min(shifts) == 0:
        a, b = halved(a, min(shifts[0], 31)), halved(b, min(shifts[1], 31))
        return result(node, a + b if node.op == "ADD" else a - b)
    bits = 15 if is_short else 20
    a, b, unit = _aligned(node, a, b, bits)
    return result(node, Factor.of(unit / 2**bits / step(node.output)).times(a + b if node.op == "ADD" else a - b))


@rule("SQUARED_DIFFERENCE", suits=one_type("int8", "uint8", inputs=2))
def _squared_difference(node: Node, a: Value, b: Value) -> Value:
    a, b, unit = _aligned(node, a, b, 7)
    return result(node, Factor.of(unit * unit / 2**14 / step(node.output)).times((a - b) * (a - b)))


def _product_factor(node: Node) -> Factor:
    return Factor.of(step(node.input(0)) * step(node.input(1)) / step(node.output))


def _multiplies(node: Node) -> bool:
    return _TWO(node) or (is_quantized(node.output) and all(is_quantized(t, "int16") for t in node.inputs))


@rule("MUL", suits=_multiplies)
def _mul(node: Node, a: Value, b: Value) -> Value:
    if node.output.dtype != node.input(0).dtype:
        # From 16 bits to 8, LiteRT takes all three to be fractions.
        return result(node, halved(SHORT.times(a, b), 8))
    return result(node, _product_factor(node).times(centred(node, 0, a) * centred(node, 1, b)))


@rule("PRELU", suits=lambda node: one_type()(node) and is_quantized(node.input(1)))
def _prelu(node: Node, x: Value, slope: Value) -> Value:
    x = centred(node, 0, x)
    above = Factor.of(step(node.input(0)) / step(node.output)).times(x)
    return result(node, where(x < 0, _product_factor(node).times(x * centred(node, 1, slope)), above))


@rule("DIV", suits=_TWO)
def _div(node: Node, a: Value, b: Value) -> Value:
    a, b = centred(node, 0, a), centred(node, 1, b)
    b = checked(b, equal(b, 0), "DIV: integer division by zero")
    a = where(b < 0, -a, a)
    inverse, place = reciprocal(maximum(maximum(b, -b), 1))
    room = leading_zeros(where(a < 0, -1 - a, a)) - 1
    factor = Factor.of(step(node.input(0)) / (step(node.input(1)) * step(node.output)))
    exponent = factor.exponent - place - room
    steps = Factor(factor.mantissa, maximum(exponent, -31)).times(high_product(a << room, inverse))
    return result(node, where(exponent < -31, 0, steps))


def _compares(node: Node) -> bool:
    return node.input(0).dtype == node.input(1).dtype and all(map(is_quantized, node.inputs))


@rule("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", suits=_compares)
def _compare(node: Node, *stored: Value) -> Value:
    """Real values are compared in steps of 1 / 256. But LiteRT orders 16-bit values as they are stored."""
    (a, b), for_equality = stored, node.op in ("EQUAL", "NOT_EQUAL")
    if for_equality or node.input(0).dtype != np.int16:
        a, b = (Factor.of(step(node.input(i))).times(centred(node, i, x) << 8) for i, x in enumerate(stored))
    holds = equal(a, b) if for_equality else a < b if node.op in ("LESS", "GREATER_EQUAL") else a > b
    return where(holds, 0, 1) if node.op.endswith("_EQUAL") else where(holds, 1, 0)
