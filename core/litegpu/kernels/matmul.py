"""Dense layers and batched matrix products."""

from __future__ import annotations

import math

from ..graph import Node, Tensor
from .expression import broadcast, materialise
from .lowering import Lowering
from .product import Product, emit_product
from .registry import kernel
from .views import rearrange

# A scattered operand this large is cheaper to gather once than in every tile.
_WORTH_A_COPY = 1 << 17


def matmul_product(ctx: Lowering, name: str, a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> Product:
    """`b` has shape (batches, depth, columns); `a` may have any shape that gives (batches, rows, depth)."""
    batches, depth, columns = b.shape
    rows = a.size // (batches * depth)
    if a.size >= _WORTH_A_COPY and ctx.view(a).layout.inner[1] != 1 and columns > 32:
        materialise(ctx, a)
    load_a = "a = args.src.Read4(g, m, k);"
    if depth % 4:
        lanes = [f"k + {i} < {depth} ? args.src.Read(g, m, min(k + {i}, {depth - 1})) : 0.0f" for i in range(4)]
        load_a = f"a = vec4({', '.join(lanes)});"
    return Product(
        name,
        batches,
        rows,
        depth,
        columns,
        load_a,
        load_a,
        "a = args.src.ReadHalf8(g, m, k);" if depth % 8 == 0 else None,
        {"src": ctx.read(a, (batches, rows, depth))},
        b,
        bias,
        output,
        f"int row_index = (g * {rows} + m) * {columns};\nbool row_exists = true;",
        matrix=a,
        gather=1 if depth % 4 == 0 and ctx.view(a).layout.aligned(4) else 4,
        needs_fp32=a.needs_fp32,
    )


def emit_matmul(ctx: Lowering, name: str, a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> None:
    emit_product(ctx, matmul_product(ctx, name, a, b, bias, output))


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
    return rearrange(
        ctx, tensor.like(packed=None) if tensor.is_constant else tensor, shape, (0, 2, 1), (*leading, columns, rows)
    )
