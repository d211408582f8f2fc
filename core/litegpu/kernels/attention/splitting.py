"""Chooses attention's kernel, and joins the parts where separate groups have taken the keys."""

from __future__ import annotations

from collections.abc import Callable

from ...backend.info import GpuInfo
from ...codegen.kernel import Arguments
from ...graph import Node
from ...graph.sizes import at_most
from ..product.costs import compute_units
from ..product.problem import Written
from ..toolkit.context import Lowering
from ..toolkit.registry import FLOAT, Unsupported, kernel
from ..toolkit.template import ceil_div, fill
from .attending import LOWEST, Attention
from .in_lanes import InLanes, in_lanes_kernel, lane_shapes
from .teamed import Teamed, teamed_kernel, teamed_shapes, teamed_trips
from .tiled import Tiled, column_blocks, tiled_kernel, tiled_shapes

Variant = Teamed | Tiled | InLanes
_WRITERS: dict[type, Callable[..., Written]] = {Teamed: teamed_kernel, Tiled: tiled_kernel, InLanes: in_lanes_kernel}

_JOIN = """
    int row = int(uint(out_index) / {width}u);
    int column = out_index - row * {width};
    float peak = {lowest};
    UNROLL for (int part = 0; part < {parts}; part++) peak = max(peak, args.scales.Read4((part * {rows} + row) * 4).x);
    vec4 total = vec4(0.0f);
    float weight = 0.0f;
    UNROLL for (int part = 0; part < {parts}; part++) {
      vec4 scale = args.scales.Read4((part * {rows} + row) * 4);
      float fade = exp(scale.x - peak);
      weight += scale.y * fade;
      total += args.sums.Read4((part * {rows} + row) * {width4} * 4 + (column & -4)) * fade;
    }
    value_0 = {total} / weight;
"""

# Whoever joins the parts reads them all. Keys too few to be worth that are not split.
_MOST_PARTS, _FEWEST_KEYS, _KEYS_OF_MOST_PARTS = 8, 256, 4096


def _splits(problem: Attention, groups: int, tile: int, trips: int, wanted: float) -> list[int]:
    """Numbers of parts, likeliest first, for `wanted` groups to a compute unit."""
    keys = problem.usual.keys
    info, tiles = problem.ctx.info, ceil_div(keys, tile)
    all_trips = 2 * ceil_div(at_most(problem.keys), tile) * trips
    fewest = ceil_div(all_trips, info.max_loop_trips) if info.max_loop_trips else 1
    if info.kind == "software" or keys <= _FEWEST_KEYS:
        return [fewest]
    most = min(tiles, _MOST_PARTS * ceil_div(keys, _KEYS_OF_MOST_PARTS), 4 * _MOST_PARTS)
    best = min(round(wanted * compute_units(info) / groups), most)
    return list(dict.fromkeys(max(parts, fewest) for parts in (best, ceil_div(best, 2))))


def _variants(problem: Attention, info: GpuInfo) -> list[Variant]:
    ctx, usual = problem.ctx, problem.usual
    narrow = ctx.half and not any(tensor.needs_fp32 for tensor in (problem.q, problem.k, problem.v))
    found: list[Variant] = []
    for rows, down, deep in lane_shapes(info, problem) if narrow else ():
        groups = usual.batches * ceil_div(usual.queries, 16 * rows * down) * column_blocks(problem)
        trips = (problem.depth + problem.width) * rows
        found += [InLanes(rows, down, deep, parts) for parts in _splits(problem, groups, 32 * deep, trips, 0.7)]
    for down, tile in tiled_shapes(info, problem) if narrow else ():
        assert ctx.info.matrix_shape is not None
        groups = usual.batches * ceil_div(usual.queries, down * ctx.info.matrix_shape[0]) * column_blocks(problem)
        trips = (problem.depth + problem.width) * tile // 16
        found += [Tiled(down, tile, parts) for parts in _splits(problem, groups, tile, trips, 16 / down)]
    if found:
        return found
    for shape in teamed_shapes(info, problem):
        team, abreast, down, rows = shape
        groups = usual.batches * ceil_div(usual.queries, down * rows)
        splits = _splits(problem, groups, 4 * abreast, teamed_trips(problem, shape), 512 / (team * abreast * down))
        found += [Teamed(*shape, parts) for parts in splits]
    return found


@kernel("ATTENTION", types=FLOAT | {"bool", "int32"})
def attention(ctx: Lowering, node: Node) -> None:
    problem = Attention(ctx, node)
    if problem.keys >= 1 << 24:
        raise Unsupported("it has too many keys")
    key = f"attention {[*problem.usual, problem.depth, problem.width, len(node.present_inputs), int(ctx.half)]}"
    variant = ctx.choose(key, _variants(problem, ctx.info_for(key)))
    written = _WRITERS[type(variant)](problem, variant)
    rows, width4 = problem.batches * problem.queries, ceil_div(problem.width, 4)
    partial = {"sums": ctx.scratch((variant.parts, rows, width4 * 4)), "scales": ctx.scratch((variant.parts, rows, 4))}
    results = partial if variant.parts > 1 else {"dst": node.output}
    args: Arguments = {**written.args, **problem.arguments(), **{name: ctx.write(t) for name, t in results.items()}}
    made = ctx.emit("attention", written.code, args, written.groups, written.threads, written.shared, problem.lanes)
    made.multiplies, made.choice = rows * problem.keys * (problem.depth + problem.width), key
    if variant.parts > 1:
        total = "total" if problem.lanes == 4 else "lane_of(total, column & 3)"
        code = fill(
            _JOIN, width=problem.width, width4=width4, rows=rows, parts=variant.parts, lowest=LOWEST, total=total
        )
        args = {**{name: ctx.read(tensor) for name, tensor in partial.items()}, "dst": ctx.write(node.output)}
        ctx.emit_per_element("attention_join", code, args, problem.lanes, 2 * variant.parts).choice = key
