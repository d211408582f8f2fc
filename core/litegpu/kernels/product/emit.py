"""Picks a variant for a product and emits its kernels."""

from __future__ import annotations

from typing import NamedTuple

from ...codegen.kernel import Kernel
from ...codegen.selectors import selectors_used
from ...graph import Tensor
from ..toolkit.context import HALF_MAX, Lowering
from ..toolkit.template import ceil_div, digits, fill
from .blocked import STAGED, Blocking, blocked_kernel
from .chains import Apart, Chained, next_layer, ranked_pairs
from .costs import Size
from .ending import Ending, finish, right_operand
from .matrix_units import matrix_kernel, packed_weights
from .problem import Product
from .variants import Variant, ranked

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


class _Promise(NamedTuple):
    """What the first of two products has chosen for the second."""

    key: str
    pair: Chained | Apart
    head: Kernel


def _may_use_matrix_units(ctx: Lowering, rows: int, depth: int, columns: int) -> bool:
    large = rows >= _MATRIX_ROWS and depth >= _MATRIX_DEPTH and columns >= _MATRIX_COLUMNS
    return large and ctx.half and ctx.info.matrix_shape is not None and ctx.info.subgroup_size > 0


def size_of(ctx: Lowering, product: Product, staged_reads: int = 0) -> Size:
    shape, weights, width = (product.rows, product.depth, product.columns), product.b.data, 2 if ctx.half else 4
    matrix_units = (
        _may_use_matrix_units(ctx, *shape)
        and weights is not None
        and not product.needs_fp32
        and max(weights.max(), -weights.min()) <= HALF_MAX
    )
    return Size(product.batches, *shape, product.gather, staged_reads, width, width, bool(matrix_units))


def _next_product(ctx: Lowering, product: Product, size: Size) -> tuple[Tensor, Size] | None:
    """The output and the size of a product that might be chained to this one."""
    # A chain holds its input and its output at once.
    if product.batches > 1 or product.lanes != 4 or ctx.priority == "min_memory_usage":
        return None
    node = next_layer(ctx, product.output, product.columns)
    if node is None or node.output in ctx.promises:
        return None
    shape = product.rows, product.columns, node.output.shape[-1]
    return node.output, Size(1, *shape, 1, 0, size.a_bytes, size.b_bytes, _may_use_matrix_units(ctx, *shape))


def emit_product(ctx: Lowering, product: Product) -> None:
    stageable = product.matrix is not None and product.batches == 1 and product.depth % 4 == 0
    producers = ctx.private_producers(product.matrix) if stageable and product.matrix else []
    size = size_of(ctx, product, producers[0].element_reads if producers else 0)

    if promise := ctx.promises.pop(product.output, None):
        key = promise.key
        ctx.time_for(key)
        if isinstance(promise.pair, Chained):
            emit_variant(ctx, product, promise.pair.second).head = promise.head
        else:
            emit_variant(ctx, product, ranked(size, ctx.info)[: promise.pair.rank + 1][-1])
    elif (later := _next_product(ctx, product, size)) and (pairs := ranked_pairs(size, later[1], ctx.info)):
        key = f"products {[list(map(int, each)) for each in (size, later[1])]}"
        pair = ctx.choose(key, pairs)
        ctx.promises[later[0]] = _Promise(key, pair, emit_variant(ctx, product, pair.first, isinstance(pair, Chained)))
    else:
        key = f"product {list(map(int, size))}"
        emit_variant(ctx, product, ctx.choose(key, ranked(size, ctx.info)))
    for producer in producers:
        producer.choice = key


def emit_variant(ctx: Lowering, product: Product, variant: Variant, hands_over: bool = False) -> Kernel:
    """Returns the kernel that writes the output."""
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
        code, groups, threads, shared = blocked_kernel(product, variant, right, first_ending, hands_over)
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
    return last
