"""Code for a product's place in the grid and for its results, which all its kernels share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor
from ...graph.sizes import divides, varies
from ..toolkit.context import Lowering
from ..toolkit.template import ceil_div, digits, fill
from .problem import Product

_TOGETHER = 8

# Compilers do not move a load above a store. So a few results are completed, with all that their followers
# load, before any is stored; else each would wait for memory in turn.
_FOR_EACH = """
    {loop}
      {vector} done[{together}];
      int done_at[{together}];
      bool done_exists[{together}];
      $repeat:held:{together}$
        int turn = lot * {together} + held;
        {take}
        {within}
        {complete}
      $end$
      {store}
    {end}
"""

_STORE = """
    $store$
      {if_all} {
        $repeat:held:{together}$
          if (done_exists[held]) args.dst.Write4(done[held], done_at[held]);
        $end$
      }
    $end$
"""

# They do move a load down into the one branch that uses it. So there are two.
_IF_ALL = """
    bool all_exist = true;
    $repeat:held:{together}$ all_exist = all_exist && done_exists[held]; $end$
    if (all_exist) {
      $repeat:held:{together}$ args.dst.Write4(done[held], done_at[held]); $end$
    } else
"""

_FINISH_VECTOR = """
    {place_row}
    {adjust}
    bool exists = wanted && row_exists;
    int out_index = exists ? row_index + n : 0;
    $inplace_update:total$
    done[held] = total;
    done_at[held] = out_index;
    done_exists[held] = exists;
"""

_FINISH_SCALARS = """
    {place_row}
    {adjust}
    UNROLL for (int lane = 0; lane < {most}; lane++) {
      bool exists = wanted && row_exists && n + lane < {columns};
      int out_index = exists ? row_index + n + lane : 0;
      {scalar} single = {lane_of}(total, lane);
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

    def for_each(
        self, count: int, take: str, tile_m: int, tile_n: int, unroll: bool = True, own_arrays: bool = False
    ) -> str:
        """A thread's `count` results in a tile; `take` declares `m`, `n` and `total` for the one at `turn`.

        With `own_arrays`, `turn` indexes arrays of the thread's own. With a `tile_m` of 0, any `m` may be past the end.
        """
        together = max(each for each in range(1, _TOGETHER + 1) if count % each == 0)
        loop = f"{'UNROLL' if unroll else ''} for (int lot = 0; lot < {count // together}; lot++) {{"
        product, tests, clamps = self.product, ["true"], []
        if not tile_m or not divides(tile_m, product.rows):
            tests.append(f"m < {product.rows}")
            clamps.append(f"m = min(m, {product.rows - 1});")
        if not divides(tile_n, product.columns4 * 4):
            tests.append(f"n < {product.columns}")
            clamps.append(f"n = min(n, {product.columns4 * 4 - 4});")
        if_all = fill(_IF_ALL, together=together) if clamps and together > 1 else ""
        return fill(
            _FOR_EACH,
            loop=f"$repeat:lot:{count // together}$" if own_arrays else loop,
            end="$end$" if own_arrays else "}",
            together=together,
            vector=product.arithmetic.vector,
            take=take,
            within="\n".join([f"bool wanted = {' && '.join(tests)};", *clamps]),
            complete=self.complete,
            store=fill(self.store, together=together, if_all=if_all),
        )


def finish(ctx: Lowering, product: Product, column_scale: str | None) -> Ending:
    """Adds the bias, runs the followers and writes the output."""
    args: Arguments = {"dst": ctx.write(product.output)}
    adjust, bias, channel = [], product.bias, f"{product.first_channel} + n"
    if column_scale:
        adjust.append(f"total *= {column_scale};")
    if bias is not None and bias.value is not None:
        groups = bias.size // product.columns
        rows = bias.value.reshape((groups, product.columns)).pad_to(1, 4)
        args["bias"] = ctx.linear(rows) if rows.dtype.kind == "f" else BufferDescriptor(rows)
        adjust.append(f"total += args.bias.Read({f'g * {product.columns4} + ' if groups > 1 else ''}(n >> 2));")
    elif bias is not None:
        args["bias"] = ctx.read(bias)
        lanes = [f"args.bias.Read(min({channel} + {i}, {bias.size - 1}))" for i in range(4)]
        adjust.append(f"total += vec4({', '.join(lanes)});")
    code = fill(
        _FINISH_VECTOR if product.lanes == 4 else _FINISH_SCALARS,
        place_row=product.place_row,
        adjust="\n".join(adjust),
        columns=product.columns,
        scalar=product.arithmetic.scalar,
        lane_of=product.arithmetic.lane_of,
        most=4 if varies(product.columns) else min(product.columns, 4),
    )
    return Ending(product, args, code, _STORE if product.lanes == 4 else "")
