"""The product on matrix units: of halves with fp32 sums, or of bytes with int sums."""

from __future__ import annotations

from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ..toolkit.matrices import Eights
from ..toolkit.template import ceil_div, fill
from .ending import Ending, locate
from .problem import Product, Written


class Fragments(NamedTuple):
    # A subgroup's fragments along the rows, the columns and, in one trip, the depth.
    rows: int
    columns: int
    steps: int
    # A group's subgroups along the same.
    down: int
    across: int
    deep: int
    # Trips whose tiles are on their way into registers at once.
    ahead: int
    # Parts of the depth that separate groups sum.
    split: int


# `tile` holds rows of A and then rows of B, and in the end the sums.
_KERNEL = """
    int team = LOCAL_ID / {subgroup};
    int tx = team % {across};
    int ty = team / {across} % {down};
    int tk = team / ({across} * {down});
    int own_row = LOCAL_ID / {step_k8};
    int own_k8 = LOCAL_ID % {step_k8};
    int b_row = {b_row};
    int b_k8 = {b_k8};
    {locate}
    int first_n = column_tile * {tile_n};
    int first_m = row_tile * {tile_m};

    {units}MATRIX_C sums[{block}];
    $repeat:i:{block}$
      matrix_zero(sums[i]);
    $end$
    uvec4 next_a[{ahead} * {a_turns}];
    uvec4 next_b[{ahead} * {b_turns}];
    $repeat:slot:{ahead}$
      int coming = slot;
      {fetch}
    $end$
    for (int first_trip = 0; first_trip < {trips}; first_trip += {ahead}) {
      $repeat:slot:{ahead}$
        if ({trips} % {ahead} == 0 || first_trip + slot < {trips}) {
          {trip}
        }
      $end$
    }
    {write_out}
"""

_TRIP = """
    $repeat:turn:{a_turns}$
      int row = turn * {turn_rows} + own_row;
      if ({turn_rows} <= {tile_m} || row < {tile_m}) tile[row * {pitch} + own_k8] = next_a[slot * {a_turns} + turn];
    $end$
    $repeat:turn:{b_turns}$
      int row = turn * {turn_rows} + b_row;
      uvec4 b = next_b[slot * {b_turns} + turn];
      if ({turn_rows} <= {tile_n} || row < {tile_n}) tile[({tile_m} + row) * {pitch} + b_k8] = {unpack_b};
    $end$
    BARRIER;
    int coming = first_trip + slot + {ahead};
    if (coming < {trips}) {
      {fetch}
    }
    UNROLL for (int u = 0; u < {steps}; u++) {
      int step = (tk * {steps} + u) * {unit_k8};
      {units}MATRIX_A left[{rows}];
      $repeat:i:{rows}$
        matrix_load_a(left[i], tile, (i * {down} + ty) * {unit_m} * {pitch} + step, {pitch});
      $end$
      $repeat:j:{columns}$
        {units}MATRIX_B right;
        matrix_load_b(right, tile, ({tile_m} + (j * {across} + tx) * {unit_n}) * {pitch} + step, {pitch});
        $repeat:i:{rows}$
          matrix_mad(sums[i * {columns} + j], left[i], right);
        $end$
      $end$
    }
    BARRIER;
"""

_FETCH = """
    int next_k8 = (part * {trips} + coming) * {step_k8} + own_k8;
    $repeat:turn:{a_turns}$
      int m = min(first_m + turn * {turn_rows} + own_row, {last_m});
      int k = next_k8 * {wide};
      uvec4 a = uvec4(0u);
      if ({k_exists}) {
        {fetch_a8}
      }
      next_a[slot * {a_turns} + turn] = a;
    $end$
    $repeat:turn:{b_turns}$
      int n = min(first_n + turn * {turn_rows} + b_row, {all_n} - 1);
      int k8 = {clamped_k8};
      next_b[slot * {b_turns} + turn] = {fetch_b};
    $end$
"""

# Fragments have no fixed layout, so the sums reach their threads through shared memory, a slab of rows at a time.
_WRITE_OUT = """
    $repeat:slab:{slabs}$
      if (slab > 0) BARRIER;
      $repeat:i:{slab_block}$
        int row = tk * {slab_m} + (i / {columns} * {down} + ty) * {unit_m};
        int place = row * {slab_pitch} + (i % {columns} * {across} + tx) * {unit_n} / 4;
        matrix_store(sums[slab * {slab_rows} * {columns} + i], tile, place, {slab_pitch});
      $end$
      BARRIER;
      if (LOCAL_ID < {slab_m} * {tile_n4}) {
        {write_slab}
      }
    $end$
"""

_TAKE = """
    int row = turn * ({threads} / {tile_n4}) + LOCAL_ID / {tile_n4};
    int m = first_m + slab * {slab_m} + row;
    int n = first_n + LOCAL_ID % {tile_n4} * 4;
    int place = row * {slab_pitch} + LOCAL_ID % {tile_n4};
    {vector} total = {as_sums}(tile[place]);
    UNROLL for (int other = 1; other < {deep}; other++) {
      total += {as_sums}(tile[other * {slab_m} * {slab_pitch} + place]);
    }
"""

_IN_FOURS = """
    {four} fours[{count}];
    $repeat:side:{count}$
      int wanted_k = k + side * 4;
      {
        int k = min(wanted_k, {last_k});
        {four} a;
        {load_a}
        fours[side] = wanted_k <= {last_k} ? a : {idle};
      }
    $end$
    a = {joined};
"""
_JOINED = {
    2: "pack_half8(fours[0], fours[1])",
    4: "uvec4(uint(fours[0]), uint(fours[1]), uint(fours[2]), uint(fours[3]))",
}


def fetch_wide(product: Product) -> str:
    """As `Product.fetch_a8`, for any product."""
    if product.fetch_a8:
        return product.fetch_a8
    arithmetic, count = product.arithmetic, product.arithmetic.wide // 4
    parts = {"four": arithmetic.four, "idle": arithmetic.idle, "joined": _JOINED[count], "load_a": product.load_a}
    return fill(_IN_FOURS, count=count, last_k=product.depth4 * 4 - 4, **parts)


def matrix_kernel(product: Product, fragments: Fragments, right: Eights, ending: Ending, info: GpuInfo) -> Written:
    arithmetic, wide = product.arithmetic, product.arithmetic.wide
    shape = info.integer_matrix_shape if arithmetic.units else info.matrix_shape
    assert shape is not None
    unit_m, unit_n, unit_k = shape
    rows, columns, steps, down, across, deep, _, split = fragments
    threads = down * across * deep * info.subgroup_size
    tile_m, tile_n, step_k8 = rows * down * unit_m, columns * across * unit_n, steps * deep * unit_k // wide
    depth8 = ceil_div(product.depth, wide)
    trips = ceil_div(depth8, step_k8 * split)
    ragged = trips * step_k8 * split != depth8
    place, groups = locate(product, tile_m, tile_n, split)
    pitch, slab_pitch, turn_rows = step_k8 | 1, tile_n // 4 + 2, threads // step_k8
    tiles, slab_rows = (tile_m + tile_n) * pitch, rows
    while slab_rows > 1 and deep * slab_rows * down * unit_m * slab_pitch > tiles:
        slab_rows //= 2
    slab_m = slab_rows * down * unit_m
    b_k8 = "next_k8 - own_k8 + b_k8"
    parts: dict[str, str | int] = {
        **fragments._asdict(),
        **{name: getattr(arithmetic, name) for name in ("vector", "wide", "units", "as_sums")},
        "subgroup": info.subgroup_size,
        "unit_m": unit_m,
        "unit_n": unit_n,
        "unit_k8": unit_k // wide,
        "threads": threads,
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_n4": tile_n // 4,
        "step_k8": step_k8,
        "trips": trips,
        "pitch": pitch,
        "locate": place,
        "b_row": f"LOCAL_ID % {turn_rows}" if right.by_columns else "own_row",
        "b_k8": f"LOCAL_ID / {turn_rows}" if right.by_columns else "own_k8",
        "fetch_b": right.fetch,
        "unpack_b": right.unpack,
        "block": rows * columns,
        "slabs": rows // slab_rows,
        "slab_block": slab_rows * columns,
        "all_n": product.columns,
        "last_m": product.rows - 1,
        "clamped_k8": f"min({b_k8}, {depth8 - 1})" if ragged else b_k8,
        "k_exists": f"next_k8 < {depth8}" if ragged else "true",
        "fetch_a8": fetch_wide(product),
        "turn_rows": turn_rows,
        "a_turns": ceil_div(tile_m, turn_rows),
        "b_turns": ceil_div(tile_n, turn_rows),
        "slab_rows": slab_rows,
        "slab_m": slab_m,
        "slab_pitch": slab_pitch,
    }
    turns = ceil_div(slab_m * tile_n // 4, threads)
    parts["write_slab"] = ending.for_each(turns, fill(_TAKE, **parts), tile_m, tile_n, unroll=False)
    parts["fetch"] = fill(_FETCH, **parts)
    code = fill(_KERNEL, trip=fill(_TRIP, **parts), write_out=fill(_WRITE_OUT, **parts), **parts)
    tile = SharedArray("uvec4", "tile", max(tiles, deep * slab_m * slab_pitch))
    return Written(code, right.args, groups, threads, [tile])
