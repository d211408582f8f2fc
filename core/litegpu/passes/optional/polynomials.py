"""Follows arithmetic on a tensor and the statistics of its rows symbolically, whatever form it is written in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...descriptors import Layout
from ...graph import Node, Shape, Tensor
from ...graph.sizes import varies
from ...ops.reduce import reduced_axes
from ...ops.views import permutation
from ..families import RESHAPES
from .rewriting import has_constant_parameters

VIEWS = RESHAPES | {"TRANSPOSE"}


class Powers(NamedTuple):
    """A product of powers of an element, its row's mean and mean square, and the row's inverse spread."""

    element: int = 0
    mean: int = 0
    mean_square: int = 0
    inverse_spread: int = 0


# Each coefficient broadcasts to the tensor's shape.
Terms = dict[Powers, np.ndarray]

_HIGHEST = Powers(2, 2, 1, 1)
_ONE = np.ones(())


class Spread(NamedTuple):
    """sqrt(gain * variance + epsilon), with the mean square for the variance unless `centred`."""

    centred: bool
    gain: float
    epsilon: float


@dataclass(frozen=True)
class Value:
    terms: Terms
    # For each element, which row and which element of the source it is about. None where it is about none.
    rows: Layout | None = None
    elements: Layout | None = None


def are_opposite(first: np.ndarray, second: np.ndarray) -> bool:
    """Up to the rounding of float32 constants, such as one over a row's length."""
    return bool(np.allclose(first, -second, rtol=4e-7, atol=0))


def moved(layout: Layout | None, view: Node) -> Layout | None:
    """The layout of the result of a reshape or a transposition."""
    if layout is None or view.op != "TRANSPOSE":
        return layout
    return layout.transposed(view.input(0).shape, permutation(view))


class Algebra:
    """The values of what is computed from `source`, whose elements belong to `rows` of `length` each."""

    def __init__(self, source: Tensor, rows: Layout, length: int) -> None:
        self.values = {source: Value({Powers(element=1): _ONE}, rows, Layout.dense(source.size))}
        self.spread: Spread | None = None
        self._size, self._length = source.size, length

    def follow(self, node: Node) -> Value | None:
        """Notes and returns the value of the node's result, if that is one of the polynomials followed."""
        if len(node.outputs) != 1 or node.output.dtype != np.float32 or not node.output.size:
            return None
        value = None
        if node.op in VIEWS | {"MEAN", "SUM"}:
            if node.input(0) in self.values and has_constant_parameters(node):
                value = self._view(node) if node.op in VIEWS else self._average(node)
        else:
            value = self._elementwise(node)
        if value is None or any(abs(n) > most for p in value.terms for n, most in zip(p, _HIGHEST, strict=True)):
            return None
        self.values[node.output] = value
        return value

    def _view(self, node: Node) -> Value | None:
        value, before = self.values[node.input(0)], node.input(0).shape
        rows, elements = moved(value.rows, node), moved(value.elements, node)
        if rows is None or (value.elements and elements is None):
            return None

        def rearranged(factor: np.ndarray) -> np.ndarray:
            if factor.size == 1:
                return factor.reshape(())
            whole = np.broadcast_to(factor, before)
            return whole.transpose(permutation(node)) if node.op == "TRANSPOSE" else whole.reshape(node.output.shape)

        return Value({powers: rearranged(factor) for powers, factor in value.terms.items()}, rows, elements)

    def _average(self, node: Node) -> Value | None:
        source, axes = node.input(0), reduced_axes(node)
        value = self.values[source]
        runs = value.rows.by_axis(source.shape) if value.rows else None
        if runs is None or source.size != self._size or source.size != node.output.size * self._length:
            return None
        if any(stride for axis in axes for _, stride in runs[axis]) or any(f.size > 1 for f in value.terms.values()):
            return None
        if node.op == "SUM" and varies(self._length):
            return None
        terms: Terms = {}
        for powers, factor in value.terms.items():
            averaged = Powers(mean=int(powers.element == 1), mean_square=int(powers.element == 2))
            weight = factor.reshape(()) * (self._length if node.op == "SUM" else 1)
            terms = _sum(terms, _product({powers._replace(element=0): weight}, {averaged: _ONE}))
        return Value(terms, Layout.of(run for axis in range(source.rank) if axis not in axes for run in runs[axis]))

    def _operand(self, tensor: Tensor, shape: Shape) -> Value | None:
        if tensor.value is not None:
            usable = tensor.dtype == np.float32 and math.isfinite(tensor.value.peak)
            return Value({Powers(): tensor.value.array().astype(np.float64)}) if usable else None
        value = self.values.get(tensor)
        if value is None or value.rows is None or (value.elements and tensor.size != math.prod(shape)):
            return None
        rows = value.rows.broadcast(tensor.shape, shape)
        return replace(value, rows=rows) if rows else None

    def _elementwise(self, node: Node) -> Value | None:
        if node.op not in ("ADD", "SUB", "MUL", "DIV", "NEG", "POW", "SQUARE", "SQUARED_DIFFERENCE", "SQRT", "RSQRT"):
            return None
        operands = [value for tensor in node.present_inputs if (value := self._operand(tensor, node.output.shape))]
        rows = {value.rows for value in operands if value.rows}
        elements = {value.elements for value in operands if value.elements}
        if len(operands) < len(node.inputs) or len(rows) != 1 or len(elements) > 1:
            return None
        terms = self._arithmetic(node.op, operands[0].terms, operands[-1].terms)
        return Value(terms, rows.pop(), next(iter(elements), None)) if terms else None

    def _arithmetic(self, op: str, first: Terms, last: Terms) -> Terms | None:
        if op == "ADD":
            return _sum(first, last)
        if op in ("MUL", "SQUARE"):
            return _product(first, last)
        if op == "NEG":
            return _negated(first)
        if op in ("SUB", "SQUARED_DIFFERENCE"):
            difference = _sum(first, _negated(last))
            return difference if op == "SUB" else _product(difference, difference)
        if op == "DIV":
            inverse = _inverse(last)
            return inverse and _product(first, inverse)
        exponent = {"SQRT": 0.5, "RSQRT": -0.5}.get(op)
        if op == "POW" and list(last) == [Powers()] and last[Powers()].size == 1:
            exponent = last[Powers()].item()
        if exponent == 2:
            return _product(first, first)
        if exponent in (0.5, -0.5) and self._is_spread(first):
            return {Powers(inverse_spread=-1 if exponent == 0.5 else 1): _ONE}
        return None

    def _is_spread(self, squared: Terms) -> bool:
        """Whether it is the square of the one spread that this algebra has a symbol for."""
        rest = dict(squared)
        gain, mean, epsilon = (rest.pop(p, np.zeros(())) for p in (Powers(mean_square=1), Powers(mean=2), Powers()))
        if rest or any(factor.size > 1 for factor in squared.values()) or gain.item() <= 0:
            return False
        if mean.any() and not are_opposite(gain, mean):
            return False
        spread = Spread(bool(mean.any()), gain.item(), epsilon.item())
        self.spread = self.spread or spread
        return spread == self.spread


def _sum(first: Terms, second: Terms) -> Terms:
    return {powers: np.asarray(first.get(powers, 0) + second.get(powers, 0)) for powers in {**first, **second}}


def _negated(terms: Terms) -> Terms:
    return {powers: np.asarray(-factor) for powers, factor in terms.items()}


def _product(first: Terms, second: Terms) -> Terms:
    total: Terms = {}
    for left, left_factor in first.items():
        for right, right_factor in second.items():
            powers = Powers(*(a + b for a, b in zip(left, right, strict=True)))
            total = _sum(total, {powers: left_factor * right_factor})
    return total


def _inverse(terms: Terms) -> Terms | None:
    """Only a constant or the spread can be divided by."""
    powers, factor = next(iter(terms.items()))
    if len(terms) > 1 or powers._replace(inverse_spread=0) != Powers() or not factor.all():
        return None
    return {Powers(inverse_spread=-powers.inverse_spread): np.asarray(1 / factor)}
