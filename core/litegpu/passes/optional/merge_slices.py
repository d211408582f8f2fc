"""Where a concatenation puts adjacent slices of one tensor back together, takes them as one.

CONCATENATION(x[..., :8], x[..., 8:], y)      becomes      CONCATENATION(x, y)
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph import Graph, Node, Shape, Tensor, constant
from ...ops.operands import with_axis
from ...ops.views import spans_taken
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, rewrite


class Box(NamedTuple):
    source: Tensor
    start: Shape
    shape: Shape


def merge_slices(graph: Graph) -> Graph:
    return rewrite(graph, partial(_merge, boxes={}), "CONCATENATION")


def _merge(sweep: Sweep, node: Node, boxes: dict[Tensor, Box]) -> Replacement:
    if node.op != "CONCATENATION":
        return None
    axis = node.attrs["axis"] % node.output.rank
    runs: list[tuple[Tensor | None, Box]] = []
    for tensor in node.present_inputs:
        box = box_of(sweep, tensor, boxes)
        joined = _join(runs[-1][1], box, axis) if runs else None
        if joined:
            runs[-1] = (None, joined)
        else:
            runs.append((tensor, box))
    if len(runs) == len(node.inputs):
        return None

    nodes: list[Node] = []
    parts: list[Tensor | None] = []
    for part, (source, start, shape) in runs:
        if part is None and shape != source.shape:
            part = fresh(source, shape)
            nodes.append(Node("SLICE", [source, constant(start, np.int32), constant(shape, np.int32)], [part]))
        parts.append(part or source)
    return [*nodes, node.like(inputs=parts)]


def _join(first: Box, second: Box, axis: int) -> Box | None:
    following = with_axis(first.start, axis, first.start[axis] + first.shape[axis])
    if second.source is not first.source or second.start != following:
        return None
    return first._replace(shape=with_axis(first.shape, axis, first.shape[axis] + second.shape[axis]))


def box_of(sweep: Sweep, tensor: Tensor, known: dict[Tensor, Box] | None = None) -> Box:
    """The part of another tensor that `tensor` is; failing that, the whole of itself."""
    known = {} if known is None else known
    node = sweep.producer(tensor, "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V")
    if node and tensor not in known and (node.op == "SPLIT" or has_constant_parameters(node)):
        source = node.input(node.op == "SPLIT")
        for part, spans in zip(node.outputs, spans_taken(node), strict=True):
            if part.shape == tuple(span.length for span in spans) and all(span.step == 1 for span in spans):
                known[part] = Box(source, tuple(span.start for span in spans), part.shape)
    return known.get(tensor) or Box(tensor, (0,) * tensor.rank, tensor.shape)
