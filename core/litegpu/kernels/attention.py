"""Attention in one dispatch: a work group keeps the scores of a few queries in shared memory."""

from __future__ import annotations

from ..backend.info import GpuInfo
from ..backend.shader import SharedArray
from ..codegen.kernel import Arguments
from ..descriptors.base import vector_of
from ..graph import Node
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.group_product import Group, lanes_for
from .toolkit.registry import Unsupported, kernel
from .toolkit.teams import ADD, MAX, largest_group
from .toolkit.template import ceil_div, fill, power_of_two_above, suffix

_ATTENTION = """
    int batch = GROUP_ID / {blocks};
    int first_query = GROUP_ID % {blocks} * {rows};
    for (int item = LOCAL_ID; item < {rows} * {pieces}; item += {threads}) {
      int query = min(first_query + item / {pieces}, {queries} - 1);
      asked[item] = args.q.Read{suffix}(batch, query, item % {pieces} * {lanes}) * {scale};
    }
    BARRIER;
    for (int key = LOCAL_ID; key < {keys}; key += {threads}) {
      {start_scores}
      {unroll} for (int piece = 0; piece < {pieces}; piece++) {
        {type} seen = args.k.Read{suffix}(batch, key, piece * {lanes});
        {add_scores}
      }
      {store_scores}
    }
    BARRIER;
    {
      int member = LOCAL_ID % {members};
      int row = LOCAL_ID / {members};
      float peak = scores[row * {keys}];
      {find_peak}
      {join_peak}
      BARRIER;
      float weight = 0.0f;
      {exponentiate}
      {join_weight}
      if (member == 0) weights[row] = weight;
    }
    BARRIER;
    {blend}
"""

_EXPONENTIATE = """
    if (k_exists) {
      float share = exp(scores[row * {keys} + k] - peak);
      scores[row * {keys} + k] = share;
      weight += share;
    }
"""

_STORE = """
    if (first_query + row < {queries}) {
      int out_row = batch / {heads} * {queries} + first_query + row;
      int out_index = (out_row * {heads} + batch % {heads}) * {width} + column;
      total /= weights[row];
      $inplace_update:total$
      args.dst.Write{suffix}(total, out_index);
    }
"""

# With fewer work groups than this, a big card has multiprocessors to spare.
_ENOUGH_GROUPS = 100


def _shape_group(info: GpuInfo, batches: int, queries: int, keys: int, depth: int) -> tuple[int, int]:
    """Threads, and the queries that they take together. More queries share each read of a key or a value."""
    threads = min(max(power_of_two_above(keys), 64), 256, largest_group(info))
    # The teams need a float and a vector for each thread.
    room = (info.shared_memory_bytes - 20 * threads) // (4 * (keys + depth + 1))
    if room < 1:
        raise Unsupported("a row of scores does not fit shared memory")
    enough = 1 if info.kind == "software" else _ENOUGH_GROUPS
    options = [n for n in (8, 4, 2) if n <= min(room, queries) and batches * ceil_div(queries, n) >= enough]
    return threads, max(options, default=1)


@kernel("ATTENTION")
def attention(ctx: Lowering, node: Node) -> None:
    (batches, queries, depth), (_, keys, width) = node.input(0).shape, node.input(2).shape
    threads, rows = _shape_group(ctx.info, batches, queries, keys, depth)
    lanes, blocks = lanes_for(depth), ceil_div(queries, rows)
    pieces, value_type = depth // lanes, vector_of("float", lanes)
    shared = [
        SharedArray(value_type, "asked", rows * pieces),
        SharedArray("float", "scores", rows * keys),
        SharedArray("float", "weights", rows),
    ]
    group = Group(ctx.info, threads, shared)
    teams = group.teams(threads // rows)
    args: Arguments = {name: ctx.read(node.input(position)) for position, name in enumerate("qkv")}
    args["dst"] = ctx.write(node.output)
    start = "0.0f"
    if mask := node.optional(3):
        args["mask"] = ctx.read(broadcast(ctx, mask, node.attrs["scores_shape"]), (batches, queries, keys))
        start = f"args.mask.Read(batch, min(first_query + {{row}}, {queries - 1}), key)"
    term = "dot(seen, asked[{row} * {pieces} + piece])" if lanes == 4 else "seen * asked[{row} * {pieces} + piece]"

    def for_rows(line: str) -> str:
        return "\n".join(fill(line, row=row, pieces=pieces, keys=keys) for row in range(rows))

    store = fill(_STORE, queries=queries, heads=node.attrs["heads"], width=width, suffix=suffix(lanes_for(width)))
    shares = [f"scores[{row * keys} + k]" for row in range(rows)]
    code = fill(
        _ATTENTION,
        blocks=blocks,
        rows=rows,
        pieces=pieces,
        threads=threads,
        queries=queries,
        keys=keys,
        lanes=lanes,
        suffix=suffix(lanes),
        type=value_type,
        scale=float(node.attrs["scale"]),
        unroll="UNROLL" if pieces <= 16 else "",
        start_scores=for_rows("float score_{row} = 0.0f;"),
        add_scores=for_rows(f"score_{{row}} += {term};"),
        store_scores=for_rows(f"scores[{{row}} * {{keys}} + key] = score_{{row}} + {start};"),
        members=teams.size,
        find_peak=teams.share(keys, f"peak = max(peak, scores[row * {keys} + k]);"),
        join_peak=teams.join("peak", "float", MAX),
        exponentiate=teams.share(keys, fill(_EXPONENTIATE, keys=keys)),
        join_weight=teams.join("weight", "float", ADD),
        blend=group.product(shares, "args.v.Read{suffix}(batch, k, column)", keys, width, store),
    )
    made = ctx.emit("attention", code, args, batches * blocks, threads, group.shared, lanes_for(width))
    made.multiplies = batches * queries * keys * (depth + width)
