"""Reading and replacing parts of a tensor whose place is known only at run time, and diagonals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..codegen.kernel import Arguments
from ..descriptors import Access
from ..descriptors.base import vector_of
from ..graph import Node, Shape
from ..ops.operands import static_ints
from ..ops.views import Span, masked, strided_selection
from .toolkit.context import Lowering, compute_type, lanes_for
from .toolkit.picking import complain, emit_picked, index, zero
from .toolkit.registry import MOVABLE, kernel
from .toolkit.template import ceil_div, digits, fill, suffix

_UPDATE = """
    {places}
    VALUE kept = args.src.ReadValue(at);
    VALUE fresh = args.update.ReadValue({coordinates});
    picked = {inside} ? fresh : kept;
"""

# A thread must own whole words, so it writes four halves. Two threads that meet in a four write the same values.
_PATCH_HALVES = """
    int thread = GROUP_ID * {threads} + LOCAL_ID;
    int run = thread / {fours};
    {starts}
    int first = (({begin}) / 4 + thread % {fours}) * 4;
    if (run < {runs} && first < {size}) {
      vec4 four = args.dst.Read4(first);
      {lanes}
      args.dst.Write4(four, first);
    }
"""


@dataclass
class _Axis:
    """What a slice takes of one axis."""

    size: int
    count: int
    # An expression, if it is known only at run time.
    start: int | str = 0
    step: int = 1


def _slice_axes(ctx: Lowering, node: Node, args: Arguments) -> list[_Axis]:
    sizes = enumerate(zip(node.input(0).shape, node.output.shape, strict=True))
    return [_Axis(size, count, index(ctx, args, "begin", node.input(1), axis)) for axis, (size, count) in sizes]


def _strided_axes(ctx: Lowering, node: Node, args: Arguments) -> list[_Axis]:
    """Only axes that are indexed can move: any other run-time bound would have decided the shape."""
    shape, strides = node.input(0).shape, static_ints(node, 3)
    zeros = (0,) * len(strides)
    selection = [taken for taken in strided_selection(node, shape, zeros, zeros, strides) if taken is not None]
    slicing = [e for e in range(len(strides)) if not masked(node, "new_axis", e) and not masked(node, "ellipsis", e)]
    indexing = (entry for entry in slicing if masked(node, "shrink_axis", entry))
    axes = []
    for size, taken in zip(shape, selection, strict=True):
        if isinstance(taken, Span):
            axes.append(_Axis(size, taken.length, taken.start, taken.step))
        elif masked(node, "begin", entry := next(indexing)):
            axes.append(_Axis(size, 1, taken))
        else:
            begin = index(ctx, args, "begin", node.input(1), entry)
            at = f"({begin} < 0 ? {begin} + {size} : {begin})"
            axes.append(_Axis(size, 1, f"max({at}, 0)" if strides[entry] > 0 else f"min({at}, {size - 1})"))
    return axes


def _whole_tail(sizes: Shape, whole: Sequence[bool]) -> tuple[int, int]:
    """The number of axes before those that are whole to the end, and the elements in the latter."""
    rank = max((axis + 1 for axis, is_whole in enumerate(whole) if not is_whole), default=0)
    return rank, math.prod(sizes[rank:])


def emit_moving_slice(ctx: Lowering, node: Node) -> None:
    """A SLICE or STRIDED_SLICE whose start is a tensor."""
    source = node.input(0)
    args: Arguments = {"dst": ctx.write(node.output)}
    axes = (_slice_axes if node.op == "SLICE" else _strided_axes)(ctx, node, args)
    rank, inner = _whole_tail(source.shape, [axis.count == axis.size and axis.step == 1 for axis in axes])
    lines, outside, starts = [], [], []
    for i, axis in enumerate(axes):
        if isinstance(axis.start, str):
            lines.append(f"int start{i} = {axis.start};")
            outside.append(f"uint(start{i}) > {axis.size - axis.count}u")
        starts.append(f"clamp(start{i}, 0, {axis.size - axis.count})" if isinstance(axis.start, str) else axis.start)
    if outside:
        problem = f"{node.op}: the slice reaches outside {source.shape}"
        lines.append(f"if ({' || '.join(outside)}) {complain(ctx, args, problem)}")
    *places, within = digits("at", (*(axis.count for axis in axes[:rank]), inner))
    coordinates = [f"{starts[i]} + {place} * ({axes[i].step})" for i, place in enumerate(places)]
    args["src"] = ctx.read(source, (*source.shape[:rank], inner))
    lines.append(f"picked = args.src.ReadValue({', '.join([*coordinates, within])});")
    emit_picked(ctx, "slice", "\n".join(lines), args, in_fours=inner % 4 == 0, reads=2)


def _patch_halves(ctx: Lowering, node: Node, args: Arguments, starts: Sequence[str], inner: int) -> None:
    """The update is a number of runs, each of which lies in one piece in the output."""
    rank, size = len(starts), node.output.size
    sizes, counts = node.output.shape[:rank], node.input(1).shape[:rank]
    runs = math.prod(counts[:-1])
    fours = ceil_div(node.input(1).size // runs + 3, 4)
    corner = [f"start{i} + {digit}" for i, digit in enumerate([*digits("run", (1, *counts[:-1]))[1:], "0"])]
    begin = " + ".join(f"({place}) * {math.prod(sizes[i + 1 :]) * inner}" for i, place in enumerate(corner))
    lanes = []
    for lane, letter in enumerate("xyzw"):
        *outer, within = digits(f"(first + {lane})", (*sizes, inner))
        places = [f"({digit} - start{i})" for i, digit in enumerate(outer)]
        inside = " && ".join(f"uint{place} < {count}u" for place, count in zip(places, counts, strict=True))
        lanes.append(f"if ({inside}) four.{letter} = args.update.Read({', '.join([*places, within])});")
    args["dst"] = replace(ctx.write(node.output), access=Access.READ_WRITE)
    threads = ctx.threads_for(runs * fours)
    code = fill(
        _PATCH_HALVES,
        threads=threads,
        fours=fours,
        starts="\n".join(f"int start{i} = {start};" for i, start in enumerate(starts)),
        begin=begin,
        runs=runs,
        size=size,
        lanes="\n".join(lanes),
    )
    ctx.emit("patch_slice", code, args, ceil_div(runs * fours, threads), threads)


def _patch(ctx: Lowering, node: Node, args: Arguments, starts: Sequence[str], inner: int) -> None:
    source, update, rank = node.input(0), node.input(1), len(starts)
    lanes = lanes_for(source.dtype, inner)
    if source in ctx.half_inputs and lanes == 1:
        return _patch_halves(ctx, node, args, starts, inner)
    *outer, within = digits("out_index", (*update.shape[:rank], inner))
    args.update(src=args.pop("update"), dst=ctx.write(node.output, (*source.shape[:rank], inner)))
    staged = lanes == 4 and source.dtype.kind == "f"
    declared = f"{vector_of(compute_type(source.dtype), lanes)} value_0"
    read = f"{declared};\n$staged_value$" if staged else f"{declared} = args.src.Read{suffix(lanes)}(out_index);"
    place = ", ".join([*(f"{digit} + {start}" for digit, start in zip(outer, starts, strict=True)), within])
    code = f"{read}\nargs.dst.Write{suffix(lanes)}(value_0, {place});"
    ctx.emit_each("patch_slice", "out_index", update.size, code, args, lanes).stage_repeats = int(staged)


@kernel("DYNAMIC_UPDATE_SLICE", types=MOVABLE, takes_empty=True)
def update_slice(ctx: Lowering, node: Node) -> None:
    source, update = node.input(0), node.input(1)
    if not update.size or (update.size == source.size and source not in ctx.half_inputs):
        return ctx.share(node.output, update if update.size else source)
    whole = [axis > 0 and update.shape[axis] == size for axis, size in enumerate(source.shape)]
    rank, inner = _whole_tail(source.shape, whole)
    args: Arguments = {"update": ctx.read(update, (*update.shape[:rank], inner))}
    # An update that would stick out is moved inside.
    starts = [
        f"clamp({index(ctx, args, 'start', node.input(2), i)}, 0, {source.shape[i] - count})"
        for i, count in enumerate(update.shape[:rank])
    ]
    if ctx.take_over(source, node.output):
        return _patch(ctx, node, args, starts, inner)
    args.update(src=ctx.read(source), dst=ctx.write(node.output))
    *outer, within = digits("at", (*source.shape[:rank], inner))
    places, coordinates, inside = [], [], []
    for i, (count, start) in enumerate(zip(update.shape, starts, strict=False)):
        places.append(f"int place{i} = {outer[i]} - {start};")
        coordinates.append(f"clamp(place{i}, 0, {count - 1})")
        inside.append(f"uint(place{i}) < {count}u")
    body = fill(
        _UPDATE, places="\n".join(places), coordinates=", ".join([*coordinates, within]), inside=" && ".join(inside)
    )
    emit_picked(ctx, "update_slice", body, args, in_fours=inner % 4 == 0, reads=3)


@kernel("MATRIX_DIAG", "MATRIX_SET_DIAG", types=MOVABLE)
def set_diagonal(ctx: Lowering, node: Node) -> None:
    output, diagonal = node.output, node.present_inputs[-1]
    length = diagonal.shape[-1]
    count = diagonal.size // length
    matrix, row, column = digits("at", (count, *output.shape[-2:]))
    args: Arguments = {"diagonal": ctx.read(diagonal, (count, length)), "dst": ctx.write(output)}
    other = zero(output)
    if node.op == "MATRIX_SET_DIAG":
        args["src"], other = ctx.read(node.input(0)), "args.src.Read(at)"
    body = f"picked = {row} == {column} ? args.diagonal.Read({matrix}, min({row}, {length - 1})) : {other};"
    emit_picked(ctx, "diagonal", body, args, in_fours=False, reads=2)
