"""Moves constant arithmetic on each channel into the weights and the bias of a convolution or dense layer.

x -> CONV_2D(w, b) -> MUL(s) -> ADD(t)      becomes      x -> CONV_2D(w * s, b * s + t)
x -> MUL(s) -> CONV_2D(w, b)                becomes      x -> CONV_2D(w * s, b)

A shift before a layer is folded only if no output sees padding, which would not have been shifted.

A folded shift is added at another point of the sum than in the file, which changes the result by a rounding at the
shift's size. So it is folded only while it is small, after all that multiplies it later, folded or not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...graph import Constant, Dequantized, Graph, Node, Tensor, constant, recipe
from ...ops.window import window_2d
from ..families import SELECTIONS
from .rewriting import Replacement, Sweep, rewrite

_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
# The positions of a layer's input and bias, and the axis of its weights that counts the outputs.
_LAYERS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
# They hand on a difference in their operand, without making it larger.
_PASS_ON = SELECTIONS | {"ABS", "ADD", "ELU", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "NEG", "PRELU", "RELU"}
_PASS_ON |= {"RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "SUB", "TANH"}
# Rounding this much costs about 2e-5 in float32, and 2e-3 in halves. Biases are never halves.
_LARGEST_SHIFT, _LARGEST_HALF_SHIFT = 256, 4

_ONE, _MINUS_ONE = (Constant.of(np.full(1, value, np.float32)) for value in (1, -1))


@dataclass(frozen=True)
class Affine:
    """source * scale + shift. Each has one value, or one for every channel, or is None and does nothing."""

    source: Tensor
    scale: Constant | None
    shift: Constant | None

    def then(self, later: Affine) -> Affine:
        shift = _combined("*", self.shift, later.scale) if self.shift else None
        return Affine(self.source, _combined("*", self.scale, later.scale), _combined("+", shift, later.shift))


def _combined(name: str, first: Constant | None, second: Constant | None) -> Constant | None:
    return first.arithmetic(name, second) if first and second else first or second


def fold_affine(graph: Graph, half: bool = False) -> Graph:
    return rewrite(graph, _Folder(half, _gains(graph)).fold, *_LAYERS)


def _gains(graph: Graph) -> dict[Tensor, float]:
    """By how much constants magnify an error in a tensor before the next layer, where that is above 1."""
    gains: dict[Tensor, float] = {}
    for node in reversed(graph.nodes):
        gain = max((gains.get(tensor, 1.0) for tensor in node.outputs), default=1.0)
        if node.op in ("MUL", "DIV") and (step := affine_of(node)) and step.scale:
            gain *= step.scale.peak
        elif node.op not in _PASS_ON:
            continue
        if gain > 1:
            gains.update({tensor: max(gain, gains.get(tensor, 1.0)) for tensor in node.present_inputs})
    return gains


class _Folder:
    """A run of steps is composed first and folded as one, so the weights are rewritten, and judged, once for all."""

    def __init__(self, half: bool, gains: dict[Tensor, float]) -> None:
        self._half, self._gains = half, gains
        # For a layer that has taken steps in: the layer as it was, and those steps.
        self._taken: dict[Node, tuple[Node, Affine]] = {}

    def fold(self, sweep: Sweep, node: Node) -> Replacement:
        if node.op in _LAYERS:
            return self._before(sweep, node)
        step = affine_of(node)
        made = sweep.private_producer(step.source, *_LAYERS) if step else None
        if step is None or made is None:
            return None
        layer, earlier = self._taken.get(made, (made, None))
        affine = earlier.then(step) if earlier else step
        shift = max(each.shift.peak if each.shift else 0 for each in (step, affine))
        if not self._fits(layer, affine) or shift * self._gains.get(node.output, 1) > _LARGEST_SHIFT:
            return None
        result = _fold_after(layer, affine).like(outputs=node.outputs)
        self._taken[result] = layer, affine
        return [result]

    def _before(self, sweep: Sweep, layer: Node) -> Replacement:
        taken = Affine(layer.input(_LAYERS[layer.op][0]), None, None)
        channels = layer.input(1).shape[-1]
        if layer.op != "DEPTHWISE_CONV_2D" and taken.source.shape[-1:] != (channels,):
            return None
        while (before := sweep.private_producer(taken.source)) and (step := affine_of(before)):
            affine = step.then(taken)
            if not self._fits(layer, affine) or not self._takes_shift(layer, affine.shift):
                break
            taken = affine
        return None if taken.source is layer.input(_LAYERS[layer.op][0]) else [fold_before(layer, taken)]

    def _takes_shift(self, layer: Node, shift: Constant | None) -> bool:
        """A large one would be subtracted after the sum, from terms that have lost the bits that matter."""
        if shift is None or not shift.peak:
            return True
        gain = max(layer.input(1).known.peak * self._gains.get(layer.output, 1), 1)
        limit = _LARGEST_HALF_SHIFT if self._half else _LARGEST_SHIFT
        return shift.peak * gain <= limit and not _sees_padding(layer)

    def _fits(self, layer: Node, affine: Affine) -> bool:
        weights, bias = layer.input(1), layer.optional(_LAYERS[layer.op][1])
        parts = [part for part in (affine.scale, affine.shift) if part]
        if not weights.is_constant or (bias and not bias.is_constant):
            return False
        # Only small values are kept, so a long run of large ones would be worked out anew at each step.
        if not all(part.is_small and math.isfinite(part.peak) for part in parts):
            return False
        if affine.scale is None:
            return True
        # Scaled weights could be neither shared nor packed, which is worth more than a product.
        if weights.reused or isinstance(weights.value, Dequantized):
            return False
        # They must stay well inside the range of their type.
        limit, sizes = 2.0**6 if self._half else 2.0**24, np.abs(affine.scale.array())
        return bool(((sizes == 0) | ((sizes >= 1 / limit) & (sizes <= limit))).all())


def affine_of(node: Node) -> Affine | None:
    if node.op not in _ARITHMETIC:
        return None
    position = 1 if node.input(1).is_constant else 0
    source, value = node.input(1 - position), node.input(position).value
    if value is None or source.dtype != np.float32 or source.shape != node.output.shape or not source.rank:
        return None
    if value.size != 1 and value.size != value.shape[-1]:
        return None
    value = value.reshape((value.size,))
    if node.op == "ADD":
        return Affine(source, None, value)
    if node.op == "SUB":
        return (
            Affine(source, None, value.arithmetic("*", _MINUS_ONE)) if position else Affine(source, _MINUS_ONE, value)
        )
    if node.op == "MUL":
        return Affine(source, value, None)
    return Affine(source, _ONE.arithmetic("/", value), None) if position else None


def _bias(layer: Node) -> Constant:
    bias, units = layer.optional(_LAYERS[layer.op][1]), layer.output.shape[-1]
    return bias.known.reshape((units,)) if bias else Constant.of(np.zeros(1, np.float32)).broadcast((units,))


def _changed(layer: Node, source: Tensor, factors: Constant | None, bias: Constant) -> Node:
    input_position, bias_position, _ = _LAYERS[layer.op]
    inputs, weights = [*layer.inputs[:bias_position], constant(bias, name="bias")], layer.input(1)
    inputs[input_position] = source
    if factors:
        inputs[1] = constant(weights.known.arithmetic("*", factors), name=weights.name)
    return layer.like(inputs=inputs)


def _fold_after(layer: Node, affine: Affine) -> Node:
    (input_position, _, units_axis), scale = _LAYERS[layer.op], affine.scale
    factors = scale and scale.reshape([scale.size if a == units_axis else 1 for a in range(layer.input(1).rank)])
    bias = Affine(affine.source, None, _bias(layer)).then(affine).shift
    assert bias is not None
    return _changed(layer, layer.input(input_position), factors, bias)


def fold_before(layer: Node, affine: Affine) -> Node:
    weights, bias = layer.input(1).known, _bias(layer)

    def spread(values: Constant) -> Constant:
        """A depthwise layer may make several channels of each."""
        repeats = weights.shape[-1] // values.size
        return values.reshape((values.size, 1)).broadcast((values.size, repeats)).reshape(weights.shape[-1:])

    if affine.shift:
        bias = Constant(shifted_bias, bias.shape, np.float32, bias, weights, spread(affine.shift), _LAYERS[layer.op][2])
    return _changed(layer, affine.source, affine.scale and spread(affine.scale), bias)


@recipe
def shifted_bias(bias: np.ndarray, weights: np.ndarray, shift: np.ndarray, units_axis: int) -> np.ndarray:
    others = tuple(axis for axis in range(weights.ndim) if axis != units_axis)
    return (bias + (weights * shift).sum(others, np.float64)).astype(np.float32)


def _sees_padding(layer: Node) -> bool:
    if layer.op in ("FULLY_CONNECTED", "TRANSPOSE_CONV"):
        return layer.op == "TRANSPOSE_CONV"
    window = window_2d(layer)
    axes = zip(layer.input(0).shape[1:3], window.output, window.stride, window.size, window.dilation, strict=True)
    return any(window.before) or any((count - 1) * s + (k - 1) * d >= n for n, count, s, k, d in axes)
