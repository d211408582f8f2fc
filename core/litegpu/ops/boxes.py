"""From a detector's head to its best boxes. No file holds these operators: `litegpu.vision` adds them.

Values come in pairs, one for each axis of the picture, in whichever order the model has them.
"""

from __future__ import annotations

import numpy as np

from ..graph import Node, Shape
from .detection import overlaps
from .registry import op


@op("DECODE_BOXES", infer=lambda node: [node.input(0).shape], inputs=2)
def _decode(node: Node, encodings: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Rows of centre, size and keypoints, relative to an anchor's centre and size, become two corners and keypoints.

    `scales` divide the centre's pair and the size's. With `exponential`, sizes are logarithms.
    """
    pairs, scales = encodings.reshape(len(encodings), -1, 2), np.array(node.attrs["scales"], np.float32)
    points = pairs / scales[:2] * anchors[:, None, 2:] + anchors[:, None, :2]
    sizes = pairs[:, 1] / scales[2:]
    halves = 0.5 * (np.exp(sizes) if node.attrs["exponential"] else sizes) * anchors[:, 2:]
    points[:, 0], points[:, 1] = points[:, 0] - halves, points[:, 0] + halves
    return points.reshape(encodings.shape)


def _infer_suppress(node: Node) -> list[Shape]:
    most = node.attrs["most"]
    return [(most, node.input(0).shape[1]), (most,), (most,), (1,)]


@op("SUPPRESS_BOXES", infer=_infer_suppress, inputs=(2, 3))
def _suppress(node: Node, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray | None = None) -> list[np.ndarray]:
    """The rows, classes, scores and count of the `most` best boxes that overlap no better one by more than `overlap`.

    Scores below `threshold` are left out, earlier boxes win ties, and unused places are zero. With `by_class`, only
    boxes of one class compete. With `weighted`, a row is the mean, by score, of itself and those that it suppressed.
    """
    attrs = node.attrs
    classes = np.zeros(len(scores)) if classes is None else classes
    rows, labels, best, count = (np.zeros(shape, np.float32) for shape in _infer_suppress(node))
    alive = np.flatnonzero(scores >= np.float32(attrs["threshold"]))
    for slot in range(attrs["most"]):
        if not alive.size:
            break
        winner = alive[scores[alive].argmax()]
        covered = overlaps(boxes[winner, :4], boxes[alive, :4]) > np.float32(attrs["overlap"])
        if attrs["by_class"]:
            covered &= classes[alive] == classes[winner]
        covered |= alive == winner
        rows[slot], labels[slot], best[slot], count[0] = boxes[winner], classes[winner], scores[winner], slot + 1
        if attrs["weighted"]:
            weights = np.maximum(scores[alive[covered]], np.float32(1e-20))
            rows[slot] = weights @ boxes[alive[covered]] / weights.sum()
        alive = alive[~covered]
    return [rows, labels, best, count]
