"""XNNPACK's rounding of 8-bit convolutions and sums, which is MediaPipe's. It is now and then a step from LiteRT's."""

from __future__ import annotations

import math

import numpy as np

from ...graph import Graph, Node
from .rules import INTEGER, centred, scale
from .terms import INT, INT_MAX, Value, bits_of, clipped, float_product, float_sum, to_float

AS_XNNPACK = "as_xnnpack"
# Added to a float, it leaves the nearest whole number in the low bits.
_ROUNDER = bits_of(1.5 * 2**23)


def rounding_as_xnnpack(graph: Graph) -> Graph:
    """`graph` is lowered."""
    return graph.with_nodes([n.like(attrs=n.attrs | {AS_XNNPACK: True}) if _suits(n) else n for n in graph.nodes])


def _suits(node: Node) -> bool:
    if node.op == INTEGER + "ADD" and node.output.dtype.itemsize == 1:
        # It leaves other ratios to LiteRT.
        return all(2**-10 <= ratio < 2**8 for ratio in _ratios(node))
    return node.op in (INTEGER + "CONV_2D", INTEGER + "DEPTHWISE_CONV_2D") and node.output.dtype.itemsize == 1


def rescaled(node: Node, sums: Value) -> Value:
    """A convolution's sums in steps of its output, by one product of floats."""
    quant = node.input(1).quant
    assert quant is not None
    factors = quant.scale.reshape(-1).astype(np.float32) * scale(node.input(0)) / scale(node.output)
    most = np.ceil(2**10 / np.maximum(factors.astype(np.float64), 1e-30)).clip(max=INT_MAX).astype(INT)
    steps = float_product(to_float(clipped(sums, -most, most)), bits_of(np.minimum(factors, 2**10)))
    return float_sum(steps, _ROUNDER) - _ROUNDER


def _ratios(node: Node) -> list[float]:
    return [float(scale(tensor) / scale(node.output)) for tensor in node.present_inputs]


def added(node: Node, a: Value, b: Value) -> Value:
    """In steps of the output. The larger ratio of scales gets 21 bits."""
    shift = 21 - math.frexp(max(_ratios(node)))[1]
    first, second = (round(ratio * 2**shift) for ratio in _ratios(node))
    return (centred(node, 0, a) * first + centred(node, 1, b) * second + 2 ** (shift - 1)) >> shift
