"""TOPK_V2 by ranking: a value's place is the number of values that beat it, and earlier ones win ties."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..descriptors import LONG
from ..graph import Node, Tensor
from .reduce import rank_of
from .toolkit.context import Lowering, compute_type
from .toolkit.registry import NUMBERS, kernel
from .toolkit.teams import ADD, form_teams
from .toolkit.template import fill

_RANK = """
    {place}
    int row = team / {length};
    int position = team % {length};
    int heat = position / {span};
    {type} value_0 = args.src.Read(row, position);
    {rank_type} own = {own};
    int beaten_by = 0;
    {loop}
    {join}
    if (team_exists && member == 0 && beaten_by < {wanted}) {
      int out_index = row * {kept} + heat * {wanted} + beaten_by;
      args.positions.Write({origin}, out_index);
      $inplace_update:value_0$
      args.dst.Write(value_0, out_index);
    }
"""

_COMPARE = """
    int rival = heat * {span} + k;
    {rank_type} theirs = {theirs};
    bool wins = {above} || ({equal} && rival < position);
    beaten_by += k_exists && rival < {length} && wins ? 1 : 0;
"""


def _emit_heats(ctx: Lowering, source: Tensor, origins: Tensor | None, span: int, k: int, best: list[Tensor]) -> None:
    """Puts the best `k` of each `span` values in `best`, with where they came from."""
    length = source.shape[-1]
    teams = form_teams(ctx.info, source.size, span, interleaved=True, lanes=1)
    ctx.check_trips(2 * teams.turns(span))
    args: Arguments = {
        "src": ctx.read(source, (source.size // length, length)),
        "dst": ctx.write(best[0]),
        "positions": ctx.write_indices(best[1]),
    }
    if origins:
        args["origins"] = ctx.read(origins)
    theirs = rank_of(source, f"args.src.Read(row, min(rival, {length - 1}))")
    ranks = {"rank_type": "int", "above": "theirs > own", "equal": "theirs == own"}
    if source.dtype == np.int64:
        ranks = {"rank_type": LONG, "above": "long_less(own, theirs)", "equal": "long_equal(own, theirs)"}
    code = fill(
        _RANK,
        place=teams.place(),
        length=length,
        span=span,
        type=compute_type(source.dtype),
        own=rank_of(source, "value_0"),
        loop=teams.share(span, fill(_COMPARE, span=span, theirs=theirs, length=length, **ranks)),
        join=teams.join("beaten_by", "int", ADD),
        wanted=k,
        kept=best[0].shape[-1],
        origin="args.origins.Read(team)" if origins else "position",
        **ranks,
    )
    ctx.emit("top_k", code, args, teams.groups, teams.threads, teams.shared)


@kernel("TOPK_V2", types=NUMBERS)
def top_k(ctx: Lowering, node: Node) -> None:
    """Ranking takes time in the square of the length, so long rows are first thinned in heats."""
    source, origins, k = node.input(0), None, node.output.shape[-1]
    span = max(256, 8 * k)
    while source.shape[-1] > max(2048, 2 * span):
        heats, rest = divmod(source.shape[-1], span)
        shape = (*source.shape[:-1], heats * k + min(rest, k))
        best = [ctx.scratch(shape, source.dtype), ctx.scratch(shape, np.int32)]
        _emit_heats(ctx, source, origins, span, k, best)
        source, origins = best
    _emit_heats(ctx, source, origins, source.shape[-1], k, node.outputs)
