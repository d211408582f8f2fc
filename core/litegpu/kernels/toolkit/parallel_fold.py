"""The one parallel reduction behind sums, extremes and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...descriptors import LONG
from ...descriptors.base import vector_of
from ...graph import Tensor
from ...graph.sizes import in_fours, is_one
from .context import Lowering, compute_type
from .long_math import long_lanes
from .teams import ADD, MAX, MIN, Teams, form_teams, is_too_long, leaves_idle
from .template import ceil_div, fill, suffix
from .viewing import transpose

_TERM = """
    {type} seen;
    {load}
    if (k_exists) total = {joined};
"""

_WHOLE = """
    {place}
    int out_index = team * {lanes};
    {total}
    if (team_exists && member == 0) {
      {result_type} value_0;
      {finish}
      $inplace_update:value_0$
      args.dst.Write{suffix}(value_0, out_index);
    }
"""

_PART = """
    {place}
    int out_index = team % {outputs} * {lanes};
    int part_start = team / {outputs} * {span};
    {total}
    if (team_exists && member == 0) args.parts.Write{suffix}(total, team * {width});
"""

_IN_PART = """
    k += part_start;
    k_exists = k_exists && k < {length};
    k = min(k, {length} - 1);
    {load}
"""


@dataclass(frozen=True)
class Fold:
    """`combine` joins `{0}` and `{1}` in any order, and a value constructed from `identity` changes nothing."""

    combine: str
    identity: str


SUM = Fold(ADD, "0.0f")
LARGEST = Fold(MAX, literal(-math.inf))
SMALLEST = Fold(MIN, literal(math.inf))
_FOLDS = {
    "float": {"SUM": SUM, "PROD": Fold("{0} * {1}", "1.0f"), "MAX": LARGEST, "MIN": SMALLEST},
    "int": {
        "SUM": Fold("int(uint({0}) + uint({1}))", "0"),
        "PROD": Fold("int(uint({0}) * uint({1}))", "1"),
        "MAX": Fold(MAX, literal(-(2**31))),
        "MIN": Fold(MIN, literal(2**31 - 1)),
    },
    LONG: {
        "SUM": Fold("long_add({0}, {1})", "0"),
        "PROD": Fold("long_multiply({0}, {1})", long_lanes(1)),
        "MAX": Fold("long_max({0}, {1})", long_lanes(-(2**63))),
        "MIN": Fold("long_min({0}, {1})", long_lanes(2**63 - 1)),
    },
}


def fold_of(how: str, dtype: np.dtype) -> Fold:
    """`how` is SUM, PROD, MAX or MIN. Sums and products of narrow integers are still to be wrapped."""
    return _FOLDS[compute_type(dtype)][how]


@dataclass(frozen=True)
class Reduction:
    """Each `lanes` outputs from `out_index` are the fold of `length` terms of type `type`."""

    name: str
    fold: Fold
    type: str
    lanes: int
    length: int
    # Sets `seen` to term `k`, or `k_exists` to false.
    load: str
    args: Arguments
    # Neighbouring outputs, rather than neighbouring terms, lie side by side in memory.
    interleaved: bool
    # Sets `value_0` from `total`.
    finish: str = "value_0 = total;"


def emit_reduction(ctx: Lowering, job: Reduction, output: Tensor) -> None:
    outputs = output.size // job.lanes
    teams = form_teams(ctx.info, outputs, job.length, job.interleaved, job.lanes)
    if is_too_long(ctx.info, teams, job.length):
        return emit_reduction(ctx, _emit_parts(ctx, job, teams), output)
    args = {**job.args, "dst": ctx.write(output)}
    total = _total(job, teams, job.length, job.load)
    if teams.size == 1:
        ctx.emit_per_element(job.name, f"int member = 0;\n{total}\n{job.finish}", args, job.lanes, job.length)
        return
    value = {"result_type": vector_of(compute_type(output.dtype), job.lanes), "suffix": suffix(job.lanes)}
    code = fill(_WHOLE, place=teams.place(), lanes=job.lanes, total=total, finish=job.finish, **value)
    ctx.emit(job.name, code, args, teams.groups, teams.threads, teams.shared, job.lanes)


def _total(job: Reduction, teams: Teams, length: int, load: str) -> str:
    """Leaves the team's fold of `length` terms in its first member's `total`."""
    term = fill(_TERM, type=job.type, load=load, joined=fill(job.fold.combine, "total", "seen"))
    loop, join = teams.share(length, term), teams.join("total", job.type, job.fold.combine, first_only=True)
    return f"{job.type} total = {job.type}({job.fold.identity});\n{loop}{join}"


def _emit_parts(ctx: Lowering, job: Reduction, whole: Teams) -> Reduction:
    """Folds stretches of the terms into scratch memory, and returns the reduction that is left."""
    span = whole.size * (8 if leaves_idle(ctx.info, whole) else 256)
    count, width = ceil_div(job.length, span), 4 if job.type.endswith("vec4") else 1
    teams = form_teams(ctx.info, count * whole.count, span, job.interleaved, job.lanes)
    parts = ctx.scratch((teams.count * width,), np.int32 if job.type.startswith("i") else np.float32)
    total = _total(job, teams, span, fill(_IN_PART, length=job.length, load=job.load))
    sizes = {"outputs": whole.count, "lanes": job.lanes, "span": span, "width": width}
    code = fill(_PART, place=teams.place(), total=total, suffix=suffix(width), **sizes)
    args = {**job.args, "parts": ctx.write(parts)}
    ctx.emit(f"{job.name}_parts", code, args, teams.groups, teams.threads, teams.shared)
    load = f"seen = args.earlier.Read{suffix(width)}((k * {whole.count} + out_index / {job.lanes}) * {width});"
    return replace(job, length=count, load=load, args={**job.args, "earlier": ctx.read(parts)}, interleaved=True)


def fold_four(fold: Fold, vector: str) -> str:
    """The fold of the lanes of the variable `vector`."""
    pairs = [fill(fold.combine, f"{vector}.{a}", f"{vector}.{b}") for a, b in ("xy", "zw")]
    return fill(fold.combine, *(f"({pair})" for pair in pairs))


def over_axes(
    ctx: Lowering, name: str, source: Tensor, axes: Sequence[int], fold: Fold, term: str = "{0}", wide: bool = True
) -> Reduction:
    """The fold of `term`, an expression of an element `{0}`, over `axes`. With `wide`, it takes vectors too."""
    kept = [axis for axis in range(source.rank) if axis not in axes]
    length = math.prod(source.shape[axis] for axis in axes)
    outputs, scalar = source.size // length, compute_type(source.dtype)
    wide = wide and scalar != LONG
    rows = transpose(ctx, source, [*kept, *axes])
    layout = ctx.view(rows).layout
    if is_one(outputs) or (not is_one(length) and is_one(abs(layout.inner[1]))):
        args: Arguments = {"src": ctx.read(rows, (outputs, length))}
        if wide and in_fours(length, source.size) and layout.aligned(4):
            read = f"{vector_of(scalar)} four = args.src.Read4(out_index, k * 4);"
            load = f"{read}\nfour = {fill(term, 'four')};\nseen = {fold_four(fold, 'four')};"
            return Reduction(name, fold, scalar, 1, length // 4, load, args, interleaved=False)
        load = f"{scalar} one = args.src.Read(out_index, k);\nseen = {fill(term, 'one')};"
        return Reduction(name, fold, scalar, 1, length, load, args, interleaved=False)
    lanes = 4 if wide and in_fours(outputs, source.size) else 1
    value_type = vector_of(scalar, lanes)
    args = {"src": ctx.read(transpose(ctx, source, [*axes, *kept]), (length, outputs))}
    load = f"{value_type} one = args.src.Read{suffix(lanes)}(k, out_index);\nseen = {fill(term, 'one')};"
    return Reduction(name, fold, value_type, lanes, length, load, args, interleaved=True)
