"""Attention on matrix units whose fragments lie in known lanes, so that no score leaves its registers.

A subgroup takes 32 keys a trip. Keys and columns are dealt out to the fragments so that a lane ends with eight
neighbouring scores, and sixteen neighbouring columns, of two queries that lie eight apart.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.functions import define_function
from ...codegen.kernel import Arguments
from ...graph.sizes import divides
from ..product.costs import compute_units
from ..product.problem import Written
from ..toolkit.template import ceil_div, fill
from .attending import HEADROOM, LOWEST, Attention
from .tiled import column_blocks

_MOST_DEPTH = 128

define_function("vec4 each_exp(vec4 v) { return vec4(exp(v.x), exp(v.y), exp(v.z), exp(v.w)); }")


class InLanes(NamedTuple):
    # A subgroup's sixteens of queries.
    rows: int
    # A group's subgroups along the queries and the keys.
    down: int
    deep: int
    # Parts of the keys that separate groups take.
    parts: int


# The last sums of each sixteen queries are those for values of 1, and so their weight.
_KERNEL = """
    int own_row = LOCAL_ID % 32 / 4;
    int member = LOCAL_ID % 4;
    int first_row = LOCAL_ID / 32 % {down} * 16 * {rows} + own_row;
    int tk = LOCAL_ID / (32 * {down});
    int first_column = GROUP_ID % {blocks} * {columns};
    {place}
    uvec4 asked[{rows} * {steps} * 2];
    $repeat:i:{rows}$
      $repeat:step:{steps}$
        int k = step * 32 + member * 8;
        int query = first_query + first_row + i * 16;
        uvec4 top = args.q.ReadHalf8(batch, min(query, {queries} - 1), {stored_k});
        uvec4 bottom = args.q.ReadHalf8(batch, min(query + 8, {queries} - 1), {stored_k});
        if ({depth} % 32 != 0 && k >= {depth}) top = bottom = uvec4(0u);
        asked[(i * {steps} + step) * 2] = uvec4(top.x, bottom.x, top.y, bottom.y);
        asked[(i * {steps} + step) * 2 + 1] = uvec4(top.z, bottom.z, top.w, bottom.w);
      $end$
    $end$
    vec4 sums[{all_sums}];
    $repeat:i:{all_sums}$ sums[i] = vec4(0.0f); $end$
    float peaks[{own_rows}];
    $repeat:i:{own_rows}$ peaks[i] = {lowest}; $end$
    for (int trip = first_tile; trip < end_tile; trip += {parts}) {
      int start = (trip * {deep} + tk) * 32;
      {trip}
    }
    {write_out}
"""

_TRIP = """
    uvec4 own_keys[4 * {steps}];
    $repeat:j:4$
      int key = min(start + own_row / 2 * 8 + j * 2 + own_row % 2, {keys} - 1);
      $repeat:step:{steps}$
        int k = step * 32 + member * 8;
        own_keys[j * {steps} + step] = args.keys.ReadHalf8(batch, key, {stored_k});
      $end$
    $end$
    uvec4 own_values[{across}];
    $repeat:j:{across}$
      {fetch_values}
    $end$
    vec4 products[{all_scores}];
    $repeat:i:{all_scores}$ products[i] = vec4(0.0f); $end$
    $repeat:step:{steps}$
      $repeat:at:{all_scores}$
        uvec4 right = own_keys[at % 4 * {steps} + step];
        products[at] = lanes_mad(products[at], asked[(at / 4 * {steps} + step) * 2], right.x, right.y);
        products[at] = lanes_mad(products[at], asked[(at / 4 * {steps} + step) * 2 + 1], right.z, right.w);
      $end$
    $end$
    uvec4 shares[{own_rows}];
    {weigh}
    $repeat:i:{rows}$
      uvec4 top = shares[2 * i];
      uvec4 bottom = shares[2 * i + 1];
      shares[2 * i] = uvec4(top.x, bottom.x, top.y, bottom.y);
      shares[2 * i + 1] = uvec4(top.z, bottom.z, top.w, bottom.w);
    $end$
    $repeat:j:{across}$
      uvec4 right = {right};
      {add}
    $end$
    int j = {across};
    uvec4 right = uvec4(pack_half2(1.0f, 1.0f));
    {add}
"""

_ADD = """
    $repeat:i:{rows}$
      int at = i * {with_weight} + j;
      sums[at] = lanes_mad(sums[at], shares[2 * i], right.x, right.y);
      sums[at] = lanes_mad(sums[at], shares[2 * i + 1], right.z, right.w);
    $end$
"""

# A row keeps its peak until a score passes that by much, so its sums seldom need fading.
_WEIGH = """
    vec4 scores[{all_scores}];
    $repeat:at:{all_scores}$
      vec4 low = products[at / 4 * 4 + at % 2 * 2];
      vec4 high = products[at / 4 * 4 + at % 2 * 2 + 1];
      vec4 score = at / 2 % 2 == 0 ? vec4(low.x, low.y, high.x, high.y) : vec4(low.z, low.w, high.z, high.w);
      vec4 mask = {read_mask};
      {adjust}
      scores[at] = score;
    $end$
    if ({ragged} && start + 32 > {keys}) {
      $repeat:at:{all_scores}$
        vec4 score = scores[at];
        {cut}
        scores[at] = score;
      $end$
    }
    float highest[{own_rows}];
    bool grown = false;
    $repeat:i:{own_rows}$
      float most = largest_of(max(scores[2 * i], scores[2 * i + 1]));
      most = max(most, shuffle_xor(most, 1));
      highest[i] = max(most, shuffle_xor(most, 2));
      grown = grown || highest[i] - peaks[i] > {headroom};
    $end$
    if (grown) {
      $repeat:i:{rows}$
        float top = max(highest[2 * i], peaks[2 * i]);
        float bottom = max(highest[2 * i + 1], peaks[2 * i + 1]);
        vec4 before = vec4(peaks[2 * i], peaks[2 * i], peaks[2 * i + 1], peaks[2 * i + 1]);
        vec4 fades = each_exp(before - vec4(top, top, bottom, bottom));
        $repeat:j:{with_weight}$ sums[i * {with_weight} + j] *= fades; $end$
        peaks[2 * i] = top;
        peaks[2 * i + 1] = bottom;
      $end$
    }
    $repeat:i:{own_rows}$
      shares[i] = pack_small_half8(each_exp(scores[2 * i] - peaks[i]), each_exp(scores[2 * i + 1] - peaks[i]));
    $end$
"""

# A lane loads eight keys by eight columns, and transposes them.
_FETCH_SQUARE = """
    int key = min(start + member * 8 + j % 8, {keys} - 1);
    own_values[j] = args.values.ReadHalf8(batch, key, min(first_column + j / 8 * 64 + own_row * 8, {width} - 8));
"""
_WORDS = [f"word_of(own_values[j / 8 * 8 + {key}], j % 8 / 2)" for key in range(8)]
_TRANSPOSED = f"uvec4({', '.join(f'half_pair({_WORDS[key]}, {_WORDS[key + 1]}, j % 2)' for key in (0, 2, 4, 6))})"

# Where the keys are the values' innermost axis.
_FETCH_COLUMN = """
    int key = start + member * 8;
    int column = min(first_column + j / 8 * 64 + own_row * 8 + j % 8, {width} - 1);
    own_values[j] = {read_column};
"""

# For each subgroup's share of the keys, a row of `tile` holds a query's sums, and then their peak and weight.
_WRITE_OUT = """
    $repeat:i:{own_rows}$
      int place = (tk * {tile_m} + first_row + i * 8) * {pitch};
      float weight = lane_of(sums[i / 2 * {with_weight} + {across}], i % 2 * 2);
      if (member == 0) tile[place + {columns4}] = vec4(peaks[i], weight, 0.0f, 0.0f);
      $repeat:four:{own_fours}$
        int j = i / 2 * {with_weight} + four / 4 * 8 + four % 2 * 4;
        int at = i % 2 * 2 + four / 2 % 2;
        tile[place + four / 4 * 16 + member * 4 + four % 4] =
          vec4(lane_of(sums[j], at), lane_of(sums[j + 1], at), lane_of(sums[j + 2], at), lane_of(sums[j + 3], at));
      $end$
    $end$
    BARRIER;
    for (int item = LOCAL_ID; item < {tile_m} * {used4}; item += {threads}) {
      int query = first_query + item / {used4};
      int column = first_column + item % {used4} * 4;
      int place = item / {used4} * {pitch};
      float peak = {lowest};
      UNROLL for (int other = 0; other < {deep}; other++) {
        peak = max(peak, tile[other * {tile_m} * {pitch} + place + {columns4}].x);
      }
      vec4 total = vec4(0.0f);
      float weight = 0.0f;
      UNROLL for (int other = 0; other < {deep}; other++) {
        vec4 scale = tile[other * {tile_m} * {pitch} + place + {columns4}];
        float fade = exp(scale.x - peak);
        weight += scale.y * fade;
        total += tile[other * {tile_m} * {pitch} + place + item % {used4}] * fade;
      }
      {ending}
    }
"""


def _columns(problem: Attention) -> int:
    """Those of one group."""
    return ceil_div(problem.width, 64 * column_blocks(problem)) * 64


def _tile_length(problem: Attention, rows: int, down: int, deep: int) -> int:
    return deep * down * rows * 16 * (_columns(problem) // 4 + 1)


def lane_shapes(info: GpuInfo, problem: Attention) -> list[tuple[int, int, int]]:
    """`InLanes` but for its parts, likeliest first; none where it does not suit."""
    batches, queries, keys = problem.usual
    if not (info.matrix_shape and info.matrix_lanes) or queries < 16 or problem.depth > _MOST_DEPTH:
        return []
    if not (divides(8, problem.depth) and divides(8, problem.width)):
        return []
    shapes = [
        (rows, down, deep)
        for rows, down, deep in itertools.product((1, 2), (1, 2, 4), (1, 2, 4, 8))
        if (rows == 1 or max(problem.depth, problem.width) <= 64)
        and 8 * rows * down < queries
        and (deep == 1 or 16 * deep < keys)
        and 32 * down * deep <= min(info.max_work_group_size, 256)
        and 16 * _tile_length(problem, rows, down, deep) <= info.shared_memory_bytes
    ]
    # Small groups balance best. They split the keys more ways only to fill the device.
    load = batches * ceil_div(queries, 16) * column_blocks(problem) / compute_units(info)
    wanted = 1 if load > 12 else 2 if load > 2 else 4 if load > 1 else 8
    return sorted(shapes, key=lambda shape: (shape[0] * shape[1], abs(shape[2] - wanted)))


def in_lanes_kernel(problem: Attention, variant: InLanes) -> Written:
    ctx, (rows, down, deep, parts), blocks, columns = problem.ctx, variant, column_blocks(problem), _columns(problem)
    place, groups = problem.place(16 * rows * down, 32 * deep, parts, f"(GROUP_ID / {blocks})")
    named: dict[str, str | int] = {
        **variant._asdict(),
        **{name: getattr(problem, name) for name in ("queries", "keys", "depth", "width")},
        "threads": 32 * down * deep,
        "tile_m": 16 * rows * down,
        "blocks": blocks,
        "columns": columns,
        "columns4": columns // 4,
        "used4": min(columns, problem.width) // 4,
        "pitch": columns // 4 + 1,
        "steps": ceil_div(problem.depth, 32),
        "stored_k": f"min(k, {problem.depth - 8})" if problem.depth % 32 else "k",
        "across": columns // 8,
        "with_weight": columns // 8 + 1,
        "all_sums": rows * (columns // 8 + 1),
        "all_scores": 4 * rows,
        "ragged": "false" if divides(32 * deep, problem.keys) else "true",
        "own_rows": 2 * rows,
        "own_fours": columns // 16,
        "lowest": LOWEST,
    }
    if ctx.view(problem.v).layout.aligned(4):
        args: Arguments = {"values": ctx.read(problem.v)}
        right, fetch = _TRANSPOSED, fill(_FETCH_SQUARE, **named)
    else:
        read, args = problem.along_keys()
        right, fetch = "own_values[j]", fill(_FETCH_COLUMN, read_column=read, **named)
    query, key = "first_query + first_row + at / 2 * 8", "start + member * 8 + at % 2 * 4"
    weigh = fill(
        _WEIGH,
        read_mask=problem.mask_at(query, key),
        adjust=problem.scaling(),
        cut=problem.cut(key),
        headroom=HEADROOM,
        **named,
    )
    trip = fill(_TRIP, fetch_values=fetch, right=right, weigh=weigh, add=fill(_ADD, **named), **named)
    write_out = fill(_WRITE_OUT, ending=problem.ending(parts), **named)
    code = fill(_KERNEL, place=place, trip=trip, write_out=write_out, **named)
    args = {"q": ctx.read(problem.q), "keys": ctx.read(problem.k), **args}
    tile = SharedArray("vec4", "tile", _tile_length(problem, rows, down, deep))
    return Written(code, args, groups * blocks, 32 * down * deep, [tile])
