"""Running sums. Each thread walks a stretch, starting from the sum of the stretches before it."""

from __future__ import annotations

from dataclasses import dataclass

from ..backend.shader import SharedArray
from ..codegen.kernel import Arguments
from ..descriptors import Layout
from ..graph import Node, Tensor
from ..graph.sizes import typical
from ..ops.reduce import single_axis
from .integers import wrapped
from .toolkit.context import Lowering, compute_type
from .toolkit.parallel_fold import Fold, Reduction, emit_reduction, fold_of
from .toolkit.registry import NUMBERS, Unsupported, kernel
from .toolkit.teams import Teams
from .toolkit.template import ceil_div, fill, power_of_two_above

_SCAN = """
    {place}
    int row = team / {parts};
    int start = team % {parts} * {span} + member * {stretch};
    int end = min(start + {stretch}, {length});
    {type} total = {zero};
    for (int k = start; k < end; k++) {
      {type} seen = args.src.Read({index});
      total = {added};
    }
    stretches[LOCAL_ID] = total;
    BARRIER;
    total = {carry};
    for (int peer = LOCAL_ID - member; peer < LOCAL_ID; peer++) {
      {type} seen = stretches[peer];
      total = {added};
    }
    for (int k = start; k < end && team_exists; k++) {
      int out_index = {index};
      {type} seen = args.src.Read(out_index);
      {type} value_0;
      {step}
      $inplace_update:value_0$
      args.dst.Write(value_0, out_index);
    }
"""

_THREADS = 64
# What one team covers; longer rows are cut in parts, whose totals are scanned first.
_SPAN = 32 * _THREADS


@dataclass(frozen=True)
class _Scan:
    # Where element `k` of each row lies, in the input and the output alike.
    places: Layout
    rows: int
    length: int
    exclusive: bool
    fold: Fold
    # Sets `value_0` from `total`.
    finish: str

    def index(self, row: str, k: str) -> str:
        return self.places.address((self.rows, self.length), [row, k])


def _emit_carries(ctx: Lowering, scan: _Scan, source: Tensor, parts: int) -> Tensor:
    """For each part of each row, the sum of all before it."""
    totals, carries = (ctx.scratch((scan.rows, parts), source.dtype) for _ in range(2))
    load = f"""
        k += out_index % {parts} * {_SPAN};
        k_exists = k_exists && k < {scan.length};
        seen = args.src.Read({scan.index(f"out_index / {parts}", f"min(k, {scan.length - 1})")});
    """
    scalar = compute_type(source.dtype)
    emit_reduction(
        ctx, Reduction("cumsum_parts", scan.fold, scalar, 1, _SPAN, load, {"src": ctx.read(source)}, False), totals
    )
    upper = _Scan(Layout.dense(totals.size), scan.rows, parts, True, scan.fold, "value_0 = total;")
    _emit_scan(ctx, upper, totals, carries)
    return carries


def _emit_scan(ctx: Lowering, scan: _Scan, source: Tensor, output: Tensor) -> None:
    parts, span, scalar = ceil_div(scan.length, _SPAN), min(scan.length, _SPAN), compute_type(source.dtype)
    size = min(power_of_two_above(ceil_div(typical(span), 8)), _THREADS)
    teams = Teams(scan.rows * parts, size, _THREADS // size)
    args: Arguments = {"src": ctx.read(source), "dst": ctx.write(output)}
    if parts > 1:
        args["carries"] = ctx.read(_emit_carries(ctx, scan, source, parts))
    added, zero = fill(scan.fold.combine, "total", "seen"), f"{scalar}({scan.fold.identity})"
    step = [f"total = {added};", scan.finish]
    code = fill(
        _SCAN,
        place=teams.place(),
        parts=parts,
        span=span,
        stretch=teams.turns(span),
        length=scan.length,
        type=scalar,
        zero=zero,
        index=scan.index("row", "k"),
        added=added,
        carry="args.carries.Read(team)" if parts > 1 else zero,
        step="\n".join(reversed(step) if scan.exclusive else step),
    )
    ctx.emit("cumsum", code, args, teams.groups, _THREADS, [SharedArray(scalar, "stretches", _THREADS)])


@kernel("CUMSUM", types=NUMBERS, limits="constant axis")
def cumsum(ctx: Lowering, node: Node) -> None:
    if not node.input(1).is_constant:
        raise Unsupported("its axes are not constant")
    source, axis = node.input(0), single_axis(node)
    length = source.shape[axis]
    rows = source.size // length
    places = Layout.dense(source.size).transposed(source.shape, [*range(axis), *range(axis + 1, source.rank), axis])
    if places and node.attrs.get("reverse"):
        places = places.sliced((rows, length), (0, length - 1), (rows, length), (1, -1))
    assert places is not None
    fold, finish = fold_of("SUM", source.dtype), f"value_0 = {wrapped('total', node.output.dtype)};"
    scan = _Scan(places, rows, length, bool(node.attrs.get("exclusive")), fold, finish)
    _emit_scan(ctx, scan, source, node.output)
