"""Elementwise operators. Each is one expression, so that it can run inside the kernel before it."""

from __future__ import annotations

from functools import reduce

from ..descriptors import LONG
from ..graph import Node
from ..ops.elementwise import condition_shape
from .complex_numbers import emit_complex_product
from .integers import INTEGER_OPS, emit_integer, integer_types
from .toolkit.context import Lowering, compute_type
from .toolkit.expression import emit_expression, float_literal, hidden, read_as
from .toolkit.registry import FLOAT, MOVABLE, NUMBERS, kernel

# The functions are in toolkit/float_math.py.
FLOAT_EXPRESSIONS = {
    "ABS": "abs({0})",
    "ADD": "{0} + {1}",
    "ATAN2": "angle_of({0}, {1})",
    "CEIL": "ceil({0})",
    "COS": "cosine({0})",
    "DIV": "quotient_of({0}, {1})",
    "ELU": "exponential_linear({0})",
    "EXP": "exp({0})",
    "FLOOR": "floor({0})",
    "FLOOR_DIV": "float_floor_div({0}, {1})",
    "FLOOR_MOD": "float_floor_mod({0}, {1})",
    "HARD_SWISH": "{0} * (clamp({0} + 3.0f, 0.0f, 6.0f) * 0.16666667f)",
    "LOG": "logarithm({0})",
    "LOGISTIC": "logistic({0})",
    "MAXIMUM": "larger({0}, {1})",
    "MINIMUM": "smaller({0}, {1})",
    "MUL": "{0} * {1}",
    "NEG": "-{0}",
    "POW": "real_power({0}, {1})",
    "PRELU": "{0} >= 0.0f ? {0} : {0} * {1}",
    "RELU": "rectified({0})",
    "RELU6": "bounded({0}, 0.0f, 6.0f)",
    "RELU_0_TO_1": "bounded({0}, 0.0f, 1.0f)",
    "RELU_N1_TO_1": "bounded({0}, -1.0f, 1.0f)",
    "ROUND": "roundEven({0})",
    "RSQRT": "inversesqrt({0})",
    "SIGN": "keep_nan({0}, {0} > 0.0f ? 1.0f : {0} < 0.0f ? -1.0f : 0.0f)",
    "SIN": "sine({0})",
    "SQRT": "sqrt({0})",
    "SQUARE": "{0} * {0}",
    "SQUARED_DIFFERENCE": "({0} - {1}) * ({0} - {1})",
    "STABLEHLO_CBRT": "cube_root({0})",
    "STABLEHLO_CLAMP": "smaller({2}, larger({0}, {1}))",
    "STABLEHLO_REMAINDER": "float_remainder({0}, {1})",
    "SUB": "{0} - {1}",
    "TANH": "hyperbolic_tangent({0})",
}

_CONSTANT_POWERS = {
    -2.0: "1.0f / ({0} * {0})",
    -1.0: "1.0f / {0}",
    -0.5: "inversesqrt(root_base({0}))",
    0.5: "sqrt(root_base({0}))",
    1.0: "{0}",
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
    4.0: "({0} * {0}) * ({0} * {0})",
}

# The operator for floats and ints, and the test of LONGs.
_COMPARISONS = {
    "EQUAL": ("==", "long_equal({0}, {1})"),
    "GREATER": (">", "long_less({1}, {0})"),
    "GREATER_EQUAL": (">=", "!long_less({0}, {1})"),
    "LESS": ("<", "long_less({0}, {1})"),
    "LESS_EQUAL": ("<=", "!long_less({1}, {0})"),
    "NOT_EQUAL": ("!=", "!long_equal({0}, {1})"),
}

_LOGICAL = {"LOGICAL_AND": "min({0}, {1})", "LOGICAL_NOT": "1.0f - {0}", "LOGICAL_OR": "max({0}, {1})"}
_FURTHER_TYPES = {"MUL": ["complex64"], "STABLEHLO_AND": ["bool"]}

# With the result, they fit the fewest bindings that a device may have.
_MOST_TERMS = 6


def _float_expression(node: Node) -> str:
    exponent = node.input(1).data if node.op == "POW" else None
    if exponent is not None and exponent.size == 1:
        return _CONSTANT_POWERS.get(exponent.item(), FLOAT_EXPRESSIONS["POW"])
    return FLOAT_EXPRESSIONS[node.op]


def arithmetic(ctx: Lowering, node: Node) -> None:
    if node.output.dtype.kind == "f":
        emit_expression(ctx, _float_expression(node), node.present_inputs, node.output, name=node.op.lower())
    elif node.output.dtype.kind == "c":
        emit_complex_product(ctx, node.input(0), node.input(1), node.output)
    else:
        emit_integer(ctx, node.op, node.present_inputs, node.output)


for _op in sorted({*FLOAT_EXPRESSIONS, *INTEGER_OPS}):
    _types = integer_types(_op).union(FLOAT if _op in FLOAT_EXPRESSIONS else (), _FURTHER_TYPES.get(_op, ()))
    kernel(_op, types=_types)(arithmetic)


@kernel("ADD_N", types=FLOAT | integer_types("ADD"))
def add_n(ctx: Lowering, node: Node) -> None:
    terms, output = node.present_inputs, node.output
    while terms:
        now, terms = terms[:_MOST_TERMS], terms[_MOST_TERMS:]
        total = ctx.scratch(output.shape, output.dtype) if terms else output
        if output.dtype.kind == "f":
            text = reduce(lambda so_far, i: f"{hidden(so_far)} + {{{i}}}", range(1, len(now)), "{0}")
            emit_expression(ctx, text, now, total, name="add_n")
        else:
            emit_integer(ctx, "ADD_N", now, total)
        terms = terms and [total, *terms]


@kernel("LEAKY_RELU")
def leaky_relu(ctx: Lowering, node: Node) -> None:
    text = "{0} > 0.0f ? {0} : {0} * " + float_literal(float(node.attrs["alpha"]))
    emit_expression(ctx, text, [node.input(0)], node.output, name="leaky_relu")


@kernel("GELU")
def gelu(ctx: Lowering, node: Node) -> None:
    text = "gelu_tanh({0})" if node.attrs.get("approximate") else "gelu_exact({0})"
    emit_expression(ctx, text, [node.input(0)], node.output, name="gelu")


@kernel(*_COMPARISONS, types=NUMBERS)
def compare(ctx: Lowering, node: Node) -> None:
    result_type, test = compute_type(node.input(0).dtype), f"{{0}} {_COMPARISONS[node.op][0]} {{1}}"
    if result_type == "float":
        unordered = "either_nan({0}, {1}) || " if node.op == "NOT_EQUAL" else "!either_nan({0}, {1}) && "
        text = f"{unordered}{test} ? 1.0f : 0.0f"
    else:
        text = f"long_of({_COMPARISONS[node.op][1]} ? 1 : 0)" if result_type == LONG else f"{test} ? 1 : 0"
    emit_expression(ctx, text, node.present_inputs, node.output, result_type=result_type, name=node.op.lower())


@kernel(*_LOGICAL, types=frozenset({"bool"}))
def logical(ctx: Lowering, node: Node) -> None:
    operands = [read_as(ctx, tensor, node.output.shape, "float") for tensor in node.present_inputs]
    emit_expression(ctx, _LOGICAL[node.op], operands, node.output, result_type="float", name=node.op.lower())


@kernel("SELECT", "SELECT_V2", types=MOVABLE)
def select(ctx: Lowering, node: Node) -> None:
    condition, choices = ctx.alias(node.input(0), condition_shape(node)), node.present_inputs[1:]
    value_type = compute_type(node.output.dtype)
    test = {"float": "{0} != 0.0f", "int": "{0} != 0", LONG: "{0}.x != 0"}[value_type]
    flags = read_as(ctx, condition, node.output.shape, value_type)
    emit_expression(ctx, test + " ? {1} : {2}", [flags, *choices], node.output, name="select")
