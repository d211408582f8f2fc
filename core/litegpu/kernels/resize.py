"""Image resizing."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import BufferDescriptor
from ..descriptors.base import vector_of
from ..graph import Constant, Node, recipe
from ..graph.sizes import divides, varies
from ..ops.resize import nearest_sources, resize_scale, scale_bits
from .toolkit.context import Lowering, lanes_for
from .toolkit.expression import broadcast
from .toolkit.registry import MOVABLE, kernel
from .toolkit.template import ceil_div, digits, fill, suffix

_BETWEEN = """
    float {axis}_place = clamp((float({index}) + {centre}) * {scale} - {centre}, 0.0f, float({last}));
    int {axis}0 = int({axis}_place);
    int {axis}1 = int(ceil({axis}_place));
    float {axis}_weight = {axis}_place - float({axis}0);
"""

_BLEND = """
    {type} upper = args.src.Read{suffix}(batch, y0, x0, channel) * (1.0f - x_weight)
                 + args.src.Read{suffix}(batch, y0, x1, channel) * x_weight;
    {type} lower = args.src.Read{suffix}(batch, y1, x0, channel) * (1.0f - x_weight)
                 + args.src.Read{suffix}(batch, y1, x1, channel) * x_weight;
    value_0 = upper * (1.0f - y_weight) + lower * y_weight;
"""

# One value a thread would be mostly index arithmetic, so a thread goes down a few rows.
_STRIP = """
    int batch = {batch};
    int channel = {channel};
    {across}
    UNROLL for (int down = 0; down < {strip_rows}; down++) {
      int row = {block} * {strip_rows} + down;
      {vertical}
      float value_0;
      {blend}
      if (row < {rows}) {
        int out_index = (batch * {rows} + row) * {row_size} + strip % {row_size};
        $inplace_update:value_0$
        args.dst.Write(value_0, out_index);
      }
    }
"""

_STRIP_ROWS = 4


def _between(node: Node, axis: int, index: str) -> str:
    old, new = node.input(0).shape[axis], node.output.shape[axis]
    bits = scale_bits(node, old, new)
    return fill(
        _BETWEEN,
        axis="y" if axis == 1 else "x",
        index=index,
        centre=0.5 if node.attrs.get("half_pixel_centers") else 0.0,
        scale=f"intBitsToFloat({bits})" if varies(bits) else float(resize_scale(node, old, new)),
        last=old - 1,
    )


@kernel("RESIZE_BILINEAR")
def bilinear(ctx: Lowering, node: Node) -> None:
    if node.input(0).shape == node.output.shape:
        return ctx.share(node.output, node.input(0))
    batches, rows, columns, channels = node.output.shape
    lanes = 4 if channels % 4 == 0 else 1
    args: Arguments = {"src": ctx.read(node.input(0)), "dst": ctx.write(node.output)}
    blend = fill(_BLEND, type=vector_of("float", lanes), suffix=suffix(lanes))
    if lanes == 4:
        batch, y, x, channel = digits("out_index", node.output.shape)
        place = f"int batch = {batch};\nint channel = {channel};"
        ctx.emit_per_element("bilinear", place + _between(node, 1, y) + _between(node, 2, x) + blend, args, 4, 4)
        return
    blocks = ceil_div(rows, _STRIP_ROWS)
    batch, block, x, channel = digits("strip", (batches, blocks, columns, channels))
    parts = {"across": _between(node, 2, x), "vertical": _between(node, 1, "row"), "blend": blend}
    sizes = {"strip_rows": _STRIP_ROWS, "rows": rows, "row_size": columns * channels}
    code = fill(_STRIP, batch=batch, block=block, channel=channel, **parts, **sizes)
    ctx.emit_each("bilinear", "strip", batches * blocks * columns * channels, code, args)


def _repeats(node: Node, old: int, new: int) -> bool:
    """Whether each pixel along an axis is taken equally often."""
    times = new // old
    if not varies(old, new):
        return np.array_equal(nearest_sources(node, old, new), np.arange(old).repeat(times))
    # Only here is the arithmetic exact for all sizes.
    exact = not varies(times) and times.bit_count() == 1 and new < 1 << 22
    return exact and divides(old, new) and not node.attrs.get("align_corners")


@recipe
def nearest_table(node: Node, rows: int, columns: int, new_rows: int, new_columns: int) -> np.ndarray:
    return np.concatenate([nearest_sources(node, rows, new_rows), nearest_sources(node, columns, new_columns)])


@kernel("RESIZE_NEAREST_NEIGHBOR", types=MOVABLE)
def nearest(ctx: Lowering, node: Node) -> None:
    """The host works out the source indices, since one rounding on the device could pick another pixel."""
    image, shape = node.input(0), node.output.shape
    batches, rows, columns, channels = image.shape
    down, across = shape[1] // rows, shape[2] // columns
    if _repeats(node, rows, shape[1]) and _repeats(node, columns, shape[2]):
        # Repeating each pixel is a view.
        spaced = ctx.alias(image, (batches, rows, 1, columns, 1, channels))
        return ctx.share(node.output, broadcast(ctx, spaced, (batches, rows, down, columns, across, channels)))
    lanes = lanes_for(image.dtype, channels)
    batch, y, x, channel = digits("out_index", shape)
    body = f"""
        int y = args.sources.Read({y});
        int x = args.sources.Read({shape[1]} + {x});
        value_0 = args.src.Read{suffix(lanes)}({batch}, y, x, {channel});
    """
    sizes = rows, columns, *shape[1:3]
    sources = Constant(nearest_table, (shape[1] + shape[2],), np.int32, node.like(inputs=[], outputs=[]), *sizes)
    table = BufferDescriptor(sources, 1)
    args: Arguments = {"src": ctx.read(image), "sources": table, "dst": ctx.write(node.output)}
    ctx.emit_per_element("nearest", body, args, lanes, reads=3)
