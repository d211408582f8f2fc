"""Attention on any device. A team of threads shares the depth of four keys, and keeps a running softmax of its own."""

from __future__ import annotations

from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.functions import define_function
from ..product.problem import Written
from ..product.right_operand import Computed
from ..toolkit.teams import ADD, Teams, largest_group
from ..toolkit.template import ceil_div, fill, power_of_two_above
from ..toolkit.viewing import transpose
from .attending import LOWEST, Attention


class Teamed(NamedTuple):
    # A group's threads along the depth, the keys and the queries.
    team: int
    abreast: int
    down: int
    # A thread's queries.
    rows: int
    # Parts of the keys that separate groups take.
    parts: int


define_function("float largest_of(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }")
define_function("float sum_of(vec4 v) { return (v.x + v.y) + (v.z + v.w); }")

_KERNEL = """
    int member = LOCAL_ID % {team};
    int lane = LOCAL_ID / {team} % {abreast};
    int own_row = LOCAL_ID / ({team} * {abreast}) * {rows};
    {place}
    int g = batch;
    vec4 asked[{rows} * {pieces}];
    vec4 sums[{rows} * {slices}];
    float peaks[{rows}];
    float weights[{rows}];
    $repeat:i:{rows}$
      int query = min(first_query + own_row + i, {queries} - 1);
      $repeat:piece:{pieces}$
        int k = (piece * {team} + member) * 4;
        asked[i * {pieces} + piece] = {read_query};
      $end$
      $repeat:piece:{slices}$ sums[i * {slices} + piece] = vec4(0.0f); $end$
      peaks[i] = {lowest};
      weights[i] = 0.0f;
    $end$
    for (int tile = first_tile; tile < end_tile; tile += {parts}) {
      int key = (tile * {abreast} + lane) * 4;
      int inside = min(key, {last_key});
      vec4 scores[{rows}];
      vec4 masks[{rows}];
      vec4 values[4 * {slices}];
      $repeat:i:{rows}$
        scores[i] = vec4(0.0f);
        masks[i] = {read_mask};
      $end$
      $repeat:piece:{slices}$
        int k = inside;
        int n = min(piece * {team} + member, {width4} - 1) * 4;
        {read_values}
        values[4 * piece] = b0;
        values[4 * piece + 1] = b1;
        values[4 * piece + 2] = b2;
        values[4 * piece + 3] = b3;
      $end$
      $repeat:piece:{pieces}$
        int k = min(piece * {team} + member, {depth4} - 1) * 4;
        int n = inside;
        {read_keys}
        $repeat:i:{rows}$
          vec4 a = asked[i * {pieces} + piece];
          scores[i] = scores[i] + a.x * b0 + a.y * b1 + a.z * b2 + a.w * b3;
        $end$
      $end$
      $repeat:i:{rows}$
        vec4 score = scores[i];
        vec4 mask = masks[i];
        {join_score}
        {adjust}
        float peak = max(peaks[i], largest_of(score));
        float fade = exp(peaks[i] - peak);
        vec4 a = vec4(exp(score.x - peak), exp(score.y - peak), exp(score.z - peak), exp(score.w - peak));
        peaks[i] = peak;
        weights[i] = weights[i] * fade + sum_of(a);
        $repeat:piece:{slices}$
          vec4 sum = sums[i * {slices} + piece] * fade + a.x * values[4 * piece] + a.y * values[4 * piece + 1];
          sums[i * {slices} + piece] = sum + a.z * values[4 * piece + 2] + a.w * values[4 * piece + 3];
        $end$
      $end$
    }
    $repeat:i:{rows}$
      int query = first_query + own_row + i;
      float peak = peaks[i];
      float weight = weights[i];
      {write_out}
    $end$
"""

_WRITE_OWN = """
    $repeat:piece:{slices}$
      int column = (piece * {team} + member) * 4;
      vec4 total = sums[i * {slices} + piece];
      {ending}
    $end$
"""

# The lanes of a subgroup join by shuffles, and the `sets` of those through shared memory. There `down` is 1.
_JOIN_LANES = """
    {join_peak}
    float fade = exp(peaks[i] - peak);
    weight *= fade;
    {join_weight}
    int set = lane / {shuffled};
    if (i > 0) BARRIER;
    $repeat:piece:{slices}$
      vec4 total = sums[i * {slices} + piece] * fade;
      {join_total}
      if (lane % {shuffled} == 0) found[(set * {slices} + piece) * {team} + member] = total;
    $end$
    if (lane % {shuffled} == 0 && member == 0) scaled[set] = vec4(peak, weight, 0.0f, 0.0f);
    BARRIER;
    for (int slice = LOCAL_ID; slice < {width4}; slice += {threads}) {
      UNROLL for (int other = 0; other < {sets}; other++) peak = max(peak, scaled[other].x);
      int column = slice * 4;
      vec4 total = vec4(0.0f);
      weight = 0.0f;
      UNROLL for (int other = 0; other < {sets}; other++) {
        fade = exp(scaled[other].x - peak);
        weight += scaled[other].y * fade;
        total += found[other * {slices} * {team} + slice] * fade;
      }
      {ending}
    }
"""

_SHUFFLES = "UNROLL for (int step = {team}; step < {team} * {shuffled}; step *= 2) {0};"

# With fewer queries than this, the threads of a group take different keys.
_MANY_QUERIES = 16
_USUAL_REGISTERS = 256


def _shuffled(info: GpuInfo, team: int, abreast: int) -> int:
    """How many teams lie in one subgroup."""
    return min(max(info.subgroup_size // team, 1), abreast) if team * abreast >= info.subgroup_size else 1


def teamed_shapes(info: GpuInfo, problem: Attention) -> list[tuple[int, int, int, int]]:
    """`Teamed` but for its parts, likeliest first."""
    vectors, most, usual = ceil_div(max(problem.depth, problem.width), 4), largest_group(info), problem.usual
    registers = info.thread_registers or _USUAL_REGISTERS
    # Vectors of the depth to a thread. A processor has stack to spare, and is slow to meet at barriers.
    pieces = 8 if info.kind == "software" and not info.subgroup_size else 2 if registers >= 128 else 1
    team = min(power_of_two_above(ceil_div(vectors, pieces)), most)
    keys4, queries = power_of_two_above(ceil_div(usual.keys, 4)), power_of_two_above(usual.queries)
    heights = [rows for rows in (4, 2, 1) if rows == 1 or 96 + 32 * rows <= registers]

    def down(threads: int, rows: int) -> tuple[int, int, int, int]:
        return team, 1, max(min(min(threads, most) // team, queries // rows), 1), min(rows, queries)

    def across(threads: int, rows: int) -> tuple[int, int, int, int]:
        abreast = max(min(min(threads, most) // team, keys4), 1)
        while abreast // _shuffled(info, team, abreast) * (vectors + team) * 32 > info.shared_memory_bytes:
            abreast //= 2
        return team, abreast, 1, min(rows, queries)

    if info.kind == "software":
        return [down(64, 1) if usual.queries >= _MANY_QUERIES else across(64, 1)]
    # A few thousand threads would leave a large device idle.
    filled = [rows for rows in heights if usual.batches * usual.queries * team >= rows * 16384]
    wide = [down(128, rows) for rows in filled if usual.queries >= _MANY_QUERIES]
    if usual.batches * usual.queries < 256:
        narrow = [across(threads * team, 1) for threads in (64, 32, 16)]
    else:
        narrow = [across(threads, rows) for threads in (8 * team, 16 * team) for rows in heights[:2]]
    return list(dict.fromkeys(wide + narrow))


def teamed_trips(problem: Attention, shape: tuple[int, int, int, int]) -> int:
    """A bound on the loop trips of one tile, for a driver that unrolls nothing."""
    team, _, _, rows = shape
    return (rows + 1) * (2 * ceil_div(max(problem.depth, problem.width), 4 * team) + 2 * team + 8)


def teamed_kernel(problem: Attention, variant: Teamed) -> Written:
    ctx, (team, abreast, down, rows, parts) = problem.ctx, variant
    info, threads, depth4, width4 = (
        ctx.info,
        team * abreast * down,
        *(ceil_div(n, 4) for n in (problem.depth, problem.width)),
    )
    place, groups = problem.place(rows * down, 4 * abreast, parts)
    read_keys, keys = Computed(ctx, transpose(ctx, problem.k, (0, 2, 1)), "keys").block()
    read_values, values = Computed(ctx, problem.v, "values", zeroed=False).block()
    if problem.depth % 4:
        lanes = (
            f"k + {i} < {problem.depth} ? args.q.Read(batch, query, min(k + {i}, {problem.depth - 1})) : 0.0f"
            for i in range(4)
        )
        read_query = f"vec4({', '.join(lanes)})"
    else:
        read_query = f"k < {problem.depth} ? args.q.Read4(batch, query, min(k, {problem.depth - 4})) : vec4(0.0f)"
    teams = Teams(threads // team, team, threads // team, False, info.subgroup_size)
    shuffled, slices = _shuffled(info, team, abreast), ceil_div(width4, team)
    named: dict[str, str | int] = {
        **variant._asdict(),
        "threads": threads,
        "queries": problem.queries,
        "depth4": depth4,
        "width4": width4,
        "pieces": ceil_div(depth4, team),
        "slices": slices,
        "shuffled": shuffled,
        "sets": abreast // shuffled,
        "ending": problem.ending(parts),
    }
    joins = {
        "join_peak": "peak = max(peak, shuffle_xor(peak, step))",
        "join_weight": "weight += shuffle_xor(weight, step)",
        "join_total": "total += shuffle_xor4(total, step)",
    }
    joins = {name: fill(_SHUFFLES, code, **named) if shuffled > 1 else "" for name, code in joins.items()}
    code = fill(
        _KERNEL,
        place=place,
        lowest=LOWEST,
        last_key=(problem.keys - 1) // 4 * 4,
        read_query=read_query,
        read_mask=problem.mask_at("first_query + own_row + i", "key"),
        read_keys=read_keys,
        read_values=read_values,
        join_score=teams.join("score", "vec4", ADD),
        adjust=problem.adjust("key", 4 * abreast),
        write_out=fill(_JOIN_LANES if abreast > 1 else _WRITE_OWN, **joins, **named),
        **named,
    )
    sets = abreast // shuffled
    joining = [SharedArray("vec4", "found", sets * slices * team), SharedArray("vec4", "scaled", sets)]
    args = {"q": ctx.read(problem.q), **keys, **values}
    return Written(code, args, groups, threads, teams.shared + (joining if abreast > 1 else []))
