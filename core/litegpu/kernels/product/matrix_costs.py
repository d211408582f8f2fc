"""As costs.py, for the variants that use matrix units."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from ...backend.info import GpuInfo
from ..toolkit.template import ceil_div
from .costs import (
    BOOKKEEPING,
    SPLIT_BYTES,
    Size,
    Terms,
    as_table,
    common_terms,
    compute_units,
    fitting,
    occupancy,
    register_room,
)


@cache
def _fragments() -> np.ndarray:
    tiles = [(1, 1), (1, 2), (2, 1), (2, 2), (2, 4), (4, 2), (4, 4)]
    options = itertools.product(tiles, (1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2, 3), (1, 2, 4, 8))
    return as_table(
        [
            (rows, columns, steps, down, across, deep, ahead, split)
            for (rows, columns), steps, down, across, deep, ahead, split in options
            if down * across * deep in (4, 8, 16) and 2 <= steps * deep <= 16 and (deep == 1 or rows * columns <= 4)
        ]
    )


def fragment_terms(size: Size, info: GpuInfo) -> tuple[np.ndarray, Terms]:
    """As `blocking_terms`, for the matrix units."""
    shape = info.integer_matrix_shape if size.a_bytes == 1 else info.matrix_shape
    assert shape is not None
    unit_m, unit_n, unit_k = shape
    if size.a_bytes == 1:
        # Two bytes take the room and the time of one half.
        size, unit_k = size._replace(depth=ceil_div(size.depth, 2)), unit_k // 2
    table = _fragments()
    rows, columns, steps, down, across, deep, ahead, split = table
    teams = down * across * deep
    threads, tile_m, tile_n = teams * info.subgroup_size, rows * down * unit_m, columns * across * unit_n
    step_k = steps * deep * unit_k
    trips = np.ceil(size.depth / (step_k * split))
    tiles, slab = (tile_m + tile_n) * (step_k / 8 + 1), deep * down * unit_m * (tile_n / 4 + 2)
    shared = 16 * np.maximum(tiles, slab)
    a_turns = np.ceil(tile_m * step_k / 8 / threads)
    b_turns = np.ceil(tile_n * step_k / 8 / threads)
    turns = a_turns + b_turns
    registers = 32 + 8 * rows * columns + 4 * (rows + 1 + ahead * turns)
    # Compilers with few registers still load all of a trip's fragments ahead.
    fragments = rows * columns * unit_m * unit_n + steps * (rows * unit_m + columns * unit_n) * unit_k / 2
    live = 2 * BOOKKEEPING + fragments / info.subgroup_size + 8 * ahead * turns
    fits = (
        (threads <= info.max_work_group_size)
        & (threads >= np.maximum(step_k / 8, tile_n / 4))
        & (shared <= info.shared_memory_bytes)
        & (ahead * turns <= 20)
        & (registers <= np.where(teams > 8, 112, 232))
        & (live <= register_room(threads, info))
        & (ahead <= trips)
        # Only unpacking gives sixteen subgroups enough to do.
        & (teams <= (16 if size.unpacking else 8))
        & ((step_k < 2 * size.depth) | (step_k == 2 * unit_k))
        & ((split == 1) | ((trips >= 2) & (split * size.batches * size.rows * size.columns * 4 <= SPLIT_BYTES)))
        & ((tile_n < 2 * size.columns) | (tile_n == unit_n))
        & ((tile_m < 2 * size.rows) | (tile_m == unit_m))
    )

    groups = size.batches * np.ceil(size.rows / tile_m) * np.ceil(size.columns / tile_n) * split
    each, fills = occupancy(groups, threads, registers, shared, info)
    warps = each * teams
    issuing = np.maximum(warps / 4, 1)
    terms = {
        **common_terms(size, split, np.zeros_like(split, bool), info),
        "groups": each,
        "fills": fills,
        "warps": warps,
        "multiplies": issuing * trips * steps * rows * columns,
        "lone_multiplies": fills * trips * steps * rows * columns,
        "tile_loads": warps * trips * steps * (rows + columns),
        "fetches": warps * trips * turns,
        "gathers": issuing * trips * a_turns * (size.gather - 1),
        "lone_gathers": fills * trips * a_turns * (size.gather - 1),
        "lone_fetches": fills * trips * turns,
        "all_traffic": groups * trips * step_k * (tile_m + tile_n) / compute_units(info),
        "short_rows": each * trips * (tile_m + tile_n),
        "unpacks": issuing * trips * b_turns * size.unpacking,
        "lone_unpacks": fills * trips * b_turns * size.unpacking,
        "packed_fetches": warps * trips * b_turns * (size.unpacking > 0),
        "trips": fills * trips,
        "waits": fills * np.ceil(trips / ahead),
        "code": ahead * (steps * (rows * columns + rows + columns) + turns * size.gather) + 4 * rows * columns / deep,
        "slabs": fills * np.ceil(rows * slab / np.maximum(tiles, slab)),
        "writes": fills * np.maximum(2 * rows * columns / deep, 1),
        "joining_traffic": warps * rows * columns,
        "narrow_writes": each * tile_m * (tile_n <= unit_n),
    }
    return fitting(table, terms, fits & (groups <= info.max_work_groups**2))


@cache
def _lanes() -> np.ndarray:
    shapes = itertools.product((2, 3, 4, 5, 6, 7, 8), (1, 2), (1, 2, 4), (1, 2, 3, 4), (1, 2, 3, 4, 6, 8), (1, 2, 4))
    return as_table(
        [
            (rows, blocks, steps, down, across, deep, ahead, split)
            for rows, blocks, down, across, deep, split in shapes
            for steps, ahead in ((1, 1), (1, 2), (1, 3), (1, 4), (2, 2))
            if down * across * deep in (4, 6, 8) and (split == 1 or deep >= 4)
        ]
    )


def lane_terms(size: Size, info: GpuInfo) -> tuple[np.ndarray, Terms]:
    """As `blocking_terms`, for `Lanes`."""
    table = _lanes()
    rows, blocks, steps, down, across, deep, ahead, split = table
    teams, tile_m, tile_n, fragments = down * across * deep, 8 * rows * down, 32 * blocks * across, 2 * rows * blocks
    trips = np.ceil(size.depth / (32 * steps * deep * split))
    loads, shared = rows + 4 * blocks, (deep > 1) * teams * fragments * 512
    shared += size.spread * 8 * deep * tile_m
    # A row's spread takes a fragment of its own.
    operands, all_sums = 4 * ahead * steps * loads, fragments + size.spread * rows
    registers = 32 + 4 * all_sums + operands + rows * size.gather
    fits = (
        (32 * teams <= info.max_work_group_size)
        & (shared <= info.shared_memory_bytes)
        & (registers <= np.minimum(register_room(32 * teams, info), 232))
        & (ahead <= trips)
        & ((split == 1) | (not size.spread))
        & ((deep * split == 1) | (32 * steps * deep * split < 2 * size.depth))
        & ((split == 1) | ((trips >= 2) & (split * size.batches * size.rows * size.columns * 4 <= SPLIT_BYTES)))
        & ((tile_n < 2 * size.columns) | (tile_n == 32))
        & ((tile_m < 2 * size.rows) | (tile_m == 16))
    )

    groups = size.batches * np.ceil(size.rows / tile_m) * np.ceil(size.columns / tile_n) * split
    # In a loop, compilers move the loads to the top, into as many registers again.
    taken = np.minimum(registers + operands * (trips >= 2 * ahead), np.minimum(register_room(32 * teams, info), 256))
    each, fills = occupancy(groups, 32 * teams, taken, shared, info)
    warps, all_steps, results = each * teams, trips * steps, np.ceil(fragments / deep)
    issuing, traffic = each * np.ceil(teams / 4), all_steps * deep * 32 * (tile_m + tile_n)
    terms = {
        **common_terms(size, split, np.zeros_like(split, bool), info),
        "groups": each,
        "fills": fills,
        "warps": warps,
        "multiplies": issuing * all_steps * all_sums,
        "lone_multiplies": fills * all_steps * all_sums,
        "a_loads": warps * all_steps * rows,
        "b_loads": warps * all_steps * blocks,
        "lone_loads": fills * all_steps * loads,
        "gathers": issuing * all_steps * rows * (size.gather - 1),
        "lone_gathers": fills * all_steps * rows * (size.gather - 1),
        "traffic": each * traffic,
        "all_traffic": groups * traffic / compute_units(info),
        "a_traffic": each * all_steps * deep * 32 * tile_m,
        "b_traffic": each * all_steps * deep * 32 * tile_n,
        "weights": np.full_like(split, size.batches * size.depth * size.columns / compute_units(info)),
        "trips": fills * trips,
        "waits": fills * np.ceil(trips / ahead),
        "bare_waits": fills * (trips - 1) * (ahead == 1),
        "code": np.minimum(trips, 2 * ahead + trips % ahead) * steps * (2 * fragments + loads + rows * size.gather)
        + 4 * results,
        "writes": fills * results,
        "all_writes": warps * results,
        # With room for one group alone, no other's loop runs during them.
        "bare_writes": (each == fills) * (fills - 1) * results,
        # Two groups of half the size wait at different times, and take about 8% less than this one alone.
        "in_step": (each == fills) * (teams == 8) * (deep == 1) * (ahead > 1) * fills * all_steps * all_sums,
        "joined": fills * (deep > 1),
        "joining_traffic": warps * fragments * (deep > 1),
    }
    return fitting(table, terms, fits & (groups <= info.max_work_groups**2))
