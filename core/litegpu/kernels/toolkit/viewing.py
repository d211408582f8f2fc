"""Other views of a tensor, which cost no dispatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...descriptors import Layout, View
from ...graph import Shape, Tensor
from .context import Lowering
from .expression import materialise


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
    """Reshapes, transposes and reshapes again. A constant stays one."""
    if source.value is None:
        return ctx.alias(transpose(ctx, source, order, shape), result)
    return source.like(shape=result, value=source.value.reshape(shape).transpose(order).reshape(result))


def part(ctx: Lowering, whole: Tensor, shape: Shape, axis: int, start: int, count: int) -> Tensor:
    """`count` indices from `start` along one axis of `whole`, which is taken to have `shape`."""
    starts = [start if each == axis else 0 for each in range(len(shape))]
    counts = (*shape[:axis], count, *shape[axis + 1 :])
    return derive(ctx, whole, counts, lambda layout: layout.sliced(shape, starts, counts, [1] * len(shape)))
