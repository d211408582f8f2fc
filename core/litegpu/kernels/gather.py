"""Reading at positions held in a tensor. A bad position raises, and is clamped so that no read strays."""

from __future__ import annotations

import math

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import Layout, View
from ..graph import Node, Shape, Tensor, constant
from ..ops.indexing import gather_axes, one_hot_axis, sequence_axes
from .toolkit.context import Lowering
from .toolkit.matrices import Weights
from .toolkit.picking import complain, emit_picked, scalar
from .toolkit.registry import MOVABLE, NUMBERS, Unsupported, kernel
from .toolkit.template import digits, fill
from .toolkit.viewing import rearrange
from .toolkit.weights import FEWEST_SHARED, stays_packed, weights_of

_REVERSE_SEQUENCE = """
    {find_length}
    int place = {step} < row ? row - 1 - {step} : {step};
    picked = args.src.ReadValue(at + (place - {step}) * {stride});
"""

# `picked` counts the boundaries that are not above the value, one bit at a time.
_BUCKETIZE = """
    float seen = args.src.Read<float>(at);
    picked = 0;
    for (int stride = {first_stride}; stride > 0; stride >>= 1) {
      int next = picked + stride;
      float boundary = args.boundaries.Read(min(next, {count}) - 1);
      if (next <= {count} && (seen >= boundary || is_nan(seen))) picked = next;
    }
"""


def find_row(ctx: Lowering, node: Node, args: Arguments, indices: Tensor, limits: Shape, item: str) -> str:
    """Statements that declare `row`: the row-major index in `limits` of the `item`th coordinates in `indices`."""
    if not limits:
        return "int row = 0;"
    args["indices"] = ctx.read_indices(indices)
    lines, outside, terms = [], [], []
    for axis, limit in enumerate(limits):
        lines.append(f"int index{axis} = args.indices.Read(({item}) * {len(limits)} + {axis});")
        outside.append(f"uint(index{axis}) >= {limit}u")
        terms.append(f"clamp(index{axis}, 0, {limit - 1}) * {math.prod(limits[axis + 1 :])}")
    if not known_inside(indices, limits):
        ranges = ", ".join(f"0 to {limit - 1}" for limit in limits)
        lines.append(f"if ({' || '.join(outside)}) {complain(ctx, args, f'{node.op}: an index is outside {ranges}')}")
    return "\n".join([*lines, f"int row = {' + '.join(terms)};"])


def known_inside(indices: Tensor, limits: Shape) -> bool:
    if indices.value is None or indices.value.varies or not limits:
        return not limits
    columns = indices.value.array().reshape(-1, len(limits)).T
    return all(not c.size or 0 <= int(c.min()) <= int(c.max()) < n for c, n in zip(columns, limits, strict=True))


def _evenly_spaced(ctx: Lowering, source: Tensor, shape: Shape, indices: Tensor) -> View | None:
    """What `indices` take of the middle axis of `shape`, if they are constant and step evenly along each axis."""
    if not known_inside(indices, shape[1:2]):
        return None
    values, view = indices.known.array().astype(np.int64), ctx.view(source)
    steps = [np.unique(np.diff(values, axis=axis)) for axis in range(values.ndim)]
    axes = view.layout.by_axis(shape)
    if axes is None or len(axes[1]) > 1 or any(step.size > 1 for step in steps):
        return None
    stride = axes[1][0][1] if axes[1] else 0
    runs = [(size, int(step[0]) * stride) for size, step in zip(values.shape, steps, strict=True) if size > 1]
    return View(view.storage, Layout.of([*axes[0], *runs, *axes[2]], view.layout.offset + int(values.flat[0]) * stride))


def _as_weights(ctx: Lowering, table: Tensor, output: Tensor) -> Weights | None:
    """A quantised table stays packed, and one that a product may read too has the form that products want."""
    if table.value is None or table.dtype != np.float32 or table.size < FEWEST_SHARED:
        return None
    rows = table.shape[0]
    columns = rearrange(ctx, table, (1, rows, table.size // rows), (0, 2, 1), (1, table.size // rows, rows))
    shared = table.reused or stays_packed(ctx, columns.known)
    return weights_of(ctx, columns, ctx.half and not output.needs_fp32) if shared else None


def _emit_gather(
    ctx: Lowering, node: Node, source: Tensor, indices: Tensor, axis: int, depth: int = 1, batch_axes: int = 0
) -> None:
    """Each `depth` values of `indices` are coordinates along that many axes from `axis`."""
    output, limits = node.output, source.shape[axis : axis + depth]
    batch, outer = math.prod(source.shape[:batch_axes]), math.prod(source.shape[batch_axes:axis])
    rows, inner = math.prod(limits), math.prod(source.shape[axis + depth :])
    if not rows:
        raise Unsupported("an input is empty")
    packed = _as_weights(ctx, source, output) if axis == 0 and depth == 1 else None
    if packed is None and depth == batch == 1 and (view := _evenly_spaced(ctx, source, (outer, rows, inner), indices)):
        ctx.views[output] = view
        return
    count = output.size // (batch * outer * inner)
    group, before, item, after = digits("at", (batch, outer, count, inner))
    args: Arguments = {"dst": ctx.write(output)}
    if packed is None:
        args["src"] = ctx.read(source, (batch, outer, rows, inner))
        value = f"args.src.ReadValue({group}, {before}, row, {after})"
    else:
        value, weights = packed.along(f"({after} & -4)", "row")
        value = f"lane_of({value}, {after} & 3)" if inner % 4 else value
        args.update(weights)
    body = find_row(ctx, node, args, indices, limits, f"{group} * {count} + {item}")
    emit_picked(ctx, "gather", f"{body}\npicked = {value};", args, in_fours=inner % 4 == 0, reads=1 + depth)


@kernel("GATHER", types=MOVABLE)
def gather(ctx: Lowering, node: Node) -> None:
    axis, batch_axes = gather_axes(node)
    _emit_gather(ctx, node, node.input(0), node.input(1), axis, batch_axes=batch_axes)


@kernel("EMBEDDING_LOOKUP", types=MOVABLE)
def embedding_lookup(ctx: Lowering, node: Node) -> None:
    _emit_gather(ctx, node, node.input(1), node.input(0), 0)


@kernel("GATHER_ND", types=MOVABLE)
def gather_nd(ctx: Lowering, node: Node) -> None:
    _emit_gather(ctx, node, node.input(0), node.input(1), 0, depth=node.input(1).shape[-1])


@kernel("REVERSE_SEQUENCE", types=MOVABLE)
def reverse_sequence(ctx: Lowering, node: Node) -> None:
    source, (batch, sequence) = node.input(0), sequence_axes(node)
    args: Arguments = {"src": ctx.read(source), "dst": ctx.write(node.output)}
    place = digits("at", source.shape)
    body = fill(
        _REVERSE_SEQUENCE,
        find_length=find_row(ctx, node, args, node.input(1), (source.shape[sequence] + 1,), place[batch]),
        step=place[sequence],
        stride=math.prod(source.shape[sequence + 1 :]),
    )
    inner = math.prod(source.shape[max(batch, sequence) + 1 :])
    emit_picked(ctx, "reverse_sequence", body, args, in_fours=inner % 4 == 0, reads=2)


@kernel("ONE_HOT", types=MOVABLE)
def one_hot(ctx: Lowering, node: Node) -> None:
    indices, axis = node.input(0), one_hot_axis(node)
    outer, inner = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis:])
    before, place, after = digits("at", (outer, node.output.shape[axis], inner))
    args: Arguments = {"indices": ctx.read_indices(indices, (outer, inner)), "dst": ctx.write(node.output)}
    on, off = scalar(ctx, args, "on", node.input(2)), scalar(ctx, args, "off", node.input(3))
    body = f"picked = args.indices.Read({before}, {after}) == {place} ? {on} : {off};"
    emit_picked(ctx, "one_hot", body, args, in_fours=False)


@kernel("BUCKETIZE", types=NUMBERS)
def bucketize(ctx: Lowering, node: Node) -> None:
    boundaries = np.array(node.attrs.get("boundaries") or (), np.float32)
    args: Arguments = {"dst": ctx.write_indices(node.output)}
    body, steps = "picked = 0;", boundaries.size.bit_length()
    if steps:
        args.update(src=ctx.read(node.input(0)), boundaries=ctx.read(constant(boundaries)))
        body = fill(_BUCKETIZE, first_stride=1 << (steps - 1), count=boundaries.size)
    emit_picked(ctx, "bucketize", body, args, in_fours=False, reads=1 + steps)
