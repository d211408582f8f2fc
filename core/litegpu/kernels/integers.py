"""Exact integer arithmetic. Each type wraps at its own width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..codegen.functions import define_function
from ..graph import Tensor
from .toolkit.context import Lowering
from .toolkit.expression import CHECK_INPUTS, Failure, emit_expression
from .toolkit.registry import NUMBERS

# All in unsigned numbers: C leaves signed overflow undefined, and GLSL the division of negative ones.
define_function("uint int_size(int a) { return uint(max(a, int(0u - uint(a)))); }")
define_function("int int_signed(uint size, bool negative) { return int(negative ? 0u - size : size); }")
define_function("""
    int int_quotient(int a, int b) {
      return int_signed(int_size(a) / max(int_size(b), 1u), (a < 0) != (b < 0));
    }""")
define_function("int int_remainder(int a, int b) { return int_signed(int_size(a) % max(int_size(b), 1u), a < 0); }")
define_function("""
    int int_floor_div(int a, int b) {
      return int_quotient(a, b) - (int_remainder(a, b) != 0 && (a < 0) != (b < 0) ? 1 : 0);
    }""")
define_function("""
    int int_floor_mod(int a, int b) {
      int rest = int_remainder(a, b);
      return rest != 0 && (a < 0) != (b < 0) ? rest + b : rest;
    }""")
define_function("""
    int int_power(int base, int exponent) {
      uint result = 1u;
      uint factor = uint(base);
      for (int rest = exponent; rest > 0; rest >>= 1) {
        if ((rest & 1) != 0) result *= factor;
        factor *= factor;
      }
      return int(result);
    }""")

_WRAP = {
    "int8": "pick_int8({}, 0)",
    "uint8": "(({}) & 255)",
    "int16": "((((({}) & 65535) ^ 32768)) - 32768)",
    "uint16": "(({}) & 65535)",
}


@dataclass(frozen=True)
class _Rule:
    # The result's low 32 bits, and the result of LONG operands.
    text: str
    long: str
    # A test of the second operand as an int, and what is wrong with it then.
    invalid: tuple[str, str] | None = None


# Clang warns of `if ((name == 0))`.
_BY_ZERO = ("0 == {0}", "integer division by zero")
_DIFFERENCE = "(uint({0}) - uint({1}))"


def _bounded(low: int, high: int) -> _Rule:
    return _Rule(f"clamp({{0}}, {low}, {high})", f"long_of(clamp(long_to_int({{0}}), {low}, {high}))")


_RULES = {
    "ABS": _Rule("int(int_size({0}))", "long_size({0})"),
    "ADD": _Rule("int(uint({0}) + uint({1}))", "long_add({0}, {1})"),
    "BITWISE_XOR": _Rule("{0} ^ {1}", "{0} ^ {1}"),
    "DIV": _Rule("int_quotient({0}, {1})", "long_divide({0}, {1}, false)", _BY_ZERO),
    "FLOOR_DIV": _Rule("int_floor_div({0}, {1})", "long_divide({0}, {1}, true)", _BY_ZERO),
    "FLOOR_MOD": _Rule("int_floor_mod({0}, {1})", "long_remainder(long_divide({0}, {1}, true))", _BY_ZERO),
    "MAXIMUM": _Rule("max({0}, {1})", "long_max({0}, {1})"),
    "MINIMUM": _Rule("min({0}, {1})", "long_min({0}, {1})"),
    "MUL": _Rule("int(uint({0}) * uint({1}))", "long_multiply({0}, {1})"),
    "NEG": _Rule("int(0u - uint({0}))", "long_signed({0}, true)"),
    "POW": _Rule(
        "int_power({0}, {1})", "long_power({0}, {1})", ("{0} < 0", "an integer cannot be raised to a negative power")
    ),
    "RELU": _Rule("max({0}, 0)", "long_max({0}, ivec4(0))"),
    "RELU6": _bounded(0, 6),
    "RELU_0_TO_1": _bounded(0, 1),
    "RELU_N1_TO_1": _bounded(-1, 1),
    "SIGN": _bounded(-1, 1),
    "SQUARE": _Rule("int(uint({0}) * uint({0}))", "long_square({0})"),
    "SQUARED_DIFFERENCE": _Rule(f"int({_DIFFERENCE} * {_DIFFERENCE})", "long_square(long_subtract({0}, {1}))"),
    "STABLEHLO_CLAMP": _Rule("min(max({1}, {0}), {2})", "long_min(long_max({1}, {0}), {2})"),
    "STABLEHLO_REMAINDER": _Rule("int_remainder({0}, {1})", "long_remainder(long_divide({0}, {1}, false))", _BY_ZERO),
    "STABLEHLO_SHIFT_LEFT": _Rule(
        "uint({1}) < 32u ? int(uint({0}) << uint({1} & 31)) : 0", "long_shift_left({0}, long_to_int({1}))"
    ),
    "STABLEHLO_AND": _Rule("{0} & {1}", "{0} & {1}"),
    "SUB": _Rule(f"int({_DIFFERENCE})", "long_subtract({0}, {1})"),
}

INTEGER_OPS = frozenset({*_RULES, "RIGHT_SHIFT"})
# A uint32 is kept as its bits, and these do not care what the top one means.
_BITWISE = {"ADD", "BITWISE_XOR", "MUL", "RIGHT_SHIFT", "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT", "SUB"}


def integer_types(op: str) -> frozenset[str]:
    if op not in INTEGER_OPS:
        return frozenset()
    return NUMBERS - {"float32", "bool"} | ({"uint32"} if op in _BITWISE else set())


def wrapped(text: str, dtype: np.dtype) -> str:
    """The int expression `text`, cut to the bits of `dtype`."""
    return _WRAP.get(dtype.name, "{}").format(text)


def _rule(op: str, count: int, dtype: np.dtype) -> _Rule:
    if op == "ADD_N":
        terms = [f"{{{i}}}" for i in range(count)]
        return _Rule(f"int(uint({') + uint('.join(terms)}))", reduce("long_add({}, {})".format, terms))
    if op == "RIGHT_SHIFT":
        signed = f"{{0}} >> clamp({{1}}, 0, {min(8 * dtype.itemsize, 32) - 1})"
        text = "int(uint({0}) >> min(uint({1}), 31u))" if dtype == np.uint32 else signed
        return _Rule(text, "long_shift_right({0}, clamp(long_to_int({1}), 0, 63))")
    return _RULES[op]


def emit_integer(ctx: Lowering, op: str, inputs: Sequence[Tensor], output: Tensor) -> None:
    rule, is_long, failure = _rule(op, len(inputs), output.dtype), output.dtype == np.int64, None
    if rule.invalid and ((second := inputs[1].value) is None or second.varies or second.array().min() <= 0):
        test, problem = rule.invalid
        failure = Failure(test.format("long_to_int({1})" if is_long else "{1}"), f"{op}: {problem}; {CHECK_INPUTS}")
    text = rule.long if is_long else wrapped(rule.text, output.dtype)
    emit_expression(ctx, text, inputs, output, failure=failure, name=op.lower())
