"""Kernels that gather statistics along some axes and then rescale each element by them, such as softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...codegen.kernel import Arguments, RowStage
from ...codegen.slots import parse
from ...descriptors import Layout
from ...descriptors.base import vector_of
from ...graph import Tensor
from ...graph.sizes import in_fours, is_one, varies
from .context import Lowering
from .expression import emit_expression, hidden
from .parallel_fold import Fold, emit_reduction, fold_four, over_axes
from .teams import Teams, form_teams, is_too_long
from .template import fill, suffix
from .viewing import transpose

# 4-vectors of its row that a thread may keep in registers.
_MOST_HELD = 4

_GATHER = """
    {name} = {identity};
    {loop}
    {join}
    {name} = {finish};
"""

_HOLD = """
    vec4 value_0 = vec4(0.0f);
    if (team_exists && k_exists) {
      int out_index = team * {length} + k * 4;
      $staged_value$
    }
    row[turn] = value_0;
"""

_TERM = """
    {type} seen = {read};
    seen = {term};
    if (k_exists) {name} = {joined};
"""

_RESULT = """
    {type} value_0 = {read};
    value_0 = {result};
    if (team_exists && k_exists) {
      int out_index = {index};
      $inplace_update:value_0$
      args.dst.Write{suffix}(value_0, out_index);
    }
"""

_ELEMENT = """
    {
      value_0 = args.src.Read4(out_index);
      value_0 = {result};
      $inplace_update:value_0$
      $store$ if (GROUP_ID == 0) args.dst.Write4(value_0, out_index); $end$
    }
"""


@dataclass(frozen=True)
class Statistic:
    """The fold of `term` along a row, passed through `finish` as its `{0}`.

    In `term`, `{0}` is an element or a vector of them, and `{1}`, `{2}`... are the earlier statistics.
    """

    fold: Fold
    term: str = "{0}"
    finish: str = "{0}"


def emit_rows(
    ctx: Lowering,
    name: str,
    source: Tensor,
    axes: Sequence[int],
    statistics: Sequence[Statistic],
    result: str,
    output: Tensor,
) -> None:
    """output = `result`, which is written like a term. A row is all that differs only along `axes`."""
    order = [*(axis for axis in range(source.rank) if axis not in axes), *axes]
    length = math.prod(source.shape[axis] for axis in axes)
    shape = (source.size // length, length)
    places = Layout.dense(source.size).transposed(source.shape, order)
    assert places is not None
    lanes = 4 if in_fours(length, source.size) and places.aligned(4) else 1
    loads = length // lanes
    teams = form_teams(ctx.info, shape[0], loads, places.inner[1] != 1, lanes)
    if is_too_long(ctx.info, teams, loads, patience=64):
        found = _reduced_separately(ctx, name, source, axes, statistics)
        ctx.allocate(output)
        return emit_expression(ctx, result, [source, *found], ctx.alias(output, source.shape), name=name)

    plain = lanes == 4 and places.contiguous and not varies(length)
    single = plain and is_one(shape[0])
    held = plain and not single and ctx.view(source).is_whole and teams.turns(loads) <= _MOST_HELD
    read = "row[turn]" if held else f"args.src.Read{suffix(lanes)}(team, k * {lanes})"
    parts = {"type": vector_of("float", lanes), "suffix": suffix(lanes), "read": read}
    names = [f"statistic_{position}" for position in range(len(statistics))]
    result = fill(result, "value_0", *names)

    def gathered(by: Teams) -> str:
        code = [by.place()]
        if held:
            code += [f"vec4 row[{by.turns(loads)}];", by.share(loads, fill(_HOLD, length=length), held)]
        for variable, statistic in zip(names, statistics, strict=True):
            fold = statistic.fold
            joined = fill(fold.combine, variable, f"({fold_four(fold, 'seen')})" if lanes == 4 else "seen")
            term = fill(_TERM, term=fill(statistic.term, "seen", *names), name=variable, joined=joined, **parts)
            loop, join = by.share(loads, term, held), by.join(variable, "float", fold.combine)
            # Of a row of one, a compiler would know the statistic, and take `x - x` for 0.
            finish = fill(statistic.finish, hidden(variable) if is_one(length) else variable)
            code.append(fill(_GATHER, name=variable, identity=fold.identity, loop=loop, join=join, finish=finish))
        return "\n".join(code)

    def by_each_group(threads: int) -> RowStage:
        group = Teams(1, threads, 1, False, ctx.info.subgroup_size)
        element = fill(_ELEMENT, result=result)
        return RowStage(parse(f"{declared}\n{{\n{gathered(group)}\n}}\n"), parse(element), tuple(group.shared))

    declared, index = f"float {', '.join(names)};", places.address(shape, ["team", f"k * {lanes}"])
    code = [declared, gathered(teams), teams.share(loads, fill(_RESULT, result=result, index=index, **parts), held)]
    args: Arguments = {"src": ctx.read(transpose(ctx, source, order), shape), "dst": ctx.write(output)}
    made = ctx.emit(name, "\n".join(code), args, teams.groups, teams.threads, teams.shared, lanes)
    made.as_row_stage = by_each_group if single else None
    made.stage_turns = teams.turns(loads) if held else 0


def _reduced_separately(
    ctx: Lowering, name: str, source: Tensor, axes: Sequence[int], statistics: Sequence[Statistic]
) -> list[Tensor]:
    """For rows too long for one work group."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    found: dict[str, Tensor] = {}
    for statistic in statistics:
        job = over_axes(ctx, name, source, axes, statistic.fold, fill(statistic.term, "{0}", *found))
        reads = [f"{job.type} {each} = args.{each}.Read{suffix(job.lanes)}(out_index);" for each in found]
        args = {**job.args, **{each: ctx.read(tensor) for each, tensor in found.items()}}
        finish = f"value_0 = {fill(statistic.finish, 'total')};"
        total = found[f"statistic_{len(found)}"] = ctx.scratch(shape)
        emit_reduction(ctx, replace(job, load="\n".join([*reads, job.load]), args=args, finish=finish), total)
    return list(found.values())
