"""Writing at positions held in a tensor. Each output element collects its own updates, in order, so none race.

Where few elements change, only those have a thread: that of the first update to reach each.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import Access
from ..graph import Node, Shape, Tensor, constant
from ..ops.reduce import neutral
from .gather import find_row, known_inside
from .integers import wrapped
from .toolkit.context import Lowering, compute_type
from .toolkit.expression import CHECK_INPUTS, Failure, broadcast, emit_copy, emit_expression, read_as
from .toolkit.parallel_fold import fold_of
from .toolkit.picking import emit_picked, number, scalar, zero
from .toolkit.registry import MOVABLE, NUMBERS, Unsupported, kernel
from .toolkit.template import digits, fill, steps_to

# With constant targets, `order` lists the updates by row, and `starts` says where each row's begin.
_SORTED = """
    picked = {initial};
    int stop = args.starts.Read({row} + 1);
    for (int place = args.starts.Read({row}); place < stop; place++) {
      VALUE update = args.updates.ReadValue(args.order.Read(place), {column});
      picked = {combined};
    }
"""

_SEARCHED = """
    picked = {initial};
    for (int place = {start}; place < {stop}; place++) {
      if (args.targets.Read(place) == {row}) {
        VALUE update = args.updates.ReadValue(place, {column});
        picked = {combined};
      }
    }
"""

# `own` is the update that this thread has a value of. `reaches` tells whether update `item` is for the same element.
_PATCH = """
    int own = at / {inner};
    {locate}
    for (int item = 0; item < own; item++) {
      {compare}
      first = first && !reaches;
    }
    if (first) {
      {begin}
      for (int item = own; item < {count}; item++) {
        {compare}
        if (reaches) {
          {take}
        }
      }
      args.dst.Write({result}, {place});
    }
"""

_ROW_RESULTS = {"ADD": "{0} + {1}", "SUB": "{0} - {1}", "BLEND": "({2}) * {0} + {1}", "SELECT": "{1}"}

# More comparisons than this would take seconds, where the CPU takes milliseconds.
_MOST_SEARCHED = 2**32
_LIMITS = "with run-time indices, updates times output size is at most 2^32"


def combined(how: str, dtype: np.dtype) -> str:
    """What `picked` becomes with `update`. `how` is LAST, or as for `fold_of`."""
    if how == "LAST":
        return "update"
    how = {"SUM": "MAX", "PROD": "MIN"}.get(how, how) if dtype.kind == "b" else how
    text = fill(fold_of(how, dtype).combine, "picked", "update")
    return text if how in ("MAX", "MIN") else wrapped(text, dtype)


def emit_patch(ctx: Lowering, node: Node, args: Arguments, shape: Shape, count: int, size: int, **parts: str) -> None:
    """The node's output starts as its first input, in the same memory if it can. `size` counts the updates' values.

    `parts` fill `_PATCH`, where `locate` declares `first`, and `dst` is the output as `shape`.
    """
    source, output = node.input(0), node.output
    ctx.check_trips(count + 4)
    # A thread that writes one half would spoil its neighbour's.
    if source in ctx.half_inputs or not ctx.take_over(source, output):
        ctx.allocate(output).storage.mutable = True
        emit_copy(ctx, source, output)
    args["dst"] = replace(ctx.write(output, shape), access=Access.READ_WRITE)
    ctx.emit_each("patch_scattered", "at", size, fill(_PATCH, inner=size // count, count=count, **parts), args)


def _emit_scatter(
    ctx: Lowering, node: Node, targets: Tensor, rows: int, updates: Tensor, how: str, initial: str | Tensor
) -> None:
    """`targets` holds the output row of each row of `updates`, or a negative number for none."""
    output, count = node.output, targets.size
    inner = output.size // rows
    in_fours = inner % 4 == 0 and output.dtype.kind == "f"
    row, column = digits("at", (rows, inner))

    def emit(template: str, args: Arguments, result: Tensor, before: Tensor | None = None, **parts: int) -> None:
        if before is not None:
            args["before"], first = ctx.read(before), "args.before.ReadValue(at)"
        else:
            first = f"VALUE({initial if isinstance(initial, str) else scalar(ctx, args, 'initial', initial)})"
        args.update(updates=ctx.read(updates, (count, inner)), dst=ctx.write(result))
        body = fill(template, initial=first, row=row, column=column, combined=combined(how, output.dtype), **parts)
        emit_picked(ctx, node.op.lower(), body, args, in_fours, reads=0)

    if targets.data is not None:
        order = np.argsort(targets.data.reshape(-1), kind="stable").astype(np.int32)
        starts = np.searchsorted(targets.data.reshape(-1)[order], np.arange(rows + 1)).astype(np.int32)
        ctx.check_trips(4 * int(np.diff(starts).max()) + 4)
        return emit(_SORTED, {"order": ctx.read(constant(order)), "starts": ctx.read(constant(starts))}, output)
    if count * output.size > _MOST_SEARCHED:
        raise Unsupported("it has too many run-time indices for the size of its output")
    # A thread may run the loop once for each of four elements.
    step, previous = ctx.info.max_loop_trips // 5 or count, None
    for start in steps_to(count, step):
        stop = min(start + step, count)
        result = output if stop == count else ctx.scratch(output.shape, output.dtype)
        emit(_SEARCHED, {"targets": ctx.read_indices(targets)}, result, previous, start=start, stop=stop)
        previous = result


def _target_rows(ctx: Lowering, node: Node, indices: Tensor, limits: Shape, count: int) -> Tensor:
    """The row-major index in `limits` of each of the `count` sets of coordinates in `indices`."""
    if not count:
        raise Unsupported("an input is empty")
    if indices.data is not None and known_inside(indices, limits):
        strides = [math.prod(limits[axis + 1 :]) for axis in range(len(limits))]
        return constant(indices.data.reshape(count, len(limits)).astype(np.int64) @ np.array(strides, np.int64))
    targets = ctx.scratch((count,), np.int32)
    args: Arguments = {"dst": ctx.write(targets)}
    body = find_row(ctx, node, args, indices, limits, "at") + "\npicked = row;"
    emit_picked(ctx, "scatter_rows", body, args, in_fours=False, reads=len(limits))
    return targets


@kernel("SCATTER_ND", types=NUMBERS, limits=_LIMITS)
def scatter_nd(ctx: Lowering, node: Node) -> None:
    indices, updates = node.input(0), node.input(1)
    limits = node.output.shape[: indices.shape[-1]]
    targets = _target_rows(ctx, node, indices, limits, math.prod(indices.shape[:-1]))
    _emit_scatter(ctx, node, targets, math.prod(limits), updates, "SUM", zero(updates))


@kernel("UPDATE_ROWS", types=NUMBERS)
def update_rows(ctx: Lowering, node: Node) -> None:
    indices, updates, output = node.input(1), node.input(2), node.output
    limits, count = output.shape[: indices.shape[-1]], math.prod(indices.shape[:-1])
    rows, inner, dtype = math.prod(limits), updates.size // count, output.dtype
    targets = _target_rows(ctx, node.like(op="SCATTER_ND"), indices, limits, count)
    args: Arguments = {"targets": ctx.read_indices(targets), "updates": ctx.read(updates, (count, inner))}
    kind, old = compute_type(dtype), "args.dst.Read(row, column)"
    # Integers wrap round.
    cast = "float" if kind == "float" else "uint"
    result = fill(_ROW_RESULTS[node.attrs["how"]], f"{cast}({old})", f"{cast}(picked)", f"{cast}(1 - hits)")
    emit_patch(
        ctx,
        node,
        args,
        (rows, inner),
        count,
        updates.size,
        locate=f"int row = args.targets.Read(own);\nint column = at % {inner};\nbool first = true;",
        compare="bool reaches = args.targets.Read(item) == row;",
        begin=f"{kind} picked = {zero(output)};\nint hits = 0;",
        take=f"{kind} update = args.updates.Read(item, column);\npicked = {combined('SUM', dtype)};\nhits++;",
        result=f"{kind}({result})",
        place="row, column",
    )


@kernel("SPARSE_TO_DENSE", types=MOVABLE, limits=_LIMITS)
def sparse_to_dense(ctx: Lowering, node: Node) -> None:
    indices, output = node.input(0), node.output
    targets = _target_rows(ctx, node, indices, output.shape, indices.size // output.rank)
    _emit_scatter(ctx, node, targets, output.size, broadcast(ctx, node.input(2), targets.shape), "LAST", node.input(3))


@kernel("SEGMENT_SUM", types=NUMBERS)
@kernel(*(f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")), types=NUMBERS, limits=_LIMITS)
def segments(ctx: Lowering, node: Node) -> None:
    ids, output, how = node.input(1), node.output, node.op.rpartition("_")[2]
    rows, initial = output.shape[0], number(neutral(how, output.dtype))
    if ids.data is None or ids.data.max() >= rows:
        outside = Failure(f"{{0}} >= {rows}", f"{node.op}: an index is outside 0 to {rows - 1}; {CHECK_INPUTS}")
        checked = ctx.scratch(ids.shape, np.int32)
        emit_expression(ctx, "{0}", [read_as(ctx, ids, ids.shape, "int")], checked, failure=outside, name="segment_ids")
        ids = checked
    _emit_scatter(ctx, node, ids, rows, node.input(0), how, initial)
