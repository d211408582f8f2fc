"""Depthwise convolution: a thread for each four channels of a pixel."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..codegen.kernel import Arguments
from ..codegen.selectors import literal
from ..descriptors import BufferDescriptor
from ..descriptors.base import vector_of
from ..graph import Node
from ..graph.sizes import typical
from ..ops.quantization import zero_point
from ..ops.window import window_2d
from .product.arithmetic import repeated
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.matrices import float_weights
from .toolkit.registry import kernel
from .toolkit.teams import FULL_DEVICE
from .toolkit.template import ceil_div, digits, each_lane, fill, suffix

# Coordinates are clamped rather than tested, so that all of a thread's loads can be in flight at once.
_START = """
    int channel = {channel};
    int top = {y} * {stride_y} - {before_y};
    int left = {x} * {stride_x} - {before_x};
    value_0 = {bias};
"""

_TAPS = """
    {unroll_rows} for (int ky = 0; ky < {rows}; ky++) {
      int y = top + ky * {dilation_y};
      {row_test}{unroll_columns} for (int kx = 0; kx < {width}; kx++) {
        int x = left + kx * {dilation_x};
        int tap = ky * {width} + kx;
        bool inside = uint(y) <= uint({last_y}) && uint(x) <= uint({last_x});
        {tap}
      }
    }
"""

_LOADS = """
    {type} seen = args.src.Read{suffix}({place});
    {type} weight = {weight};
"""

# A choice between two variables needs no branch.
_ADD = """
    {type} added = value_0 + {0} * weight;
    value_0 = inside ? added : value_0;
"""

# Compilers save registers by waiting for a few taps at a time, which only pays if the device is full.
# So the sum's start is made to depend on many.
_AWAIT = """
    int arrived = 0;
    {taps}
    arrived &= UNKNOWN_ZERO;
    value_0 = vec4({start});
"""
_ARRIVE = "arrived |= floatBitsToInt(seen.x) | floatBitsToInt(weight.x);"

_WORD_TAP = """
    int seen = args.src.ReadBytes4({place});
    seen = inside ? seen : {padding};
    ivec4 weight = args.weights.Read(tap * {units4} + channel / 4);
    {add}
"""

_MOST_UNROLLED = 49
# Taps whose loads a thread may hold at once.
_MOST_AWAITED = 20


def _skips_rows(ctx: Lowering, taps: int) -> bool:
    """A tap's loads hold about ten registers, and no compiler hoists a load out of a branch."""
    return ctx.info.hoists_loads and 10 * taps > ctx.info.thread_registers


def _has_registers_to_spare(ctx: Lowering, threads: int) -> bool:
    """A device that states no limit is taken for a big one."""
    return ctx.info.kind == "discrete" and not ctx.info.thread_registers and typical(threads) <= FULL_DEVICE // 2


def _floats(ctx: Lowering, node: Node, lanes: int, args: Arguments) -> tuple[str, str]:
    """The sum's start, and the loads of the tap at the coordinates `{0}`. It adds their arguments."""
    weights, bias, units = node.input(1), node.optional(2), node.output.shape[3]
    taps, value_type = weights.size // units, vector_of("float", lanes)

    def constant_read(name: str, vector: str) -> str:
        read = f"args.{name}.Read({vector})"
        return read if lanes == 4 else f"lane_of({read}, channel % 4)"

    if weights.value is None:
        args["weights"] = ctx.read(weights, (taps, units))
        weight = f"args.weights.Read{suffix(lanes)}(tap, channel)"
    else:
        table = float_weights(ctx, weights.value.reshape((taps, units)), ctx.half).pad_to(1, 4)
        ctx.check_size(table.nbytes)
        args["weights"] = BufferDescriptor(table)
        weight = constant_read("weights", f"tap * {ceil_div(units, 4)} + (channel >> 2)")
    start = f"{value_type}(0.0f)"
    if bias is not None and bias.value is None:
        args["bias"], start = ctx.read(bias), f"args.bias.Read{suffix(lanes)}(channel)"
    elif bias is not None and bias.value is not None:
        args["bias"], start = ctx.linear(bias.value), constant_read("bias", "channel >> 2")
    return start, fill(_LOADS, type=value_type, suffix=suffix(lanes), place="{0}", weight=weight)


def _bytes(ctx: Lowering, node: Node, lanes: int, args: Arguments) -> tuple[str, str]:
    """As `_floats`, for int sums of bytes less their zero points, but it adds the tap too. A bias is constant."""
    image, weights, bias, units = node.input(0), node.input(1), node.optional(2), node.output.shape[3]
    starts = np.zeros(units, np.int32) if bias is None else bias.known.array()
    # Only if every tap is taken can the image's zero point be left to the bias.
    if weights.value is None or lanes == 1 or _skips_rows(ctx, weights.size // units):
        args["weights"] = ctx.read(weights, (weights.size // units, units))
        weight = f"args.weights.Read{suffix(lanes)}(tap, channel) - {literal(zero_point(weights))}"
        parts = {"type": vector_of("int", lanes), "suffix": suffix(lanes), "weight": weight}
        tap = fill(_LOADS, place="{0}", **parts) + fill(_ADD, f"(seen - {literal(zero_point(image))})", **parts)
    else:
        table = weights.value.array().reshape(-1, units).astype(np.int32) - zero_point(weights)
        starts = starts - table.sum(axis=0, dtype=np.int32) * np.int32(zero_point(image))
        add = f"value_0 += unpack_{image.dtype.name}x4(seen) * weight;"
        if ctx.info.integer_dot and image.dtype == np.int8 and not zero_point(weights):
            # With each weight alone in its own byte, a dot product picks and multiplies in one instruction.
            table = (table & 255) << (8 * (np.arange(units, dtype=np.int32) % 4))
            add = "value_0 = dot_bytes4(seen, weight, value_0);"
        ctx.check_size(table.nbytes)
        args["weights"] = BufferDescriptor(table)
        tap = fill(_WORD_TAP, place="{0}", padding=repeated(zero_point(image)), units4=units // 4, add=add)
    args["bias"] = BufferDescriptor(starts, lanes)
    return f"args.bias.Read(channel / {lanes})", tap


@kernel("DEPTHWISE_CONV_2D")
def depthwise(ctx: Lowering, node: Node) -> None:
    image, window = node.input(0), window_2d(node)
    units, taps = node.output.shape[3], window.size[0] * window.size[1]
    ctx.check_trips(2 * taps)
    if units != image.shape[3]:
        copies = broadcast(ctx, ctx.alias(image, (*image.shape, 1)), (*image.shape, units // image.shape[3]))
        image = ctx.alias(copies, (*image.shape[:3], units))
    lanes = 4 if units % 4 == 0 else 1
    args: Arguments = {"src": ctx.read(image), "dst": ctx.write(node.output)}
    floats = image.dtype.kind == "f"
    start, tap = (_floats if floats else _bytes)(ctx, node, lanes, args)
    batch, y, x, channel = digits("out_index", node.output.shape)
    last_y, last_x = image.shape[1] - 1, image.shape[2] - 1
    tap = fill(tap, f"{batch}, clamp(y, 0, {last_y}), clamp(x, 0, {last_x}), channel")
    parts: dict[str, str | int] = {"y": y, "x": x, "channel": channel, "last_y": last_y, "last_x": last_x}
    for name in ("stride", "dilation", "before"):
        parts[f"{name}_y"], parts[f"{name}_x"] = getattr(window, name)
    height, width = window.size
    each_tap = partial(
        fill,
        _TAPS,
        width=width,
        unroll_rows="UNROLL" if taps <= _MOST_UNROLLED else "",
        unroll_columns="UNROLL" if width <= _MOST_UNROLLED else "",
        row_test=f"if (uint(y) <= uint({last_y})) " if _skips_rows(ctx, taps) else "",
        **parts,
    )
    head, alone = fill(_START, bias=start, **parts), ""
    loop = each_tap(rows=height, tap=tap + fill(_ADD, "seen", type=vector_of("float", lanes)) * floats)
    if floats and lanes == 4 and 9 < taps <= _MOST_UNROLLED and _has_registers_to_spare(ctx, node.output.size // 4):
        first = each_tap(rows=min(height, _MOST_AWAITED // width), tap=tap + _ARRIVE)
        held_up = ", ".join(f"hide(value_0{lane}, arrived)" for lane in each_lane(4))
        alone = head + fill(_AWAIT, taps=first, start=held_up) + loop
    ctx.emit_per_element("depthwise", head + loop, args, lanes, reads=2 * taps, alone=alone)
