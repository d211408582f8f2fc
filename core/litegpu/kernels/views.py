"""Operators that move no data: their outputs are views, or their inputs are written into place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..descriptors import Layout, View
from ..graph import Node, Shape, Tensor
from ..ops import OPS
from .expression import broadcast, emit_copy, materialise
from .lowering import Lowering
from .registry import MOVABLE, Unsupported, kernel
from .slicing import emit_moving_slice


def derive(ctx: Lowering, source: Tensor, shape: Shape, change: Callable[[Layout], Layout | None]) -> Tensor:
    """A view of `source`, which is first made dense if its layout cannot take the change."""
    layout = change(ctx.view(source).layout) or change(materialise(ctx, source).layout)
    assert layout is not None
    return ctx.alias(source, shape, View(ctx.view(source).storage, layout))


def transpose(ctx: Lowering, source: Tensor, order: Sequence[int], shape: Shape | None = None) -> Tensor:
    """`source`, taken to have `shape`, with its axes in `order`."""
    have = source.shape if shape is None else shape
    return derive(ctx, source, tuple(have[axis] for axis in order), lambda layout: layout.transposed(have, order))


def rearrange(ctx: Lowering, source: Tensor, shape: Shape, order: Sequence[int], result: Shape) -> Tensor:
    """Reshapes, transposes and reshapes again. A constant stays one, and keeps its quantised form if it can."""
    if source.data is None:
        return ctx.alias(transpose(ctx, source, order, shape), result)
    packed = source.packed
    if packed is not None and packed.data is not None:
        quant, data = packed.quant, packed.data.reshape(shape).transpose(order).reshape(result)
        if quant is None or quant.per_tensor:
            packed = packed.like(shape=result, data=data)
        elif not quant.block_size and quant.axis == 0 and result[-1] == source.shape[0] and order[-1] <= 1:
            packed = packed.like(shape=result, data=data, quant=replace(quant, axis=len(result) - 1))
        else:
            packed = None
    return source.like(shape=result, data=source.data.reshape(shape).transpose(order).reshape(result), packed=packed)


def part(ctx: Lowering, whole: Tensor, shape: Shape, axis: int, start: int, count: int) -> Tensor:
    """`count` indices from `start` along one axis of `whole`, which is taken to have `shape`."""
    starts = [start if each == axis else 0 for each in range(len(shape))]
    counts = (*shape[:axis], count, *shape[axis + 1 :])
    return derive(ctx, whole, counts, lambda layout: layout.sliced(shape, starts, counts, [1] * len(shape)))


@kernel("RESHAPE", "SQUEEZE", "EXPAND_DIMS", types=MOVABLE | {"complex64"})
def reshape(ctx: Lowering, node: Node) -> None:
    ctx.views[node.output] = ctx.view(node.input(0))


@kernel("TRANSPOSE", types=MOVABLE, limits="constant permutation")
def transpose_op(ctx: Lowering, node: Node) -> None:
    order = node.input(1).data
    if order is None:
        raise Unsupported("its permutation is not constant")
    ctx.views[node.output] = ctx.view(transpose(ctx, node.input(0), order.reshape(-1).tolist()))


@kernel("BROADCAST_TO", types=MOVABLE)
def broadcast_to(ctx: Lowering, node: Node) -> None:
    if node.output.size * 4 > ctx.info.max_buffer_bytes:
        raise Unsupported("its output is above the device's buffer limit")
    ctx.views[node.output] = ctx.view(broadcast(ctx, node.input(0), node.output.shape))


@kernel("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", types=MOVABLE)
@kernel("REVERSE_V2", types=MOVABLE, limits="constant axes")
def strided(ctx: Lowering, node: Node) -> None:
    """The NumPy implementation is run on a stand-in with the input's strides, and tells the outputs'."""
    source = node.input(1 if node.op == "SPLIT" else 0)
    if any(tensor is not source and not tensor.is_constant for tensor in node.present_inputs):
        if node.op in ("SLICE", "STRIDED_SLICE"):
            return emit_moving_slice(ctx, node)
        raise Unsupported("its axes are not constant")
    axes = ctx.view(source).layout.by_axis(source.shape)
    if axes is None or any(len(runs) > 1 for runs in axes):
        axes = materialise(ctx, source).layout.by_axis(source.shape)
        assert axes is not None
    view = ctx.view(source)
    # One byte an element. Only addresses are computed; nothing is read.
    stand_in = as_strided(np.zeros(1, np.uint8), source.shape, [runs[0][1] if runs else 0 for runs in axes])
    results = OPS[node.op].run(node, *[stand_in if t is source else t and t.data for t in node.inputs])
    for output, result in zip(node.outputs, results if isinstance(results, list | tuple) else [results], strict=True):
        if output.size:
            offset = view.layout.offset + result.ctypes.data - stand_in.ctypes.data
            ctx.views[output] = View(view.storage, Layout.of(zip(result.shape, result.strides, strict=True), offset))


@kernel("CONCATENATION", "PACK", types=MOVABLE, takes_empty=True)
def concatenate(ctx: Lowering, node: Node) -> None:
    """Each input is copied to its view of the output, and each copy fuses into that input's producer."""
    output, inputs = node.output, [tensor for tensor in node.present_inputs if tensor.size]
    if len(inputs) == 1:
        ctx.views[output] = ctx.view(inputs[0])
        return
    axis = node.attrs["axis"] % output.rank
    ctx.allocate(output)
    start = 0
    for tensor in inputs:
        count = 1 if node.op == "PACK" else tensor.shape[axis]
        emit_copy(ctx, tensor, part(ctx, output, output.shape, axis, start, count))
        start += count
