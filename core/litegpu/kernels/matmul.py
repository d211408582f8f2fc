"""Dense layers and batched matrix products."""

from __future__ import annotations

import math

from ..descriptors import DataType
from ..graph import Node, Tensor
from .product import emit_matmul, emit_product
from .product.dense import matmul_product
from .product.emit import takes_lanes
from .product.problem import Spread
from .product.vector import RowNorm, emit_vector, is_vector
from .toolkit.context import Lowering
from .toolkit.expression import broadcast, emit_expression
from .toolkit.registry import kernel
from .toolkit.viewing import rearrange


@kernel("FULLY_CONNECTED")
def fully_connected(ctx: Lowering, node: Node) -> None:
    units, depth = node.input(1).shape
    b = rearrange(ctx, node.input(1), (units, depth), (1, 0), (1, depth, units))
    emit_matmul(ctx, "dense", node.input(0), b, node.optional(2), node.output)


@kernel("NORMALIZED_DENSE")
def normalized_dense(ctx: Lowering, node: Node) -> None:
    (units, depth), gains = node.input(1).shape, node.optional(3)
    x, b = ctx.alias(node.input(0), (depth,)), rearrange(ctx, node.input(1), (units, depth), (1, 0), (1, depth, units))
    product = matmul_product(ctx, "dense", x, b, node.optional(2), node.output)
    if is_vector(ctx, product, normalised=True):
        return emit_vector(ctx, product, RowNorm(float(node.attrs["gain"]), float(node.attrs["epsilon"]), gains))
    normalised = ctx.scratch((depth,))
    ctx.lower(Node("NORMALIZE", [x], [normalised], {**node.attrs, "axes": (0,), "centred": False}))
    if gains:
        operands, normalised = [normalised, ctx.alias(gains, (depth,))], ctx.scratch((depth,))
        emit_expression(ctx, "{0} * {1}", operands, normalised)
    emit_matmul(ctx, "dense", normalised, b, node.optional(2), node.output)


@kernel("SCALED_DENSE")
def scaled_dense(ctx: Lowering, node: Node) -> None:
    x, weights, bias = node.present_inputs
    b = rearrange(ctx, weights, weights.shape, (1, 0), (1, *reversed(weights.shape)))
    product, storage = matmul_product(ctx, "dense", x, b, bias, node.output), ctx.view(x).storage
    # Floats from the host may lie so far from zero that halves would lose their spread.
    if (storage.may_narrow or storage.data_type is DataType.FLOAT16) and takes_lanes(ctx, product):
        product.spread = Spread(node.attrs["centred"], float(node.attrs["gain"]), float(node.attrs["epsilon"]))
        emit_product(ctx, product)
    else:
        normalised = ctx.scratch(x.shape)
        ctx.lower(Node("NORMALIZE", [x], [normalised], node.attrs))
        emit_matmul(ctx, "dense", normalised, b, bias, node.output)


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
