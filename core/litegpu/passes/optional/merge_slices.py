"""Where a concatenation puts adjacent slices of one tensor back together, takes them as one.

CONCATENATION(x[..., :8], x[..., 8:], y)      becomes      CONCATENATION(x, y)
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph import Graph, Node, Shape, Tensor, constant
from ...ops.operands import static_ints, with_axis
from ...ops.views import Span, strided_selection
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, rewrite


class Box(NamedTuple):
    source: Tensor
    start: Shape
    shape: Shape


def merge_slices(graph: Graph) -> Graph:
    return rewrite(graph, partial(_merge, parts_of_splits={}), "CONCATENATION")


def _merge(sweep: Sweep, node: Node, parts_of_splits: dict[Tensor, Box]) -> Replacement:
    if node.op != "CONCATENATION":
        return None
    axis = node.attrs["axis"] % node.output.rank
    runs: list[tuple[Tensor | None, Box]] = []
    for tensor in node.present_inputs:
        box = box_of(sweep, tensor, parts_of_splits)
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
    origin, parts_of_splits = (0,) * tensor.rank, {} if known is None else known
    node = sweep.producer(tensor, "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V")
    if node and node.op in ("SPLIT", "SPLIT_V"):
        if tensor not in parts_of_splits:
            source, axis_input = (node.input(1), 0) if node.op == "SPLIT" else (node.input(0), 2)
            axis, start = static_ints(node, axis_input)[0] % source.rank, 0
            for part in node.outputs:
                parts_of_splits[part] = Box(source, with_axis(origin, axis, start), part.shape)
                start += part.shape[axis]
        return parts_of_splits[tensor]
    if node and has_constant_parameters(node):
        source = node.input(0)
        if node.op == "SLICE":
            return Box(source, static_ints(node, 1), tensor.shape)
        selection = strided_selection(node, source.shape, *(static_ints(node, position) for position in (1, 2, 3)))
        starts = tuple(taken.start for taken in selection if isinstance(taken, Span) and taken.step == 1)
        if len(starts) == len(selection):
            return Box(source, starts, tensor.shape)
    return Box(tensor, origin, tensor.shape)
