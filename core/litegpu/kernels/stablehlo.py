"""StableHLO's general forms of gathering, scattering, padding and pooling."""

from __future__ import annotations

import math

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import Layout, View
from ..graph import Node, Tensor, constant
from ..ops.stablehlo import Slices, filler, reduced_window, slices, spacings
from .scatter import combined, emit_patch
from .toolkit.context import Lowering, compute_type
from .toolkit.expression import broadcast, materialise
from .toolkit.picking import emit_picked, scalar
from .toolkit.registry import MOVABLE, NUMBERS, Unsupported, kernel
from .toolkit.template import digits, fill
from .toolkit.viewing import transpose

_PAD = """
    {places}
    picked = args.src.Read({coordinates});
    if ({between}) picked = {value};
"""

# Each element collects its own updates, in order, so none race. Unsigned, a place before a slice is far beyond it.
_SCATTER = """
    picked = args.src.ReadValue(at);
    for (int item = 0; item < {count}; item++) {
      {offsets}
      if ({inside}) {
        VALUE update = args.updates.ReadValue({coordinates});
        picked = {combined};
      }
    }
"""

_COMBINED = {None: "LAST", "ADD": "SUM", "MUL": "PROD", "MAXIMUM": "MAX", "MINIMUM": "MIN"}
_ON_BOOLS = {"ADD": "MAXIMUM", "ANY": "MAXIMUM", "MUL": "MINIMUM", "ALL": "MINIMUM"}
_REDUCTIONS = {"ADD": "SUM", "MUL": "REDUCE_PROD", "MAXIMUM": "REDUCE_MAX", "MINIMUM": "REDUCE_MIN"}
# More comparisons than this would take seconds, where the CPU takes milliseconds.
_MOST_SEARCHED = 2**32


@kernel("STABLEHLO_PAD", "DILATE", types=MOVABLE, takes_empty=True)
def pad(ctx: Lowering, node: Node) -> None:
    source, value, shape = node.input(0), node.input(filler(node)), node.output.shape
    if not source.size:
        return ctx.share(node.output, broadcast(ctx, ctx.alias(value, ()), shape))
    places, coordinates, between = [], [], ["false"]
    for i, (axis, size, place) in enumerate(zip(spacings(node), source.shape, digits("at", shape), strict=True)):
        last = (size - 1) * axis.step
        if last >= 2**31:
            raise Unsupported("its places do not fit 32 bits")
        places.append(f"uint place{i} = uint({place}) - uint({axis.first});")
        coordinates.append(f"int(min(place{i}, {last}u) / {axis.step}u)")
        between.append(f"place{i} > {last}u || place{i} % {axis.step}u != 0u")
    args: Arguments = {"src": ctx.read(source), "dst": ctx.write(node.output)}
    body = fill(
        _PAD,
        places="\n".join(places),
        coordinates=", ".join(coordinates) or "0",
        between=" || ".join(between),
        value=scalar(ctx, args, "value", value),
    )
    emit_picked(ctx, "spaced_pad", body, args, in_fours=False)


def _how(node: Node, option: str) -> str | None:
    how = node.attrs[option]
    return _ON_BOOLS.get(how, how) if node.output.dtype == bool else how


@kernel("REDUCE_WINDOW", types=NUMBERS)
def reduce_window(ctx: Lowering, node: Node) -> None:
    """The windows are a view, with an axis along each of theirs."""
    source, window, how = node.input(0), reduced_window(node), _how(node, "reduce_function")
    assert how is not None
    if math.prod(window.output + window.size) >= 2**31:
        raise Unsupported("its windows hold too many elements in all")
    storage, rank = materialise(ctx, source).storage, source.rank
    strides = [math.prod(source.shape[axis + 1 :]) for axis in range(rank)] * 2
    runs = zip(window.output + window.size, window.stride + window.dilation, strides, strict=True)
    layout = Layout.of((size, step * stride) for size, step, stride in runs)
    windows = ctx.alias(source, window.output + window.size, View(storage, layout))
    reduction, total = _REDUCTIONS[how], ctx.scratch(window.output, source.dtype)
    if source.dtype == bool:
        reduction, how = ("REDUCE_ANY", "LOGICAL_OR") if how == "MAXIMUM" else ("REDUCE_ALL", "LOGICAL_AND")
    ctx.lower(Node(reduction, [windows, constant(range(rank, 2 * rank), np.int32)], [total], {"keep_dims": False}))
    ctx.lower(Node(how, [ctx.alias(node.input(1), ()), total], [node.output]))


def _starts(ctx: Lowering, node: Node, found: Slices) -> Tensor:
    """With a row for each start."""
    indices = node.input(1)
    order = sorted(range(indices.rank), key=lambda axis: axis == found.vector_axis)
    return ctx.alias(transpose(ctx, indices, order), (math.prod(found.batch), len(found.started)))


@kernel("STABLEHLO_GATHER", types=MOVABLE)
def gather(ctx: Lowering, node: Node) -> None:
    source, found, sizes = node.input(0), slices(node), node.attrs["slice_sizes"]
    place, item = digits("at", node.output.shape), "0"
    for axis, size in zip(found.batch_axes, found.batch, strict=True):
        item = f"({item} * {size} + {place[axis]})"
    terms = [["0"] for _ in source.shape]
    args: Arguments = {"src": ctx.read(source), "dst": ctx.write(node.output)}
    if found.started:
        args["starts"] = ctx.read_indices(_starts(ctx, node, found))
    for entry, axis in enumerate(found.started):
        terms[axis].append(f"clamp(args.starts.Read({item}, {entry}), 0, {source.shape[axis] - sizes[axis]})")
    for own, axis in found.window_axes.items():
        terms[axis].append(place[own])
    lines = [f"int place{axis} = {' + '.join(each)};" for axis, each in enumerate(terms)]
    lines.append(f"picked = args.src.ReadValue({', '.join(f'place{axis}' for axis in range(source.rank)) or 0});")
    emit_picked(ctx, "gather_slices", "\n".join(lines), args, _in_fours(source, node.output, found), reads=2)


def _in_fours(operand: Tensor, sliced: Tensor, found: Slices) -> bool:
    last = operand.rank - 1
    along = found.window_axes.get(sliced.rank - 1) == last and last not in found.started
    return along and operand.shape[-1] % 4 == sliced.shape[-1] % 4 == 0


@kernel(
    "STABLEHLO_SCATTER",
    types=NUMBERS,
    limits="starts times the size of the updates, or else of the output, is at most 2^32",
)
def scatter(ctx: Lowering, node: Node) -> None:
    source, updates, found = node.input(0), node.input(2), slices(node)
    count, sparse = math.prod(found.batch), 2 * updates.size <= source.size
    if not updates.size:
        return ctx.share(node.output, source)
    if count * (updates if sparse else source).size > _MOST_SEARCHED:
        raise Unsupported("it has too many indices for the size of its output")
    extents = {axis: updates.shape[own] for own, axis in found.window_axes.items()}
    by_start = transpose(ctx, updates, [*found.batch_axes, *found.window_axes])
    args: Arguments = {"updates": ctx.read(by_start, (count, *extents.values()))}
    if found.started:
        args["starts"] = ctx.read_indices(_starts(ctx, node, found))
    axes, entries = range(source.rank), {axis: entry for entry, axis in enumerate(found.started)}

    def start(axis: int, item: str) -> str:
        return f"uint(args.starts.Read({item}, {entries[axis]}))" if axis in entries else "0u"

    places = [f"place{axis}" for axis in axes] if sparse else digits("at", source.shape)
    offsets = "\n".join(f"uint offset{axis} = uint({places[axis]}) - {start(axis, 'item')};" for axis in axes)
    inside = " && ".join(f"offset{axis} < {extents.get(axis, 1)}u" for axis in axes) or "true"
    coordinates = ", ".join(["item", *(f"int(offset{axis})" for axis in extents)])
    how = combined(_COMBINED[_how(node, "combine")], source.dtype)
    if not sparse:
        # A thread may run the loop once for each of four elements.
        ctx.check_trips(4 * count + 4)
        args.update(src=ctx.read(source), dst=ctx.write(node.output))
        body = fill(_SCATTER, count=count, offsets=offsets, inside=inside, coordinates=coordinates, combined=how)
        in_fours = source.dtype.kind == "f" and _in_fours(source, updates, found)
        return emit_picked(ctx, "scatter_slices", body, args, in_fours, 0)
    within = dict(zip(extents, digits("at", (count, *extents.values()))[1:], strict=True))
    locate = [f"int place{axis} = int({start(axis, 'own')} + uint({within.get(axis, 0)}));" for axis in axes]
    locate.append(f"bool first = {' && '.join(f'uint(place{axis}) < {source.shape[axis]}u' for axis in axes)};")
    kind, place = compute_type(source.dtype), ", ".join(places)
    emit_patch(
        ctx,
        node,
        args,
        source.shape,
        count,
        updates.size,
        locate="\n".join(locate),
        compare=f"{offsets}\nbool reaches = {inside};",
        begin=f"{kind} picked = args.dst.Read({place});",
        take=f"{kind} update = args.updates.Read({coordinates});\npicked = {how};",
        result="picked",
        place=place,
    )
