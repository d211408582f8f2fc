"""The product whose left operand is a plain matrix."""

from __future__ import annotations

from ...graph import Tensor
from ...graph.sizes import divides, in_fours, typical
from ..toolkit.context import Lowering
from ..toolkit.expression import materialise
from .arithmetic import arithmetic_of
from .emit import emit_product
from .problem import Product
from .vector import emit_vector, is_vector

_WORTH_A_COPY = 1 << 17


def gather_once(ctx: Lowering, a: Tensor, columns: int) -> None:
    """A large, scattered left operand is cheaper to copy than to gather in every tile."""
    if typical(a.size) >= _WORTH_A_COPY and ctx.view(a).layout.inner[1] != 1 and typical(columns) > 32:
        materialise(ctx, a)


def matmul_product(ctx: Lowering, name: str, a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> Product:
    """`b` has shape (batches, depth, columns); `a` may have any shape that gives (batches, rows, depth)."""
    batches, depth, columns = b.shape
    rows = a.size // (batches * depth)
    gather_once(ctx, a, columns)
    arithmetic = arithmetic_of(a, b, ctx.info)
    load_a = f"a = {arithmetic.read(4, 'g, m, k')};"
    if not in_fours(depth, a.size):
        reads = [arithmetic.read(1, f"g, m, min(k + {i}, {depth - 1})") for i in range(4)]
        lanes = (f"lanes.{lane} = k + {i} < {depth} ? {reads[i]} : lanes.{lane};" for i, lane in enumerate("xyzw"))
        load_a = arithmetic.lane_by_lane("\n".join(lanes))
    return Product(
        name,
        batches,
        rows,
        depth,
        columns,
        load_a,
        load_a,
        f"a = {arithmetic.read(arithmetic.wide, 'g, m, k')};" if divides(arithmetic.wide, depth) else None,
        {"src": ctx.read(a, (batches, rows, depth))},
        b,
        bias,
        output,
        f"int row_index = (g * {rows} + m) * {columns};\nbool row_exists = true;",
        plain=True,
        gather=1 if in_fours(depth, a.size) and ctx.view(a).layout.aligned(4) else 4,
        needs_fp32=a.needs_fp32,
        arithmetic=arithmetic,
    )


def emit_matmul(ctx: Lowering, name: str, a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> None:
    product = matmul_product(ctx, name, a, b, bias, output)
    (emit_vector if is_vector(ctx, product) else emit_product)(ctx, product)
