"""Depthwise convolution: a thread for each four channels of a pixel."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..descriptors import BufferDescriptor
from ..graph import Node
from ..ops.window import window_2d
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.matrices import float_weights
from .toolkit.registry import kernel
from .toolkit.template import ceil_div, digits, fill, suffix

# Coordinates are clamped rather than tested, so that all of a thread's loads can be in flight at once.
_DEPTHWISE = """
    int channel = {channel};
    int top = {y} * {stride_y} - {before_y};
    int left = {x} * {stride_x} - {before_x};
    value_0 = {bias};
    {unroll_rows} for (int ky = 0; ky < {height}; ky++) {
      int y = top + ky * {dilation_y};
      {row_test}{unroll_columns} for (int kx = 0; kx < {width}; kx++) {
        int x = left + kx * {dilation_x};
        int tap = ky * {width} + kx;
        {type} seen = args.src.Read{suffix}({batch}, clamp(y, 0, {last_y}), clamp(x, 0, {last_x}), channel);
        {type} weight = {weight};
        bool inside = uint(y) <= uint({last_y}) && uint(x) <= uint({last_x});
        value_0 += (inside ? seen : {type}(0.0f)) * weight;
      }
    }
"""

_MOST_UNROLLED = 49


@kernel("DEPTHWISE_CONV_2D")
def depthwise(ctx: Lowering, node: Node) -> None:
    image, weights, bias, window = node.input(0), node.input(1), node.optional(2), window_2d(node)
    units, taps = node.output.shape[3], window.size[0] * window.size[1]
    ctx.check_trips(2 * taps)
    if units != image.shape[3]:
        repeated = broadcast(ctx, ctx.alias(image, (*image.shape, 1)), (*image.shape, units // image.shape[3]))
        image = ctx.alias(repeated, (*image.shape[:3], units))
    lanes = 4 if units % 4 == 0 else 1
    value_type = "vec4" if lanes == 4 else "float"

    def constant_read(name: str, vector: str) -> str:
        read = f"args.{name}.Read({vector})"
        return read if lanes == 4 else f"lane_of({read}, channel % 4)"

    args: Arguments = {"src": ctx.read(image), "dst": ctx.write(node.output)}
    if weights.value is None:
        args["weights"] = ctx.read(weights, (taps, units))
        weight = f"args.weights.Read{suffix(lanes)}(tap, channel)"
    else:
        table = float_weights(ctx, weights.value.reshape((taps, units)), ctx.half).pad_to(1, 4)
        ctx.check_size(table.nbytes)
        args["weights"] = BufferDescriptor(table)
        weight = constant_read("weights", f"tap * {ceil_div(units, 4)} + channel / 4")
    start = f"{value_type}(0.0f)"
    if bias is not None and bias.value is None:
        args["bias"], start = ctx.read(bias), f"args.bias.Read{suffix(lanes)}(channel)"
    elif bias is not None and bias.value is not None:
        args["bias"], start = ctx.linear(bias.value), constant_read("bias", "channel / 4")

    batch, y, x, channel = digits("out_index", node.output.shape)
    # A tap's loads hold about ten registers, and no compiler hoists a load out of a branch.
    crowded = ctx.info.hoists_loads and 10 * taps > ctx.info.thread_registers
    body = fill(
        _DEPTHWISE,
        batch=batch,
        y=y,
        x=x,
        channel=channel,
        height=window.size[0],
        width=window.size[1],
        stride_y=window.stride[0],
        stride_x=window.stride[1],
        dilation_y=window.dilation[0],
        dilation_x=window.dilation[1],
        before_y=window.before[0],
        before_x=window.before[1],
        last_y=image.shape[1] - 1,
        last_x=image.shape[2] - 1,
        unroll_rows="UNROLL" if taps <= _MOST_UNROLLED else "",
        unroll_columns="UNROLL" if window.size[1] <= _MOST_UNROLLED else "",
        row_test=f"if (uint(y) <= uint({image.shape[1] - 1})) " if crowded else "",
        type=value_type,
        suffix=suffix(lanes),
        weight=weight,
        bias=start,
    )
    ctx.emit_per_element("depthwise", body, args, lanes, reads=2 * taps)
