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
_BLOCK = 48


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


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, of a box or of each row of `boxes`, with each of `others`.

    A box is (ymin, xmin, ymax, xmax); one without area overlaps nothing.
    """
    (top, left, bottom, right), (tops, lefts, bottoms, rights) = boxes.T[..., None], others.T
    area, areas = (bottom - top) * (right - left), (bottoms - tops) * (rights - lefts)
    height = np.maximum(np.minimum(bottom, bottoms) - np.maximum(top, tops), 0)
    shared = height * np.maximum(np.minimum(right, rights) - np.maximum(left, lefts), 0)
    return np.where((areas > 0) & (area > 0), shared / (area + areas - shared), 0)


def _suppress(boxes: np.ndarray, scores: np.ndarray, limit: int, options: DetectionOptions) -> list[int]:
    """The best boxes that overlap no better one, best first. The first block of candidates mostly suffices."""
    candidates = np.flatnonzero(scores >= np.float32(options.nms_score_threshold))
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    chosen: list[int] = []
    for start in range(0, candidates.size, _BLOCK):
        block, earlier = candidates[start : start + _BLOCK].tolist(), len(chosen)
        covers = _overlaps(boxes[chosen + block], boxes[block]) > np.float32(options.nms_iou_threshold)
        covered = np.logical_or.reduce(covers[:earlier])
        for position, anchor in enumerate(block):
            if len(chosen) >= limit:
                return chosen
            if not covered[position]:
                chosen.append(anchor)
                covered |= covers[earlier + position]
    return chosen


def _decode(encodings: np.ndarray, anchors: np.ndarray, options: DetectionOptions) -> np.ndarray:
    # One coordinate a row: NumPy is slow on rows of two.
    scales = np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale], np.float64)
    scaled, anchors = encodings[:, :4].T.copy() / scales[:, None], anchors.T.copy()
    centres = (scaled[:2] * anchors[2:] + anchors[:2]).astype(np.float32)
    halves = (0.5 * np.exp(scaled[2:]) * anchors[2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves]).T


# Output slot, anchor and class.
_Detection = tuple[int, int, int]


def _fast(boxes: np.ndarray, scores: np.ndarray, options: DetectionOptions) -> tuple[list[_Detection], int]:
    """One suppression, by each anchor's best score; a survivor then reports its best classes."""
    anchors = _suppress(boxes, scores.max(1), options.max_detections, options)
    per_anchor = options.max_classes_per_detection
    found = [
        (position * per_anchor + rank, anchor, label)
        for position, anchor in enumerate(anchors)
        for rank, label in enumerate(np.argsort(-scores[anchor], kind="stable")[:per_anchor])
    ]
    return found, len(anchors)


def _regular(boxes: np.ndarray, scores: np.ndarray, options: DetectionOptions) -> tuple[list[_Detection], int]:
    """One suppression for each class; the best survivors of all are kept."""
    limit = min(options.detections_per_class, options.max_detections)
    best: list[tuple[int, int]] = []
    for label, column in enumerate(scores.T):
        if best and len(best) == options.max_detections and column.max() <= scores[best[-1]]:
            continue
        best += [(anchor, label) for anchor in _suppress(boxes, column, limit, options)]
        best = sorted(best, key=lambda pair: -scores[pair])[: options.max_detections]
    return [(slot, anchor, label) for slot, (anchor, label) in enumerate(best)], len(best)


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


@op(CUSTOM + "TFLite_Detection_PostProcess", infer=_infer_postprocess, inputs=3)
def _postprocess(node: Node, encodings: np.ndarray, logits: np.ndarray, anchors: np.ndarray) -> list[np.ndarray]:
    options = detection_options(bytes(node.attrs["custom_options"]))
    boxes = _decode(encodings[0], anchors, options)
    # A background class comes first.
    scores = logits[0, :, -options.num_classes :]
    found, count = (_regular if options.use_regular_nms else _fast)(boxes, scores, options)
    table = np.zeros((1, options.slots, 6), np.float32)
    for slot, anchor, label in found:
        table[0, slot] = (*boxes[anchor], label, scores[anchor, label])
    return [table[..., :4].copy(), table[..., 4].copy(), table[..., 5].copy(), np.array([count])]


def _infer_suppression(node: Node) -> list[Shape]:
    boxes, scores, _, *thresholds = node.present_inputs
    common_type(FLOAT, boxes, scores, *thresholds)
    require(scores.rank == 1 and boxes.shape == (scores.size, 4), "it needs (n, 4) boxes and n scores")
    require(all(tensor.size == 1 for tensor in thresholds), "each threshold must be a single number")
    types = (INTEGER, FLOAT, INTEGER) if node.op.endswith("V5") else (INTEGER, INTEGER)
    returns(node, *types)
    return [static_shape(node, 2, 1)] * (len(types) - 1) + [()]


@op("NON_MAX_SUPPRESSION_V5", infer=_infer_suppression, inputs=6)
def _soft_suppression(node: Node, boxes: np.ndarray, scores: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    limit, max_overlap, min_score, sigma = (value.reshape(()) for value in rest)
    if sigma < 0:
        raise InputError(f"{node.op}: sigma cannot be negative, but is {sigma}")
    # Either pair of opposite corners may describe a box.
    boxes = np.concatenate([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])], 1)
    chosen, kept_scores, count = np.zeros(limit, np.int32), np.zeros(limit, np.float32), 0
    # Each entry: negated score, box, and how many chosen boxes have already lowered the score.
    queue = sorted((-scores[box], box, 0) for box in np.flatnonzero(scores > min_score))
    while queue and count < limit:
        negated, box, seen = heapq.heappop(queue)
        overlaps = _overlaps(boxes[box], boxes[chosen[seen:count]])
        if (overlaps >= max_overlap).any():
            continue
        score = -negated * (np.exp(-0.5 / sigma * np.square(overlaps).sum()) if sigma > 0 else 1)
        # As in LiteRT, a chosen box is queued again too; only its overlap with itself removes it.
        if score > min_score:
            heapq.heappush(queue, (-score, box, count))
        if score == -negated:
            chosen[count], kept_scores[count] = box, score
            count += 1
    return [chosen, kept_scores, np.array(count)]


@op("NON_MAX_SUPPRESSION_V4", infer=_infer_suppression, inputs=5)
def _hard_suppression(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    chosen, _, count = _soft_suppression(node, *arrays, np.zeros((), np.float32))
    return [chosen, count]
