"""Tiling, and moving blocks between axes. All are views, but for padding and cropping."""

from __future__ import annotations

import math

from ..graph import Node, Shape, Tensor
from ..ops.layout import batch_blocks, swapped_shape
from .pad import emit_pad
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.registry import MOVABLE, kernel
from .toolkit.viewing import derive, transpose


def stretch(ctx: Lowering, source: Tensor, shape: Shape, stretched: Shape, output: Tensor) -> None:
    """`output` is `source`, taken to have `shape` and broadcast to `stretched`."""
    ctx.share(output, broadcast(ctx, ctx.alias(source, shape), stretched))


def _interleaved(first: Shape, second: Shape) -> Shape:
    return tuple(size for pair in zip(first, second, strict=True) for size in pair)


@kernel("TILE", types=MOVABLE)
def tile(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    times = tuple(total // size for total, size in zip(output.shape, source.shape, strict=True))
    stretch(ctx, source, _interleaved((1,) * source.rank, source.shape), _interleaved(times, source.shape), output)


@kernel("STABLEHLO_BROADCAST_IN_DIM", types=MOVABLE)
def broadcast_in_dim(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    targets = [axis % output.rank for axis in node.attrs.get("broadcast_dimensions") or ()]
    shape = tuple(source.shape[targets.index(axis)] if axis in targets else 1 for axis in range(output.rank))
    ordered = transpose(ctx, source, sorted(range(source.rank), key=targets.__getitem__))
    stretch(ctx, ordered, shape, output.shape, output)


@kernel("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", types=MOVABLE)
def swap_depth_and_space(ctx: Lowering, node: Node) -> None:
    ctx.share(node.output, transpose(ctx, node.input(0), (0, 2, 1, 3), swapped_shape(node)))


@kernel("SPACE_TO_BATCH_ND", types=MOVABLE)
def space_to_batch(ctx: Lowering, node: Node) -> None:
    source, output, (block, margins) = node.input(0), node.output, batch_blocks(node)
    count = len(block)
    spatial, inner = output.shape[1 : count + 1], math.prod(output.shape[count + 1 :])
    shape = (source.shape[0], *_interleaved(spatial, block), inner)
    padded = output.like(shape=shape)
    emit_pad(ctx, ctx.alias(source, (*source.shape[: count + 1], inner)), ((0, 0), *margins, (0, 0)), padded)
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    ctx.share(output, transpose(ctx, padded, order))


@kernel("BATCH_TO_SPACE_ND", types=MOVABLE)
def batch_to_space(ctx: Lowering, node: Node) -> None:
    source, output, (block, crops) = node.input(0), node.output, batch_blocks(node)
    count, batch = len(block), output.shape[0]
    spatial, inner = source.shape[1 : count + 1], math.prod(source.shape[count + 1 :])
    order = (count, *_interleaved(tuple(range(count + 1, 2 * count + 1)), tuple(range(count))), 2 * count + 1)
    moved = transpose(ctx, source, order, (*block, batch, *spatial, inner))
    whole = (batch, *(size * factor for size, factor in zip(spatial, block, strict=True)), inner)
    starts, kept = (0, *(before for before, _ in crops), 0), (*output.shape[: count + 1], inner)
    cropped = derive(ctx, moved, kept, lambda layout: layout.sliced(whole, starts, kept, [1] * len(whole)))
    ctx.share(output, cropped)
