"""A global average and two small dense layers, by one work group for each batch item."""

from __future__ import annotations

import math

from ..codegen.kernel import Arguments
from ..descriptors.base import vector_of
from ..graph import Node, Tensor
from ..graph.sizes import at_most, typical
from .elementwise import FLOAT_EXPRESSIONS
from .toolkit.context import Lowering
from .toolkit.group_product import Group, lanes_for
from .toolkit.parallel_fold import SUM, Reduction, emit_reduction
from .toolkit.registry import Unsupported, kernel
from .toolkit.teams import largest_group
from .toolkit.template import as_float, ceil_div, fill, suffix
from .toolkit.viewing import transpose

_STRETCH = """
    k += out_index / {outputs} * {span};
    k_exists = k_exists && k < {pixels};
    seen = args.src.Read{suffix}(min(k, {pixels} - 1), out_index % {outputs});
"""

_STORE = """
    int out_index = GROUP_ID * {units} + column;
    total += args.second_bias.Read{suffix}(column);
    $inplace_update:total$
    args.dst.Write{suffix}(total, out_index);
"""

# Values that one group reads in the time of another dispatch.
_MOST_POOLED = 1 << 15


def _partial_sums(ctx: Lowering, image: Tensor, channels: int) -> Tensor:
    """`image` has shape (pixels, batch * channels). The result has fewer pixels, and the same sum."""
    (pixels, outputs), lanes = image.shape, lanes_for(channels)
    span = ceil_div(pixels, min(max(4096 // channels, 1), ceil_div(typical(pixels), 32)))
    parts = ctx.scratch((ceil_div(pixels, span), outputs))
    load = fill(_STRETCH, outputs=outputs, span=span, pixels=pixels, suffix=suffix(lanes))
    job = Reduction("squeeze", SUM, vector_of("float", lanes), lanes, span, load, {"src": ctx.read(image)}, True)
    emit_reduction(ctx, job, parts)
    return parts


@kernel("SQUEEZE_EXCITE")
def squeeze_excite(ctx: Lowering, node: Node) -> None:
    source, axes = node.input(0), node.attrs["axes"]
    (channels, hidden), units = node.input(1).shape, node.input(3).shape[1]
    pixels = math.prod(source.shape[axis] for axis in axes)
    order = [*axes, *(axis for axis in range(source.rank) if axis not in axes)]
    image = ctx.alias(transpose(ctx, source, order), (pixels, source.size // pixels))
    if at_most(pixels) * channels > _MOST_POOLED:
        image = _partial_sums(ctx, image, channels)

    activated = FLOAT_EXPRESSIONS[node.attrs["activation"]] if node.attrs["activation"] else "{0}"
    if node.attrs["gated"]:
        activated = f"{{0}} * ({activated})"
    group = Group(ctx.info, largest_group(ctx.info))
    pixel = f"args.src.Read{{suffix}}(k, GROUP_ID * {channels} + column)"
    steps = [
        group.product_into("means", "1.0f", pixel, image.shape[0], channels, f"{{0}} / {as_float(pixels)}"),
        group.product_into(
            "hidden",
            "means[k]",
            "args.first.Read{suffix}(k, column)",
            channels,
            hidden,
            fill(activated, "({0} + args.first_bias.Read(n))"),
        ),
        group.product(
            ["hidden[k]"],
            "args.second.Read{suffix}(k, column)",
            hidden,
            units,
            fill(_STORE, units=units, suffix=suffix(lanes_for(units))),
        ),
    ]
    if not group.fits:
        raise Unsupported("its layers do not fit shared memory")
    names = ("first", "first_bias", "second", "second_bias")
    args: Arguments = {name: ctx.read(tensor) for name, tensor in zip(names, node.present_inputs[1:], strict=True)}
    args.update(src=ctx.read(image), dst=ctx.write(node.output))
    batch = node.output.size // units
    ctx.emit("squeeze_excite", "\n".join(steps), args, batch, group.threads, group.shared, lanes_for(units))
