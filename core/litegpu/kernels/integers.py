"""Exact integer arithmetic in 32 bits: narrower types wrap, and an int64 that does not fit is an error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..codegen.functions import define_function
from ..graph import Tensor
from .toolkit.context import Lowering
from .toolkit.expression import CHECK_INPUTS, Failure, emit_expression
from .toolkit.registry import NUMBERS

TOO_WIDE = "an int64 result does not fit the 32 bits that the GPU holds it in"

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
    # The result's low 32 bits.
    text: str
    # The result as a float, if it can outgrow 32 bits. One that has is off by a multiple of 2 ** 32.
    estimate: str = ""
    # A condition on the second operand, and what is wrong with it then.
    invalid: tuple[str, str] | None = None


# Clang warns of `if ((name == 0))`.
_BY_ZERO = ("0 == {1}", "integer division by zero")
_QUOTIENT = "float({0}) / float({1})"
_DIFFERENCE = "(uint({0}) - uint({1}))"

_RULES = {
    "ABS": _Rule("int(int_size({0}))", "abs(float({0}))"),
    "ADD": _Rule("int(uint({0}) + uint({1}))", "float({0}) + float({1})"),
    "BITWISE_XOR": _Rule("{0} ^ {1}"),
    "DIV": _Rule("int_quotient({0}, {1})", _QUOTIENT, _BY_ZERO),
    "FLOOR_DIV": _Rule("int_floor_div({0}, {1})", _QUOTIENT, _BY_ZERO),
    "FLOOR_MOD": _Rule("int_floor_mod({0}, {1})", invalid=_BY_ZERO),
    "MAXIMUM": _Rule("max({0}, {1})"),
    "MINIMUM": _Rule("min({0}, {1})"),
    "MUL": _Rule("int(uint({0}) * uint({1}))", "float({0}) * float({1})"),
    "NEG": _Rule("int(0u - uint({0}))", "-float({0})"),
    "POW": _Rule(
        "int_power({0}, {1})",
        "real_power(float({0}), float({1}))",
        ("{1} < 0", "an integer cannot be raised to a negative power"),
    ),
    "RELU": _Rule("max({0}, 0)"),
    "RELU6": _Rule("clamp({0}, 0, 6)"),
    "RELU_0_TO_1": _Rule("clamp({0}, 0, 1)"),
    "RELU_N1_TO_1": _Rule("clamp({0}, -1, 1)"),
    "SIGN": _Rule("clamp({0}, -1, 1)"),
    "SQUARE": _Rule("int(uint({0}) * uint({0}))", "float({0}) * float({0})"),
    "SQUARED_DIFFERENCE": _Rule(
        f"int({_DIFFERENCE} * {_DIFFERENCE})", "(float({0}) - float({1})) * (float({0}) - float({1}))"
    ),
    "STABLEHLO_CLAMP": _Rule("min(max({1}, {0}), {2})"),
    "STABLEHLO_REMAINDER": _Rule("int_remainder({0}, {1})", invalid=_BY_ZERO),
    "STABLEHLO_SHIFT_LEFT": _Rule(
        "uint({1}) < 32u ? int(uint({0}) << uint({1} & 31)) : 0",
        "uint({1}) < 64u ? float({0}) * intBitsToFloat((({1} & 63) + 127) << 23) : 0.0f",
    ),
    "STABLEHLO_AND": _Rule("{0} & {1}"),
    "SUB": _Rule(f"int({_DIFFERENCE})", "float({0}) - float({1})"),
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
        exact, estimate = (" + ".join(f"{kind}({{{i}}})" for i in range(count)) for kind in ("uint", "float"))
        return _Rule(f"int({exact})", estimate)
    if op == "RIGHT_SHIFT" and dtype == np.uint32:
        return _Rule("int(uint({0}) >> min(uint({1}), 31u))")
    if op == "RIGHT_SHIFT":
        return _Rule(f"{{0}} >> clamp({{1}}, 0, {min(8 * dtype.itemsize, 32) - 1})")
    return _RULES[op]


def emit_integer(ctx: Lowering, op: str, inputs: Sequence[Tensor], output: Tensor) -> None:
    rule = _rule(op, len(inputs), output.dtype)
    problems = []
    if rule.invalid and (inputs[1].data is None or inputs[1].data.min() <= 0):
        problems.append(rule.invalid)
    if rule.estimate and output.dtype == np.int64:
        problems.append((f"abs(({rule.estimate}) - float({rule.text})) > 1e9f", TOO_WIDE))
    failure = None
    if problems:
        conditions, messages = zip(*problems, strict=True)
        failure = Failure(" || ".join(conditions), f"{op}: {', or '.join(messages)}; {CHECK_INPUTS}")
    emit_expression(ctx, wrapped(rule.text, output.dtype), inputs, output, failure=failure, name=op.lower())
