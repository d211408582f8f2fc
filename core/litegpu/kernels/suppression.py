"""Greedy suppression of boxes, with a work group for each column of scores, and NON_MAX_SUPPRESSION on top of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..backend.shader import SharedArray
from ..codegen.functions import define_function
from ..codegen.kernel import Arguments
from ..graph import Node, Tensor, constant
from .toolkit import expression, float_math  # noqa: F401  They define functions that those below call.
from .toolkit.context import Lowering
from .toolkit.picking import complain, scalar
from .toolkit.registry import NUMBERS, Unsupported, kernel
from .toolkit.teams import largest_group
from .toolkit.template import ceil_div, fill, power_of_two_above

# The best score is found in two steps, of which the second looks at this many.
_FINALISTS = 16
# Each thread keeps the state of its boxes in private memory.
_MOST_BOXES_A_THREAD = 1024

# Boxes on a grid overlap by exactly a threshold, and a box overlaps itself by 1, so each step rounds as on a CPU.
define_function("""
    float box_overlap(vec4 a, vec4 b, int zero) {
      float area_a = hide((a.z - a.x) * (a.w - a.y), zero);
      float area_b = hide((b.z - b.x) * (b.w - b.y), zero);
      float both = hide(max(min(a.z, b.z) - max(a.x, b.x), 0.0f) * max(min(a.w, b.w) - max(a.y, b.y), 0.0f), zero);
      bool meet = area_a > 0.0f && area_b > 0.0f && both > 0.0f;
      return meet ? nearest_quotient(both, hide(area_a + area_b, zero) - both) : 0.0f;
    }""")
define_function("""
    vec4 box_in_order(vec4 a) { return vec4(min(a.x, a.z), min(a.y, a.w), max(a.x, a.z), max(a.y, a.w)); }""")
define_function("""
    bool box_beats(float score, int box, float best, int winner) {
      return box >= 0 && (winner < 0 || score > best || (score == best && box < winner));
    }""")

_CORNERS = "vec4(args.src.Read({0}, 0), args.src.Read({0}, 1), args.src.Read({0}, 2), args.src.Read({0}, 3))"

# A box's owner is the slot of the box that suppressed it, -1 while it is in the running, and -2 if it never was.
_GREEDY = """
    int owner[{each}];
    float score[{each}];
    int passing = 0;
    {unroll} for (int i = 0; i < {each}; i++) {
      int box = i * {threads} + LOCAL_ID;
      score[i] = args.scores.Read(min(box, {last}), GROUP_ID);
      owner[i] = box <= {last} && !is_nan(score[i]) && {passes} ? -1 : -2;
      passing += owner[i] + 2;
    }
    int most = {most};
    {start}
    int count = 0;
    for (int slot = 0; slot < most && count == slot; slot++) {
      float best = 0.0f;
      int winner = -1;
      {unroll} for (int i = 0; i < {each}; i++) {
        int box = min(i * {threads} + LOCAL_ID, {last});
        if (owner[i] == -1 && (winner < 0 || {rank} > best)) {
          best = {rank};
          winner = box;
        }
      }
      heat_scores[LOCAL_ID] = best;
      heat_boxes[LOCAL_ID] = winner;
      BARRIER;
      if (LOCAL_ID < {finalists}) {
        for (int i = LOCAL_ID; i < {threads}; i += {finalists}) {
          if (box_beats(heat_scores[i], heat_boxes[i], best, winner)) {
            best = heat_scores[i];
            winner = heat_boxes[i];
          }
        }
        final_scores[LOCAL_ID] = best;
        final_boxes[LOCAL_ID] = winner;
      }
      BARRIER;
      for (int i = 0; i < {finalists}; i++) {
        if (box_beats(final_scores[i], final_boxes[i], best, winner)) {
          best = final_scores[i];
          winner = final_boxes[i];
        }
      }
      if (winner >= 0) {
        count++;
        vec4 corners = {winner_corners};
        {unroll} for (int i = 0; i < {each}; i++) {
          int box = min(i * {threads} + LOCAL_ID, {last});
          vec4 own_corners = {box_corners};
          if (owner[i] == -1) {
            if (box == winner) {
              args.picks.Write(box, GROUP_ID, slot);
              args.best.Write(score[i], GROUP_ID, slot);
            }
            float overlap = box_overlap(corners, own_corners, UNKNOWN_ZERO);
            {decay}
            if ({struck}) owner[i] = slot;
          }
        }
      }
    }
    if (LOCAL_ID == 0) args.counts.Write(count, GROUP_ID);
    for (int slot = count + LOCAL_ID; slot < {most}; slot += {threads}) {
      args.picks.Write(0, GROUP_ID, slot);
      args.best.Write(0.0f, GROUP_ID, slot);
    }
    {end}
"""

_WRITE_OWNERS = """
    {unroll} for (int i = 0; i < {each}; i++) {
      if (i * {threads} + LOCAL_ID <= {last}) args.owners.Write(owner[i], i * {threads} + LOCAL_ID);
    }
"""

# As in LiteRT, only its overlap with itself removes a chosen box. So one without area is chosen again and again,
# until as many are chosen as passed the threshold.
_NO_MORE_THAN_PASSED = """
    heat_boxes[LOCAL_ID] = passing;
    BARRIER;
    passing = 0;
    for (int i = 0; i < {threads}; i++) passing += heat_boxes[i];
    most = min(most, passing);
    BARRIER;
"""


@dataclass
class Rule:
    """Kernel language about `box` with `score[i]`, which has `overlap` with the box `winner` that was just chosen."""

    passes: str
    struck: str
    args: Arguments = field(default_factory=dict)
    start: str = ""
    decay: str = ""
    rank: str = "score[i]"
    corners: str = "{0}"


class Picks(NamedTuple):
    """For each column of scores, the chosen boxes and their scores, best first and then zeros, and their number."""

    boxes: Tensor
    scores: Tensor
    counts: Tensor

    @staticmethod
    def scratch(ctx: Lowering, columns: int, most: int) -> Picks:
        shape = (columns, most)
        return Picks(ctx.scratch(shape, np.int32), ctx.scratch(shape), ctx.scratch((columns,), np.int32))


def emit_greedy(
    ctx: Lowering, boxes: Tensor, scores: Tensor, rule: Rule, picks: Picks, owners: Tensor | None = None
) -> None:
    """Each trip picks the best box that is left and strikes out those that it covers, so nothing is sorted."""
    count, columns = boxes.shape[0], picks.counts.size
    most, widest = picks.boxes.size // columns, min(512, ctx.info.max_work_group_size)
    # On a software driver, more threads only wait at the barriers.
    wanted = max(largest_group(ctx.info), power_of_two_above(ceil_div(count, 32)))
    threads = max(min(power_of_two_above(count), wanted, widest), _FINALISTS)
    each = ceil_div(count, threads)
    if each > _MOST_BOXES_A_THREAD:
        raise Unsupported(f"it has more than {threads * _MOST_BOXES_A_THREAD} boxes")
    trips = (min(most, count) + 1) * (2 * each + threads // _FINALISTS + _FINALISTS + 8)
    ctx.check_trips(trips + threads + most // threads)
    args: Arguments = {
        **rule.args,
        "src": ctx.read(boxes),
        "scores": ctx.read(scores, (count, columns)),
        "picks": ctx.write_indices(picks.boxes, (columns, most)),
        "best": ctx.write(picks.scores, (columns, most)),
        "counts": ctx.write_indices(picks.counts, (columns,)),
    }
    if owners:
        args["owners"] = ctx.write(owners)
    sizes: dict[str, int | str] = {"threads": threads, "each": each, "last": count - 1}
    sizes["unroll"] = "UNROLL" if each <= 16 else ""
    code = fill(
        _GREEDY,
        most=most,
        finalists=_FINALISTS,
        passes=rule.passes,
        start=fill(rule.start, **sizes),
        rank=rule.rank,
        winner_corners=fill(rule.corners, fill(_CORNERS, "winner")),
        box_corners=fill(rule.corners, fill(_CORNERS, "box")),
        decay=rule.decay,
        struck=rule.struck,
        end=fill(_WRITE_OWNERS, **sizes) if owners else "",
        **sizes,
    )
    rounds, kinds = {"heat": threads, "final": _FINALISTS}, {"scores": "float", "boxes": "int"}
    shared = [SharedArray(kinds[kind], f"{name}_{kind}", rounds[name]) for name in rounds for kind in kinds]
    ctx.emit("suppress_boxes", code, args, columns, threads, shared)


def nothing_found(ctx: Lowering, node: Node) -> None:
    for output in (tensor for tensor in node.outputs if tensor.size):
        ctx.share(output, constant(np.zeros(output.shape, output.dtype)))


@kernel("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", types=NUMBERS, takes_empty=True)
def non_max_suppression(ctx: Lowering, node: Node) -> None:
    (boxes, scores, _, *limits), (chosen, *rest, count) = node.present_inputs, node.outputs
    if not boxes.size or not chosen.size:
        return nothing_found(ctx, node)
    args: Arguments = {}
    overlap, least, *soft = (scalar(ctx, args, f"limit{i}", tensor) for i, tensor in enumerate(limits))
    passes = f"score[i] > {least}"
    rule = Rule(passes, f"overlap >= {overlap}", args, _NO_MORE_THAN_PASSED, corners="box_in_order({0})")
    if soft and (limits[2].data is None or limits[2].data.any()):
        rule.start += f"float sigma = {soft[0]};\nfloat fading = sigma > 0.0f ? -0.5f / sigma : 0.0f;"
        if limits[2].data is None or limits[2].data.min() < 0:
            rule.start += f"if (sigma < 0.0f) {complain(ctx, args, f'{node.op}: sigma cannot be negative')}"
        rule.decay = "if (overlap > 0.0f && sigma > 0.0f) score[i] *= exp(fading * overlap * overlap);"
        rule.struck += f" || !({passes})"
        # Decay raises a negative score, but LiteRT looks at a box only when its first score has its turn.
        rule.rank = "min(score[i], args.scores.Read(box, 0))"
    emit_greedy(ctx, boxes, scores, rule, Picks(chosen, rest[0] if rest else ctx.scratch(chosen.shape), count))
