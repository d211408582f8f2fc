"""The register-blocked product: each thread sums a few rows by a few 4-vectors of columns."""

from __future__ import annotations

from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ...graph.sizes import divides, varies
from ..toolkit.matrices import Matrix
from ..toolkit.teams import loop_bound
from ..toolkit.template import ceil_div, digits, fill
from .ending import Ending, locate
from .problem import Product, Written

# Where a thread takes its operands from.
DIRECT, STAGED, TILED = 0, 1, 2

_Parts = dict[str, str | int]


class Blocking(NamedTuple):
    """DIRECT reads both operands from memory, STAGED has whole rows of A in shared memory, and TILED
    passes tiles of both through it."""

    mode: int
    # A thread's rows and 4-vectors of columns.
    rows: int
    vectors: int
    # A group's threads along the columns, the depth and the rows.
    across: int
    deep: int
    down: int
    # 4-vectors of depth that a thread takes in one trip of the main loop.
    unroll: int
    # Parts of the depth that separate groups sum.
    split: int
    # 1 if a thread's share of B is on its way into registers while A is staged. That takes a single trip.
    early: int = 0
    # Threads that only help to stage and to write out, where the others do not make a round number.
    spare: int = 0

    @property
    def threads(self) -> int:
        return self.across * self.deep * self.down + self.spare


_KERNEL = """
    int ty = {ty};
    int tk = {tk};
    int tx = {tx};
    {locate}
    int first_n4 = column_tile * {tile_n4};
    int first_m = row_tile * {tile_m};
    int first_k4 = part * {part_k4};

    {vector} sums[{block}];
    $repeat:i:{block}$ sums[i] = {vector}({zero}); $end$
    {main_loop}
    {write_out}
"""

_MULTIPLY = """
    {four} left[{rows}];
    $repeat:i:{rows}$
      {load_left}
    $end$
    $repeat:j:{vectors}$
      {load_right}
      $repeat:i:{rows}$
        {vector} sum = sums[i * {vectors} + j];
        {step}
        sums[i * {vectors} + j] = sum;
      $end$
    $end$
"""

# Indices are clamped rather than tested, so that the compiler may issue all of a trip's loads at once.
_DIRECT_LOOP = """
    {if_at_work} for (int trip = 0; trip < {bound}; trip++) {
      {each_step}
        {place_step}
        {multiply}
      {end_step}
    }
"""

_PLACE_STEP = """
    int k4 = first_k4 + (trip * {unroll} + u) * {deep} + tk;
    int k = ({never_past} ? k4 : min(k4, {depth4} - 1)) * 4;
"""

# Compilers hardly move a load across a barrier, and after it they wait for one step's loads at a time.
_FETCH_EARLY = """
    {vector} early_b[{unroll} * {vectors} * {right_rows}];
    {if_at_work} {
      int trip = 0;
      $repeat:u:{unroll}$
        {place_step}
        $repeat:j:{vectors}$
          {load_right}
          {keep}
        $end$
      $end$
    }
"""

_DIRECT_LEFT = """
    int m = min(first_m + ty + i * {down}, {last_m});
    {four} a;
    {load_a}
    left[i] = {live_a};
"""

_STAGE = """
    $input_stage$
    UNROLL for (int turn = 0; turn < {stage_turns}; turn++) {
      int item = turn * {threads} + LOCAL_ID;
      if ((turn + 1) * {threads} <= {tile_m} * {depth4} || item < {tile_m} * {depth4}) {
        int row = int(uint(item) / uint({depth4}));
        int out_index = min(first_m + row, {last_m}) * {depth} + (item - row * {depth4}) * 4;
        {vector} value_0;
        $staged_value$
        {stage}[row * ({a_pitch} - {depth4}) + item] = {staged_value};
      }
    }
    $end$
    {fetch_early}
    BARRIER;
"""

# The next tiles are on their way into registers while the present ones are multiplied.
_TILED_LOOP = """
    {four} next_a[{a_turns}];
    {vector} next_b[{b_turns}];
    {
      int tile_k4 = first_k4;
      {fetch}
    }
    for (int trip = 0; trip < {trips}; trip++) {
      $repeat:turn:{a_turns}$
        int item = turn * {threads} + LOCAL_ID;
        if (item < {tile_m} * {step_k4}) a_tile[item / {step_k4} * {a_pitch} + item % {step_k4}] = next_a[turn];
      $end$
      $repeat:turn:{b_turns}$
        int item = turn * {threads} + LOCAL_ID;
        if (item < {step_k4} * {right_rows} * {tile_n4}) b_tile[item] = next_b[turn];
      $end$
      BARRIER;
      if (trip + 1 < {trips}) {
        int tile_k4 = first_k4 + (trip + 1) * {step_k4};
        {fetch}
      }
      UNROLL for (int u = 0; u < {unroll}; u++) {
        int step = u * {deep} + tk;
        {multiply}
      }
      BARRIER;
    }
"""

_FETCH = """
    $repeat:turn:{a_turns}$
      int item = turn * {threads} + LOCAL_ID;
      int m = min(first_m + item / {step_k4}, {last_m});
      int k = (tile_k4 + LOCAL_ID % {step_k4}) * 4;
      {four} a = {idle};
      if ({k_exists}) {
        {fetch_a}
      }
      next_a[turn] = a;
    $end$
    $repeat:turn:{b_turns}$
      int item = turn * {threads} + LOCAL_ID;
      int k = min(tile_k4 * {right_rows} + item / {tile_n4}, {depth4} * {right_rows} - 1);
      int n = min(first_n4 + item % {tile_n4}, {last_n4}) * 4;
      next_b[turn] = {b_row};
    $end$
"""

_TILED_RIGHT = "{vector} b{row} = b_tile[(step * {right_rows} + {row}) * {tile_n4} + tx + j * {across}];"

_TAKE_OWN = """
    bool taken = true;
    int m = first_m + ty + turn / {vectors} * {down};
    int n = (first_n4 + tx + turn % {vectors} * {across}) * 4;
    {vector} total = sums[turn];
"""

_JOIN = """
    {if_at_work} {
      $repeat:i:{block}$
        int item = (ty + i / {vectors} * {down}) * {tile_n4} + tx + i % {vectors} * {across};
        {partials}[tk * {partial_pitch} + item] = sums[i];
      $end$
    }
    BARRIER;
    if (LOCAL_ID < {tile_m} * {tile_n4}) {
      {write_out}
    }
"""

# Where the results do not share out evenly, some threads make the last one again, and drop it.
_TAKE_JOINED = """
    int item = turn * {threads} + LOCAL_ID;
    bool taken = {even} || item < {tile_m} * {tile_n4};
    if (!taken) item = {tile_m} * {tile_n4} - 1;
    int m = taken ? first_m + {item_row} : {last_m} + 1;
    int n = (first_n4 + {item_column}) * 4;
    {vector} total = {partials}[item];
    UNROLL for (int other = 1; other < {deep}; other++) total += {partials}[other * {partial_pitch} + item];
"""


def _tiled_loop(product: Product, blocking: Blocking, right: Matrix, parts: _Parts, strays: bool) -> str:
    step_k4, tile_n4 = blocking.deep * blocking.unroll, blocking.vectors * blocking.across
    right_rows = product.arithmetic.right_rows
    parts = parts | {
        "a_turns": ceil_div(blocking.rows * blocking.down * step_k4, blocking.threads),
        "b_turns": ceil_div(step_k4 * right_rows * tile_n4, blocking.threads),
    }
    left = fill("left[i] = a_tile[(ty + i * {down}) * {a_pitch} + step];", **parts)
    load_right = "\n".join(fill(_TILED_RIGHT, row=row, **parts) for row in range(right_rows))
    multiply = fill(_MULTIPLY, load_left=left, load_right=load_right, **parts)
    idle = f"tile_k4 + item / {tile_n4 * 4} >= {product.depth4} ? vec4(0.0f) : " if strays else ""
    return fill(_TILED_LOOP, multiply=multiply, fetch=fill(_FETCH, b_row=idle + right.across("k"), **parts), **parts)


def _direct_loop(
    product: Product, blocking: Blocking, right: Matrix, parts: _Parts, strays: bool, stage: str
) -> tuple[str, Arguments]:
    """With a `stage`, A is first put in that shared array."""
    arithmetic, (block, args) = product.arithmetic, right.block()
    if strays:
        block += f"\nif (k4 >= {product.depth4}) {{ {' '.join(f'b{i} = vec4(0.0f);' for i in range(4))} }}"
    column = f"first_n4 + tx + j * {blocking.across}"
    if not divides(blocking.vectors * blocking.across, product.columns4):
        column = f"min({column}, {product.columns4 - 1})"
    load_right, fetch_early, staging = f"int n = ({column}) * 4;\n{block}", "", ""
    parts = parts | {"place_step": fill(_PLACE_STEP, **parts)}
    each_step, end_step = f"UNROLL for (int u = 0; u < {blocking.unroll}; u++) {{", "}"
    if blocking.early:
        count = arithmetic.right_rows
        kept = [f"early_b[(u * {blocking.vectors} + j) * {count} + {i}]" for i in range(count)]
        keep = "\n".join(f"{place} = b{i};" for i, place in enumerate(kept))
        fetch_early = fill(_FETCH_EARLY, load_right=load_right, keep=keep, **parts)
        load_right = "\n".join(f"{arithmetic.vector} b{i} = {place};" for i, place in enumerate(kept))
        each_step, end_step = f"$repeat:u:{blocking.unroll}$", "$end$"
    if stage:
        turns = ceil_div(blocking.rows * blocking.down * product.depth4, blocking.threads)
        staging = fill(_STAGE, stage_turns=turns, stage=stage, fetch_early=fetch_early, **parts)
        parts["load_a"] = fill("a = {0}[(ty + i * {down}) * {a_pitch} + (k >> 2)];", stage, **parts)
    multiply = fill(_MULTIPLY, load_left=fill(_DIRECT_LEFT, **parts), load_right=load_right, **parts)
    return staging + fill(_DIRECT_LOOP, multiply=multiply, each_step=each_step, end_step=end_step, **parts), args


def blocked_kernel(
    product: Product, blocking: Blocking, right: Matrix, ending: Ending, info: GpuInfo, link: str = ""
) -> Written:
    """`link` is its place in a chain. At its epilogue the "head" has `handed_at`: the result's place in the array
    `handed`, or -1. That array is the input stage of the "tail".
    """
    mode, rows, vectors, across, deep, down, unroll, split, _, spare = blocking
    threads, tile_m, tile_n4, step_k4 = blocking.threads, rows * down, vectors * across, deep * unroll
    trips = ceil_div(product.depth4, step_k4 * split)
    ragged = not divides(step_k4 * split, product.depth4)
    place, groups = locate(product, tile_m, tile_n4 * 4, split)
    # Odd pitches spread neighbouring rows over the banks.
    a_pitch = (product.depth4 if mode == STAGED else step_k4) | 1
    partial_pitch = tile_m * tile_n4 + (across if across < 8 else 0)
    arithmetic, results = product.arithmetic, tile_m * tile_n4
    even = deep == 1 or results < threads or results % threads == 0
    never_past = "false" if ragged else "true"
    if ragged and not varies(product.depth4):
        # The compiler decides this for each step `u`.
        never_past = f"({(split * trips - 1) * unroll} + u + 1) * {deep} <= {product.depth4}"
    # Past the depth, the left operand is zero and the right one repeats. An infinity there would give NaN.
    strays = ragged and arithmetic.vector == "vec4" and not product.b.is_constant
    parts: _Parts = {
        **blocking._asdict(),
        **{name: getattr(arithmetic, name) for name in ("vector", "zero", "four", "idle", "step", "right_rows")},
        **dict(zip(("ty", "tk", "tx"), digits("LOCAL_ID", (down, deep, across)), strict=True)),
        **dict(zip(("item_row", "item_column"), digits("item", (tile_m, tile_n4)), strict=True)),
        "if_at_work": f"if (LOCAL_ID < {threads - spare})" if spare else "",
        "even": str(even).lower(),
        "never_past": never_past,
        "staged_value": fill(arithmetic.packed, "value_0"),
        "threads": threads,
        "block": rows * vectors,
        "tile_m": tile_m,
        "tile_n4": tile_n4,
        "step_k4": step_k4,
        "trips": trips,
        "bound": loop_bound(info, trips, most_hoisted=1),
        "part_k4": trips * step_k4,
        "locate": place,
        "depth": product.depth,
        "depth4": product.depth4,
        "last_m": product.rows - 1,
        "last_n4": product.columns4 - 1,
        "live_a": f"{never_past} || k4 < {product.depth4} ? a : {arithmetic.idle}" if ragged else "a",
        "load_a": product.load_a,
        "fetch_a": product.fetch_a,
        "k_exists": f"k < {product.depth}" if ragged else "true",
        "a_pitch": a_pitch,
        "partial_pitch": partial_pitch,
        "partials": "b_tile" if mode == TILED else "partials",
    }

    sizes = {"partials": deep * partial_pitch} if deep > 1 else {}
    if mode == TILED:
        main_loop, args = _tiled_loop(product, blocking, right, parts, strays), right.args
        # The tiles are done with by the time that the partial sums are joined.
        b_size = max(step_k4 * arithmetic.right_rows * tile_n4, sizes.get("partials", 0))
        sizes = {"a_tile": tile_m * a_pitch, "b_tile": b_size}
    else:
        assert not blocking.early or (mode, trips) == (STAGED, 1)
        stage = "" if mode == DIRECT else "handed" if link == "tail" else "a_tile"
        main_loop, args = _direct_loop(product, blocking, right, parts, strays, stage)
        sizes |= {stage: tile_m * a_pitch} if stage else {}

    take = fill(_TAKE_JOINED if deep > 1 else _TAKE_OWN, **parts)
    if link == "head":
        within = f"(m - first_m) * {product.columns4 | 1} + (n >> 2)"
        take += f"int handed_at = taken && n < {product.columns} ? {within} : -1;"
    count = ceil_div(results, threads) if deep > 1 else rows * vectors
    write_out = ending.for_each(count, take, tile_m * even, tile_n4 * 4, own_arrays=deep == 1)
    write_out = fill(_JOIN if deep > 1 else "{if_at_work} {\n{write_out}\n}", write_out=write_out, **parts)
    code = fill(_KERNEL, main_loop=main_loop, write_out=write_out, **parts)
    types = {"a_tile": arithmetic.four, "handed": arithmetic.four}
    shared = [SharedArray(types.get(name, arithmetic.vector), name, size) for name, size in sizes.items()]
    return Written(code, args, groups, threads, shared)
