"""Attention on fp16 matrix units. Each subgroup has one fragment's rows of queries.

Fragments have no fixed layout, so a row of sums cannot be faded where it lies. A row therefore keeps its peak until a
score passes that by `HEADROOM`, which is rare; only then do the sums go to the threads' own registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ..product.problem import Written
from ..toolkit.template import ceil_div, fill
from .attending import HEADROOM, LOWEST, Attention

_MOST_DEPTH, _MOST_COLUMNS = 256, 128


class Tiled(NamedTuple):
    # A group's subgroups, and the keys of one trip.
    down: int
    tile: int
    # Parts of the keys that separate groups take.
    parts: int


# `tile` holds the keys (and then the shares in their place), the values by columns, and the scores.
_KERNEL = """
    int first_row = LOCAL_ID / {subgroup} * {unit_m};
    int row = LOCAL_ID / {members};
    int member = LOCAL_ID % {members};
    int first_column = GROUP_ID % {blocks} * {columns};
    {place}
    int query = first_query + row;
    uvec4 next_keys[{key_turns}];
    uvec4 next_values[{value_loads}];
    if (first_tile < end_tile) {
      int coming = first_tile;
      {fetch}
    }
    $repeat:turn:{query_turns}$
      int item = min(turn * {threads} + LOCAL_ID, {rows} * {depth8} - 1);
      uvec4 eight = args.q.ReadHalf8(batch, min(first_query + item / {depth8}, {queries} - 1), item % {depth8} * 8);
      if (turn * {threads} + LOCAL_ID == item) tile[item / {depth8} * {key_pitch} + item % {depth8}] = eight;
    $end$
    if (LOCAL_ID == 0) grown[0] = -1;
    BARRIER;
    MATRIX_A asked[{steps}];
    $repeat:step:{steps}$
      matrix_load_a(asked[step], tile, first_row * {key_pitch} + step * {unit_k8}, {key_pitch});
    $end$
    MATRIX_C sums[{across}];
    $repeat:j:{across}$ matrix_zero(sums[j]); $end$
    vec4 kept[{own}];
    $repeat:i:{own}$ kept[i] = vec4(0.0f); $end$
    float peak = {lowest};
    float weight = 0.0f;

    for (int trip = first_tile; trip < end_tile; trip += {parts}) {
      BARRIER;
      $repeat:turn:{key_turns}$
        int item = turn * {threads} + LOCAL_ID;
        if (item < {tile} * {depth8}) tile[item / {depth8} * {key_pitch} + item % {depth8}] = next_keys[turn];
      $end$
      {store_values}
      BARRIER;
      vec4 scores[{fours}];
      $repeat:i:{fours}$
        scores[i] = {read_mask};
      $end$
      int coming = trip + {parts};
      if (coming < end_tile) {
        {fetch}
      }
      $repeat:j:{key_fragments}$
        MATRIX_C product;
        matrix_zero(product);
        $repeat:step:{steps}$
          MATRIX_B right;
          matrix_load_b(right, tile, j * {unit_n} * {key_pitch} + step * {unit_k8}, {key_pitch});
          matrix_mad(product, asked[step], right);
        $end$
        matrix_store(product, tile, {scores_at} + first_row * {score_pitch} + j * {unit_n} / 4, {score_pitch});
      $end$
      BARRIER;

      float highest = peak;
      $repeat:i:{fours}$
        vec4 score = as_floats(tile[{scores_at} + row * {score_pitch} + {own_four}]);
        vec4 mask = scores[i];
        {adjust}
        scores[i] = score;
        highest = max(highest, largest_of(score));
      $end$
      UNROLL for (int step = 1; step < {members}; step *= 2) highest = max(highest, shuffle_xor(highest, step));
      float fade = 1.0f;
      if (highest - peak > {headroom}) {
        fade = exp(peak - highest);
        peak = highest;
        if (trip > first_tile) grown[0] = trip;
      }
      weight *= fade;
      $repeat:i:{fours}$
        vec4 score = scores[i] - peak;
        scores[i] = vec4(exp(score.x), exp(score.y), exp(score.z), exp(score.w));
        weight += sum_of(scores[i]);
      $end$
      $repeat:i:{eights}$
        tile[row * {value_pitch} + i * {members} + member] = pack_small_half8(scores[2 * i], scores[2 * i + 1]);
      $end$
      BARRIER;

      if (grown[0] == trip) {
        {flush}
        $repeat:j:{across}$ matrix_zero(sums[j]); $end$
        $repeat:i:{own}$ kept[i] *= fade; $end$
      }
      $repeat:step:{key_steps}$
        MATRIX_A left;
        matrix_load_a(left, tile, first_row * {value_pitch} + step * {unit_k8}, {value_pitch});
        $repeat:j:{across}$
          MATRIX_B right;
          matrix_load_b(right, tile, {values_at} + j * {unit_n} * {value_pitch} + step * {unit_k8}, {value_pitch});
          matrix_mad(sums[j], left, right);
        $end$
      $end$
    }

    {flush}
    UNROLL for (int step = 1; step < {members}; step *= 2) weight += shuffle_xor(weight, step);
    $repeat:i:{own}$
      int column = first_column + (i * {members} + member) * 4;
      vec4 total = kept[i];
      {ending}
    $end$
"""

_FLUSH = """
    $repeat:slab:{slabs}$
      BARRIER;
      $repeat:j:{slab_fragments}$
        int place = {scores_at} + first_row * {score_pitch} + j * {unit_n} / 4;
        matrix_store(sums[slab * {slab_fragments} + j], tile, place, {score_pitch});
      $end$
      BARRIER;
      $repeat:i:{slab_own}$
        kept[slab * {slab_own} + i] += as_floats(tile[{scores_at} + row * {score_pitch} + i * {members} + member]);
      $end$
    $end$
"""

_FETCH_KEYS = """
    $repeat:turn:{key_turns}$
      int item = min(turn * {threads} + LOCAL_ID, {tile} * {depth8} - 1);
      int key = min(coming * {tile} + item / {depth8}, {keys} - 1);
      next_keys[turn] = args.keys.ReadHalf8(batch, key, item % {depth8} * 8);
    $end$
"""

# Where the keys are the values' innermost axis.
_FETCH_COLUMNS = """
    $repeat:turn:{value_loads}$
      int item = min(turn * {threads} + LOCAL_ID, {columns} * {tile8} - 1);
      int column = first_column + item / {tile8};
      int key = coming * {tile} + item % {tile8} * 8;
      next_values[turn] = {read_column};
    $end$
"""

_STORE_COLUMNS = """
    $repeat:turn:{value_loads}$
      int item = turn * {threads} + LOCAL_ID;
      int place = {values_at} + item / {tile8} * {value_pitch} + item % {tile8};
      if (item < {columns} * {tile8}) tile[place] = next_values[turn];
    $end$
"""

# Elsewhere a thread transposes eight keys by eight columns.
_FETCH_SQUARES = """
    $repeat:turn:{square_turns}$
      int item = turn * {threads} + LOCAL_ID;
      if (item < {squares}) {
        $repeat:i:8$
          int key = min(coming * {tile} + item % {tile8} * 8 + i, {keys} - 1);
          next_values[turn * 8 + i] = args.values.ReadHalf8(batch, key, first_column + item / {tile8} * 8);
        $end$
      }
    $end$
"""

_STORE_SQUARES = """
    $repeat:turn:{square_turns}$
      int item = turn * {threads} + LOCAL_ID;
      if (item < {squares}) {
        $repeat:i:8$
          uint words[4];
          $repeat:j:4$
            uint first = word_of(next_values[turn * 8 + 2 * j], i / 2);
            words[j] = half_pair(first, word_of(next_values[turn * 8 + 2 * j + 1], i / 2), i % 2);
          $end$
          int place = {values_at} + (item / {tile8} * 8 + i) * {value_pitch} + item % {tile8};
          tile[place] = uvec4(words[0], words[1], words[2], words[3]);
        $end$
      }
    $end$
"""


def column_blocks(problem: Attention) -> int:
    """The sums of wider values would not fit a thread's registers, so separate groups take their columns."""
    return ceil_div(problem.width, _MOST_COLUMNS)


def _places(problem: Attention, rows: int, tile: int) -> tuple[int, int, int]:
    """Where the values and the scores start in shared memory, and its size."""
    key_pitch, value_pitch = problem.depth // 8 | 1, tile // 8 | 1
    values_at = max(tile * key_pitch, rows * value_pitch)
    scores_at = values_at + problem.width // column_blocks(problem) * value_pitch
    return values_at, scores_at, max(scores_at + rows * (tile // 4 + 1), rows * key_pitch)


def tiled_shapes(info: GpuInfo, problem: Attention) -> list[tuple[int, int]]:
    """`Tiled` but for its parts, likeliest first; none where the matrix units do not suit."""
    if info.matrix_shape is None or not info.subgroup_size:
        return []
    unit_m, unit_n, unit_k = info.matrix_shape
    members, rest = divmod(info.subgroup_size, unit_m)
    step = math.lcm(unit_n, 8, 4 * max(members, 1)) * column_blocks(problem)
    if rest or problem.usual.queries < 16 or problem.depth > _MOST_DEPTH or problem.depth % math.lcm(unit_k, 8):
        return []
    # A thread holds its share of the sums twice, and of the queries, the next tile and the scores once.
    if 0 < info.thread_registers < 96 + (2 * min(problem.width, _MOST_COLUMNS) + problem.depth // 2) // members:
        return []
    # More subgroups share the fetching of deep keys.
    shapes = [*[(8, 32)] * (problem.depth > 64), (4, 64), (4, 32), (2, 64), (2, 32), (1, 32)]
    return [
        (down, tile)
        for down, tile in shapes
        if not problem.width % step
        and not tile % math.lcm(unit_n, unit_k, 8 * members)
        and (down == 1 or down * unit_m < 2 * problem.usual.queries)
        and down * info.subgroup_size <= info.max_work_group_size
        and _places(problem, down * unit_m, tile)[2] * 16 + 16 <= info.shared_memory_bytes
    ]


def _values(problem: Attention, tile: int, threads: int) -> tuple[str, str, dict[str, str | int], Arguments]:
    """The templates that fetch the values and store them by columns, with their own parts and arguments."""
    ctx, eights = problem.ctx, problem.width // column_blocks(problem) * tile // 8
    if ctx.view(problem.v).layout.aligned(4):
        turns = ceil_div(eights // 8, threads)
        parts: dict[str, str | int] = {"squares": eights // 8, "square_turns": turns, "value_loads": 8 * turns}
        return _FETCH_SQUARES, _STORE_SQUARES, parts, {"values": ctx.read(problem.v)}
    read, args = problem.along_keys()
    parts = {"read_column": read, "value_loads": ceil_div(eights, threads)}
    return _FETCH_COLUMNS, _STORE_COLUMNS, parts, args


def tiled_kernel(problem: Attention, variant: Tiled) -> Written:
    ctx, (down, tile, parts), blocks = problem.ctx, variant, column_blocks(problem)
    assert ctx.info.matrix_shape is not None
    (unit_m, unit_n, unit_k), subgroup = ctx.info.matrix_shape, ctx.info.subgroup_size
    threads, rows, members, columns = down * subgroup, down * unit_m, subgroup // unit_m, problem.width // blocks
    depth8, slab = problem.depth // 8, math.gcd(columns, tile)
    place, groups = problem.place(rows, tile, parts, f"(GROUP_ID / {blocks})")
    values_at, scores_at, size = _places(problem, rows, tile)
    fetch_values, store_values, value_parts, args = _values(problem, tile, threads)
    # A thread has whole eights of its row, which it packs as one.
    own_four = f"(i / 2 * {members} + member) * 2 + i % 2"
    key = f"trip * {tile} + ({own_four}) * 4"
    named: dict[str, str | int] = {
        **variant._asdict(),
        **value_parts,
        "subgroup": subgroup,
        "unit_m": unit_m,
        "unit_n": unit_n,
        "unit_k8": unit_k // 8,
        "threads": threads,
        "rows": rows,
        "members": members,
        "blocks": blocks,
        "columns": columns,
        "queries": problem.queries,
        "keys": problem.keys,
        "depth8": depth8,
        "tile8": tile // 8,
        "key_pitch": depth8 | 1,
        "value_pitch": tile // 8 | 1,
        "score_pitch": tile // 4 + 1,
        "values_at": values_at,
        "scores_at": scores_at,
        "query_turns": ceil_div(rows * depth8, threads),
        "key_turns": ceil_div(tile * depth8, threads),
        "steps": problem.depth // unit_k,
        "key_steps": tile // unit_k,
        "key_fragments": tile // unit_n,
        "across": columns // unit_n,
        "own": columns // 4 // members,
        "fours": tile // 4 // members,
        "eights": tile // 8 // members,
        "slabs": columns // slab,
        "slab_fragments": slab // unit_n,
        "slab_own": slab // 4 // members,
    }
    code = fill(
        _KERNEL,
        place=place,
        lowest=LOWEST,
        headroom=HEADROOM,
        own_four=own_four,
        fetch=fill(_FETCH_KEYS, **named) + fill(fetch_values, **named),
        store_values=fill(store_values, **named),
        read_mask=problem.mask_at("query", key),
        adjust=problem.adjust(key, tile),
        flush=fill(_FLUSH, **named),
        ending=problem.ending(parts),
        **named,
    )
    args = {"q": ctx.read(problem.q), "keys": ctx.read(problem.k), **args}
    shared = [SharedArray("uvec4", "tile", size), SharedArray("int", "grown", 1)]
    return Written(code, args, groups * blocks, threads, shared)
