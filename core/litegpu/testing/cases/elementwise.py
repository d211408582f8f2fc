"""Unary, binary, comparison, logical and bitwise operators."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import booleans, floats, integers

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def _unary(name: str, b: GraphBuilder) -> Tensor:
    x = 3 * b.random(2, 5, 7)
    return b.op(name, b.input(np.abs(x) + 0.01 if name in ("LOG", "SQRT", "RSQRT") else x))


for _name in (
    *("ABS", "COS", "ELU", "EXP", "HARD_SWISH", "LOG", "LOGISTIC", "NEG", "RELU", "RELU6"),
    *("RELU_0_TO_1", "RELU_N1_TO_1", "RSQRT", "SIN", "SQRT", "SQUARE", "TANH"),
):
    case(_name.lower())(partial(_unary, _name))


@case("rounding_at_halves")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(np.arange(-14, 15) / 4)
    return [b.op(name, x) for name in ("ROUND", "FLOOR", "CEIL", "SIGN")]


@case("gelu")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(2 * b.random(3, 4, 8))
    exact, rough = b.op("GELU", x), b.op("GELU", x, approximate=True)
    # Only in this range do the two forms differ by enough to tell them apart.
    tail = b.input(np.linspace(-3, -2, 9))
    return [exact, rough, b.op("GELU", tail), b.op("GELU", tail, approximate=True)]


@case("leaky_relu")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5)
    return [b.op("LEAKY_RELU", x, alpha=alpha) for alpha in (0.1, 2.5)]


@case("prelu")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5, 8)
    return [b.op("PRELU", x, alpha) for alpha in (b.random(1, 1, 8), b.random(3, 5, 8), floats(b, 5, 1))]


@case("saturating_functions_of_huge_values")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input([-6e4, -1e3, -100, -89, -45, -12, -1, 0, 1, 12, 45, 89, 100, 1e3, 6e4])
    outputs = [b.op(name, x) for name in ("TANH", "LOGISTIC", "ELU", "HARD_SWISH", "GELU")]
    return [*outputs, b.op("GELU", x, approximate=True), b.op("EXP", b.op("MINIMUM", x, 1.0))]


@case("functions_of_tiny_values")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(13) * 3e-4)
    return [b.op(name, x) for name in ("TANH", "ELU")]


def _binary(name: str, b: GraphBuilder) -> list[Tensor]:
    # Quarters, none of them 0: exact in half precision, where a rounded operand could move a floor.
    x = b.input((b.rng.integers(-20, 20, (2, 3, 1, 5)) * 2 + 1) / 4)
    y = b.input((b.rng.integers(-5, 5, (3, 7, 1)) * 2 + 1) / 4)
    return [b.op(name, x, y), b.op(name, -2.0, x)]


for _name in (
    *("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD"),
    *("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"),
):
    case(f"{_name.lower()}_broadcast")(partial(_binary, _name))


@case("broadcast_patterns")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 3, 5, 8)
    others = (floats(b, 8), floats(b, 2, 1, 1, 8), floats(b, 2, 3, 5, 1), floats(b), b.random(3, 1, 1))
    return [b.op("SUB", x, other) for other in others]


@case("broadcast_rank_6")
def _(b: GraphBuilder) -> Tensor:
    return b.op("MUL", floats(b, 2, 1, 3, 1, 2, 5), floats(b, 1, 3, 1, 2, 2, 1))


@case("scalar_arithmetic")
def _(b: GraphBuilder) -> Tensor:
    return b.op("TANH", b.op("SUB", floats(b), floats(b)))


@case("empty_arithmetic")
def _(b: GraphBuilder) -> list[Tensor]:
    row = floats(b, 3)
    return [b.op("ABS", b.op("ADD", floats(b, 2, 0, 3), row)), b.op("NEG", row)]


@case("arithmetic_with_activations")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = b.input(4 * b.random(3, 12)), floats(b, 3, 12)
    pairs = (("ADD", "RELU"), ("MUL", "RELU6"), ("SUB", "RELU_N1_TO_1"), ("DIV", "RELU6"))
    return [b.op(name, x, y, fused_activation_function=activation) for name, activation in pairs]


@case("add_n")
def _(b: GraphBuilder) -> list[Tensor]:
    x, n = floats(b, 3, 7), integers(b, 5)
    many = [floats(b, 3, 7) for _ in range(9)]
    return [b.op("ADD_N", x, b.random(3, 7), x, *many), b.op("ADD_N", n, integers(b, 5))]


@case("atan2")
def _(b: GraphBuilder) -> Tensor:
    y, x = np.meshgrid([-2, -0.5, 0, 0.25, 3], [-3, -1, 0, 0.5, 2])
    return b.op("ATAN2", b.input(y), b.input(x))


@case("pow")
def _(b: GraphBuilder) -> list[Tensor]:
    positive = b.input(np.abs(b.random(3, 7)) + 0.5)
    return [b.op("POW", positive, floats(b, 7)), b.op("POW", 2.0, positive)]


@case("pow_of_negative_and_zero_bases")
def _(b: GraphBuilder) -> list[Tensor]:
    x, negative = b.input([[-3.0], [-1.5], [-1], [0], [0.5], [2]]), b.input([[-2.0], [-0.5]])
    whole = b.input([0.0, 1, 2, 3, 4])
    return [b.op("POW", x, whole), b.op("POW", x, 3.0), b.op("POW", negative, [-1.0, -2])]


@case("int32_arithmetic")
def _(b: GraphBuilder) -> list[Tensor]:
    # Past 2**24, where float32 would round.
    big, small = integers(b, 3, 7, low=-(2**27), high=2**27), integers(b, 7, low=-9, high=9)
    outputs = [b.op(name, big, small) for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")]
    return [*outputs, *(b.op(name, big) for name in ("ABS", "NEG", "SIGN"))]


@case("int32_powers")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input([[-7], [-1], [0], [1], [3], [9]])
    return [b.op("POW", x, b.input([0, 1, 2, 5, 9])), b.op("SQUARED_DIFFERENCE", x, 9001)]


@case("int32_division_signs")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = b.input([[-(2**30) - 1], [-7], [-6], [0], [6], [7], [2**30 + 1]]), b.input([-3, -2, -1, 1, 2, 3])
    return [b.op(name, x, y) for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD")]


@case("int32_with_activations")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = integers(b, 3, 7, low=-5, high=6), integers(b, 3, 7, low=-5, high=6)
    pairs = (("ADD", "RELU"), ("MUL", "RELU6"), ("SUB", "RELU_N1_TO_1"))
    return [b.op(name, x, y, fused_activation_function=activation) for name, activation in pairs]


@case("int64_arithmetic")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = integers(b, 3, 5, dtype=np.int64), np.array([-7, -2, 1, 3, 11], np.int64)
    return [b.op(name, x, y) for name in ("ADD", "MUL", "FLOOR_MOD")]


@case("bitwise")
def _(b: GraphBuilder) -> list[Tensor]:
    x = integers(b, 5, 1, low=-(2**31), high=2**31)
    return [b.op("BITWISE_XOR", x, integers(b, 7)), b.op("RIGHT_SHIFT", x, b.input([-1, 0, 1, 13, 31, 40]))]


@case("compare_floats")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = b.input(b.random(3, 1, 7).round()), b.input(b.random(5, 1).round())
    return [b.op(name, x, y, dtype=bool) for name in _COMPARISONS]


@case("compare_integers")
def _(b: GraphBuilder) -> list[Tensor]:
    x, wide = integers(b, 3, 7, low=2**30, high=2**30 + 3), integers(b, 9, low=-2, high=2, dtype=np.int64)
    return [
        b.op("EQUAL", x, 2**30 + 1, dtype=bool),
        b.op("GREATER", x, 2**30 + 1, dtype=bool),
        b.op("LESS", wide, np.int64(0), dtype=bool),
        b.op("NOT_EQUAL", booleans(b, 9), booleans(b, 9), dtype=bool),
    ]


@case("logical")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = booleans(b, 3, 1, 7), booleans(b, 5, 7)
    return [b.op("LOGICAL_AND", x, y), b.op("LOGICAL_OR", x, y), b.op("LOGICAL_NOT", x)]


@case("select")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = floats(b, 5, 5), floats(b, 5, 5)
    rows = b.input([True, False, False, True, True])
    return [b.op("SELECT", condition, x, y) for condition in (booleans(b, 5, 5), rows, booleans(b))]


@case("select_v2")
def _(b: GraphBuilder) -> list[Tensor]:
    condition = b.input([True, False, False, True, True])
    return [
        b.op("SELECT_V2", condition, floats(b, 2, 5, 1), -1.5),
        b.op("SELECT_V2", condition, integers(b, 5, 5, high=2**30), integers(b, 5)),
    ]


@case("select_hides_nan")
def _(b: GraphBuilder) -> Tensor:
    x = floats(b, 3, 7)
    return b.op("SELECT_V2", b.op("GREATER", x, 0.0, dtype=bool), b.op("SQRT", x), x)


@case("cast")
def _(b: GraphBuilder) -> list[Tensor]:
    x, n, flag = b.input(np.arange(-11, 12) / 4), integers(b, 9, low=-3, high=3), booleans(b, 9)
    casts = [(x, np.int32), (x, bool), (n, np.float32), (n, bool), (n, np.int64)]
    casts += [(flag, np.float32), (flag, np.int32), (integers(b, 9, dtype=np.int64), np.int32)]
    return [b.op("CAST", source, dtype=target) for source, target in casts]


@case("cast_saturates")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input([-np.inf, -40000, -200.5, -0.5, 127.5, 300.75, 40000, np.inf])
    return [b.op("CAST", x, dtype=target) for target in (np.uint8, np.int8, np.int16, np.int32)]


@case("shift_left")
def _(b: GraphBuilder) -> Tensor:
    return b.op("STABLEHLO_SHIFT_LEFT", integers(b, 3, 7), integers(b, 3, 7, low=0, high=32))


@case("cast_narrow_integers")
def _(b: GraphBuilder) -> list[Tensor]:
    n, pixels = integers(b, 11, low=-70000, high=70000), integers(b, 11, low=0, high=256, dtype=np.uint8)
    wrapped = [b.op("CAST", n, dtype=target) for target in (np.uint8, np.int8, np.int16)]
    return [*wrapped, b.op("CAST", pixels, dtype=np.float32)]


@case("complex_product_and_casts")
def _(b: GraphBuilder) -> list[Tensor]:
    z = b.input((b.random(3, 1) + 1j * b.random(3, 1)).astype(np.complex64))
    product = b.op("MUL", b.op("MUL", z, b.op("CAST", floats(b, 5), dtype=np.complex64)), z)
    return [product, b.op("CAST", product, dtype=np.float32)]
