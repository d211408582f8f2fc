"""Code for a product's right operand and for its results, which all its kernels share."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor, View
from ...graph import Tensor
from ..toolkit.context import Lowering
from ..toolkit.template import ceil_div, digits, fill
from .problem import Product

# From this many, int8 weights are worth widening in the kernel rather than on the host.
_KEEP_PACKED = 1 << 20
_TOGETHER = 8

# Compilers do not move a load above a store. So a few results are completed, with all that their followers
# load, before any is stored; else each would wait for memory in turn.
_FOR_EACH = """
    {unroll} for (int first_turn = 0; first_turn < {count}; first_turn += {together}) {
      vec4 done[{together}];
      int done_at[{together}];
      UNROLL for (int held = 0; held < {together}; held++) {
        int turn = first_turn + held;
        {take}
        {within}
        {complete}
      }
      UNROLL for (int held = 0; held < {together}; held++) {
        {store}
      }
    }
"""

_FINISH_VECTOR = """
    {place_row}
    {adjust}
    bool exists = wanted && row_exists;
    int out_index = exists ? row_index + n : 0;
    $inplace_update:total$
    done[held] = total;
    done_at[held] = exists ? out_index : -1;
"""

_FINISH_SCALARS = """
    {place_row}
    {adjust}
    UNROLL for (int lane = 0; lane < {most}; lane++) {
      bool exists = wanted && row_exists && n + lane < {columns};
      int out_index = exists ? row_index + n + lane : 0;
      float single = lane_of(total, lane);
      $inplace_update:single$
      if (exists) args.dst.Write(single, out_index);
    }
"""


def locate(product: Product, tile_m: int, tile_n: int, split: int) -> tuple[str, int]:
    """Statements that declare a group's `g`, `part`, `row_tile` and `column_tile`, and the number of groups."""
    counts = (product.batches, split, ceil_div(product.rows, tile_m), ceil_div(product.columns, tile_n))
    pairs = zip(("g", "part", "row_tile", "column_tile"), digits("GROUP_ID", counts), strict=True)
    return "\n".join(f"int {name} = {value};" for name, value in pairs), math.prod(counts)


@dataclass
class Ending:
    """What becomes of `vec4 total`, the sums for (g, m, n : n + 4)."""

    product: Product
    args: Arguments
    # Statements for each result, and those that follow after several.
    complete: str
    store: str = ""

    def for_each(self, count: int, take: str, tile_m: int, tile_n: int, unroll: bool = True) -> str:
        """A thread's `count` results in a tile; `take` declares `m`, `n` and `total` for the one at `turn`."""
        product, tests, clamps = self.product, ["true"], []
        if product.rows % tile_m:
            tests.append(f"m < {product.rows}")
            clamps.append(f"m = min(m, {product.rows - 1});")
        if product.columns4 * 4 % tile_n:
            tests.append(f"n < {product.columns}")
            clamps.append(f"n = min(n, {product.columns4 * 4 - 4});")
        return fill(
            _FOR_EACH,
            unroll="UNROLL" if unroll else "",
            count=count,
            together=math.gcd(count, _TOGETHER),
            take=take,
            within="\n".join([f"bool wanted = {' && '.join(tests)};", *clamps]),
            complete=self.complete,
            store=self.store,
        )


def padded(values: np.ndarray, *multiples: int) -> np.ndarray:
    """With zeros after each axis, up to a multiple."""
    widths = [(0, -size % multiple) for size, multiple in zip(values.shape, multiples, strict=True)]
    return np.ascontiguousarray(np.pad(values, widths) if any(after for _, after in widths) else values)


@dataclass
class RightOperand:
    # An expression for B[g, {0}, n : n + 4], zero past the last row, in which `n` is a multiple of 4.
    row: str
    # Statements that set b0 to b3 to rows k to k + 3.
    block: str
    args: Arguments
    # What each column's sums must be multiplied by, where the weights stay integers.
    scales: np.ndarray | None = None


def right_operand(ctx: Lowering, product: Product) -> RightOperand:
    b, scales = product.b, None
    g = "g" if b.shape[0] > 1 else "0"
    if b.data is not None:
        small = _symmetric_bytes(b)
        if small is None:
            weights = ctx.weights(padded(ctx.weight_values(b), 1, 4, 4))
        else:
            weights, scales = BufferDescriptor(padded(small[0], 1, 4, 4)), small[1]
        args: Arguments = {"weights": weights}
        row = f"args.weights.Read<float>(({g} * {product.depth4 * 4} + {{0}}) * {product.columns4} + n / 4)"
    else:
        args = {"weights": ctx.read(b)}
        k = f"min({{0}}, {product.depth - 1})" if product.depth % 4 else "{0}"
        row = f"args.weights.Read4({g}, {k}, n)"
        if product.columns % 4:
            lanes = [f"args.weights.Read({g}, {k}, min(n + {i}, {product.columns - 1}))" for i in range(4)]
            row = f"vec4({', '.join(lanes)})"
        if product.depth % 4:
            row = f"({{0}} < {product.depth} ? {row} : vec4(0.0f))"
        if block := _transposed_block(ctx, product, g, args):
            return RightOperand(row, block, args)
    block = "\n".join(f"vec4 b{i} = {fill(row, f'(k + {i})')};" for i in range(4))
    return RightOperand(row, block, args, scales)


def _transposed_block(ctx: Lowering, product: Product, g: str, args: Arguments) -> str | None:
    """Where B lies with k innermost, four wide reads along k replace sixteen narrow ones."""
    view, (batches, depth, columns) = ctx.view(product.b), product.b.shape
    layout = view.layout.transposed(product.b.shape, (0, 2, 1))
    if layout is None or depth % 4 or not layout.aligned(4):
        return None
    args["transposed"] = ctx.read(ctx.alias(product.b, (batches, columns, depth), View(view.storage, layout)))
    reads = [f"vec4 c{i} = args.transposed.Read4({g}, min(n + {i}, {columns - 1}), k);" for i in range(4)]
    rows = [f"vec4 b{i} = vec4(c0.{lane}, c1.{lane}, c2.{lane}, c3.{lane});" for i, lane in enumerate("xyzw")]
    return "\n".join(reads + rows)


def _symmetric_bytes(b: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    packed = b.packed
    if packed is None or packed.data is None or packed.quant is None or b.size < _KEEP_PACKED:
        return None
    quant = packed.quant
    by_column = quant.per_tensor or (quant.axis == 2 and not quant.block_size)
    if packed.dtype != np.int8 or b.shape[0] > 1 or not by_column or quant.zero_point.any():
        return None
    return packed.data, np.broadcast_to(quant.scale.reshape(-1), b.shape[2])


def finish(ctx: Lowering, product: Product, scales: np.ndarray | None = None) -> Ending:
    """Adds the bias, runs the followers and writes the output."""
    args: Arguments = {"dst": ctx.write(product.output)}
    adjust, bias, channel = [], product.bias, f"{product.first_channel} + n"
    if scales is not None:
        args["scales"] = ctx.linear(scales)
        adjust.append("total *= args.scales.Read(n / 4);")
    if bias is not None and bias.data is not None:
        groups = bias.data.reshape(-1, product.columns)
        args["bias"] = ctx.linear(padded(groups, 1, 4))
        adjust.append(f"total += args.bias.Read({f'g * {product.columns4} + ' if len(groups) > 1 else ''}n / 4);")
    elif bias is not None:
        args["bias"] = ctx.read(bias)
        lanes = [f"args.bias.Read(min({channel} + {i}, {bias.size - 1}))" for i in range(4)]
        adjust.append(f"total += vec4({', '.join(lanes)});")
    code = fill(
        _FINISH_VECTOR if product.lanes == 4 else _FINISH_SCALARS,
        place_row=product.place_row,
        adjust="\n".join(adjust),
        columns=product.columns,
        most=min(product.columns, 4),
    )
    store = "if (done_at[held] >= 0) args.dst.Write4(done[held], done_at[held]);"
    return Ending(product, args, code, store if product.lanes == 4 else "")
