"""The product on fp16 matrix units, with fp32 sums."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...backend.info import GpuInfo
from ...codegen.dialect import SharedArray
from ...descriptors import BufferDescriptor
from ..template import ceil_div, fill
from .operands import padded
from .problem import Product


class Fragments(NamedTuple):
    # A subgroup's fragments along the rows, the columns and, in one trip, the depth.
    rows: int
    columns: int
    steps: int
    # A group's subgroups along the same.
    down: int
    across: int
    deep: int
    # Parts of the depth that separate groups sum.
    split: int


_KERNEL = """
    int team = LOCAL_ID / {subgroup};
    int tx = team % {across};
    int ty = team / {across} % {down};
    int tk = team / ({across} * {down});
    int first_n = GROUP_ID % {column_tiles} * {tile_n};
    int first_m = GROUP_ID / {column_tiles} % {row_tiles} * {tile_m};
    int part = GROUP_ID / ({column_tiles} * {row_tiles}) % {split};
    int g = {batch};
    int first_k8 = part * {trips} * {step_k8};

    MATRIX_C sums[{rows} * {columns}];
    UNROLL for (int i = 0; i < {rows} * {columns}; i++) {
      matrix_zero(sums[i]);
    }
    uvec4 next_a[{a_turns}];
    uvec4 next_b[{b_turns}];
    {
      int tile_k8 = first_k8;
      {fetch}
    }
    for (int trip = 0; trip < {trips}; trip++) {
      UNROLL for (int turn = 0; turn < {a_turns}; turn++) {
        int item = turn * {threads} + LOCAL_ID;
        if (item < {tile_m} * {step_k8}) a_tile[item / {step_k8} * {pitch} + item % {step_k8}] = next_a[turn];
      }
      UNROLL for (int turn = 0; turn < {b_turns}; turn++) {
        int item = turn * {threads} + LOCAL_ID;
        if (item < {tile_n} * {step_k8}) b_tile[item / {step_k8} * {pitch} + item % {step_k8}] = next_b[turn];
      }
      BARRIER;
      if (trip + 1 < {trips}) {
        int tile_k8 = first_k8 + (trip + 1) * {step_k8};
        {fetch}
      }
      UNROLL for (int u = 0; u < {steps}; u++) {
        int step = (tk * {steps} + u) * {unit_k8};
        MATRIX_A left[{rows}];
        UNROLL for (int i = 0; i < {rows}; i++) {
          matrix_load_a(left[i], a_tile, (i * {down} + ty) * {unit_m} * {pitch} + step, {pitch});
        }
        UNROLL for (int j = 0; j < {columns}; j++) {
          MATRIX_B right;
          matrix_load_b(right, b_tile, (j * {across} + tx) * {unit_n} * {pitch} + step, {pitch});
          UNROLL for (int i = 0; i < {rows}; i++) {
            matrix_mad(sums[i * {columns} + j], left[i], right);
          }
        }
      }
      BARRIER;
    }

    // Fragments have no fixed layout, so the sums reach their threads through shared memory, a slab at a time.
    UNROLL for (int slab = 0; slab < {rows} * {columns} / {slab_columns}; slab++) {
      if (slab > 0) BARRIER;
      UNROLL for (int j = 0; j < {slab_columns}; j++) {
        int place = (tk * {down} + ty) * {unit_m} * {slab_pitch} + (j * {across} + tx) * {unit_n} / 4;
        matrix_store(sums[slab * {slab_columns} + j], results, place, {slab_pitch});
      }
      BARRIER;
      UNROLL for (int turn = 0; turn < {slab_turns}; turn++) {
        int item = turn * {threads} + LOCAL_ID;
        int m = first_m + slab * {slab_columns} / {columns} * {slab_m} + item / {slab_n4};
        int n = first_n + (slab % ({columns} / {slab_columns}) * {slab_n4} + item % {slab_n4}) * 4;
        if (item < {slab_m} * {slab_n4} && m <= {last_m} && n <= {last_n}) {
          int place = item / {slab_n4} * {slab_pitch} + item % {slab_n4};
          vec4 total = results[place];
          UNROLL for (int other = 1; other < {deep}; other++) total += results[other * {slab_m} * {slab_pitch} + place];
          {finish}
        }
      }
    }
"""

_FETCH = """
    UNROLL for (int turn = 0; turn < {a_turns}; turn++) {
      int item = turn * {threads} + LOCAL_ID;
      int m = min(first_m + item / {step_k8}, {last_m});
      int k8 = tile_k8 + item % {step_k8};
      int k = {clamped_k8} * 8;
      uvec4 a;
      {load_a8}
      next_a[turn] = {live_a};
    }
    UNROLL for (int turn = 0; turn < {b_turns}; turn++) {
      int item = turn * {threads} + LOCAL_ID;
      int k8 = tile_k8 + item % {step_k8};
      int n = {b_batch} * {all_n} + min(first_n + item / {step_k8}, {last_n});
      next_b[turn] = args.weights.Read(n * {depth8} + {clamped_k8});
    }
"""

_TWO_READS = """
    vec4 pair[2];
    UNROLL for (int side = 0; side < 2; side++) {
      int wanted_k = k + side * 4;
      {
        int k = min(wanted_k, {last_k});
        vec4 a;
        {load_a}
        pair[side] = wanted_k <= {last_k} ? a : vec4(0.0f);
      }
    }
    a = pack_half8(pair[0], pair[1]);
"""

# Fragments of columns in a slab; two give whole 32-byte sectors of halves.
SLAB_COLUMNS = 2


def packed_weights(product: Product) -> BufferDescriptor:
    """Halves, with the depth innermost."""
    assert product.b.data is not None
    return BufferDescriptor(padded(product.b.data.transpose(0, 2, 1).astype(np.float16), 1, 1, 8).view(np.uint32))


def matrix_kernel(
    product: Product, fragments: Fragments, info: GpuInfo, finish: str
) -> tuple[str, int, int, list[SharedArray]]:
    """The code, its groups and threads, and its shared arrays."""
    assert info.matrix_shape is not None
    unit_m, unit_n, unit_k = info.matrix_shape
    rows, columns, steps, down, across, deep, split = fragments
    threads = down * across * deep * info.subgroup_size
    tile_m, tile_n, step_k8 = rows * down * unit_m, columns * across * unit_n, steps * deep * unit_k // 8
    depth8 = ceil_div(product.depth, 8)
    trips = ceil_div(depth8, step_k8 * split)
    ragged = trips * step_k8 * split != depth8
    row_tiles, column_tiles = ceil_div(product.rows, tile_m), ceil_div(product.columns, tile_n)
    groups = row_tiles * column_tiles * split
    slab_columns = min(columns, SLAB_COLUMNS)
    slab_m, slab_n4 = down * unit_m, slab_columns * across * unit_n // 4
    pitch, slab_pitch = step_k8 | 1, slab_n4 + 2
    parts: dict[str, str | int] = {
        **fragments._asdict(),
        "subgroup": info.subgroup_size,
        "unit_m": unit_m,
        "unit_n": unit_n,
        "unit_k8": unit_k // 8,
        "threads": threads,
        "tile_m": tile_m,
        "tile_n": tile_n,
        "step_k8": step_k8,
        "depth8": depth8,
        "trips": trips,
        "pitch": pitch,
        "row_tiles": row_tiles,
        "column_tiles": column_tiles,
        "batch": f"GROUP_ID / {groups}" if product.batches > 1 else "0",
        "b_batch": "g" if product.b.shape[0] > 1 else "0",
        "all_n": product.columns,
        "last_m": product.rows - 1,
        "last_n": product.columns - 1,
        "clamped_k8": f"min(k8, {depth8 - 1})" if ragged else "k8",
        "live_a": f"k8 < {depth8} ? a : uvec4(0u)" if ragged else "a",
        "load_a8": product.load_a8 or fill(_TWO_READS, load_a=product.load_a, last_k=product.depth4 * 4 - 4),
        "a_turns": ceil_div(tile_m * step_k8, threads),
        "b_turns": ceil_div(tile_n * step_k8, threads),
        "slab_columns": slab_columns,
        "slab_m": slab_m,
        "slab_n4": slab_n4,
        "slab_pitch": slab_pitch,
        "slab_turns": ceil_div(slab_m * slab_n4, threads),
        "finish": finish,
    }
    shared = [
        SharedArray("uvec4", "a_tile", tile_m * pitch),
        SharedArray("uvec4", "b_tile", tile_n * pitch),
        SharedArray("vec4", "results", deep * slab_m * slab_pitch),
    ]
    return fill(_KERNEL, fetch=fill(_FETCH, **parts), **parts), groups * product.batches, threads, shared
