"""Picks a variant for a product and emits its kernels."""

from __future__ import annotations

from ...codegen.selectors import selectors_used
from ..lowering import HALF_MAX, Lowering
from ..template import ceil_div, digits, fill
from .blocked import STAGED, Blocking, blocked_kernel
from .matrix_units import matrix_kernel, packed_weights
from .operands import Ending, finish, right_operand
from .problem import Product
from .variants import Size, ranked

_JOIN = """
    int item = GROUP_ID * {threads} + LOCAL_ID;
    if (item < {items}) {
      {write_out}
    }
"""

_TAKE_JOINED = """
    int g = {0};
    int m = {1};
    int n = {2} * 4;
    vec4 total = args.parts.Read4(item * 4);
    UNROLL for (int part = 1; part < {split}; part++) total += args.parts.Read4((part * {items} + item) * 4);
"""

# Below these, a fragment would be mostly padding.
_MATRIX_ROWS, _MATRIX_DEPTH, _MATRIX_COLUMNS = 16, 16, 8


def _suits_matrix_units(ctx: Lowering, product: Product) -> bool:
    weights, info = product.b.data, ctx.info
    return (
        ctx.half
        and info.matrix_shape is not None
        and info.subgroup_size > 0
        and weights is not None
        and product.rows >= _MATRIX_ROWS
        and product.depth >= _MATRIX_DEPTH
        and product.columns >= _MATRIX_COLUMNS
        and not product.needs_fp32
        and max(weights.max(), -weights.min()) <= HALF_MAX
    )


def emit_product(ctx: Lowering, product: Product) -> None:
    stageable = product.matrix is not None and product.batches == 1 and product.depth % 4 == 0
    producers = ctx.private_producers(product.matrix) if stageable and product.matrix else []
    width = 2 if ctx.half else 4
    size = Size(
        product.batches,
        product.rows,
        product.depth,
        product.columns,
        product.gather,
        producers[0].element_reads if producers else 0,
        width,
        width,
        _suits_matrix_units(ctx, product),
    )
    key = f"product {[int(value) for value in size]}"
    variant = ctx.choose(key, ranked(size, ctx.info))
    for producer in producers:
        producer.choice = key

    right = right_operand(ctx, product) if isinstance(variant, Blocking) else None
    ending = first_ending = finish(ctx, product, right.scales if right else None)
    items = product.batches * product.rows * product.columns4
    if variant.split > 1:
        parts = ctx.scratch((variant.split * items * 4,))
        index = f"((part * {product.batches} + g) * {product.rows} + m) * {product.columns4 * 4} + n"
        first_ending = Ending(product, {"parts": ctx.write(parts)}, f"if (wanted) args.parts.Write4(total, {index});")

    args = {**product.args, **first_ending.args}
    if isinstance(variant, Blocking):
        assert right is not None
        code, groups, threads, shared = blocked_kernel(product, variant, right, first_ending)
        args.update(right.args)
        if variant.mode == STAGED and product.matrix is not None:
            args["staged"] = ctx.read(product.matrix)
    else:
        code, groups, threads, shared = matrix_kernel(product, variant, ctx.info, first_ending)
        args["weights"] = packed_weights(product)
    used = selectors_used(code)
    args = {name: arg for name, arg in args.items() if name in used}
    last = ctx.emit(product.name, code, args, groups, threads, shared, product.lanes)

    if variant.split > 1:
        threads = ctx.threads_for(items)
        coordinates = digits("item", (product.batches, product.rows, product.columns4))
        take = fill(_TAKE_JOINED, *coordinates, split=variant.split, items=items)
        code = fill(_JOIN, threads=threads, items=items, write_out=ending.for_each(1, take, 1, 4))
        args = {"parts": ctx.read(parts), **ending.args}
        last = ctx.emit(f"{product.name}_join", code, args, ceil_div(items, threads), threads, lanes=product.lanes)
    last.write_if = "exists"
