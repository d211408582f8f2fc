"""Integer convolutions, dense layers and batched products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...graph import Node, Tensor
from ..registry import require
from .as_xnnpack import AS_XNNPACK, rescaled
from .fixed_point import Factor
from .rules import is_quantized, result, rule, step
from .terms import Value, is_wide, narrowed, operand_places, products, times_double, widened


def _suits(node: Node) -> bool:
    x, weights, bias = (node.optional(place) for place in operand_places(node))
    if x is None or weights is None or weights.quant is None or weights.quant.block_size:
        return False
    kinds = {"int8": ("int8",), "uint8": ("uint8",), "int16": ("int8", "int16")}.get(x.dtype.name, ())
    fits = is_quantized(x) and is_quantized(node.output) and weights.dtype.name in kinds
    # With a scale for each channel, LiteRT has no zero points.
    by_channel = weights.dtype == np.int8 and (node.op != "BATCH_MATMUL" or weights.is_constant)
    fits = fits and (weights.quant.per_tensor or (by_channel and _scales_outputs(node, weights)))
    return fits and bool((weights.quant.scale >= 0).all()) and (bias is None or bias.dtype.name in ("int32", "int64"))


def _scales_outputs(node: Node, weights: Tensor) -> bool:
    assert weights.quant is not None
    axis = {"DEPTHWISE_CONV_2D": 3, "BATCH_MATMUL": weights.rank - 1 - node.attrs.get("adj_y", 0)}.get(node.op, 0)
    return weights.quant.axis == axis


def without_zero_point(tensor: Tensor) -> Tensor:
    quant = tensor.quant
    return tensor.like(quant=quant and replace(quant, zero_point=np.zeros(quant.scale.shape, np.int64)))


def _sums(node: Node, values: tuple[Value, ...], symmetric: bool) -> Value:
    """With `symmetric`, the weights' zero point is ignored. The sums are as wide as the bias, or as it is declared."""
    x, weights, bias = (values[place] if place < len(values) else None for place in operand_places(node))
    inputs = [without_zero_point(t) if t and symmetric and place == 1 else t for place, t in enumerate(node.inputs)]
    sums = products(node.like(inputs=inputs), x, weights, bias)
    declared = node.optional(operand_places(node)[2])
    is_narrow = (node.attrs.get("quantized_bias_type") if declared is None else declared.dtype) == np.int32
    always_wide = node.op == "DEPTHWISE_CONV_2D" or node.input(1).dtype == np.int16
    return narrowed(sums) if is_wide(sums) and is_narrow and not always_wide else sums


def _factors(node: Node) -> np.ndarray:
    """From a sum to the output's steps, for each channel."""
    quant, x = node.input(1).quant, node.input(operand_places(node)[0])
    assert quant is not None
    require(quant.scale.size in (1, node.output.shape[-1]), "it needs one scale a channel")
    return quant.scale.reshape(-1).astype(np.float64) * step(x) / step(node.output)


@rule("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", suits=_suits)
def _convolution(node: Node, *values: Value) -> Value:
    unsigned = node.input(1).dtype == np.uint8
    factor, sums = Factor.of(_factors(node)), _sums(node, values, not unsigned)
    return result(node, rescaled(node, sums) if AS_XNNPACK in node.attrs else factor.times(sums))


@rule("FULLY_CONNECTED", suits=_suits)
def _fully_connected(node: Node, *values: Value) -> Value:
    weights = node.input(1)
    sums = _sums(node, values, weights.quant is not None and not weights.quant.per_tensor)
    if weights.dtype == np.int16:
        return result(node, Factor.of(_factors(node)).times(sums))
    return result(node, times_double(widened(sums), _factors(node)))


def gives_raw_sums(node: Node) -> bool:
    """Such a product has no scales, and so no form in floats."""
    types = [tensor.dtype.name for tensor in node.present_inputs + node.outputs] if node.op == "BATCH_MATMUL" else []
    return types == ["int8", "int8", "int32"]


@rule("BATCH_MATMUL", suits=lambda node: gives_raw_sums(node) or _suits(node))
def _batch_matmul(node: Node, a: Value, b: Value) -> Value:
    if gives_raw_sums(node):
        return products(node.like(inputs=list(map(without_zero_point, node.present_inputs))), a, b, None)
    quant = node.input(1).quant
    sums = _sums(node, (a, b), quant is not None and not quant.per_tensor)
    return result(node, Factor.of(_factors(node)).times(sums))
