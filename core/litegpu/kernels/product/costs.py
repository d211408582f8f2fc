"""The variants of a product that fit a device, and the terms of each one's estimated time.

Each term is in proportion to a cost that one compute unit bears. `benchmarks/fit_costs.py` times variants on a
device and fits the terms' weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ...backend.info import GpuInfo
from ..toolkit.template import ceil_div
from .blocked import DIRECT, STAGED, TILED, Blocking

Terms = dict[str, np.ndarray]

# Taken for a device that does not say how many compute units it has.
_UNITS = {"discrete": 40, "integrated": 8, "software": 2}
# Those of the GPUs that the weights are fitted to, taken where a device does not give its own.
_UNIT_REGISTERS, _UNIT_THREADS, _UNIT_SHARED_BYTES = 65536, 2048, 200_000
# Registers for a thread's indices and addresses.
BOOKKEEPING = 16
# Those that staging takes, and the most that may hold weights meanwhile.
_STAGING_REGISTERS, _MOST_EARLY = 48, 80
# A product with more partial sums than this fills the device without splitting, and they would swell the arena.
SPLIT_BYTES = 6 << 20


class Size(NamedTuple):
    """All that the ranking knows of a product."""

    batches: int
    rows: int
    depth: int
    columns: int
    gather: int
    # Loads for each 4-vector of A if its producer is staged; 0 if it cannot be.
    staged_reads: int
    # Bytes in a stored value of A and of B.
    a_bytes: int
    b_bytes: int
    matrix_units: bool
    # If `rows` is only typical of a run-time size: the most that the variant must serve.
    most_rows: int = 0
    # What B needs on its way to them: 0 if nothing, 1 to unpack integers, 2 to scale those too.
    unpacking: int = 0
    # It has a `Product.spread`.
    spread: bool = False


def as_table(rows: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.array(rows, np.float64).T.copy()


# A thread's rows and vectors, a group's threads, and those along the rows.
_ROW_SHAPES = as_table(
    list(itertools.product((1, 2, 4, 8), (1, 2, 3), (64, 128, 256, 512), [1 << n for n in range(9)]))
)


@cache
def _blockings() -> np.ndarray:
    found = []
    tiles = [(1, 1), (2, 1), (4, 1), (2, 2), (4, 2), (8, 1), (8, 2)]
    for (rows, vectors), across, deep, threads in itertools.product(
        tiles, (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16, 32, 64), (64, 128, 256, 512)
    ):
        down, block = threads // (across * deep), rows * vectors
        if not down or threads * block > 4096 or (vectors > 1 and across < 4):
            continue
        if block <= 8:
            found += [Blocking(mode, rows, vectors, across, deep, down, 0, 1) for mode in (DIRECT, STAGED)]
        if block <= 4 and across >= 8 and deep >= 8 and threads == 256:
            found += [Blocking(DIRECT, rows, vectors, across, deep, down, 0, split) for split in (4, 16)]
        if rows >= 4 and 8 <= across <= 16 and 4 <= down <= 32 and threads >= 128:
            unrolls = [unroll for unroll in (1, 2, 4) if 4 <= unroll * deep <= 16]
            found += [Blocking(TILED, rows, vectors, across, deep, down, u, s) for u in unrolls for s in (1, 2, 4, 8)]
    return as_table(found)


@lru_cache(maxsize=256)
def whole_rows(depth4: int, columns4: int) -> np.ndarray:
    """Staged blockings with just the threads across that one tile needs for all columns."""
    rows, vectors, threads, down = _ROW_SHAPES
    across = np.ceil(columns4 / vectors)
    most = np.floor(threads / (across * down))
    # No more threads along the depth than shorten the loop.
    deep = np.ceil(depth4 / np.ceil(depth4 / np.maximum(most, 1)))
    spare, zeros = threads - across * deep * down, np.zeros_like(rows)
    table = np.stack([zeros + STAGED, rows, vectors, across, deep, down, zeros, zeros + 1, zeros, spare])
    needed = ((vectors - 1) * across < columns4) & (rows * vectors <= 12)
    return table.compress(needed & (most >= 1) & (spare < threads * 0.6), axis=1)


def compute_units(info: GpuInfo) -> int:
    return info.compute_units or _UNITS[info.kind]


def register_room(threads: np.ndarray, info: GpuInfo) -> np.ndarray:
    """The registers that each thread can have, given that a whole group must fit one compute unit."""
    return np.minimum(info.thread_registers or np.inf, (info.unit_registers or np.inf) / threads)


def occupancy(
    groups: np.ndarray, threads: np.ndarray, registers: np.ndarray, shared: np.ndarray, info: GpuInfo
) -> tuple[np.ndarray, np.ndarray]:
    """Groups that fall to one compute unit, and how many times it must fill up to run them."""
    each = np.ceil(groups / compute_units(info))
    resident = np.minimum((info.unit_registers or _UNIT_REGISTERS) / registers, info.unit_threads or _UNIT_THREADS)
    room = np.floor(np.minimum(resident / threads, (info.unit_shared_bytes or _UNIT_SHARED_BYTES) / (shared + 1024)))
    return each, np.ceil(each / np.maximum(room, 1))


def common_terms(size: Size, split: np.ndarray, staged: np.ndarray, info: GpuInfo) -> Terms:
    outputs = size.batches * size.rows * size.columns / compute_units(info)
    producer = size.rows * size.depth / 4 * size.staged_reads / compute_units(info)
    return {
        "start": np.ones_like(split),
        "outputs": np.full_like(split, outputs),
        "join": (split > 1) * 1.0,
        "join_traffic": (split > 1) * split * outputs,
        "producer": ~staged * float(size.staged_reads > 0),
        "producer_reads": ~staged * producer,
    }


def fitting(table: np.ndarray, terms: Terms, fits: np.ndarray) -> tuple[np.ndarray, Terms]:
    kept = np.flatnonzero(fits)
    return table.take(kept, axis=1), {name: values.take(kept) for name, values in terms.items()}


def _suitable_blockings(size: Size, info: GpuInfo) -> np.ndarray:
    """Those whose tiles are not mostly padding."""
    table, depth4, columns4 = _blockings(), ceil_div(size.depth, 4), ceil_div(size.columns, 4)
    if size.staged_reads and columns4 & (columns4 - 1):
        table = np.hstack([table, whole_rows(depth4, columns4)])
    mode, rows, vectors, across, deep, down, _, split, _, spare = table
    threads = across * deep * down + spare
    suitable = (
        (threads <= info.max_work_group_size)
        & ((mode != STAGED) | (size.staged_reads > 0))
        & (deep * split < np.where(split == 1, 2 * depth4, depth4 / 3))
        & (vectors * across < 2 * columns4)
        & ((rows * down < 2 * size.rows) | ((threads == 64) & (rows == 1)))
    )
    return table.compress(suitable, axis=1)


def shared_bytes(table: np.ndarray, size: Size) -> np.ndarray:
    """For each blocking, a column of `table`."""
    mode, rows, vectors, across, deep, down, unroll, *_ = table
    tile_m, tile_n4 = rows * down, vectors * across
    partials = (deep > 1) * deep * (tile_m * tile_n4 + (across < 8) * across)
    tiles = tile_m * (deep * unroll + 1) + np.maximum(deep * unroll * 4 * tile_n4, partials)
    return 16 * np.where(mode == TILED, tiles, partials + (mode == STAGED) * tile_m * (ceil_div(size.depth, 4) + 1))


def _early_registers(table: np.ndarray, size: Size) -> np.ndarray:
    _, _, vectors, _, deep, *_ = table
    return np.ceil(ceil_div(size.depth, 4) / deep) * vectors * 4 * size.b_bytes


def _also_early(table: np.ndarray, size: Size, info: GpuInfo) -> np.ndarray:
    """Adds the staged blockings whose share of B fits registers, beside what staging needs."""
    # The compilers whose limits are known widen halves at once, and would spill.
    if info.thread_registers:
        return table
    mode, rows, vectors, across, deep, down, _, _, _, spare = table
    threads, held = across * deep * down + spare, _early_registers(table, size)
    room = (info.unit_registers or _UNIT_REGISTERS) / threads - _STAGING_REGISTERS
    added = table.compress((mode == STAGED) & (held <= _MOST_EARLY) & (held + 4 * rows * vectors <= room), axis=1)
    added[Blocking._fields.index("early")] = 1
    return np.hstack([table, added])


def blocking_terms(size: Size, info: GpuInfo, table: np.ndarray | None = None) -> tuple[np.ndarray, Terms]:
    """The blockings, of `table` or of all that suit the product, that fit the device, and their terms."""
    table = _suitable_blockings(size, info) if table is None else table
    table = _also_early(table, size, info)
    mode, rows, vectors, across, deep, down, unroll, split, early, idle = table
    depth4, columns4 = ceil_div(size.depth, 4), ceil_div(size.columns, 4)
    staged, tiled, late = mode == STAGED, mode == TILED, early == 0
    threads, tile_m, tile_n4 = across * deep * down + idle, rows * down, vectors * across

    # A direct loop is unrolled as far as its loads fit in registers, in trips of equal length.
    steps = np.ceil(depth4 / (deep * split))
    block, operands = rows * vectors, rows + 4 * vectors
    # In 4-vectors, beside the sums.
    spare = (register_room(threads, info) - BOOKKEEPING) / 4 - block
    # So that a thread may idle, or step past the depth, it keeps a few more indices.
    spare -= ~tiled * ((idle > 0) | (steps * deep * split > depth4)) / 2
    # Loads that are all in flight together also hold their addresses.
    at_once = spare * 3 / 5 if info.hoists_loads else np.inf
    in_flight = np.minimum(np.minimum(40, spare), at_once)
    most = np.maximum(
        np.floor(in_flight / (rows * np.where(staged & (not info.hoists_loads), 0.5, 1) + 4 * vectors)), 1
    )
    whole = (size.gather > 4) & (deep == 1) & (rows <= 2) & (depth4 <= 20) & (depth4 * operands <= at_once)
    most = np.where(whole | ~late, depth4, most)
    unroll[:] = np.where(tiled, unroll, np.ceil(steps / np.ceil(steps / most)))
    trips = np.ceil(steps / unroll)
    shared = shared_bytes(table, size)
    stage_turns = staged * np.ceil(tile_m * depth4 / threads)
    # A tiled loop holds the next tiles, and compilers load a step's operands during the one before.
    next_tiles = np.ceil(tile_m * deep * unroll / threads) + np.ceil(4 * tile_n4 * deep * unroll / threads)
    fits = (
        (shared <= info.shared_memory_bytes)
        & (np.where(tiled, next_tiles + operands * np.minimum(unroll, 2), operands) <= spare)
        & (stage_turns * size.staged_reads <= np.minimum(160, at_once))
        & (~tiled | (steps >= unroll))
        & ((split == 1) | (split * size.batches * size.rows * columns4 * 16 <= min(info.max_buffer_bytes, SPLIT_BYTES)))
    )

    groups = size.batches * np.ceil(size.rows / tile_m) * np.ceil(columns4 / tile_n4) * split
    registers = 24 + 4 * block + 4 * operands * np.where(tiled, 1.5, np.minimum(unroll, 2))
    registers = np.where(late, registers, 32 + 4 * block + 1.25 * _early_registers(table, size))
    each, fills = occupancy(groups, threads, registers, shared, info)
    warps, steps = each * np.ceil((threads - idle) / 32), trips * unroll
    results = np.where(deep > 1, np.ceil(tile_m * tile_n4 / threads), block)
    issuing = np.maximum(warps / 4, 1)
    direct = ~tiled
    # Where one thread takes the whole depth in one trip, the taps are constants.
    constant_taps = direct & (deep * split * trips == 1)
    a_reads = np.where(tiled, trips * np.ceil(tile_m * deep * unroll / threads), ~staged * steps * rows)
    # Cache lines that one warp's load touches: rows of A lie apart, and so do B's rows of different threads.
    a_lines = np.maximum(32 / (across * deep), 1) * np.maximum(np.minimum(deep, 32 / across) / 8, 1)
    b_lines = np.minimum(deep, 32 / across) * np.maximum(across * size.b_bytes / 32, 1)
    terms = {
        **common_terms(size, split, staged, info),
        "groups": each,
        "fills": fills,
        "warps": warps,
        "multiplies": issuing * steps * block * direct,
        "tiled_multiplies": issuing * steps * block * tiled,
        "lone_multiplies": fills * steps * block,
        "gathers": issuing * a_reads * (size.gather - 1) * ~constant_taps,
        "constant_gathers": issuing * a_reads * (size.gather - 1) * constant_taps,
        "lone_gathers": fills * a_reads * (size.gather - 1) * ~constant_taps,
        "code": unroll * (block + np.where(tiled, 0, rows * size.gather / 2)) + stage_turns * size.staged_reads / 2,
        "loads": warps * steps * operands * direct,
        "tile_loads": warps * steps * operands * tiled,
        "alike_loads": warps * steps * vectors * direct * (deep == 1),
        "shallow_loads": warps * steps * vectors * direct / deep,
        "a_lines": warps * a_reads * a_lines * direct,
        "b_lines": warps * steps * vectors * b_lines * direct,
        "traffic": each * steps * deep * (tile_m * size.a_bytes + 4 * tile_n4 * size.b_bytes),
        "trips": fills * trips * direct * late,
        "steps": fills * steps * direct * late,
        "early_steps": fills * steps * vectors * early,
        "widening": issuing * steps * vectors * direct * (size.b_bytes == 2),
        "waits": fills * a_reads * direct,
        "tiled_trips": fills * trips * tiled,
        "joined": fills * (deep > 1),
        "joining": fills * (deep > 1) * deep * results,
        "joining_traffic": warps * (deep > 1) * block,
        "writes": fills * results * (1 if size.columns % 4 == 0 else 3),
        "narrow_writes": warps * results * (tile_n4 < 2) * (columns4 > 1),
        "staged": fills * staged,
        "stage_turns": fills * stage_turns * size.staged_reads,
        "stage_reads": each * staged * tile_m * depth4 * size.staged_reads,
    }
    return fitting(table, terms, fits & (groups <= info.max_work_groups**2))
