"""Dense layers and batched matrix products."""

from __future__ import annotations

import math

from ..graph import Node, Tensor
from .product import emit_matmul
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.registry import kernel
from .toolkit.viewing import rearrange


@kernel("FULLY_CONNECTED")
def fully_connected(ctx: Lowering, node: Node) -> None:
    units, depth = node.input(1).shape
    b = rearrange(ctx, node.input(1), (units, depth), (1, 0), (1, depth, units))
    emit_matmul(ctx, "dense", node.input(0), b, node.optional(2), node.output)


@kernel("BATCH_MATMUL")
def batch_matmul(ctx: Lowering, node: Node) -> None:
    a, b = (
        _adjoint(ctx, tensor) if node.attrs[flag] else tensor
        for tensor, flag in zip(node.present_inputs, ("adj_x", "adj_y"), strict=True)
    )
    leading, (depth, columns) = node.output.shape[:-2], b.shape[-2:]
    if b.size == depth * columns:
        b = ctx.alias(b, (1, depth, columns))
    else:
        if a.shape[:-2] != leading:
            a = broadcast(ctx, a, (*leading, *a.shape[-2:]))
        if b.size != math.prod(leading) * depth * columns:
            b = broadcast(ctx, b, (*leading, depth, columns))
        b = ctx.alias(b, (math.prod(leading), depth, columns))
    emit_matmul(ctx, "matmul", a, b, None, node.output)


def _adjoint(ctx: Lowering, tensor: Tensor) -> Tensor:
    *leading, rows, columns = tensor.shape
    shape = (math.prod(leading), rows, columns)
    return rearrange(ctx, tensor, shape, (0, 2, 1), (*leading, columns, rows))
