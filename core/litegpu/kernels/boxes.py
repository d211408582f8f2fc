"""Box decoding, and greedy suppression in one work group."""

from __future__ import annotations

import numpy as np

from ..backend.shader import SharedArray
from ..codegen.functions import define_function
from ..codegen.kernel import Arguments
from ..graph import Node, Tensor
from .toolkit.context import Lowering
from .toolkit.registry import NUMBERS, Unsupported, kernel
from .toolkit.template import ceil_div, fill, power_of_two_above

# The best score is found in two steps, of which the second looks at this many.
_FINALISTS = 16
_BLEND_THREADS = 64
# Each thread keeps the state of its boxes in private memory.
_MOST_BOXES_A_THREAD = 1024

define_function("""
    float box_overlap(vec4 a, vec4 b) {
      float area_a = (a.z - a.x) * (a.w - a.y);
      float area_b = (b.z - b.x) * (b.w - b.y);
      float both = max(min(a.z, b.z) - max(a.x, b.x), 0.0f) * max(min(a.w, b.w) - max(a.y, b.y), 0.0f);
      return area_a > 0.0f && area_b > 0.0f ? both / (area_a + area_b - both) : 0.0f;
    }""")
define_function("""
    bool box_beats(float score, int box, float best, int winner) {
      return box >= 0 && (winner < 0 || score > best || (score == best && box < winner));
    }""")

_DECODE = """
    int box = out_index / {columns};
    int column = out_index % {columns};
    int axis = column % 2;
    float unit = args.anchors.Read(box, 2 + axis);
    float offset = args.src.Read(box, column < 4 ? axis : column) / (axis == 0 ? {centre_0} : {centre_1});
    float size = args.src.Read(box, 2 + axis) / (axis == 0 ? {size_0} : {size_1});
    float reach = 0.5f * {size} * unit;
    value_0 = offset * unit + args.anchors.Read(box, axis);
    if (column < 4) value_0 += column < 2 ? -reach : reach;
"""

_CORNERS = "vec4(args.src.Read({0}, 0), args.src.Read({0}, 1), args.src.Read({0}, 2), args.src.Read({0}, 3))"

# A box's owner is the slot of the box that suppressed it, -1 while it is in the running, and -2 if it never was.
_SUPPRESS = """
    int owner[{each}];
    float score[{each}];
    {unroll} for (int i = 0; i < {each}; i++) {
      int box = i * {threads} + LOCAL_ID;
      score[i] = args.scores.Read(min(box, {last}));
      owner[i] = box <= {last} && score[i] >= {threshold} ? -1 : -2;
    }
    int count = 0;
    for (int slot = 0; slot < {most} && count == slot; slot++) {
      float best = 0.0f;
      int winner = -1;
      {unroll} for (int i = 0; i < {each}; i++) {
        if (owner[i] == -1 && (winner < 0 || score[i] > best)) {
          best = score[i];
          winner = i * {threads} + LOCAL_ID;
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
        int label = {winner_class};
        {unroll} for (int i = 0; i < {each}; i++) {
          int box = min(i * {threads} + LOCAL_ID, {last});
          bool covered = box_overlap(corners, {box_corners}) > {overlap} && {rivals};
          if (owner[i] == -1 && (covered || box == winner)) owner[i] = slot;
        }
        if (LOCAL_ID == 0) {
          args.labels.Write(float(label), slot);
          args.best.Write(best, slot);
        }
        {after_each}
      }
    }
    if (LOCAL_ID == 0) args.count.Write(float(count), 0);
    for (int slot = count + LOCAL_ID; slot < {most}; slot += {threads}) {
      args.labels.Write(0.0f, slot);
      args.best.Write(0.0f, slot);
    }
    {after_all}
"""

_COPY_ROW = """
    for (int c = LOCAL_ID; c < {columns}; c += {threads}) args.rows.Write(args.src.Read(winner, c), slot, c);
"""
_CLEAR_ROWS = """
    for (int i = count * {columns} + LOCAL_ID; i < {most} * {columns}; i += {threads}) args.rows.Write(0.0f, i);
"""
_WRITE_OWNERS = """
    {unroll} for (int i = 0; i < {each}; i++) {
      if (i * {threads} + LOCAL_ID <= {last}) args.owners.Write(owner[i], i * {threads} + LOCAL_ID);
    }
"""

# A work group for each value of each row.
_BLEND = """
    float total = 0.0f;
    float weight = 0.0f;
    for (int box = LOCAL_ID; box < {boxes}; box += {threads}) {
      bool member = args.owners.Read(box) == GROUP_ID / {columns};
      float share = max(args.scores.Read(box), 1e-20f);
      float value = args.src.Read(box, GROUP_ID % {columns});
      total += member ? share * value : 0.0f;
      weight += member ? share : 0.0f;
    }
    totals[LOCAL_ID] = total;
    weights[LOCAL_ID] = weight;
    BARRIER;
    if (LOCAL_ID == 0) {
      for (int i = 1; i < {threads}; i++) {
        total += totals[i];
        weight += weights[i];
      }
      args.rows.Write(weight > 0.0f ? total / weight : 0.0f, GROUP_ID);
    }
"""


@kernel("DECODE_BOXES")
def decode_boxes(ctx: Lowering, node: Node) -> None:
    encodings, anchors = node.present_inputs
    scales = dict(zip(("centre_0", "centre_1", "size_0", "size_1"), map(float, node.attrs["scales"]), strict=True))
    size = "exp(size)" if node.attrs["exponential"] else "size"
    args: Arguments = {"src": ctx.read(encodings), "anchors": ctx.read(anchors), "dst": ctx.write(node.output)}
    ctx.emit_per_element("decode_boxes", fill(_DECODE, columns=encodings.shape[1], size=size, **scales), args, reads=4)


@kernel("SUPPRESS_BOXES", types=NUMBERS)
def suppress_boxes(ctx: Lowering, node: Node) -> None:
    """Each trip picks the best box that is left and strikes out those that it covers, so nothing is sorted."""
    boxes, scores, classes, attrs = node.input(0), node.input(1), node.optional(2), node.attrs
    (count, columns), (rows, labels, best, found) = boxes.shape, node.outputs
    threads = max(min(power_of_two_above(count), 512, ctx.info.max_work_group_size), _FINALISTS)
    each = ceil_div(count, threads)
    if each > _MOST_BOXES_A_THREAD:
        raise Unsupported(f"it has more than {threads * _MOST_BOXES_A_THREAD} boxes")
    ctx.check_trips((attrs["most"] + 1) * (2 * each + threads // _FINALISTS + _FINALISTS + 8))
    args: Arguments = {"src": ctx.read(boxes), "scores": ctx.read(scores)}
    args |= {"labels": ctx.write(labels), "best": ctx.write(best), "count": ctx.write(found)}
    if classes is not None:
        args["classes"] = ctx.read(classes)
    owners = ctx.scratch((count,), np.int32) if attrs["weighted"] else None
    args |= {"owners": ctx.write(owners)} if owners else {"rows": ctx.write(rows)}
    sizes: dict[str, int | str] = {"threads": threads, "each": each, "last": count - 1, "columns": columns}
    sizes |= {"most": attrs["most"], "unroll": "UNROLL" if each <= 16 else ""}
    code = fill(
        _SUPPRESS,
        threshold=float(attrs["threshold"]),
        overlap=float(attrs["overlap"]),
        finalists=_FINALISTS,
        winner_corners=fill(_CORNERS, "winner"),
        box_corners=fill(_CORNERS, "box"),
        winner_class="args.classes.Read(winner)" if classes else "0",
        rivals="args.classes.Read(box) == label" if classes and attrs["by_class"] else "true",
        after_each="" if owners else fill(_COPY_ROW, **sizes),
        after_all=fill(_WRITE_OWNERS if owners else _CLEAR_ROWS, **sizes),
        **sizes,
    )
    rounds, kinds = {"heat": threads, "final": _FINALISTS}, {"scores": "float", "boxes": "int"}
    shared = [SharedArray(kinds[kind], f"{name}_{kind}", rounds[name]) for name in rounds for kind in kinds]
    ctx.emit("suppress_boxes", code, args, 1, threads, shared)
    if owners:
        _blend(ctx, boxes, scores, owners, rows)


def _blend(ctx: Lowering, boxes: Tensor, scores: Tensor, owners: Tensor, rows: Tensor) -> None:
    code = fill(_BLEND, boxes=boxes.shape[0], columns=boxes.shape[1], threads=_BLEND_THREADS)
    args: Arguments = {"src": ctx.read(boxes), "scores": ctx.read(scores), "owners": ctx.read(owners)}
    shared = [SharedArray("float", name, _BLEND_THREADS) for name in ("totals", "weights")]
    ctx.emit("blend_boxes", code, args | {"rows": ctx.write(rows)}, rows.size, _BLEND_THREADS, shared)
