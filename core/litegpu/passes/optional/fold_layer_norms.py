"""Lets a dense layer in halves read what a normalisation of its rows reads, so that it need not wait for that.

x -> NORMALIZE -> MUL(s) -> ADD(t) -> FULLY_CONNECTED(w, b)      becomes      x -> SCALED_DENSE(w * s, b + w t)

Weights that sum to zero take a row's mean away themselves, which leaves one factor for each row.
The normalisation stays if others read it.
"""

from __future__ import annotations

import math

import numpy as np

from ...graph import Constant, Dequantized, Graph, Node, constant, recipe
from ...graph.sizes import varies
from .fold_affine import Affine, affine_of, fold_before
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite

# Fewer fill no fragment of a matrix unit.
_FEWEST = 16
# Multiplications beyond which the rows' sums of squares take longer than a dispatch.
_MOST_WORK = 1 << 30
# Scaled weights must stay well inside the range of halves.
_LARGEST_SCALE = 2.0**6


def fold_layer_norms(graph: Graph) -> Graph:
    return rewrite(graph, _fold, "NORMALIZE")


@recipe
def centred_rows(weights: np.ndarray) -> np.ndarray:
    return weights - weights.mean(1, keepdims=True)


def _suits(layer: Node) -> bool:
    if layer.op != "FULLY_CONNECTED" or layer.output.dtype != np.float32 or not has_constant_parameters(layer):
        return False
    weights, size = layer.input(1), layer.input(0).size
    packed = isinstance(weights.value, Dequantized) and weights.value.scale is not None
    if packed or weights.reused or "exact" in layer.attrs or varies(size) or not math.isfinite(weights.known.peak):
        return False
    units, depth = weights.shape
    return min(size // depth, depth, units) >= _FEWEST and size * units <= _MOST_WORK


def _is_tame(affine: Affine) -> bool:
    parts = [part for part in (affine.scale, affine.shift) if part]
    if not all(part.is_small and math.isfinite(part.peak) for part in parts):
        return False
    return affine.scale is None or 1 / _LARGEST_SCALE <= affine.scale.peak <= _LARGEST_SCALE


def _fold(sweep: Sweep, layer: Node) -> Replacement:
    if not _suits(layer):
        return None
    (units, depth), taken = layer.input(1).shape, Affine(layer.input(0), None, None)
    while taken.source.shape[-1] == depth and (step := sweep.producer(taken.source)):
        if step.op == "NORMALIZE":
            x = step.input(0)
            if step.attrs["axes"] != (x.rank - 1,) or x.needs_fp32:
                return None
            _, weights, bias = fold_before(layer, taken).present_inputs
            if step.attrs["centred"]:
                weights = constant(Constant(centred_rows, weights.shape, np.float32, weights.known), name=weights.name)
            dense = Node(
                "SCALED_DENSE", [x, weights, bias], [fresh(layer.output, (x.size // depth, units))], step.attrs
            )
            return [dense, reshape_node(dense.output, layer.output)]
        affine = Affine(step.input(0), None, None) if step.op == "RESHAPE" else affine_of(step)
        if affine is None or not _is_tame(taken := affine.then(taken)):
            return None
    return None
