"""Non-maximum suppression, and the post-processing of SSD detectors."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from ..errors import InputError
from ..graph import CUSTOM, Node, Shape
from .operands import FLOAT, INTEGER, common_type, returns, static_shape
from .registry import InvalidNode, op, require

# Far above any real model; keeps damaged options from exhausting memory.
_MAX_DETECTIONS = 1 << 20
_BLOCK = 32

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


class _Detection(NamedTuple):
    slot: int
    box: np.ndarray
    label: int
    score: float


# Gives the boxes of some anchors.
_Decode = Callable[[np.ndarray], np.ndarray]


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


def _best_first(scores: np.ndarray, threshold: float) -> Iterator[np.ndarray]:
    """Blocks of the indices whose scores pass. The first few mostly suffice, so the rest are sorted only if asked."""
    candidates = np.flatnonzero(scores >= np.float32(threshold))
    passing = scores[candidates]
    cut = np.partition(passing, -_BLOCK)[-_BLOCK] if passing.size > _BLOCK else -np.inf
    for part in (candidates[passing >= cut], candidates[passing < cut]):
        ordered = part[np.argsort(-scores[part], kind="stable")]
        yield from (ordered[start : start + _BLOCK] for start in range(0, ordered.size, _BLOCK))


def _suppress(decode: _Decode, scores: np.ndarray, limit: int, options: DetectionOptions) -> dict[int, np.ndarray]:
    """The best boxes that overlap no better one, best first, by anchor."""
    chosen: dict[int, np.ndarray] = {}
    for block in _best_first(scores, options.nms_score_threshold) if limit else ():
        boxes, earlier = decode(block), len(chosen)
        covers = overlaps(np.vstack([*chosen.values(), boxes]), boxes) > np.float32(options.nms_iou_threshold)
        covered = np.logical_or.reduce(covers[:earlier])
        for position, anchor in enumerate(block.tolist()):
            if not covered[position]:
                chosen[anchor] = boxes[position]
                if len(chosen) == limit:
                    return chosen
                covered |= covers[earlier + position]
    return chosen


def _decode(encodings: np.ndarray, anchors: np.ndarray, options: DetectionOptions, wanted: np.ndarray) -> np.ndarray:
    scales = np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale], np.float64)
    scaled, anchors = encodings[0, wanted, :4] / scales, anchors[wanted]
    centres = (scaled[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(scaled[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves], 1)


def _fast(decode: _Decode, scores: np.ndarray, options: DetectionOptions) -> tuple[list[_Detection], int]:
    """One suppression, by each anchor's best score; a survivor then reports its best classes."""
    chosen = _suppress(decode, scores.max(1), options.max_detections, options)
    per_anchor = options.max_classes_per_detection
    found = [
        _Detection(position * per_anchor + rank, box, label, scores[anchor, label])
        for position, (anchor, box) in enumerate(chosen.items())
        for rank, label in enumerate(np.argsort(-scores[anchor], kind="stable")[:per_anchor])
    ]
    return found, len(chosen)


def _regular(decode: _Decode, scores: np.ndarray, options: DetectionOptions) -> tuple[list[_Detection], int]:
    """One suppression for each class; the best survivors of all are kept."""
    limit = min(options.detections_per_class, options.max_detections)
    best: list[_Detection] = []
    for label, column in enumerate(scores.T):
        if best and len(best) == options.max_detections and column.max() <= best[-1].score:
            continue
        chosen = _suppress(decode, column, limit, options)
        best += [_Detection(0, box, label, column[anchor]) for anchor, box in chosen.items()]
        best = sorted(best, key=lambda each: -each.score)[: options.max_detections]
    return [each._replace(slot=slot) for slot, each in enumerate(best)], len(best)


def _results(found: list[_Detection], count: int, options: DetectionOptions) -> list[np.ndarray]:
    boxes = np.zeros((1, options.slots, 4), np.float32)
    labels, scores = np.zeros((2, 1, options.slots), np.float32)
    for slot, box, label, score in found:
        boxes[0, slot], labels[0, slot], scores[0, slot] = box, label, score
    return [boxes, labels, scores, np.array([count])]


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
    decode = functools.partial(_decode, encodings, anchors, options)
    # A background class comes first.
    scores = logits[0, :, -options.num_classes :]
    return _results(*(_regular if options.use_regular_nms else _fast)(decode, scores, options), options)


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
    return [chosen, kept_scores, np.array(count)]


@op("NON_MAX_SUPPRESSION_V4", infer=_infer_suppression, inputs=5)
def _hard_suppression(node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
    chosen, _, count = _soft_suppression(node, *arrays, np.zeros((), np.float32))
    return [chosen, count]
