"""The gated delta rule. No column of the state needs another, so a team keeps its own in registers for all steps."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..descriptors.base import vector_of
from ..graph import Node
from ..graph.sizes import at_most, in_fours
from ..ops.delta_rule import DELTA_RULE
from .toolkit.context import Lowering
from .toolkit.registry import Unsupported, kernel
from .toolkit.teams import ADD, Teams, largest_group
from .toolkit.template import ceil_div, fill, power_of_two_above, suffix

_ROWS_EACH, _MOST_ROWS_EACH = 4, 16
_THREADS = 64
# Of the loops in which a team joins its sums, in one step.
_JOINING_TRIPS = 48

_RULE = """
    {place}
    int head = team / {across};
    int column = (team - head * {across}) * {lanes};
    int key_head = head / {sharing};
    {type} state[{turns}];
    float key[{turns}];
    {load}
    for (int now = 0; now < {steps}; now++) {
      float kept = exp(args.decays.Read(head, now));
      {type} recalled = {type}(0.0f);
      {recall}
      {join_recalled}
      {type} change = (args.values.Read{suffix}(head, now, column) - recalled) * args.rates.Read(head, now);
      {type} answer = {type}(0.0f);
      {update}
      {join_answer}
      if (team_exists && member == 0) args.answers.Write{suffix}(answer, head, now, column);
    }
    {store}
"""

_RECALL = """
    key[turn] = args.keys.Read(key_head, now, k);
    state[turn] *= kept;
    if (k_exists) recalled += state[turn] * key[turn];
"""

_UPDATE = """
    state[turn] += change * key[turn];
    if (k_exists) answer += state[turn] * args.queries.Read(key_head, now, k);
"""

_LOAD = "state[turn] = args.before.Read{suffix}(head, k, column);"
_STORE = "if (team_exists && k_exists) args.after.Write{suffix}(state[turn], head, k, column);"


@kernel(DELTA_RULE, limits="keys have at most 1,024 channels")
def delta_rule(ctx: Lowering, node: Node) -> None:
    queries, keys, values, rates, decays, before = node.present_inputs
    (batch, key_heads, steps, depth), (_, heads, _, width) = keys.shape, values.shape
    lanes = 4 if in_fours(width, before.size) else 1
    threads = min(_THREADS, largest_group(ctx.info))
    size = min(power_of_two_above(ceil_div(at_most(depth), _ROWS_EACH)), threads)
    teams = Teams(batch * heads * (width // lanes), size, threads // size, False, ctx.info.subgroup_size)
    turns = at_most(teams.turns(depth))
    if turns > _MOST_ROWS_EACH:
        raise Unsupported(f"keys of {depth} channels would not fit the registers")
    ctx.check_trips(steps * _JOINING_TRIPS)

    by_key, by_value = (batch * key_heads, steps, depth), (batch * heads, steps, width)
    by_state = (batch * heads, depth, width)
    args: Arguments = {
        "queries": ctx.read(queries, by_key),
        "keys": ctx.read(keys, by_key),
        "values": ctx.read(values, by_value),
        "rates": ctx.read(rates, by_value[:2]),
        "decays": ctx.read(decays, by_value[:2]),
        "before": ctx.read(before, by_state),
        "answers": ctx.write(node.outputs[0], by_value),
        "after": ctx.write(node.outputs[1], by_state),
    }
    kind, wide = vector_of("float", lanes), suffix(lanes)
    bodies = {"load": _LOAD, "recall": _RECALL, "update": _UPDATE, "store": _STORE}
    parts = {name: teams.share(depth, fill(body, suffix=wide), own_arrays=True) for name, body in bodies.items()}
    parts |= {f"join_{name}": teams.join(name, kind, ADD) for name in ("recalled", "answer")}
    sizes = {"across": width // lanes, "lanes": lanes, "sharing": heads // key_heads, "turns": turns, "steps": steps}
    code = fill(_RULE, place=teams.place(), type=kind, suffix=wide, **sizes, **parts)
    ctx.emit("delta_rule", code, args, teams.groups, teams.threads, teams.shared, lanes)
