"""From a detector's head to its best boxes: decoding, and the tables of what suppression has chosen."""

from __future__ import annotations

import numpy as np

from ..backend.shader import SharedArray
from ..codegen.kernel import Arguments
from ..codegen.selectors import literal
from ..graph import Node, Tensor, constant
from ..ops.detection import POSTPROCESS, DetectionOptions, detection_options
from .suppression import Picks, Rule, emit_greedy, nothing_found
from .toolkit.context import Lowering
from .toolkit.registry import NUMBERS, kernel
from .toolkit.template import fill
from .toolkit.viewing import part

_BLEND_THREADS = 64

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

# Each of these sets `box`, `label` and `score` for the slot, of which `found` are used.
_ONE_CLASS = """
    int box = args.picks.Read(slot);
    int label = {label};
    float score = args.best.Read(slot);
    bool used = slot < found;
"""
_SEVERAL_CLASSES = """
    int box = args.picks.Read(slot / {each});
    int label = args.classes.Read(box, min(slot % {each}, {kept} - 1));
    float score = args.best.Read(box, label);
    bool used = slot / {each} < found && slot % {each} < {kept};
"""
_BEST_OF_ALL_CLASSES = """
    found = min(found, {kept});
    int place = args.order.Read(min(slot, {kept} - 1));
    int box = args.picks.Read(place);
    int label = place / {each};
    float score = args.best.Read(place);
    bool used = slot < found;
"""

_LABEL = """
    int found = args.counts.Read(0);
    {find}
    args.labels.Write(used ? float(label) : 0.0f, slot);
    args.scores.Write(used ? score : 0.0f, slot);
    if (slot == 0) args.count.Write(float(found), 0);
"""

_ROW = """
    int slot = out_index / {columns};
    int found = args.counts.Read(0);
    {find}
    value_0 = used ? args.src.Read(box, out_index % {columns}) : 0.0f;
"""

# Scores as ints, so that an unused place is below any.
_RANKS = """
    value_0 = float_rank(args.best.Read(out_index));
    if (out_index % {each} >= args.counts.Read(out_index / {each})) value_0 = {least};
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


def _rule(threshold: float, overlap: float, rivals: str = "true") -> Rule:
    struck = f"box == winner || (overlap > {literal(float(overlap))} && {rivals})"
    return Rule(f"score[i] >= {literal(float(threshold))}", struck)


def _describe(ctx: Lowering, node: Node, find: str, args: Arguments, boxes: Tensor | None) -> None:
    """Writes the node's rows, classes, scores and count. Without `boxes`, the rows are left to the caller."""
    rows, labels, scores, count = node.outputs
    written = {"labels": ctx.write(labels), "scores": ctx.write(scores), "count": ctx.write(count)}
    ctx.emit_each("label_boxes", "slot", labels.size, fill(_LABEL, find=find), args | written)
    if boxes:
        args = args | {"src": ctx.read(boxes), "dst": ctx.write(rows)}
        ctx.emit_per_element("pick_boxes", fill(_ROW, columns=rows.shape[-1], find=find), args, reads=4)


def _reading(ctx: Lowering, **tensors: Tensor) -> Arguments:
    return {name: ctx.read(tensor) for name, tensor in tensors.items()}


@kernel("SUPPRESS_BOXES", types=NUMBERS)
def suppress_boxes(ctx: Lowering, node: Node) -> None:
    boxes, scores, classes, attrs = node.input(0), node.input(1), node.optional(2), node.attrs
    rule, picks = _rule(attrs["threshold"], attrs["overlap"]), Picks.scratch(ctx, 1, attrs["most"])
    if classes and attrs["by_class"]:
        rule = _rule(attrs["threshold"], attrs["overlap"], "args.classes.Read(box) == args.classes.Read(winner)")
        rule.args = _reading(ctx, classes=classes)
    owners = ctx.scratch(scores.shape, np.int32) if attrs["weighted"] else None
    emit_greedy(ctx, boxes, scores, rule, picks, owners)
    args = _reading(ctx, picks=picks.boxes, best=picks.scores, counts=picks.counts)
    args |= _reading(ctx, classes=classes) if classes else {}
    find = fill(_ONE_CLASS, label="args.classes.Read(box)" if classes else "0")
    _describe(ctx, node, find, args, None if owners else boxes)
    if owners:
        code = fill(_BLEND, boxes=boxes.shape[0], columns=boxes.shape[1], threads=_BLEND_THREADS)
        args = _reading(ctx, src=boxes, scores=scores, owners=owners) | {"rows": ctx.write(node.outputs[0])}
        shared = [SharedArray("float", name, _BLEND_THREADS) for name in ("totals", "weights")]
        ctx.emit("blend_boxes", code, args, node.outputs[0].size, _BLEND_THREADS, shared)


def _top(ctx: Lowering, values: Tensor, kept: int) -> Tensor:
    """The places of the largest values of each row, of which the earlier wins a tie."""
    shape = (*values.shape[:-1], kept)
    places = ctx.scratch(shape, np.int32)
    if kept == 1:
        ctx.lower(Node("ARG_MAX", [values, constant(-1, np.int32)], [places]))
    else:
        ctx.lower(Node("TOPK_V2", [values, constant(kept, np.int32)], [ctx.scratch(shape, values.dtype), places]))
    return places


def _by_best_class(ctx: Lowering, options: DetectionOptions, boxes: Tensor, scores: Tensor) -> tuple[str, Arguments]:
    """One suppression, by each anchor's best score; a survivor then reports its best classes."""
    best, picks = ctx.scratch(scores.shape[:1]), Picks.scratch(ctx, 1, options.max_detections)
    ctx.lower(Node("REDUCE_MAX", [scores, constant([1], np.int32)], [best], {"keep_dims": False}))
    kept = min(options.max_classes_per_detection, options.num_classes)
    classes = _top(ctx, scores, kept)
    emit_greedy(ctx, boxes, best, _rule(options.nms_score_threshold, options.nms_iou_threshold), picks)
    if options.max_classes_per_detection == 1:
        args = _reading(ctx, picks=picks.boxes, counts=picks.counts, classes=classes, best=picks.scores)
        return fill(_ONE_CLASS, label="args.classes.Read(box)"), args
    args = _reading(ctx, picks=picks.boxes, counts=picks.counts, classes=classes, best=scores)
    return fill(_SEVERAL_CLASSES, each=options.max_classes_per_detection, kept=kept), args


def _by_class(ctx: Lowering, options: DetectionOptions, boxes: Tensor, scores: Tensor) -> tuple[str, Arguments]:
    """One suppression for each class, side by side; the best survivors of all are kept."""
    each = min(options.detections_per_class, options.max_detections, boxes.shape[0])
    picks = Picks.scratch(ctx, options.num_classes, each)
    emit_greedy(ctx, boxes, scores, _rule(options.nms_score_threshold, options.nms_iou_threshold), picks)
    ranks, total = ctx.scratch((picks.boxes.size,), np.int32), ctx.scratch((), np.int32)
    args = _reading(ctx, best=picks.scores, counts=picks.counts) | {"dst": ctx.write(ranks)}
    ctx.emit_per_element("rank_boxes", fill(_RANKS, each=each, least=-(2**31)), args, reads=2)
    ctx.lower(Node("SUM", [picks.counts, constant([0], np.int32)], [total], {"keep_dims": False}))
    kept = min(options.max_detections, ranks.size)
    args = _reading(ctx, picks=picks.boxes, best=picks.scores, counts=total, order=_top(ctx, ranks, kept))
    return fill(_BEST_OF_ALL_CLASSES, each=each, kept=kept), args


@kernel(POSTPROCESS, limits="either mode", takes_empty=True)
def postprocess(ctx: Lowering, node: Node) -> None:
    (encodings, logits, anchors), options = node.present_inputs, detection_options(bytes(node.attrs["custom_options"]))
    if not anchors.size or not options.slots:
        return nothing_found(ctx, node)
    # A background class comes first.
    scores = part(ctx, logits, logits.shape[1:], 1, logits.shape[2] - options.num_classes, options.num_classes)
    boxes, scales = ctx.scratch(anchors.shape), (options.y_scale, options.x_scale, options.h_scale, options.w_scale)
    encodings = part(ctx, encodings, encodings.shape[1:], 1, 0, 4)
    ctx.lower(Node("DECODE_BOXES", [encodings, anchors], [boxes], {"scales": scales, "exponential": True}))
    find, args = (_by_class if options.use_regular_nms else _by_best_class)(ctx, options, boxes, scores)
    _describe(ctx, node, find, args, boxes)
