"""Integer pools and resizes, and the operators that move values but cannot just copy them."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from ...graph import Node, Tensor
from ...graph.sizes import varies
from ..quantization import round_half_away, same_encoding, zero_point
from ..resize import resize_scale
from .rules import one_type, rule, saturated, scale
from .tables import held, tabulated
from .terms import (
    INT,
    Value,
    applied,
    bits_of,
    clipped,
    counted,
    float_product,
    float_sum,
    is_known,
    lookup,
    narrowed,
    pooled,
    to_float,
    truncated,
    widened,
)


@rule("AVERAGE_POOL_2D", suits=one_type())
@rule("MAX_POOL_2D", suits=lambda node: one_type()(node) and node.attrs["fused_activation_function"] != "NONE")
def _pool(node: Node, x: Value) -> Value:
    """As in LiteRT, stored values are pooled whatever the scales."""
    return saturated(node, pooled(node, x))


def _neighbours(node: Node, axis: int, known: bool) -> tuple[list[Value], list[Value]]:
    """The two input indices for each output index, and their weights: floats for uint8, else in 1024ths."""
    old, new = node.input(0).shape[axis], node.output.shape[axis]
    centres = bool(node.attrs.get("half_pixel_centers"))
    if node.output.dtype == np.uint8:
        half = np.float32(centres / 2)
        real = (counted(new, 3 - axis, known=True).astype(np.float32) + half) * resize_scale(node, old, new) - half
        below, above = (np.clip(rounding(real), 0, old - 1) for rounding in (np.floor, np.ceil))
        return [below.astype(INT), above.astype(INT)], [1 - (real - below), real - below]
    corners = bool(node.attrs.get("align_corners") and new > 1)
    step = (1024 * (old - corners) + (new - corners) // 2) // (new - corners)
    place = counted(new, 3 - axis, known) * step + centres * (step // 2 - 512)
    low, high = (clipped(each >> 10, 0, old - 1) for each in (place, place + 1023))
    weight = place - low * 1024
    return [low, high], [1024 - weight, weight]


@rule("RESIZE_BILINEAR", suits=one_type())
def _bilinear(node: Node, x: Value, _: Value) -> Value:
    batches, height, width, channels = node.input(0).shape
    as_tables = is_known(x) or not varies(height, width, *node.output.shape[1:3])
    (rows, down), (columns, across) = _neighbours(node, 1, as_tables), _neighbours(node, 2, as_tables)
    start = counted(batches, 3, is_known(x)) * (height * width * channels) + counted(channels, 0, is_known(x))
    corners = [
        (lookup(x, start + rows[i] * (width * channels) + columns[j] * channels), down[i], across[j])
        for j in (0, 1)
        for i in (0, 1)
    ]
    if node.output.dtype == np.uint8:
        terms = [float_product(float_product(to_float(v), bits_of(a)), bits_of(b)) for v, a, b in corners]
        return truncated(reduce(float_sum, [*terms, bits_of(0.5)])) & 255
    if node.output.dtype == np.int8:
        total = sum(v * a * b for v, a, b in corners)
        return (total + (total >> 31) + 2**19) >> 20
    total = sum(widened(v * a) * b for v, a, b in corners)
    return narrowed((total + (total >> 63) + 2**19) >> 20)


def _joins_other_scales(node: Node) -> bool:
    bytes_alike = one_type("int8", "uint8", inputs=None)(node)
    return bytes_alike and not all(same_encoding(tensor, node.output) for tensor in node.present_inputs)


@rule("CONCATENATION", suits=_joins_other_scales)
def _concatenation(node: Node, *parts: Value) -> Value:
    output = node.output

    def entries(source: Tensor, stored: np.ndarray) -> np.ndarray:
        ratio = scale(source) * (np.float32(1) / scale(output))
        steps = round_half_away(stored.astype(np.float32) * ratio + np.float32(-zero_point(source)) * ratio)
        return held(steps + zero_point(output), output.dtype)

    pairs = zip(node.present_inputs, parts, strict=True)
    rescaled = [x if same_encoding(t, output) else tabulated(t, x, partial(entries, t)) for t, x in pairs]
    return applied("CONCATENATION", *rescaled, axis=node.attrs["axis"])


@rule("SPACE_TO_BATCH_ND", suits=lambda node: one_type()(node) and zero_point(node.output) != 0)
def _space_to_batch(node: Node, x: Value, *_: Value) -> Value:
    """It pads with the zero point."""
    zero = zero_point(node.output)
    return applied(node.op, x - zero, node.input(1), node.input(2)) + zero
