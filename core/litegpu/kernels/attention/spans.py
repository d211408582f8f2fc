"""Finds the keys that each row of a mask lets count, so that attention's work follows the filled length."""

from __future__ import annotations

from ...codegen.selectors import literal
from ...graph import Node
from ...graph.sizes import divides
from ...ops.attention import MASK_GAP
from ..toolkit.context import Lowering
from ..toolkit.registry import FLOAT, kernel
from ..toolkit.teams import MAX, MIN, form_teams
from ..toolkit.template import as_float, each_lane, fill, suffix
from .attending import LOWEST

_SPANS = """
    {place}
    float top = {lowest};
    {find_top}
    {join_top}
    float earliest = {keys};
    float latest = -1.0f;
    {find_ends}
    {join_first}
    {join_last}
    if (team_exists && member == 0) {
      args.dst.Write(latest < 0.0f ? 0 : int(earliest), team * 2);
      args.dst.Write(latest < 0.0f ? int({keys}) : int(latest) + 1, team * 2 + 1);
    }
"""

_COUNTS = """
    if ({value} >= top - {gap} || is_nan({value})) {
      earliest = min(earliest, float(k * {lanes} + {position}));
      latest = max(latest, float(k * {lanes} + {position}));
    }
"""


@kernel("MASK_SPANS", types=FLOAT | {"bool", "int32"})
def mask_spans(ctx: Lowering, node: Node) -> None:
    mask, rows, masked = node.input(0), node.output.shape[0], node.attrs["masked_score"]
    keys = mask.size // rows
    lanes = 4 if divides(4, keys) else 1
    teams = form_teams(ctx.info, rows, keys // lanes, False, lanes)
    ctx.check_trips(2 * teams.turns(keys // lanes) + 64)
    read = f"{'vec4' if lanes == 4 else 'float'} seen = args.mask.Read{suffix(lanes)}<float>(team, k * {lanes});\n"
    values = [f"seen{lane}" for lane in each_lane(lanes)]
    if masked is not None:
        values = [f"({value} == 0.0f ? {literal(float(masked))} : 0.0f)" for value in values]
    tests = (fill(_COUNTS, value=value, gap=MASK_GAP, lanes=lanes, position=at) for at, value in enumerate(values))
    code = fill(
        _SPANS,
        place=teams.place(),
        lowest=LOWEST,
        keys=as_float(keys),
        find_top=teams.share(keys // lanes, read + "\n".join(f"top = max(top, {value});" for value in values)),
        join_top=teams.join("top", "float", MAX),
        find_ends=teams.share(keys // lanes, read + "".join(tests)),
        join_first=teams.join("earliest", "float", MIN),
        join_last=teams.join("latest", "float", MAX),
    )
    args = {"mask": ctx.read(mask, (rows, keys)), "dst": ctx.write(node.output)}
    ctx.emit("mask_spans", code, dict(args), teams.groups, teams.threads, teams.shared)
