"""Non-maximum suppression, and the post-processing of SSD detectors."""

from __future__ import annotations

import functools
import heapq
from dataclasses import MISSING, dataclass, fields

import numpy as np
from flatbuffers import flexbuffers

from ..errors import InputError
from ..graph import CUSTOM, Node, Shape
from .operands import FLOAT, INTEGER, common_type, returns, static_shape
from .registry import InvalidNode, op, require

# Far above any real model; keeps damaged options from exhausting memory.
_MAX_DETECTIONS = 1 << 20

POSTPROCESS = CUSTOM + "TFLite_Detection_PostProcess"


@dataclass(frozen=True)
class DetectionOptions:
    """The options of TFLite_Detection_PostProcess, under their names in the file."""

    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False

    @property
    def slots(self) -> int:
        return self.max_detections * self.max_classes_per_detection


@functools.lru_cache(maxsize=16)
def detection_options(data: bytes) -> DetectionOptions:
    convert = {"int": int, "float": float, "bool": bool}
    try:
        table = flexbuffers.GetRoot(data).AsMap
        values = {}
        for field in fields(DetectionOptions):
            try:
                entry = table[field.name]
            except KeyError:
                require(field.default is not MISSING, f"option {field.name} is missing")
            else:
                values[field.name] = convert[str(field.type)](entry.AsFloat)
    except InvalidNode:
        raise
    except Exception as error:  # The parser raises all sorts on damaged bytes.
        raise InvalidNode("its options are damaged") from error
    return DetectionOptions(**values)


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, of a box or of each row of `boxes`, with each of `others`.

    A box is (ymin, xmin, ymax, xmax); one without area overlaps nothing.
    """
    (top, left, bottom, right), (tops, lefts, bottoms, rights) = boxes.T[..., None], others.T
    area, areas = (bottom - top) * (right - left), (bottoms - tops) * (rights - lefts)
    height = np.maximum(np.minimum(bottom, bottoms) - np.maximum(top, tops), 0)
    shared = height * np.maximum(np.minimum(right, rights) - np.maximum(left, lefts), 0)
    return np.where((areas > 0) & (area > 0), shared / (area + areas - shared), 0)


def _suppress(boxes: np.ndarray, scores: np.ndarray, limit: int, options: DetectionOptions) -> list[int]:
    """The best boxes that overlap no better one, best first."""
    passing = np.flatnonzero(scores >= np.float32(options.nms_score_threshold))
    left, chosen = passing[np.argsort(-scores[passing], kind="stable")], list[int]()
    while left.size and len(chosen) < limit:
        chosen.append(left[0])
        left = left[1:][~(overlaps(boxes[left[0]], boxes[left[1:]]) > np.float32(options.nms_iou_threshold))]
    return chosen


def _decode(encodings: np.ndarray, anchors: np.ndarray, options: DetectionOptions) -> np.ndarray:
    scaled = encodings[0, :, :4] / np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale])
    centres = (scaled[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(scaled[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves], 1)


def _infer_postprocess(node: Node) -> list[Shape]:
    for tensor in node.inputs:
        common_type(FLOAT, tensor)
    returns(node, *[FLOAT] * 4)
    options = detection_options(bytes(node.attrs.get("custom_options") or b""))
    encodings, scores, anchors = (tensor.shape for tensor in node.present_inputs)
    require(len(anchors) == 2 and anchors[1] == 4, "the anchors must have shape (boxes, 4)")
    for shape in encodings, scores:
        require(shape[:-1] == (1, anchors[0]), f"shape {shape} is not one image of {anchors[0]} boxes")
    require(encodings[2] >= 4, "a box needs 4 numbers")
    classes = options.num_classes
    require(classes > 0 and scores[2] - classes in (0, 1), f"{scores[2]} scores do not fit {classes} classes")
    counts_fit = options.max_classes_per_detection > 0 and 0 <= options.slots <= _MAX_DETECTIONS
    require(counts_fit and options.detections_per_class > 0, "the numbers of detections are out of range")
    require(0 < options.nms_iou_threshold <= 1, "the overlap threshold must be above 0 and at most 1")
    return [(1, options.slots, 4), (1, options.slots), (1, options.slots), (1,)]


@op(POSTPROCESS, infer=_infer_postprocess, inputs=3)
def _postprocess(node: Node, encodings: np.ndarray, logits: np.ndarray, anchors: np.ndarray) -> list[np.ndarray]:
    options = detection_options(bytes(node.attrs["custom_options"]))
    # A background class comes first.
    boxes, scores = _decode(encodings, anchors, options), logits[0, :, -options.num_classes :]
    most, per_box = options.max_detections, options.max_classes_per_detection
    if options.use_regular_nms:
        # One suppression for each class; the best survivors of all are kept.
        limit, columns = min(options.detections_per_class, most), enumerate(scores.T)
        pairs = [(box, label) for label, column in columns for box in _suppress(boxes, column, limit, options)]
        found = dict(enumerate(sorted(pairs, key=lambda pair: -scores[pair])[:most]))
        count = len(found)
    else:
        # One suppression, by each box's best score; a survivor then reports its best classes.
        chosen = _suppress(boxes, scores.max(1), most, options)
        best = np.argsort(-scores[chosen], kind="stable")[:, :per_box]
        found = {at * per_box + rank: (chosen[at], int(label)) for (at, rank), label in np.ndenumerate(best)}
        count = len(chosen)
    corners, labels, confidences = (np.zeros(tensor.shape, np.float32) for tensor in node.outputs[:3])
    for slot, (box, label) in found.items():
        corners[0, slot], labels[0, slot], confidences[0, slot] = boxes[box], label, scores[box, label]
    return [corners, labels, confidences, np.array([count])]


def _infer_suppression(node: Node) -> list[Shape]:
    boxes, scores, _, *thresholds = node.present_inputs
    common_type(FLOAT, boxes, scores, *thresholds)
    require(scores.rank == 1 and boxes.shape == (scores.size, 4), "it needs (n, 4) boxes and n scores")
    require(all(tensor.size == 1 for tensor in thresholds), "each threshold must be a single number")
    types = (INTEGER, FLOAT, INTEGER) if node.op.endswith("V5") else (INTEGER, INTEGER)
    returns(node, *types)
    return [static_shape(node, 2, 1)] * (len(types) - 1) + [()]


@op("NON_MAX_SUPPRESSION_V4", infer=_infer_suppression, inputs=5)
@op("NON_MAX_SUPPRESSION_V5", infer=_infer_suppression, inputs=6)
def _suppression(node: Node, boxes: np.ndarray, scores: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    limit, max_overlap, min_score, sigma = (value.reshape(()) for value in (*rest, np.zeros(()))[:4])
    if sigma < 0:
        raise InputError(f"{node.op}: sigma cannot be negative, but is {sigma}")
    # Either pair of opposite corners may describe a box.
    boxes = np.concatenate([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])], 1)
    chosen, kept_scores, count = np.zeros(limit, np.int32), np.zeros(limit, np.float32), 0
    # Each entry: negated score, box, and how many chosen boxes have already lowered the score.
    queue = sorted((-scores[box], box, 0) for box in np.flatnonzero(scores > min_score))
    most = min(int(limit), len(queue))
    while queue and count < most:
        negated, box, seen = heapq.heappop(queue)
        shared = overlaps(boxes[box], boxes[chosen[seen:count]])
        if (shared >= max_overlap).any():
            continue
        score = -negated * (np.exp(-0.5 / sigma * np.square(shared).sum()) if sigma > 0 else 1)
        # As in LiteRT, a chosen box is queued again too; only its overlap with itself removes it.
        if score > min_score:
            heapq.heappush(queue, (-score, box, count))
        if score == -negated:
            chosen[count], kept_scores[count] = box, score
            count += 1
    return [chosen, *[kept_scores] * node.op.endswith("V5"), np.array(count)]
