"""Moves constant arithmetic on each channel into the weights and the bias of a convolution or dense layer.

x -> CONV_2D(w, b) -> MUL(s) -> ADD(t)      becomes      x -> CONV_2D(w * s, b * s + t)
x -> MUL(s) -> CONV_2D(w, b)                becomes      x -> CONV_2D(w * s, b)

A shift before a layer is folded only if no output sees padding, which would not have been shifted.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from ...ops.window import window_2d
from .rewriting import Replacement, Sweep, rewrite

_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
# The positions of a layer's input and bias, and the axis of its weights that counts the outputs.
_LAYERS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}


@dataclass(frozen=True)
class _Affine:
    """source * scale + shift, with a value of each for every channel."""

    source: Tensor
    scale: np.ndarray
    shift: np.ndarray


def fold_affine(graph: Graph, half: bool = False) -> Graph:
    return rewrite(graph, partial(_fold, half=half))


def _fold(sweep: Sweep, node: Node, half: bool) -> Replacement:
    if node.op in _ARITHMETIC:
        affine = _affine(node, half)
        layer = sweep.private_producer(affine.source, *_LAYERS) if affine else None
        folded = _fold_after(layer, affine) if affine and layer else None
        return [folded.like(outputs=node.outputs)] if folded else None
    result = node
    while result.op in _LAYERS:
        before = sweep.private_producer(result.input(_LAYERS[node.op][0]), *_ARITHMETIC)
        affine = _affine(before, half) if before else None
        folded = _fold_before(result, affine, half) if affine else None
        if folded is None:
            break
        result = folded
    return None if result is node else [result]


def _affine(node: Node, half: bool) -> _Affine | None:
    position = 1 if node.input(1).is_constant else 0
    source, data = node.input(1 - position), node.input(position).data
    if data is None or source.dtype != np.float32 or source.shape != node.output.shape or not source.rank:
        return None
    if data.size != 1 and data.size != data.shape[-1]:
        return None
    values = np.broadcast_to(data.reshape(-1), source.shape[-1:])
    scale, shift = np.ones_like(values), np.zeros_like(values)
    if node.op == "ADD":
        shift = values
    elif node.op == "SUB":
        scale, shift = (scale, -values) if position else (-scale, values)
    elif node.op == "MUL":
        scale = values
    elif position and np.abs(values).min() > 1e-30:
        scale = 1 / values
    else:
        return None
    # The weights must stay well inside the range of their type.
    limit, sizes = 2.0**6 if half else 2.0**24, np.abs(scale[scale != 0])
    in_range = ((sizes >= 1 / limit) & (sizes <= limit)).all() and np.isfinite(shift).all()
    return _Affine(source, scale, shift) if in_range else None


def _parameters(layer: Node, affine: _Affine) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights and the bias, if they may be changed."""
    weights, bias = layer.input(1), layer.optional(_LAYERS[layer.op][1])
    # Scaled weights could no longer stay small on the device, which is worth more than a product.
    if weights.data is None or (weights.packed is not None and (affine.scale != 1).any()):
        return None
    if bias is None:
        return weights.data, np.zeros(layer.output.shape[-1], np.float32)
    return None if bias.data is None else (weights.data, bias.data.reshape(-1))


def _changed(layer: Node, source: Tensor, factors: np.ndarray, bias: np.ndarray) -> Node:
    input_position, bias_position, _ = _LAYERS[layer.op]
    inputs, weights = [*layer.inputs[:bias_position], constant(bias, np.float32, "bias")], layer.input(1)
    inputs[input_position] = source
    if (factors != 1).any():
        inputs[1] = constant(weights.data * factors, np.float32, weights.name)
    return layer.like(inputs=inputs)


def _fold_after(layer: Node, affine: _Affine) -> Node | None:
    parameters = _parameters(layer, affine)
    if parameters is None:
        return None
    (weights, bias), (input_position, _, units_axis) = parameters, _LAYERS[layer.op]
    factors = affine.scale.reshape([-1 if axis == units_axis else 1 for axis in range(weights.ndim)])
    return _changed(layer, layer.input(input_position), factors, bias * affine.scale + affine.shift)


def _fold_before(layer: Node, affine: _Affine, half: bool) -> Node | None:
    parameters = _parameters(layer, affine)
    # A large shift would be subtracted after the sum, from terms that have lost the bits that matter.
    if parameters is None or np.abs(affine.shift).max() > (1 if half else 256):
        return None
    weights, bias = parameters
    scale, shift = affine.scale, affine.shift
    if layer.op == "DEPTHWISE_CONV_2D":
        scale, shift = (np.repeat(values, bias.size // values.size) for values in (scale, shift))
    if scale.size != weights.shape[-1] or (shift.any() and _sees_padding(layer)):
        return None
    if shift.any():
        others = tuple(axis for axis in range(weights.ndim) if axis != _LAYERS[layer.op][2])
        bias = bias + (weights * shift).sum(others, np.float64)
    return _changed(layer, affine.source, scale, bias)


def _sees_padding(layer: Node) -> bool:
    if layer.op in ("FULLY_CONNECTED", "TRANSPOSE_CONV"):
        return layer.op == "TRANSPOSE_CONV"
    window = window_2d(layer)
    axes = zip(layer.input(0).shape[1:3], window.output, window.stride, window.size, window.dilation, strict=True)
    return any(window.before) or any((count - 1) * s + (k - 1) * d >= n for n, count, s, k, d in axes)
