"""Padding with a value, or with the input's mirror image."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..graph import Node, Shape, Tensor
from ..ops.layout import Margins, paddings
from .toolkit.context import Lowering, lanes_for
from .toolkit.expression import broadcast
from .toolkit.picking import emit_picked, scalar, zero
from .toolkit.registry import MOVABLE, kernel
from .toolkit.template import digits, fill

_PAD = """
    {places}
    picked = args.src.ReadValue({coordinates});
    if ({outside}) picked = VALUE({value});
"""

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


def _places(axes: list[_Axis]) -> list[str]:
    """Declares `place<axis>`: the input's coordinate under the output's element, which may lie outside."""
    coordinates = digits("at", [sum(axis) for axis in axes])
    return [f"int place{i} = {coordinates[i]} - {before};" for i, (_, before, _) in enumerate(axes)]


def emit_pad(ctx: Lowering, source: Tensor, margins: Margins, output: Tensor, value: Tensor | None = None) -> None:
    if not any(map(any, margins)):
        return ctx.share(output, source)
    axes = _merged_axes(source.shape, margins, mirrored=False)
    in_fours = all(lanes_for(source.dtype, count) == 4 for count in axes[-1])
    args: Arguments = {"src": ctx.read(source, tuple(axis[0] for axis in axes)), "dst": ctx.write(output)}
    coordinates, outside = [], []
    for i, (size, before, after) in enumerate(axes):
        last = size - (4 if in_fours and i == len(axes) - 1 else 1)
        coordinates.append(f"clamp(place{i}, 0, {last})" if before or after else f"place{i}")
        if before or after:
            outside.append(f"uint(place{i}) >= {size}u")
    body = fill(
        _PAD,
        places="\n".join(_places(axes)),
        coordinates=", ".join(coordinates),
        outside=" || ".join(outside),
        value=zero(source) if value is None else scalar(ctx, args, "value", value),
    )
    emit_picked(ctx, "pad", body, args, in_fours)


@kernel("PAD", "PADV2", types=MOVABLE, takes_empty=True)
def pad(ctx: Lowering, node: Node) -> None:
    source, value = node.input(0), node.optional(2)
    if not source.size and value is not None:
        ctx.share(node.output, broadcast(ctx, ctx.alias(value, ()), node.output.shape))
    else:
        emit_pad(ctx, source, paddings(node), node.output, value)


@kernel("MIRROR_PAD", types=MOVABLE)
def mirror_pad(ctx: Lowering, node: Node) -> None:
    source, margins = node.input(0), paddings(node)
    if not any(map(any, margins)):
        return ctx.share(node.output, source)
    axes = _merged_axes(source.shape, margins, mirrored=True)
    # SYMMETRIC repeats the edge.
    edge = int(node.attrs["mode"] == "SYMMETRIC")
    coordinates = [
        f"min(max(place{i}, {-edge} - place{i}), {2 * size - 2 + edge} - place{i})" if before or after else f"place{i}"
        for i, (size, before, after) in enumerate(axes)
    ]
    body = "\n".join([*_places(axes), f"picked = args.src.ReadValue({', '.join(coordinates)});"])
    args: Arguments = {"src": ctx.read(source, tuple(axis[0] for axis in axes)), "dst": ctx.write(node.output)}
    emit_picked(ctx, "mirror_pad", body, args, in_fours=axes[-1][0] % 4 == 0 and not any(axes[-1][1:]))
