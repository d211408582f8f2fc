"""Operators that read shapes, or make a tensor from a few numbers. Most are folded before they get here."""

from __future__ import annotations

import numpy as np

from ..graph import Node, constant
from ..passes.folding import folded
from .layout import stretch
from .pad import emit_pad
from .toolkit.context import Lowering
from .toolkit.expression import CHECK_INPUTS, Failure, emit_expression, read_as
from .toolkit.registry import MOVABLE, kernel


@kernel("SHAPE", "RANK", "ZEROS_LIKE", "RANGE", types=MOVABLE, limits="becomes a constant", takes_empty=True)
def known_beforehand(ctx: Lowering, node: Node) -> None:
    """A RANGE's inputs are constants by now, since they decide its shape. The others read no value."""
    values = [tensor.value if node.op == "RANGE" else None for tensor in node.present_inputs]
    ctx.share(node.output, constant(folded(node, values)[0]))


@kernel("FILL", types=MOVABLE)
def fill_with(ctx: Lowering, node: Node) -> None:
    stretch(ctx, node.input(1), (), node.output.shape, node.output)


@kernel("BROADCAST_ARGS", types=frozenset({"int32", "int64"}))
def broadcast_args(ctx: Lowering, node: Node) -> None:
    output, shapes = node.output, []
    for shape in node.present_inputs:
        shapes.append(ctx.scratch(output.shape, output.dtype))
        emit_pad(ctx, shape, ((output.size - shape.size, 0),), shapes[-1], constant(np.ones((), output.dtype)))
    clash = Failure("{0} != {1} && {0} != 1 && {1} != 1", f"BROADCAST_ARGS: the shapes do not fit; {CHECK_INPUTS}")
    sizes = [read_as(ctx, shape, output.shape, "int") for shape in shapes]
    emit_expression(ctx, "{0} == 1 ? {1} : {0}", sizes, output, result_type="int", failure=clash, name="broadcast_args")
