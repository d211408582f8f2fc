"""Sums, means, products and extremes over any axes, and the positions of extremes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..codegen.functions import define_function
from ..codegen.kernel import Arguments
from ..codegen.selectors import literal
from ..graph import Node, Tensor
from ..ops.reduce import reduced_axes, single_axis
from .toolkit.context import Lowering
from .toolkit.parallel_fold import (
    LARGEST,
    LARGEST_INT,
    SMALLEST,
    SMALLEST_INT,
    SUM,
    Fold,
    Reduction,
    emit_reduction,
    over_axes,
)
from .toolkit.registry import NUMBERS, Unsupported, kernel

# Stands for an int64 that left 32 bits, and spreads through sums as NaN does.
OVERFLOWED = literal(-(2**31))

define_function(f"""
    int sum_or_overflow(int a, int b) {{
      int sum = int(uint(a) + uint(b));
      return a == {OVERFLOWED} || b == {OVERFLOWED} || ((a ^ sum) & (b ^ sum)) < 0 ? {OVERFLOWED} : sum;
    }}""")
define_function(f"""
    int product_or_overflow(int a, int b) {{
      if (a == 0 || b == 0) return 0;
      if (a == {OVERFLOWED} || b == {OVERFLOWED}) return {OVERFLOWED};
      return max(a, -a) > 2147483647 / max(b, -b) ? {OVERFLOWED} : a * b;
    }}""")

# An integer mean is kept as a quotient and a remainder, since its sum may need 64 bits.
define_function("""
    ivec4 share_of_mean(int value, int count) {
      int quotient = value < 0 ? -1 - (-1 - value) / count : value / count;
      return ivec4(quotient, int(uint(value) - uint(quotient) * uint(count)), count, 0);
    }""")
define_function("""
    ivec4 add_shares(ivec4 a, ivec4 b) {
      int count = max(a.z, b.z);
      int carry = count > 0 && a.y >= count - b.y ? 1 : 0;
      return ivec4(int(uint(a.x) + uint(b.x) + uint(carry)), a.y - carry * count + b.y, count, 0);
    }""")

# An int that orders as the float does, with both zeros alike.
define_function("""
    int float_rank(float value) {
      int bits = floatBitsToInt(value);
      return bits < 0 ? -(bits & 2147483647) : bits;
    }""")
# Candidates are (rank, ~position), so that the first of equals wins.
define_function("ivec4 better_candidate(ivec4 a, ivec4 b) { return a.x > b.x || (a.x == b.x && a.y > b.y) ? a : b; }")

_FLOAT_FOLDS = {
    "SUM": SUM,
    "MEAN": SUM,
    "REDUCE_PROD": Fold("{0} * {1}", "1.0f"),
    "REDUCE_MAX": LARGEST,
    "REDUCE_MIN": SMALLEST,
}
_INT_EXTREMES = {
    "REDUCE_MAX": LARGEST_INT,
    "REDUCE_ANY": LARGEST_INT,
    "REDUCE_MIN": SMALLEST_INT,
    "REDUCE_ALL": SMALLEST_INT,
}
_LIMITS = "constant axes; an int64 result must fit 32 bits"


def integer_fold(dtype: np.dtype, product: bool = False) -> Fold:
    """A sum or a product, to be stored through `integer_result`."""
    if dtype.itemsize == 8:
        return Fold("product_or_overflow({0}, {1})", "1") if product else Fold("sum_or_overflow({0}, {1})", "0")
    return Fold("int(uint({0}) * uint({1}))", "1") if product else Fold("int(uint({0}) + uint({1}))", "0")


def integer_result(ctx: Lowering, node: Node, args: Arguments) -> str:
    """Sets `value_0` to `total`, wrapped as the output's type does. Adds what it needs to `args`."""
    dtype = node.output.dtype
    if dtype.itemsize == 8:
        args["flag"], code = ctx.error_flag(f"an int64 {node.op} does not fit the 32 bits that the GPU computes in")
        return f"if (total == {OVERFLOWED}) args.flag.Write({code}, 0);\nvalue_0 = total;"
    spare = 32 - 8 * dtype.itemsize
    if dtype.kind == "u":
        return f"value_0 = total & {np.iinfo(dtype).max};"
    return f"value_0 = (total << {spare}) >> {spare};"


def rank_of(tensor: Tensor, value: str) -> str:
    return f"float_rank({value})" if tensor.dtype.kind == "f" else value


def require_constant_axes(node: Node) -> None:
    if not node.input(1).is_constant:
        raise Unsupported("its axes are not constant")


@kernel(*{**_FLOAT_FOLDS, **_INT_EXTREMES}, types=NUMBERS, limits=_LIMITS)
def reduce(ctx: Lowering, node: Node) -> None:
    require_constant_axes(node)
    source, axes, name = node.input(0), reduced_axes(node), node.op.lower()
    count = source.size // node.output.size
    job: Reduction
    if count == 1:
        ctx.views[node.output] = ctx.view(source)
        return
    if source.dtype.kind == "f":
        job = over_axes(ctx, name, source, axes, _FLOAT_FOLDS[node.op])
        if node.op == "MEAN":
            job = replace(job, finish=f"value_0 = total / {literal(float(count))};")
    elif node.op in _INT_EXTREMES:
        job = over_axes(ctx, name, source, axes, _INT_EXTREMES[node.op])
    elif node.op == "MEAN":
        fold = Fold("add_shares({0}, {1})", "0")
        job = over_axes(ctx, name, source, axes, fold, f"share_of_mean({{0}}, {count})", wide=False)
        job = replace(job, type="ivec4", finish="value_0 = total.x + (total.x < 0 && total.y > 0 ? 1 : 0);")
    else:
        job = over_axes(ctx, name, source, axes, integer_fold(source.dtype, node.op == "REDUCE_PROD"), wide=False)
        job = replace(job, finish=integer_result(ctx, node, job.args))
    emit_reduction(ctx, job, node.output)


@kernel("ARG_MAX", "ARG_MIN", types=NUMBERS, limits="constant axis")
def arg_extreme(ctx: Lowering, node: Node) -> None:
    require_constant_axes(node)
    source = node.input(0)
    rank = ("~" if node.op == "ARG_MIN" else "") + rank_of(source, "{0}")
    fold = Fold("better_candidate({0}, {1})", OVERFLOWED)
    job = over_axes(ctx, node.op.lower(), source, [single_axis(node)], fold, f"ivec4({rank}, ~k, 0, 0)", wide=False)
    emit_reduction(ctx, replace(job, type="ivec4", finish="value_0 = ~total.y;"), node.output)
