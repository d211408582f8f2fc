"""Finds the mask that a node applies to attention's scores, behind the copies that exporters make of it.

mask -> CAST -> CONCATENATION(one for each head) -> NOT_EQUAL(0) -> SELECT_V2(scores, -1e4)      reads `mask` itself
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...descriptors import Layout
from ...graph import Node, Tensor, constant
from ...graph.sizes import typical
from ...ops.attention import MASK_GAP
from ..folding import folded
from .polynomials import VIEWS, moved
from .rewriting import Sweep, has_constant_parameters

# With fewer keys, skipping some would not pay for finding which.
_FEWEST_KEYS = 257
_MOST_STEPS = 8


class Mask(NamedTuple):
    source: Tensor
    # Which of its elements each score meets.
    layout: Layout
    # What replaces a score where the mask is zero; None if the mask is added.
    masked_score: float | None


def masks_of(sweep: Sweep, node: Node) -> Iterator[tuple[Tensor, Mask]]:
    """Each way to take `node` as masking an operand."""
    ways: list[tuple[Tensor, Tensor, float | None]] = []
    if node.op == "ADD":
        ways = [(node.input(side), node.input(1 - side), None) for side in (0, 1)]
    elif node.op == "SELECT_V2" and node.input(2).is_constant and node.input(2).size == 1:
        ways = [(node.input(1), node.input(0), float(node.input(2).known.array().item()))]
    for operand, mask, masked_score in ways:
        if operand.size == node.output.size:
            source, layout = _behind_copies(sweep, mask, masked_score is not None, _MOST_STEPS)
            if stretched := layout.broadcast(mask.shape, node.output.shape):
                yield operand, Mask(source, stretched, masked_score)
            elif stretched := Layout.dense(mask.size).broadcast(mask.shape, node.output.shape):
                yield operand, Mask(mask, stretched, masked_score)


def _behind_copies(sweep: Sweep, tensor: Tensor, is_test: bool, steps: int) -> tuple[Tensor, Layout]:
    """With `is_test`, all that matters of an element is whether it is zero."""
    node, itself = sweep.producer(tensor), (tensor, Layout.dense(tensor.size))
    if node is None or not steps or not node.inputs or node.input(0).dtype.name not in ("bool", "float32"):
        return itself
    first, shape = node.input(0), tensor.shape
    tests = node.op == "NOT_EQUAL" and node.input(1).is_constant and node.input(1).known.peak == 0
    repeats = node.op == "CONCATENATION" and all(each is first for each in node.inputs)
    passes_on = node.op in VIEWS | {"BROADCAST_TO"} and has_constant_parameters(node)
    if not (repeats or passes_on or (is_test and (tests or (node.op == "CAST" and first.dtype == bool)))):
        return itself
    source, behind = _behind_copies(sweep, first, is_test, steps - 1)
    if repeats:
        axis = node.attrs["axis"] % tensor.rank
        outer, inner = first.shape[:axis], first.shape[axis:]
        layout = behind.broadcast((*outer, 1, *inner), (*outer, len(node.inputs), *inner))
    else:
        layout = moved(behind, node) if node.op in VIEWS else behind.broadcast(first.shape, shape)
    return (source, layout) if layout else itself


def spans_of(mask: Mask, keys: int, nodes: list[Node]) -> Tensor | None:
    """The keys that count in each row of the mask, where those are worth knowing. A new node goes in `nodes`."""
    if typical(keys) < _FEWEST_KEYS:
        return None
    axes = mask.layout.by_axis((mask.layout.size // keys, keys))
    in_rows = axes is not None and axes[1] == [(keys, 1)] and not any(stride % keys for _, stride in axes[0])
    if not in_rows or not (mask.masked_score is None or mask.masked_score < -MASK_GAP):
        return None
    spans = Tensor("spans", (mask.source.size // keys, 2), np.dtype(np.int32))
    node = Node("MASK_SPANS", [mask.source], [spans], {"keys": keys, "masked_score": mask.masked_score})
    if mask.source.value is not None and not mask.source.value.varies:
        return constant(folded(node, [mask.source.value])[0])
    nodes.append(node)
    return spans
