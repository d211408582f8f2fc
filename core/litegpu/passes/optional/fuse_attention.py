"""Keeps the scores of attention out of device memory.

q, k -> BATCH_MATMUL -> MUL(scale) -> ADD(mask) -> SOFTMAX -> BATCH_MATMUL(v) -> TRANSPOSE(heads)
                                                                    becomes      ATTENTION(q, k, v, mask)

A TANH may cap the scores, and a SELECT_V2 may stand for the ADD. Reshapes and transpositions may lie between the
steps, and either product may be written transposed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ...descriptors import Layout
from ...graph import Graph, Node, Tensor, constant
from .attention_masks import Mask, masks_of, spans_of
from .polynomials import VIEWS, moved
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite, transpose_node

_MOST_STEPS = 16
# A thread keeps a row's share of both in its registers.
_MOST_DEPTH = 512


@dataclass(frozen=True)
class _Scores:
    """A tensor that comes from `product`, and has its elements at `layout` of that."""

    product: Node
    layout: Layout
    scale: float = 1.0
    # Once past a TANH: the factor after it.
    cap: float = 0.0
    mask: Mask | None = None
    # Once past the softmax: whether that ran along the product's last axis, rather than the one before.
    keys_last: bool | None = None


def fuse_attention(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _fuse, "SOFTMAX"), _merge_heads, "ATTENTION")


def _scaling(node: Node) -> tuple[Tensor, float] | None:
    """The operand and the factor of a multiplication or division by a moderate constant."""
    orders = {"MUL": (1, -1), "DIV": (1,)}.get(node.op, ())
    for operand, number in (node.present_inputs[::order] for order in orders):
        if number.size == 1 and number.data is not None and 1e-6 < abs(number.data.item()) < 1e6:
            return operand, number.data.item() ** (1 if node.op == "MUL" else -1)
    return None


def _trace(sweep: Sweep, tensor: Tensor, steps: int = _MOST_STEPS) -> _Scores | None:
    node = sweep.private_producer(tensor)
    if node is None or not steps:
        return None
    if node.op == "BATCH_MATMUL":
        return _Scores(node, Layout.dense(tensor.size))
    for operand, mask in masks_of(sweep, node):
        found = _trace(sweep, operand, steps - 1)
        if found and found.keys_last is None and not found.mask and found.layout.contiguous:
            return replace(found, mask=mask)
    if (scaling := _scaling(node)) or node.op == "TANH":
        found = _trace(sweep, scaling[0] if scaling else node.input(0), steps - 1)
        if found is None or found.keys_last is not None or found.mask:
            return None
        return _scaled(found, scaling[1]) if scaling else None if found.cap else replace(found, cap=1.0)
    if node.op not in VIEWS | {"SOFTMAX"} or not has_constant_parameters(node):
        return None
    found = _trace(sweep, node.input(0), steps - 1)
    if found and node.op == "SOFTMAX":
        return _past_softmax(found, node)
    layout = moved(found.layout, node) if found else None
    return replace(found, layout=layout) if found and layout else None


def _scaled(scores: _Scores, factor: float) -> _Scores:
    return replace(scores, cap=scores.cap * factor) if scores.cap else replace(scores, scale=scores.scale * factor)


def _past_softmax(scores: _Scores, softmax: Node) -> _Scores | None:
    rows, columns = scores.product.output.shape[-2:]
    runs, beta = scores.layout.by_axis(softmax.output.shape), softmax.attrs["beta"]
    if runs is None or scores.keys_last is not None or beta <= 0 or runs[-1] not in ([(columns, 1)], [(rows, columns)]):
        return None
    keys_last = runs[-1] == [(columns, 1)]
    if scores.mask and (beta != 1 or not keys_last):
        return None
    return replace(_scaled(scores, beta), keys_last=keys_last)


def _unscaled(sweep: Sweep, tensor: Tensor, nodes: list[Node]) -> tuple[Tensor, float]:
    """`tensor` without a constant factor that lies behind views, and the factor. New views go in `nodes`."""
    views, source = [], tensor
    while (view := sweep.private_producer(source, *VIEWS)) and has_constant_parameters(view):
        views.append(view)
        source = view.input(0)
    producer = sweep.private_producer(source)
    scaling = _scaling(producer) if producer else None
    if scaling is None:
        return tensor, 1.0
    nodes.append(reshape_node(scaling[0], fresh(source, source.shape)))
    for view in reversed(views):
        inputs = [nodes[-1].output, *view.inputs[1:]]
        nodes.append(view.like(inputs=inputs, outputs=[fresh(view.output, view.output.shape)]))
    return nodes[-1].output, scaling[1]


def _matrices(tensor: Tensor, product: Node, transposed: bool, nodes: list[Node]) -> Tensor:
    """An operand of `product` as a view of rank 3. Heads that share their keys or values each get them."""
    shape = (*product.output.shape[:-2], *tensor.shape[-2:])
    if math.prod(shape) != tensor.size:
        nodes.append(Node("BROADCAST_TO", [tensor, constant(shape, np.int32)], [fresh(tensor, shape)]))
        tensor = nodes[-1].output
    nodes.append(reshape_node(tensor, fresh(tensor, (math.prod(tensor.shape[:-2]), *tensor.shape[-2:]))))
    if transposed:
        nodes.append(transpose_node(nodes[-1].output, (0, 2, 1)))
    return nodes[-1].output


def _adjoint(product: Node, side: int) -> bool:
    return bool(product.attrs["adj_y" if side else "adj_x"])


def _fuse(sweep: Sweep, node: Node) -> Replacement:
    if node.op != "BATCH_MATMUL" or node.output.dtype != np.float32:
        return None
    for side in (0, 1):
        scores = _trace(sweep, node.input(side))
        if scores and scores.keys_last is not None and _sums_over_keys(scores, node, side):
            return _replacement(sweep, scores, node, side)
    return None


def _sums_over_keys(scores: _Scores, blend: Node, side: int) -> bool:
    """Whether the operand on `side` holds the scores' own matrices, the right way round."""
    *_, rows, columns = scores.product.output.shape
    batches = scores.product.output.size // (rows * columns)
    if any(math.prod(tensor.shape[:-2]) != batches for tensor in (blend.input(side), blend.output)):
        return False
    sums_last_axis = _adjoint(blend, side) == bool(side)
    dense, shape = Layout.dense(batches * rows * columns), blend.input(side).shape[-2:]
    if sums_last_axis == scores.keys_last:
        return scores.layout == dense and shape == (rows, columns)
    return scores.layout == dense.transposed((batches, rows, columns), (0, 2, 1)) and shape == (columns, rows)


def _replacement(sweep: Sweep, scores: _Scores, blend: Node, side: int) -> list[Node] | None:
    nodes: list[Node] = []
    factors, scale = [], scores.scale
    for position, tensor in enumerate(scores.product.present_inputs):
        tensor, factor = _unscaled(sweep, tensor, nodes)
        factors.append(_matrices(tensor, scores.product, _adjoint(scores.product, position) != bool(position), nodes))
        scale *= factor
    q, k = factors if scores.keys_last else factors[::-1]
    v = _matrices(blend.input(1 - side), blend, _adjoint(blend, 1 - side) != bool(side), nodes)
    (batches, queries, depth), (_, keys, width) = q.shape, v.shape
    if max(depth, width) > _MOST_DEPTH:
        return None
    mask = scores.mask
    attrs = {
        "scale": scale,
        "cap": scores.cap,
        "heads": 1,
        "length": queries,
        "mask_runs": mask.layout.runs if mask else (),
        "masked_score": mask.masked_score if mask else None,
    }
    inputs = [q, k, v, mask.source if mask else None, spans_of(mask, keys, nodes) if mask else None]
    nodes.append(Node("ATTENTION", inputs, [fresh(blend.output, (batches, queries, 1, width))], attrs))
    if side:
        nodes.append(transpose_node(nodes[-1].output, (0, 3, 2, 1)))
    return [*nodes, reshape_node(nodes[-1].output, blend.output)]


def _merge_heads(sweep: Sweep, node: Node) -> Replacement:
    """Lets attention write the heads side by side, where a transposition would put them."""
    if node.op != "TRANSPOSE" or not has_constant_parameters(node):
        return None
    attention = sweep.behind_reshapes(node.input(0), "ATTENTION")
    if attention is None or attention.attrs["heads"] != 1:
        return None
    source = attention.output
    layout, width = moved(Layout.dense(source.size), node), source.shape[3]
    # Grouped heads are one batch of many queries, so the runs are found from the transposition alone.
    runs = layout.runs[-3:] if layout else ()
    if len(runs) < 3:
        return None
    (length, _), (heads, _), _ = runs
    shape = (source.size // (heads * length * width), heads, length, width)
    if math.prod(shape) != source.size or layout != Layout.dense(source.size).transposed(shape, (0, 2, 1, 3)):
        return None
    result = fresh(node.output, (shape[0], length, heads, width))
    merged = attention.like(outputs=[result], attrs={**attention.attrs, "heads": heads, "length": length})
    return [merged, reshape_node(result, node.output)]
