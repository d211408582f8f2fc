"""Emits a product whose variant is still open, and writes its kernels once fusion has chosen one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...codegen.kernel import Kernel
from ...codegen.selectors import drop_unused_arguments
from ...codegen.slots import parse
from ...graph import Origin
from ...graph.sizes import at_most, typical, varies
from ..toolkit.context import Lowering
from ..toolkit.matrices import Matrix
from ..toolkit.registry import Unsupported
from ..toolkit.template import ceil_div, digits, fill
from ..toolkit.weights import weights_of
from .arithmetic import Bytes
from .blocked import Blocking, blocked_kernel
from .byte_operand import ByteWeights, ComputedBytes, with_constant_terms
from .costs import Size
from .ending import Ending, finish
from .lanes import Lanes, lanes_kernel
from .matrix_units import matrix_kernel
from .problem import Product
from .right_operand import Computed
from .variants import Variant, estimates, for_processors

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
    {vector} total = args.parts.Read4(item * 4);
    UNROLL for (int part = 1; part < {split}; part++) total += args.parts.Read4((part * {items} + item) * 4);
"""

# Below these, a fragment would be mostly padding.
_MATRIX_ROWS, _MATRIX_DEPTH, _MATRIX_COLUMNS = 16, 16, 8


@dataclass(eq=False, kw_only=True)
class OpenProduct(Kernel):
    """It has its arguments and takes followers, but has no body: the best one depends on its neighbours."""

    product: Product
    right: Matrix
    ending: Ending
    size: Size
    # Without its followers'.
    own_origins: tuple[Origin, ...] = ()
    # Set once it is no longer open.
    variant: Variant | None = None

    @property
    def takes_followers(self) -> bool:
        return True


def size_of(ctx: Lowering, product: Product, right: Matrix | None = None) -> Size:
    half, info = ctx.half and not product.exact, ctx.info
    batches, rows, depth, columns = map(typical, (product.batches, product.rows, product.depth, product.columns))
    # A variant is right for any size, but must keep within the driver's limit on loops for the deepest.
    depth = at_most(product.depth) if info.max_loop_trips else depth
    large = rows >= _MATRIX_ROWS and depth >= _MATRIX_DEPTH and columns >= _MATRIX_COLUMNS
    allowed, width = half and not product.needs_fp32 and info.matrix_shape is not None, 2 if half else 4
    if isinstance(product.arithmetic, Bytes):
        allowed, width = info.integer_matrix_shape is not None, 1
    eights = right.eights() if large and allowed and info.subgroup_size and right else None
    most_rows = max(at_most(product.rows), rows) if varies(product.rows) else 0
    unpacking = eights.unpacking if eights else 0
    b_bytes = width if right is None or width == 1 else 2 if right.halves else 4
    return Size(
        batches,
        rows,
        depth,
        columns,
        product.gather,
        0,
        width,
        b_bytes,
        bool(eights),
        most_rows,
        unpacking,
        bool(product.spread),
    )


def takes_lanes(ctx: Lowering, product: Product) -> bool:
    """For a product of constant floats."""
    size = size_of(ctx, product, weights_of(ctx, product.b, ctx.half))
    return ctx.info.matrix_lanes and size.matrix_units and not size.unpacking


def emit_product(ctx: Lowering, product: Product) -> OpenProduct:
    b, product.exact = product.b, product.exact or ctx.exact
    right: Matrix
    if isinstance(product.arithmetic, Bytes):
        right = ByteWeights(ctx, b) if b.is_constant else ComputedBytes(ctx, b)
        product.bias = with_constant_terms(product.bias, b, product.arithmetic.a_zero)
    else:
        right = weights_of(ctx, b, ctx.half and not product.exact) if b.is_constant else Computed(ctx, b)
    ending, size = finish(ctx, product, right.column_scale), size_of(ctx, product, right)
    if not for_processors(size, ctx.info) and not estimates(size, ctx.info):
        raise Unsupported("it needs more work groups than the device can dispatch, or more room for partial sums")
    args = {**product.args, **ending.args, **right.args}
    made = OpenProduct(
        product.name,
        (),
        args,
        0,
        0,
        (),
        product.lanes,
        "exists",
        staged_as=product.arithmetic.packed,
        product=product,
        right=right,
        ending=ending,
        size=size,
    )
    made.own_origins = ctx.add(made).origins
    return made


def write_variant(ctx: Lowering, kernel: OpenProduct, variant: Variant, link: str = "") -> list[Kernel]:
    """Gives `kernel` its body. If the depth is split, it only joins the sums, and another kernel comes before it."""
    product, ending = kernel.product, kernel.ending
    assert isinstance(variant, Lanes) or not product.spread
    items = product.batches * product.rows * product.columns4
    kernels: list[Kernel] = [kernel]
    if variant.split > 1:
        parts = ctx.scratch((variant.split * items * 4,), product.arithmetic.sum_type)
        index = f"((part * {product.batches} + g) * {product.rows} + m) * {product.columns4 * 4} + n"
        ending = Ending(product, {"parts": ctx.write(parts)}, f"if (wanted) args.parts.Write4(total, {index});")
        kernels.insert(0, Kernel(kernel.name, (), kernel.args, 0, 0, origins=kernel.own_origins, choice=kernel.choice))
        kernel.name, kernel.args = f"{kernel.name}_join", {**kernel.args, "parts": ctx.read(parts)}
        kernel.threads = ctx.threads_for(items)
        kernel.groups = ceil_div(items, kernel.threads)
        coordinates = digits("item", (product.batches, product.rows, product.columns4))
        take = fill(_TAKE_JOINED, *coordinates, split=variant.split, items=items, vector=product.arithmetic.vector)
        write_out = kernel.ending.for_each(1, take, 1, 4)
        kernel.body = parse(fill(_JOIN, threads=kernel.threads, items=items, write_out=write_out))
        if product.plain and product.lanes == 4:
            giving = replace(kernel.ending, complete=f"{kernel.ending.complete}\nvalue_0 = total;")
            kernel.element = parse(f"{{\nint item = out_index / 4;\n{giving.for_each(1, take, 1, 4)}\n}}\n")
            kernel.element_reads = variant.split

    if isinstance(variant, Blocking):
        written = blocked_kernel(product, variant, kernel.right, ending, ctx.info, link)
    elif isinstance(variant, Lanes):
        written = lanes_kernel(product, variant, kernel.right, ending)
    else:
        eights = kernel.right.eights()
        assert eights is not None
        written = matrix_kernel(product, variant, eights, ending, ctx.info)
    first = kernels[0]
    first.body, first.groups, first.threads = parse(written.code), written.groups, written.threads
    ctx.check_groups(first.groups, 1)
    first.multiplies = product.batches * product.rows * product.depth * product.columns
    first.args, first.shared = {**first.args, **written.args}, tuple(written.shared)
    if first is not kernel:
        first.args.update(ending.args)
    for each in kernels:
        drop_unused_arguments(each)
    return kernels
