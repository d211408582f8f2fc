"""Integer values that are either known, as arrays, or yet to be computed on a device, as terms.

Values are int32 and wrap, or int64 once `widened`. They broadcast. Shifts go by 0 to 31, or to 63 if wide.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partialmethod, wraps
from typing import Any

import numpy as np

from ...errors import InputError
from ...graph import Node, Shape, Tensor, constant
from ...graph.sizes import varies
from ...tflite.attributes import default_attrs
from ..operands import broadcast
from ..quantization import round_half_away, zero_point
from ..registry import OPS, evaluate

INT, WIDE, BOOL = np.dtype(np.int32), np.dtype(np.int64), np.dtype(bool)
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

# A Term, an array or a number.
Value = Any


class Term:
    """`op` names an operator of Python or a function of this module."""

    # NumPy's operators then leave the work to those below.
    __array_ufunc__ = None

    def __init__(self, op: str, args: tuple[Any, ...], shape: Shape, dtype: np.dtype = INT) -> None:
        self.op, self.args, self.shape, self.dtype = op, args, shape, dtype

    def _operator(self, op: str, other: Value, reflected: bool = False) -> Term:
        is_zero = not (isinstance(other, Term) or varies(other) or np.any(other))
        idle = is_zero and op in ("+", "-", "<<", ">>") and not reflected
        term = _elementwise(op, (other, self) if reflected else (self, other), BOOL if op == "<" else None)
        return self if idle and (term.shape, term.dtype) == (self.shape, self.dtype) else term

    __add__ = __radd__ = partialmethod(_operator, "+")
    __mul__ = __rmul__ = partialmethod(_operator, "*")
    __and__ = __rand__ = partialmethod(_operator, "&")
    __sub__, __rsub__ = partialmethod(_operator, "-"), partialmethod(_operator, "-", reflected=True)
    __lshift__, __rlshift__ = partialmethod(_operator, "<<"), partialmethod(_operator, "<<", reflected=True)
    __rshift__, __rrshift__ = partialmethod(_operator, ">>"), partialmethod(_operator, ">>", reflected=True)
    __lt__, __gt__ = partialmethod(_operator, "<"), partialmethod(_operator, "<", reflected=True)

    def __neg__(self) -> Term:
        return 0 - self


def shape_of(value: Value) -> Shape:
    return getattr(value, "shape", ())


def is_wide(value: Value) -> bool:
    return isinstance(value, Term | np.ndarray | np.generic) and value.dtype == WIDE


def is_known(*values: Value) -> bool:
    return not any(isinstance(value, Term) for value in values)


def _elementwise(op: str, args: tuple[Value, ...], dtype: np.dtype | None) -> Term:
    own = WIDE if any(map(is_wide, args)) else INT
    return Term(op, args, broadcast(*map(shape_of, args)), own if dtype is None else dtype)


def _primitive(dtype: np.dtype) -> Callable[[Callable[..., Any]], Callable[..., Value]]:
    """The decorated function does it for arrays."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Value]:
        @wraps(function)
        def either(*args: Value) -> Value:
            if is_known(*args):
                return np.asarray(function(*args)).astype(dtype, copy=False)
            return _elementwise(function.__name__, args, dtype)

        return either

    return decorate


@_primitive(INT)
def where(condition: Value, a: Value, b: Value) -> Value:
    return np.where(condition, a, b)


@_primitive(BOOL)
def equal(a: Value, b: Value) -> Value:
    return a == b


@_primitive(INT)
def minimum(a: Value, b: Value) -> Value:
    return np.minimum(a, b)


@_primitive(INT)
def maximum(a: Value, b: Value) -> Value:
    return np.maximum(a, b)


def clipped(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


@_primitive(WIDE)
def widened(x: Value) -> Value:
    return x


@_primitive(INT)
def narrowed(wide: Value) -> Value:
    """Its low 32 bits."""
    return wide


@_primitive(INT)
def high_product(a: Value, b: Value) -> Value:
    """a * b / 2 ** 31, with halves rounded up."""
    return (widened(a) * widened(b) + 2**30) >> 31


@_primitive(INT)
def quotient(a: Value, b: Value) -> Value:
    """Towards zero."""
    return (a - np.fmod(a, b)) // b


@_primitive(INT)
def leading_zeros(x: Value) -> Value:
    return 32 - np.frexp(np.asarray(x).astype(np.uint32).astype(np.float64))[1]


@_primitive(INT)
def times_double(wide: Value, factor: Value) -> Value:
    """The product with a known double that is not negative, rounded to a double and then to a whole number.

    Results saturate at 2 ** 17, beyond any output's range.
    """
    return np.clip(round_half_away(wide * factor), -(2**17), 2**17)


def _floats(bits: Value) -> np.ndarray:
    return np.asarray(bits, np.int32).view(np.float32)


def bits_of(floats: Any) -> np.ndarray:
    """The following hold float32 values as their bits, and round each result."""
    return np.asarray(floats, np.float32).view(np.int32)


@_primitive(INT)
def to_float(x: Value) -> Value:
    return bits_of(x)


@_primitive(INT)
def float_product(a: Value, b: Value) -> Value:
    return bits_of(_floats(a) * _floats(b))


@_primitive(INT)
def float_sum(a: Value, b: Value) -> Value:
    return bits_of(_floats(a) + _floats(b))


@_primitive(INT)
def truncated(bits: Value) -> Value:
    return _floats(bits)


def checked(x: Value, wrong: Value, problem: str) -> Value:
    """`x`, but the call fails if `wrong` holds anywhere."""
    if not is_known(wrong):
        return Term("checked", (x, wrong, problem), wrong.shape)
    if np.any(wrong):
        raise InputError(f"{problem}; check the model's inputs")
    return x


def lookup(table: Value, index: Value) -> Value:
    """The element of `table` at a row-major index, which must be in range."""
    if is_known(table, index):
        return np.asarray(table).reshape(-1)[index].astype(INT)
    return Term("lookup", (table, index), shape_of(index))


def counted(count: int, axes_after: int = 0, known: bool = False) -> Value:
    """0, 1, 2... along one axis. As a term it needs no table, so `count` may be a run-time size."""
    shape = (count, *[1] * axes_after)
    return np.arange(count, dtype=INT).reshape(shape) if known else Term("counted", (), shape)


def stored(x: Value, dtype: np.dtype = INT) -> Value:
    """Worked out once, rather than by each element that uses it. Its values fit `dtype`."""
    return x if is_known(x) else Term("stored", (x, dtype), x.shape)


def folded(op: str, x: Value, axes: Shape) -> Value:
    """The "sum" or the "max" over some axes, which stay as axes of one."""
    if is_known(x):
        return np.asarray(getattr(np, op)(x, axis=axes, keepdims=True)).astype(INT)
    return Term("folded", (op, x, axes), tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _standing_for(value: Value) -> Tensor:
    return constant(value, INT) if is_known(value) else Tensor("term", value.shape, INT)


def applied(op: str, *inputs: Value, **attrs: Any) -> Value:
    """The result of one of litegpu's operators on int32 tensors. A parameter may be given as its constant tensor."""
    tensors = [each if isinstance(each, Tensor) else _standing_for(each) for each in inputs]
    node = Node(op, list(tensors), [Tensor(op.lower(), (), INT)], default_attrs(op) | attrs)
    node.outputs = [node.output.like(shape=tuple(OPS[op].infer(node)[0]))]
    if is_known(*inputs):
        return evaluate(node, [tensor.data for tensor in tensors])[0]
    return Term("applied", (node, *inputs), node.output.shape)


def reshaped(x: Value, *shape: int) -> Value:
    return x if shape_of(x) == shape else applied("RESHAPE", x, shape)


def pooled(node: Node, x: Value) -> Value:
    """A 2-D pool. Averages are rounded, with halves away from zero."""
    if is_known(x):
        return round_half_away(OPS[node.op].run(node, x.astype(np.float64))).astype(INT)
    return Term("pooled", (node, x), node.output.shape)


def operand_places(node: Node) -> tuple[int, int, int]:
    """Where an operator that sums products has its input, its weights and its bias."""
    return (2, 1, 3) if node.op == "TRANSPOSE_CONV" else (0, 1, 2)


def products(node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    """A convolution or a matrix product of x and `weights`, each less the zero point that it has in `node`.

    The sums are wide if an operand has 16 bits.
    """
    places = operand_places(node)
    tensors = [node.input(place) for place in places[:2]]
    dtype = WIDE if any(tensor.dtype.itemsize > 1 for tensor in tensors) else INT
    if not is_known(x, weights):
        # The kernels start their sums from a bias that they know.
        own = bias is not None and is_known(bias) and dtype == bias.dtype == INT
        sums = Term("products", (node, x, weights, bias if own else None), node.output.shape, dtype)
    else:
        arrays: list[Any] = [None] * (max(places[:2]) + 1)
        for place, value, tensor in zip(places, (x, weights), tensors, strict=False):
            # Doubles hold these sums exactly, and BLAS multiplies them.
            arrays[place] = value.astype(np.float64).reshape(tensor.shape) - zero_point(tensor)
        own, sums = False, OPS[node.op].run(node, *arrays).astype(WIDE).astype(dtype)
    if own or bias is None:
        return sums
    return sums + (bias.reshape(-1) if is_known(bias) else reshaped(bias, node.output.shape[-1]))
