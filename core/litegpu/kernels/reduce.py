"""Sums, means, products and extremes over any axes, and the positions of extremes."""

from __future__ import annotations

from dataclasses import replace

from ..codegen.functions import define_function
from ..codegen.selectors import literal
from ..descriptors import LONG
from ..graph import Node, Tensor
from ..graph.sizes import is_one
from ..ops.reduce import reduced_axes, single_axis
from .integers import wrapped
from .toolkit import float_math  # noqa: F401  It defines is_nan.
from .toolkit.context import Lowering, compute_type
from .toolkit.parallel_fold import Fold, emit_reduction, fold_of, over_axes
from .toolkit.registry import NUMBERS, kernel
from .toolkit.template import as_float, fill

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
# For an int64 the rank takes two lanes, and the position the third.
define_function("""
    ivec4 better_long_candidate(ivec4 a, ivec4 b) {
      return long_less(b, a) || (long_equal(a, b) && a.z > b.z) ? a : b;
    }""")

_HOW = {"SUM": "SUM", "MEAN": "SUM", "REDUCE_ANY": "MAX", "REDUCE_ALL": "MIN"}
_HOW |= {f"REDUCE_{how}": how for how in ("PROD", "MAX", "MIN")}


def rank_of(tensor: Tensor, value: str) -> str:
    return f"float_rank({value})" if tensor.dtype.kind == "f" else value


@kernel(*_HOW, types=NUMBERS)
def reduce(ctx: Lowering, node: Node) -> None:
    source, axes, name = node.input(0), reduced_axes(node), node.op.lower()
    count = source.size // node.output.size
    if is_one(count):
        return ctx.share(node.output, source)
    how, value_type = _HOW[node.op], compute_type(source.dtype)
    if node.op == "MEAN" and value_type == "int":
        fold = Fold("add_shares({0}, {1})", "0")
        job = over_axes(ctx, name, source, axes, fold, f"share_of_mean({{0}}, {count})", wide=False)
        job = replace(job, type="ivec4", finish="value_0 = total.x + (total.x < 0 && total.y > 0 ? 1 : 0);")
    else:
        wraps = value_type == "int" and how in ("SUM", "PROD")
        job = over_axes(ctx, name, source, axes, fold_of(how, source.dtype), wide=not wraps)
        if wraps:
            job = replace(job, finish=f"value_0 = {wrapped('total', node.output.dtype)};")
        elif node.op == "MEAN" and value_type == LONG:
            job = replace(job, finish=f"value_0 = long_divide(total, long_of({count}), false);")
        elif node.op == "MEAN":
            job = replace(job, finish=f"value_0 = total / {as_float(count)};")
    emit_reduction(ctx, job, node.output)


@kernel("ARG_MAX", "ARG_MIN", types=NUMBERS)
def arg_extreme(ctx: Lowering, node: Node) -> None:
    source, flip, least = node.input(0), "~" if node.op == "ARG_MIN" else "", literal(-(2**31))
    if compute_type(source.dtype) == LONG:
        fold, lane = Fold("better_long_candidate({0}, {1})", f"0, {least}, {least}, 0"), "z"
        term = f"ivec4({flip}{{0}}.x, {flip}{{0}}.y, ~k, 0)"
    else:
        fold, lane = Fold("better_candidate({0}, {1})", least), "y"
        rank = flip + rank_of(source, "{0}")
        if source.dtype.kind == "f":
            rank = f"is_nan({{0}}) ? {least} : {rank}"
        term = f"ivec4({rank}, ~k, 0, 0)"
    job = over_axes(ctx, node.op.lower(), source, [single_axis(node)], fold, term, wide=False)
    finish = "value_0 = long_of({0});" if compute_type(node.output.dtype) == LONG else "value_0 = {0};"
    emit_reduction(ctx, replace(job, type="ivec4", finish=fill(finish, f"~total.{lane}")), node.output)
