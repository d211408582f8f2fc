"""StableHLO's operators, and TFLite's two that came with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph import Graph, Shape, Tensor
from ..builder import GraphBuilder
from .control import subgraph
from .registry import case
from .samples import booleans, floats, integers

_ARITHMETIC = ("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")


def region(op: str | None, like: Tensor) -> list[Graph]:
    """Combines two values by `op`, or takes the second."""
    return [subgraph(lambda b, x, y: b.op(op, x, y) if op else y, [like.like(shape=(), data=None)] * 2)]


def gather(
    b: GraphBuilder, x: Tensor, starts: Any, vector: int, started: Shape, sizes: Shape, dropped: Shape, window: Shape
) -> Tensor:
    axes: dict[str, Any] = {"offset_dims": window, "collapsed_slice_dims": dropped, "start_index_map": started}
    return b.op("STABLEHLO_GATHER", x, starts, index_vector_dim=vector, slice_sizes=sizes, **axes)


def scatter(
    b: GraphBuilder, op: str | None, inputs: Sequence[Any], vector: int, started: Shape, dropped: Shape, window: Shape
) -> Tensor:
    axes: dict[str, Any] = {
        "update_window_dims": window,
        "inserted_window_dims": dropped,
        "scatter_dims_to_operand_dims": started,
    }
    return b.op("STABLEHLO_SCATTER", *inputs, subgraphs=region(op, inputs[0]), index_vector_dim=vector, **axes)


def reduce_window(b: GraphBuilder, op: str, x: Tensor, initial: Any, shape: Shape, **attrs: Any) -> Tensor:
    plain = dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), (1,) * x.rank)
    attrs = plain | {"padding": (0, 0) * x.rank} | attrs
    return b.op("STABLEHLO_REDUCE_WINDOW", x, initial, subgraphs=region(op, x), shape=shape, **attrs)


@case("stablehlo_arithmetic")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y, m, n = floats(b, 3, 7), floats(b, 3, 7), integers(b, 12), integers(b, 12)
    p, q = booleans(b, 9), booleans(b, 9)
    outputs = [b.op(name, *pair) for name in _ARITHMETIC for pair in ((x, y), (m, n))]
    return [*outputs, b.op("STABLEHLO_AND", m, n), b.op("STABLEHLO_AND", p, q)]


@case("stablehlo_pad_and_dilate")
def _(b: GraphBuilder) -> list[Tensor]:
    x, n = floats(b, 3, 4, 5), integers(b, 3, 4)
    spaced: dict[str, Any] = {
        "edge_padding_low": (1, -3, 0),
        "edge_padding_high": (0, 2, -1),
        "interior_padding": (2, 1, 0),
    }
    plain: dict[str, Any] = {"edge_padding_low": (0, 2), "edge_padding_high": (1, -1), "interior_padding": (0, 0)}
    padded = [b.op("STABLEHLO_PAD", x, floats(b, 1), **spaced), b.op("STABLEHLO_PAD", n, [7], **plain)]
    return [*padded, b.op("DILATE", x, [2, 1, 3], -1.5)]


@case("stablehlo_gather")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 5, 6, 8)
    return [
        gather(b, x, b.input([[4], [0], [9], [-2]]), 1, (0,), (1, 6, 8), (0,), (1, 2)),
        gather(b, x, integers(b, 3, 2, 2, low=-1, high=8), 1, (2, 0), (2, 1, 3), (1,), (0, 2)),
        gather(b, integers(b, 4, 7), integers(b, 2, 3, low=0, high=7, dtype=np.int64), 2, (1,), (3, 1), (1,), (1,)),
    ]


@case("stablehlo_scatter")
def _(b: GraphBuilder) -> list[Tensor]:
    cache, x = floats(b, 1, 9, 2, 4), floats(b, 5, 6)
    rows = [cache, b.input([[7], [2], [9], [7], [-1]]), floats(b, 1, 5, 2, 4)]
    # They overlap, and stick out on each side.
    patches = [x, b.input([[-1, 1, 4, 2], [0, 1, 3, -1]]), floats(b, 2, 4, 3)]
    counts = [integers(b, 4), integers(b, 9, low=0, high=4), integers(b, 9)]
    return [
        scatter(b, None, rows, 1, (1,), (1,), (0, 2, 3)),
        *(scatter(b, op, patches, 0, (1, 0), (), (0, 2)) for op in _ARITHMETIC),
        scatter(b, "STABLEHLO_ADD", counts, 1, (0,), (0,), ()),
    ]


@case("reduce_window")
def _(b: GraphBuilder) -> list[Tensor]:
    x, n, flags = floats(b, 1, 7, 6, 4), integers(b, 5, 6, low=-3, high=4), booleans(b, 9)
    pool = {"window_dimensions": (1, 3, 3, 1), "window_strides": (1, 2, 2, 1), "padding": (0, 0, 1, 1, 0, 1, 0, 0)}
    spaced = {
        "window_dimensions": (2, 2),
        "base_dilations": (2, 1),
        "window_dilations": (1, 3),
        "padding": (-1, 0, 2, 0),
    }
    geometry = [np.array(each, np.int64) for each in ((1, 2, 3, 2), (1, 3, 1, 2), (1, 2, 2, 1))]
    return [
        reduce_window(b, "STABLEHLO_MAXIMUM", x, -np.inf, (1, 4, 3, 4), **pool),
        reduce_window(b, "STABLEHLO_ADD", x, floats(b), (1, 4, 3, 4), **pool),
        reduce_window(b, "STABLEHLO_MULTIPLY", n, 2, (7, 5), **spaced),
        reduce_window(b, "LOGICAL_OR", flags, False, (8,), window_dimensions=(2,)),
        b.op("REDUCE_WINDOW", x, -0.5, *geometry, reduce_function="MINIMUM"),
    ]


@case("stablehlo_case")
def _(b: GraphBuilder) -> list[Tensor]:
    x = floats(b, 2, 4)
    branches = [subgraph(lambda b, x, op=op: b.op(op, x), [x]) for op in ("NEG", "ABS", "TANH")]
    return [
        b.op("STABLEHLO_CASE", b.input([i]), x, subgraphs=branches, shape=x.shape, dtype=x.dtype) for i in range(-1, 4)
    ]
