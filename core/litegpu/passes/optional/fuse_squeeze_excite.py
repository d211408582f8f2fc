"""Joins a global average and the two small layers after it, which would each leave the device nearly idle.

x -> MEAN -> CONV_2D(1x1) -> RELU -> CONV_2D(1x1) -> LOGISTIC      becomes      x -> SQUEEZE_EXCITE -> LOGISTIC
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ...backend.info import GpuInfo
from ...graph import Constant, Graph, Node, Shape, Tensor, constant
from ...ops.reduce import reduced_axes
from ...ops.window import window_2d
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite

_LAYERS = ("CONV_2D", "FULLY_CONNECTED")
_ACTIVATIONS = ("HARD_SWISH", "LOGISTIC", "RELU", "RELU6", "TANH")
# One work group reads all the weights: more would take it longer than the dispatches that it saves.
_MOST_WEIGHTS = 96 * 1024


def fuse_squeeze_excite(graph: Graph, info: GpuInfo) -> Graph:
    # Half of shared memory is left for joining sums.
    return rewrite(graph, partial(_fuse, most_values=info.shared_memory_bytes // 8), "MEAN", "AVERAGE_POOL_2D")


def _dense(layer: Node) -> tuple[Constant, Constant] | None:
    """The (depth, units) matrix and the bias of a layer that treats each row of its input alike."""
    source, weights, bias = layer.input(0), layer.input(1).value, layer.optional(2)
    if weights is None or weights.dtype != np.float32 or not has_constant_parameters(layer):
        return None
    units, depth = weights.shape[0], weights.shape[-1]
    if layer.op == "CONV_2D":
        shapes = (source.shape[1:], weights.shape[1:], layer.output.shape[1:])
        if shapes != ((1, 1, depth), (1, 1, depth), (1, 1, units)) or any(window_2d(layer).before):
            return None
    shift = Constant.of(np.zeros(units, np.float32)) if bias is None else bias.known.reshape((units,))
    return weights.reshape((units, depth)).transpose((1, 0)), shift


def _averaged_axes(pool: Node) -> Shape | None:
    if pool.op == "MEAN":
        return reduced_axes(pool) if has_constant_parameters(pool) else None
    window = window_2d(pool)
    reach = [size - before for size, before in zip(window.size, window.before, strict=True)]
    covers = all(seen >= extent for seen, extent in zip(reach, pool.input(0).shape[1:3], strict=True))
    return (1, 2) if covers and window.output == (1, 1) else None


def _first_layer(sweep: Sweep, hidden: Tensor) -> tuple[Node | None, str | None, bool]:
    """The layer that makes `hidden`, the activation after it, and whether that multiplies its own input."""
    node = sweep.behind_reshapes(hidden, "MUL", *_ACTIVATIONS, *_LAYERS)
    if node is None or node.op in _LAYERS:
        return node, None, False
    if node.op != "MUL":
        return sweep.behind_reshapes(node.input(0), *_LAYERS), node.op, False
    for plain, gate in (node.present_inputs, node.present_inputs[::-1]):
        activation = sweep.private_producer(gate, *_ACTIVATIONS)
        if activation and activation.input(0) is plain and sweep.uses[plain] == 2:
            return sweep.producer(plain, *_LAYERS), activation.op, True
    return None, None, False


def _fuse(sweep: Sweep, node: Node, most_values: int) -> Replacement:
    if node.op not in _LAYERS:
        return None
    layer, activation, gated = _first_layer(sweep, node.input(0))
    pool = sweep.behind_reshapes(layer.input(0), "MEAN", "AVERAGE_POOL_2D") if layer else None
    if layer is None or pool is None:
        return None
    axes, first, second = _averaged_axes(pool), _dense(layer), _dense(node)
    if not axes or first is None or second is None or first[0].shape[1] != second[0].shape[0]:
        return None
    if first[0].size + second[0].size > _MOST_WEIGHTS or sum(first[0].shape) > most_values:
        return None
    units = second[1].size
    result = fresh(node.output, (node.output.size // units, units))
    weights = [constant(value, np.float32) for value in (*first, *second)]
    attrs = {"axes": axes, "activation": activation, "gated": gated}
    return [Node("SQUEEZE_EXCITE", [pool.input(0), *weights], [result], attrs), reshape_node(result, node.output)]
