"""Convolutions and their transposes, as products whose left operand is gathered from the image."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..graph import Node, Shape, Tensor, constant
from ..graph.sizes import typical, varies
from ..ops.convolution import transposed_window, window_3d
from ..ops.quantization import zero_point
from ..ops.window import Window, window_2d
from .product import Product, emit_matmul, emit_product
from .product.arithmetic import arithmetic_of
from .product.dense import gather_once
from .product.winograd import emit_winograd
from .toolkit.context import Lowering
from .toolkit.registry import Unsupported, kernel
from .toolkit.template import ceil_div, digits, fill
from .toolkit.viewing import rearrange

# Multiplications from which a first layer repays a dispatch that pads its channels.
_WORTH_WIDENING = 40_000_000


def _read_tap(
    image: Shape, window: Window, depth: int, first_channel: str, k: str, real_tap: Sequence[str]
) -> tuple[str, str, str, str]:
    """Where depth `k` meets row `m`: statements, whether that is inside the image, its coordinates, and those
    clamped to the image. `real_tap` are further conditions, on the tap's coordinates `{0}`, `{1}`..."""
    batch, *positions = digits("m", (image[0], *window.output))
    *taps, channel = digits(k, (*window.size, depth))
    lines, inside, clamped = [], [fill(condition, *taps) for condition in real_tap], []
    for axis, extent in enumerate(image[1:-1]):
        stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
        lines.append(f"int p{axis} = {positions[axis]} * {stride} + {taps[axis]} * ({dilation}) - ({before});")
        reach = (window.size[axis] - 1) * dilation
        beyond = (window.output[axis] - 1) * stride + max(reach, 0) - before - extent
        if varies(before, beyond) or min(reach, 0) < before or beyond >= 0:
            inside.append(f"uint(p{axis}) < {extent}u")
            clamped.append(f"clamp(p{axis}, 0, {extent - 1})")
        else:
            clamped.append(f"p{axis}")
    plain = [f"p{axis}" for axis in range(len(clamped))]
    exact, safe = (", ".join([batch, *each, f"{first_channel} + {channel}"]) for each in (plain, clamped))
    return "\n".join(lines), " && ".join(inside) or "true", exact, safe


def _windowed(
    ctx: Lowering,
    name: str,
    image: Tensor,
    window: Window,
    b: Tensor,
    node: Node,
    place_row: str,
    grouped: bool,
    real_tap: Sequence[str] = (),
) -> Product:
    batches, all_depth, columns = b.shape
    depth = all_depth // math.prod(window.size)

    arithmetic = arithmetic_of(image, b, ctx.info)

    def load(target: str, k: str, count: int, clamped: bool = False) -> str:
        """Unless `clamped`, it loads only from inside the image."""
        first_channel, outside = f"g * {depth}" if grouped else "0", arithmetic.outside(count)
        statements, inside, exact, safe = _read_tap(image.shape, window, depth, first_channel, k, real_tap)
        if clamped:
            read = f"{arithmetic.four} seen = {arithmetic.read(count, safe)};\n{target} = {inside} ? seen : {outside};"
        else:
            read = f"{target} = {outside};\nif ({inside}) {target} = {arithmetic.read(count, exact)};"
        return f"{{\n{statements}\n{read}\n}}"

    if depth % 4 == 0:
        load_a, fetch_a = load("a", "k", 4, clamped=True), load("a", "k", 4)
    else:
        lanes = (f"if (k + {i} < {all_depth}) {load(f'lanes.{lane}', f'k + {i}', 1)}" for i, lane in enumerate("xyzw"))
        load_a = fetch_a = arithmetic.lane_by_lane("\n".join(lanes))
    return Product(
        name,
        batches,
        image.shape[0] * math.prod(window.output),
        all_depth,
        columns,
        load_a,
        fetch_a,
        load("a", "k", arithmetic.wide) if depth % arithmetic.wide == 0 else None,
        {"src": ctx.read(image)},
        b,
        node.optional(3 if "TRANSPOSE" in node.op else 2),
        node.output,
        place_row,
        f"g * {columns}" if grouped else "0",
        gather=3 if depth % 4 == 0 else 12,
        needs_fp32=image.needs_fp32,
        arithmetic=arithmetic,
    )


def _padded_by(ctx: Lowering, tensor: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    shape = tuple(size + sum(pair) for size, pair in zip(tensor.shape, widths, strict=True))
    zero = [constant(zero_point(tensor), tensor.dtype)] if tensor.quant else []
    pad = Node("PAD", [tensor, constant(widths, np.int32), *zero], [tensor.like(shape=shape, data=None)])
    ctx.lower(pad)
    return pad.output


def _widened(ctx: Lowering, image: Tensor, weights: Tensor, window: Window) -> tuple[Tensor, Tensor, Window]:
    """The same convolution of a copy of the image with whole 4-vectors of channels, so that loads are wide.

    With an even stride, two neighbouring pixels of four channels are taken as one of eight.
    """
    image = _padded_by(ctx, image, [(0, 0)] * 3 + [(0, -image.shape[3] % 4)])
    batch, height, width, channels = image.shape
    data = weights.known.pad_to(1, 1, 1, 4)
    if ctx.half and channels == 4 and width % 2 == window.stride[1] % 2 == 0 and window.dilation[1] == 1:
        shift = window.before[1] % 2
        data = data.pad([(0, 0), (0, 0), (shift, 0), (0, 0)]).pad_to(1, 1, 2, 1)
        data = data.reshape((*data.shape[:2], data.shape[2] // 2, 8))
        image = ctx.alias(image, (batch, height, width // 2, 8))
        stride, before = (window.stride[0], window.stride[1] // 2), (window.before[0], (window.before[1] + shift) // 2)
        window = Window(data.shape[1:3], stride, window.dilation, before, window.output)
    return image, constant(data).like(quant=weights.quant), window


@kernel("CONV_2D", "CONV_3D")
def convolution(ctx: Lowering, node: Node) -> None:
    image, weights, units = node.input(0), node.input(1), node.output.shape[-1]
    if node.op == "CONV_3D":
        window, groups = window_3d(node), 1
        b = ctx.alias(weights, (1, weights.size // units, units))
    else:
        window, groups = window_2d(node), image.shape[3] // weights.shape[3]
        work = typical(node.output.size * weights.size // units)
        if groups == 1 and image.shape[3] % 4 and weights.is_constant and work >= _WORTH_WIDENING:
            image, weights, window = _widened(ctx, image, weights, window)
        shape = (groups, units // groups, weights.size // units)
        b = rearrange(ctx, weights, shape, (0, 2, 1), (groups, shape[2], shape[1]))
    plain = set(window.size + window.stride) == {1} and window.output == image.shape[1:-1]
    if plain and groups == 1:
        emit_matmul(ctx, "pointwise", image, b, node.optional(2), node.output)
    else:
        if image.shape[-1] % 4 == 0:
            gather_once(ctx, image, units)
        place_row = f"int row_index = m * {units} + g * {units // groups};\nbool row_exists = true;"
        product = _windowed(ctx, "conv", image, window, b, node, place_row, groups > 1)
        if not emit_winograd(ctx, product, image, window):
            emit_product(ctx, product)


@kernel("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", limits="constant weights if dilated")
def transposed_convolution(ctx: Lowering, node: Node) -> None:
    """Outputs whose positions agree modulo the stride meet the same taps: each such phase is a product."""
    image, output, window = node.input(2), node.output.shape, transposed_window(node)
    b, taps = _phase_weights(ctx, node, window)
    first = tuple(before // stride for before, stride in zip(window.before, window.stride, strict=True))
    ends = zip(output[1:-1], window.before, window.stride, first, strict=True)
    counts = tuple((extent - 1 + before) // stride - start + 1 for extent, before, stride, start in ends)

    batch, *positions = digits("m", (output[0], *counts))
    phases = digits("g", window.stride)
    lines, inside, index = [], [], batch
    for axis, extent in enumerate(output[1:-1]):
        stride, shift = window.stride[axis], window.before[axis] % window.stride[axis]
        lines.append(f"int q{axis} = {positions[axis]} * {stride} + {phases[axis]} - {shift};")
        inside.append(f"uint(q{axis}) < {extent}u")
        index = f"({index} * {extent} + q{axis})"
    lines += [f"int row_index = {index} * {output[-1]};", f"bool row_exists = {' && '.join(inside)};"]

    ones = (1,) * len(taps)
    backwards = Window(taps, ones, (-1,) * len(taps), tuple(-start for start in first), counts)
    real_tap = _real_tap(window, phases)
    emit_product(ctx, _windowed(ctx, "transposed_conv", image, backwards, b, node, "\n".join(lines), False, real_tap))


def _real_tap(window: Window, phases: Sequence[str]) -> list[str]:
    """Tells a phase's weights from the zeros that fill them up, whose product with a NaN would be NaN."""
    conditions = []
    for axis, (size, stride, dilation) in enumerate(zip(window.size, window.stride, window.dilation, strict=True)):
        place, reach = f"({{{axis}}} * {stride} + {phases[axis]})", (size - 1) * dilation + 1
        if reach % stride:
            conditions.append(f"{place} < {reach}")
        if dilation > 1:
            conditions.append(f"{place} % {dilation} == 0")
    return conditions


def _phase_weights(ctx: Lowering, node: Node, window: Window) -> tuple[Tensor, Shape]:
    """(phases, taps of a phase * channels, units), and a phase's taps along each axis."""
    weights, axes = node.input(1), len(window.size)
    units, channels = node.output.shape[-1], weights.shape[-1]
    if axes == 2:
        weights = rearrange(ctx, weights, weights.shape, (1, 2, 0, 3), (*window.size, units, channels))
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window.size, window.dilation, strict=True)]
    taps = tuple(ceil_div(length, stride) for length, stride in zip(reach, window.stride, strict=True))
    full = (*(count * stride for count, stride in zip(taps, window.stride, strict=True)), units, channels)
    if weights.value is not None:
        # Each tap is followed by the zeros of its dilation.
        spaced = weights.value.reshape((*(n for size in window.size for n in (size, 1)), units, channels))
        gaps = [pair for dilation in window.dilation for pair in ((0, 0), (0, dilation - 1))]
        lengths = [size * dilation for size, dilation in zip(window.size, window.dilation, strict=True)]
        spread = spaced.pad([*gaps, (0, 0), (0, 0)]).reshape((*lengths, units, channels))
        for axis, length in enumerate(lengths):
            spread = spread.part(axis, 0, full[axis]) if length > full[axis] else spread
        spread = spread.pad([(0, want - have) for want, have in zip(full, spread.shape, strict=True)])
        weights = constant(spread).like(quant=weights.quant)
    elif max(window.dilation) > 1:
        raise Unsupported("its weights are dilated and not constant")
    elif full != weights.shape:
        weights = _padded_by(ctx, weights, [(0, want - have) for want, have in zip(full, weights.shape, strict=True)])
    split = (*(size for pair in zip(taps, window.stride, strict=True) for size in pair), units, channels)
    order = (*range(1, 2 * axes, 2), *range(0, 2 * axes, 2), 2 * axes + 1, 2 * axes)
    return rearrange(ctx, weights, split, order, (math.prod(window.stride), math.prod(taps) * channels, units)), taps
