"""Padding with a value, or with the input's mirror image."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..graph import Node, Shape, Tensor
from ..ops.layout import Margins, paddings
from .toolkit.context import Lowering, lanes_for
from .toolkit.expression import broadcast
from .toolkit.picking import emit_picked, scalar, zero
from .toolkit.registry import MOVABLE, kernel
from .toolkit.template import digits

# (size, before, after)
_Axis = tuple[int, int, int]


def _merged_axes(shape: Shape, margins: Margins, mirrored: bool) -> list[_Axis]:
    """An axis without margins joins the one before it, unless that one is mirrored."""
    axes: list[_Axis] = []
    for size, (before, after) in zip(shape, margins, strict=True):
        if axes and not (before or after) and not (mirrored and any(axes[-1][1:])):
            outer, outer_before, outer_after = axes.pop()
            axes.append((outer * size, outer_before * size, outer_after * size))
        else:
            axes.append((size, before, after))
    return axes


def emit_pad(
    ctx: Lowering, source: Tensor, margins: Margins, output: Tensor, value: Tensor | None = None, mirror: str = ""
) -> None:
    """`mirror` is a mode of MIRROR_PAD."""
    if not any(map(any, margins)):
        return ctx.share(output, source)
    axes = _merged_axes(source.shape, margins, bool(mirror))
    in_fours = all(lanes_for(source.dtype, count) == 4 for count in axes[-1]) and not (mirror and any(axes[-1][1:]))
    args: Arguments = {"src": ctx.read(source, tuple(axis[0] for axis in axes)), "dst": ctx.write(output)}
    # SYMMETRIC repeats the edge.
    edge, within = int(mirror == "SYMMETRIC"), digits("at", [sum(axis) for axis in axes])
    lines, coordinates, outside = [], [], []
    for i, (size, before, after) in enumerate(axes):
        lines.append(f"int place{i} = {within[i]} - {before};")
        if not (before or after):
            coordinates.append(f"place{i}")
        elif mirror:
            coordinates.append(f"min(max(place{i}, {-edge} - place{i}), {2 * size - 2 + edge} - place{i})")
        else:
            coordinates.append(f"clamp(place{i}, 0, {size - (4 if in_fours and i == len(axes) - 1 else 1)})")
            outside.append(f"uint(place{i}) >= {size}u")
    lines.append(f"picked = args.src.ReadValue({', '.join(coordinates)});")
    if outside:
        filler = zero(source) if value is None else scalar(ctx, args, "value", value)
        lines.append(f"if ({' || '.join(outside)}) picked = VALUE({filler});")
    emit_picked(ctx, "mirror_pad" if mirror else "pad", "\n".join(lines), args, in_fours)


@kernel("PAD", "PADV2", types=MOVABLE, takes_empty=True)
@kernel("MIRROR_PAD", types=MOVABLE)
def pad(ctx: Lowering, node: Node) -> None:
    source, value = node.input(0), node.optional(2)
    if not source.size and value is not None:
        ctx.share(node.output, broadcast(ctx, ctx.alias(value, ()), node.output.shape))
    else:
        emit_pad(ctx, source, paddings(node), node.output, value, node.attrs.get("mode", ""))
