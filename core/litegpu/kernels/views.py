"""Operators that move no data: their outputs are views, or their inputs are written into place."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import View
from ..graph import Node, Tensor
from ..graph.sizes import is_one
from ..ops.views import permutation, spans_taken
from .slicing import emit_moving_slice
from .toolkit.context import Lowering
from .toolkit.expression import broadcast, emit_copy, materialise
from .toolkit.picking import emit_picked, scalar
from .toolkit.registry import MOVABLE, Unsupported, kernel
from .toolkit.viewing import part, transpose

# Each may take a binding.
_MOST_SCALARS = 6


@kernel("RESHAPE", "SQUEEZE", "EXPAND_DIMS", types=MOVABLE | {"complex64"})
def reshape(ctx: Lowering, node: Node) -> None:
    ctx.share(node.output, node.input(0))


@kernel("TRANSPOSE", types=MOVABLE)
def transpose_op(ctx: Lowering, node: Node) -> None:
    ctx.share(node.output, transpose(ctx, node.input(0), permutation(node)))


@kernel("BROADCAST_TO", types=MOVABLE)
def broadcast_to(ctx: Lowering, node: Node) -> None:
    ctx.share(node.output, broadcast(ctx, node.input(0), node.output.shape))


@kernel("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", types=MOVABLE)
@kernel("REVERSE_V2", types=MOVABLE, limits="constant axes")
def strided(ctx: Lowering, node: Node) -> None:
    source = node.input(1 if node.op == "SPLIT" else 0)
    if any(tensor is not source and not tensor.is_constant for tensor in node.present_inputs):
        if node.op in ("SLICE", "STRIDED_SLICE"):
            return emit_moving_slice(ctx, node)
        raise Unsupported("its axes are not constant")
    axes = ctx.view(source).layout.by_axis(source.shape)
    if axes is None or any(len(runs) > 1 for runs in axes):
        materialise(ctx, source)
    view = ctx.view(source)
    for output, spans in zip(node.outputs, spans_taken(node), strict=True):
        if output.size:
            layout = view.layout.sliced(source.shape, *([span[part] for span in spans] for part in range(3)))
            assert layout is not None
            ctx.views[output] = View(view.storage, layout)


def _list_scalars(ctx: Lowering, inputs: list[Tensor], output: Tensor) -> None:
    """Such as the start of a slice, in one kernel."""
    args: Arguments = {"dst": ctx.write(output)}
    *others, last = (scalar(ctx, args, f"part{position}", tensor) for position, tensor in enumerate(inputs))
    choices = "".join(f"at == {position} ? {value} : " for position, value in enumerate(others))
    emit_picked(ctx, "list", f"picked = {choices}{last};", args, in_fours=False)


@kernel("CONCATENATION", "PACK", types=MOVABLE, takes_empty=True)
def concatenate(ctx: Lowering, node: Node) -> None:
    """Each input is copied to its view of the output, and each copy fuses into that input's producer."""
    output, inputs = node.output, [tensor for tensor in node.present_inputs if tensor.size]
    if len(inputs) == 1:
        return ctx.share(output, inputs[0])
    axis = node.attrs["axis"] % output.rank
    outer, inner = output.shape[:axis], inputs[0].shape[axis:]
    if all(tensor is inputs[0] for tensor in inputs):
        repeated = broadcast(ctx, ctx.alias(inputs[0], (*outer, 1, *inner)), (*outer, len(inputs), *inner))
        return ctx.share(output, repeated)
    if output.dtype == np.int32 and len(inputs) <= _MOST_SCALARS and all(is_one(tensor.size) for tensor in inputs):
        return _list_scalars(ctx, inputs, output)
    ctx.allocate(output)
    start = 0
    for tensor in inputs:
        count = 1 if node.op == "PACK" else tensor.shape[axis]
        emit_copy(ctx, tensor, part(ctx, output, output.shape, axis, start, count))
        start += count
