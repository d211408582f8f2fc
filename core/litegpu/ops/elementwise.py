"""Operators that compute each element from the same element of their broadcast inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Node, Shape
from .operands import ANY, ARITHMETIC, BOOL, FLOAT, INTEGER, NUMBER, STRING, as_bytes, broadcast, common_type, returns
from .registry import Infer, op, require

_DIVIDING = ("DIV", "FLOOR_DIV", "FLOOR_MOD", "STABLEHLO_REMAINDER")


def _broadcasting(kinds: str, result: Any = None) -> Infer:
    """Inputs of one type; the output has it too, unless `result` says otherwise."""

    def infer(node: Node) -> list[Shape]:
        dtype = common_type(kinds, *node.inputs)
        returns(node, dtype if result is None else result)
        return [broadcast(*(tensor.shape for tensor in node.present_inputs))]

    return infer


def _register(name: str, function: Callable[..., Any], infer: Infer, inputs: Any, **traits: bool) -> None:
    @op(name, infer=infer, inputs=inputs, **traits)
    def run(node: Node, *arrays: np.ndarray) -> Any:
        if name in _DIVIDING and arrays[1].dtype.kind in INTEGER and not arrays[1].all():
            raise InputError(f"{name}: integer division by zero; check the model's inputs")
        return function(*arrays)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        # LiteRT's own kernel stops at the largest float, as for x / 0.
        quotient, largest = a / b, np.finfo(a.dtype).max
        return np.where(np.isfinite(a), np.clip(quotient, -largest, largest), quotient)
    # Towards zero, as in C.
    return (a - np.fmod(a, b)) // b


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.floor(a.astype(np.float64) / b) if a.dtype.kind == "f" else a // b


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if exponent.dtype.kind in INTEGER and (exponent < 0).any():
        raise InputError("POW: an integer cannot be raised to a negative power; check the model's inputs")
    if base.dtype.kind == "f":
        # NumPy takes a root for one half, but as a power, minus infinity gives infinity.
        base = np.where((exponent == 0.5) & np.isinf(base), abs(base), base)
    return np.power(base, exponent)


def _right_shift(value: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return value >> np.clip(shift, 0, 8 * value.itemsize - 1).astype(value.dtype)


def _left_shift(value: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return np.where((shift >= 0) & (shift < 8 * value.itemsize), value << shift, 0)


_UNARY: dict[str, tuple[str, Callable[..., Any]]] = {
    "ABS": (NUMBER, np.abs),
    "CEIL": (FLOAT, np.ceil),
    "COS": (FLOAT, np.cos),
    "ELU": (FLOAT, lambda x: np.where(x < 0, np.expm1(x), x)),
    "EXP": (FLOAT, np.exp),
    "FLOOR": (FLOAT, np.floor),
    "HARD_SWISH": (FLOAT, lambda x: x * (np.clip(x + 3, 0, 6) / 6)),
    "LOG": (FLOAT, np.log),
    "LOGICAL_NOT": (BOOL, np.logical_not),
    "LOGISTIC": (FLOAT, lambda x: 1 / (1 + np.exp(-x))),
    "NEG": (NUMBER, np.negative),
    # Integers too: these also stand for the activations fused into integer arithmetic.
    "RELU": (NUMBER, lambda x: np.maximum(x, 0)),
    "RELU6": (NUMBER, lambda x: np.clip(x, 0, 6)),
    "RELU_0_TO_1": (NUMBER, lambda x: np.clip(x, 0, 1)),
    "RELU_N1_TO_1": (NUMBER, lambda x: np.clip(x, -1, 1)),
    "ROUND": (FLOAT, np.rint),
    "RSQRT": (FLOAT, lambda x: 1 / np.sqrt(x)),
    "SIGN": (NUMBER, np.sign),
    "SIN": (FLOAT, np.sin),
    "SQRT": (FLOAT, np.sqrt),
    "SQUARE": (NUMBER, np.square),
    "STABLEHLO_CBRT": (FLOAT, np.cbrt),
    "TANH": (FLOAT, np.tanh),
}

_BINARY: dict[str, tuple[str, Callable[..., Any]]] = {
    "ADD": (NUMBER, np.add),
    "ATAN2": (FLOAT, np.arctan2),
    "BITWISE_XOR": (INTEGER, np.bitwise_xor),
    "DIV": (NUMBER, _divide),
    "FLOOR_DIV": (NUMBER, _floor_divide),
    "FLOOR_MOD": (NUMBER, np.mod),
    "LOGICAL_AND": (BOOL, np.logical_and),
    "LOGICAL_OR": (BOOL, np.logical_or),
    "MUL": (NUMBER + "c", np.multiply),
    "POW": (NUMBER, _power),
    "PRELU": (FLOAT, lambda x, alpha: np.where(x >= 0, x, x * alpha)),
    "RIGHT_SHIFT": (INTEGER, _right_shift),
    "SQUARED_DIFFERENCE": (NUMBER, lambda a, b: np.square(a - b)),
    "STABLEHLO_REMAINDER": (NUMBER, np.fmod),
    "STABLEHLO_SHIFT_LEFT": (INTEGER, _left_shift),
    "SUB": (NUMBER, np.subtract),
}

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQUAL": lambda a, b: as_bytes(a) == as_bytes(b),
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "NOT_EQUAL": lambda a, b: as_bytes(a) != as_bytes(b),
}

for _name, (_kinds, _function) in _UNARY.items():
    _register(_name, _function, _broadcasting(_kinds), 1)
for _name, (_kinds, _function) in _BINARY.items():
    _register(_name, _function, _broadcasting(_kinds), 2)
for _name, _function in _COMPARISONS.items():
    _kinds = NUMBER + BOOL + (STRING if _name in ("EQUAL", "NOT_EQUAL") else "")
    _register(_name, _function, _broadcasting(_kinds, result=BOOL), 2)
_register("ADD_N", lambda *terms: functools.reduce(np.add, terms), _broadcasting(NUMBER), (1, None))
_register("STABLEHLO_CLAMP", lambda low, x, high: np.minimum(np.maximum(x, low), high), _broadcasting(NUMBER), 3)
# As in LiteRT, where either is NaN the result is the second.
_register("MAXIMUM", lambda a, b: np.where(a > b, a, b), _broadcasting(NUMBER), 2, moves_data=True)
_register("MINIMUM", lambda a, b: np.where(a < b, a, b), _broadcasting(NUMBER), 2, moves_data=True)


def activated(name: str, x: np.ndarray) -> np.ndarray:
    """`name` is a unary operator, or NONE."""
    return x if name == "NONE" else _UNARY[name][1](x)


@op("LEAKY_RELU", infer=_broadcasting(FLOAT), inputs=1)
def _leaky_relu(node: Node, x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, x * np.float32(node.attrs["alpha"]))


@op("GELU", infer=_broadcasting(FLOAT), inputs=1)
def _gelu(node: Node, x: np.ndarray) -> np.ndarray:
    if node.attrs.get("approximate"):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    # NumPy has no error function.
    erfc = np.vectorize(math.erfc, otypes=[np.float32])
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


def _infer_cast(node: Node) -> list[Shape]:
    common_type(ARITHMETIC, node.input(0))
    returns(node, ARITHMETIC)
    return [node.input(0).shape]


def _saturate(x: np.ndarray, target: np.dtype) -> np.ndarray:
    """Floats to integers, towards zero. As in LiteRT, NaN becomes the largest."""
    limits, wide = np.iinfo(target), x.astype(np.float64)
    inside = np.maximum(wide, limits.min).astype(target)
    return np.where(wide < float(limits.max), inside, target.type(limits.max))


@op("CAST", infer=_infer_cast, inputs=1)
def _cast(node: Node, x: np.ndarray) -> np.ndarray:
    target = node.output.dtype
    if x.dtype.kind == "c" and target.kind != "c":
        x = x.real
    return _saturate(x, target) if x.dtype.kind == "f" and target.kind in INTEGER else x.astype(target)


def condition_shape(node: Node) -> Shape:
    """The shape in which the condition of a SELECT or SELECT_V2 broadcasts: SELECT's vector picks rows."""
    condition, values = node.input(0), node.input(1)
    if node.op == "SELECT" and condition.rank == 1:
        return condition.shape + (1,) * (values.rank - 1)
    return condition.shape


def _infer_select(node: Node) -> list[Shape]:
    common_type(BOOL, node.input(0))
    returns(node, common_type(ANY, node.input(1), node.input(2)))
    shape = broadcast(condition_shape(node), node.input(1).shape, node.input(2).shape)
    if node.op == "SELECT":
        require(node.input(1).size == node.input(2).size == math.prod(shape), "the inputs differ in shape")
    return [shape]


@op("SELECT", "SELECT_V2", infer=_infer_select, inputs=3, moves_data=True)
def _select(node: Node, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(condition.reshape(condition_shape(node)), a, b)
