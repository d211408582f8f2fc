"""Boxes, from each kind of head that detectors have."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from ..errors import InputError, ModelError
from ..graph import Tensor
from ..ops.detection import POSTPROCESS
from ..ops.frames import FrameLayout
from .anchors import coding_of
from .calibration import calibrated
from .findings import Detection, Result
from .label_lists import Labels
from .network import Network
from .parts import Arrays, Pipeline, bounds, fitting
from .settings import Settings, given
from .task_graph import Builder

CORNERS = 4
_DEFAULT_BOXES = 100
# MediaPipe's detectors by their number of keypoints.
SUBJECTS = {6: "face", 7: "palm", 4: "person"}
_YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
_YOLO_PADDING = 114
# What the metadata may call boxes, classes, scores and their count.
_OUTPUT_NAMES = (("location",), ("categor", "class"), ("score",), ("num",))


@dataclass
class Found:
    """Best first. Rows are two corners and then keypoints, as fractions of the input."""

    rows: Tensor
    classes: Tensor
    scores: Tensor
    count: Tensor
    labels: Labels
    fit: str
    # Where left, top, right and bottom lie in a row.
    order: tuple[int, ...] = (0, 1, 2, 3)
    # For a model that suppresses by itself, the host applies these.
    threshold: float = -math.inf
    most: int | None = None

    def points(self, b: Builder) -> Tensor:
        """Each box's four corners and then its keypoints, in the frame."""
        left, top, right, bottom = self.order
        columns = [left, top, right, top, right, bottom, left, bottom]
        columns += [start + axis for start in range(4, self.rows.shape[1], 2) for axis in (left, top)]
        points = b.reshape(b.columns(self.rows, columns), self.rows.shape[0], -1, 2)
        return b.op("PROJECT_POINTS", points, b.regions, units=(1, 1))


def head_of(network: Network) -> Callable[[Builder], Found] | None:
    """What adds the model and its post-processing to a graph, if it is a detector."""
    shapes = network.shapes
    if places := _finished_outputs(network):
        return partial(_finished, network, places)
    if len(shapes) == 1 and len(shapes[0]) == 3:
        cells = {sum(-(-network.height // s) * -(-network.width // s) for s in strides) for strides in _YOLO_STRIDES}
        for axis in (2, 1):
            if shapes[0][axis] in cells and shapes[0][3 - axis] > 4:
                return partial(_yolo, network, axis == 2)
    if len(shapes) == 2 and all(len(shape) == 3 for shape in shapes) and shapes[0][:2] == shapes[1][:2]:
        return partial(_anchored, network)
    return None


def detection(network: Network) -> Pipeline:
    b, head = network.builder(), head_of(network)
    if head is None:
        raise InputError(f"the outputs are those of no detector that litegpu knows: {network.outputs_text}")
    found = head(b)
    points = found.points(b)
    (slots, count, _), name, threshold, most = points.shape, found.labels.name, found.threshold, found.most
    used = b.op("LESS", np.arange(slots, dtype=np.float32), b.reshape(found.count, 1), dtype=bool)
    columns = [b.op("SELECT_V2", used, found.classes, -1.0), found.scores]
    columns += bounds(b, b.columns(points, range(CORNERS), axis=1))
    columns += [b.columns(points, range(CORNERS, count), axis=1)] if count > CORNERS else []
    table = b.op("CONCATENATION", *(b.reshape(tensor, slots, -1) for tensor in columns), axis=1)

    def read(outputs: Arrays, _: FrameLayout) -> Result:
        rows, keypoints = outputs[0][:, :6].tolist(), outputs[0][:, 6:].reshape(slots, count - CORNERS, 2)
        detections = [
            Detection((left, top, right, bottom), name(int(index)), score, int(index), keypoints[slot])
            for slot, (index, score, left, top, right, bottom) in enumerate(rows)
            if 0 <= index < math.inf and score >= threshold and left <= right and top <= bottom
        ]
        # Calibration may have changed the order.
        detections.sort(key=attrgetter("score"), reverse=True)
        return Result(detections=detections[:most])

    return Pipeline(network, b.graph(table), read, found.labels.names, found.fit)


def _named_outputs(network: Network, wanted: tuple[tuple[str, ...], ...]) -> list[int] | None:
    names = [network.metadata.output(position).name.lower() for position in range(len(network.shapes))]
    places = [next((at for at, name in enumerate(names) if name.startswith(starts)), -1) for starts in wanted]
    return places if sorted(places) == list(range(len(names))) else None


def _finished_outputs(network: Network) -> list[int] | None:
    """Where boxes, classes, scores and their count are, if the model suppresses by itself."""
    outputs = network.graph.outputs
    for node in network.graph.nodes:
        if node.op == POSTPROCESS and all(tensor in outputs for tensor in node.outputs):
            return [outputs.index(tensor) for tensor in node.outputs]
    if len(outputs) != 4:
        return None
    places = _named_outputs(network, _OUTPUT_NAMES) or [0, 1, 2, 3]
    boxes, classes, scores, count = (outputs[place] for place in places)
    return (
        places
        if boxes.shape[-1:] == (4,) and boxes.size == 4 * classes.size == 4 * scores.size and count.size == 1
        else None
    )


def _finished(network: Network, places: list[int], b: Builder) -> Found:
    settings, metadata, (fit, border) = network.settings, network.metadata, fitting(network, "stretch")
    network.round_as_mediapipe()
    outputs = network.look(b, b.regions, border)
    boxes, classes, scores, count = (outputs[place] for place in places)
    classes = b.reshape(classes, -1)
    scores = calibrated(b, b.reshape(scores, -1), metadata, places[2], classes)
    order = metadata.output(places[0]).box_order or (1, 0, 3, 2)
    if sorted(order) != [0, 1, 2, 3]:
        raise ModelError(f"the metadata's order of a box's edges is damaged: {list(order)}")
    threshold = given(settings.threshold, given(metadata.output(places[2]).threshold, 0.3))
    rows = b.reshape(boxes, -1, 4)
    return Found(rows, classes, scores, count, network.labels(), fit, order, threshold, settings.max_results)


def _suppressed(
    b: Builder, settings: Settings, boxes: Tensor, scores: Tensor, threshold: float, overlap: float, **attrs: bool
) -> list[Tensor]:
    """`scores` has a column for each class, of which a box keeps its best."""
    inputs = [boxes, b.reshape(scores, -1)]
    if scores.shape[1] > 1:
        best = b.op("ARG_MAX", scores, [1], dtype=np.int32, output_type=np.dtype(np.int32))
        inputs[1:] = [b.op("REDUCE_MAX", scores, [1]), best]
    limits = {"threshold": given(settings.threshold, threshold), "overlap": given(settings.overlap, overlap)}
    most = given(settings.max_results, _DEFAULT_BOXES)
    return b.ops("SUPPRESS_BOXES", inputs, [np.float32] * 4, most=most, **limits, **attrs)


def _yolo(network: Network, boxes_last: bool, b: Builder) -> Found:
    """A row is a centre, a size and each class's score."""
    fit, border = fitting(network, "letterbox", _YOLO_PADDING)
    (head,) = network.look(b, b.regions, border)
    head = b.reshape(head, *head.shape[1:])
    head = b.op("TRANSPOSE", head, (1, 0)) if boxes_last else head
    count, columns = head.shape
    # Exporters give pixels or fractions. The boxes cover the whole input, so the rightmost centre tells which.
    in_pixels = b.op("GREATER", b.op("REDUCE_MAX", b.columns(head, [0]), [0, 1]), 4.0, dtype=bool)
    unit = b.op("SELECT_V2", in_pixels, [0, 0, 1 / network.width, 1 / network.height], [0.0, 0.0, 1.0, 1.0])
    anchors = b.op("BROADCAST_TO", unit, (count, 4))
    boxes = b.op("DECODE_BOXES", b.columns(head, range(4)), anchors, scales=(1, 1, 1, 1), exponential=False)
    scores = b.activate(b.columns(head, range(4, columns)), network.settings.activation)
    rows, classes, scores, found = _suppressed(
        b, network.settings, boxes, scores, 0.25, 0.7, weighted=False, by_class=True
    )
    return Found(rows, classes, scores, found, network.labels(columns - 4), fit)


def _anchored(network: Network, b: Builder) -> Found:
    """One output has each anchor's box, and the other its scores."""
    settings, metadata, widths = network.settings, network.metadata, [shape[2] for shape in network.shapes]
    boxes_at, scores_at = _named_outputs(network, _OUTPUT_NAMES[::2]) or (
        (1, 0) if widths[0] < 4 or (widths[1] == 4 and widths[0] != 4) else (0, 1)
    )
    (_, count, columns), classes = network.shapes[boxes_at], widths[scores_at]
    coding = coding_of(network, count, columns, classes)
    # Models with keypoints are MediaPipe's kind: they keep the frame's proportions, and merge boxes.
    weighted = coding.keypoints > 0
    subject = SUBJECTS.get(coding.keypoints)
    fit, border = fitting(network, "letterbox" if weighted else "stretch")
    network.round_as_mediapipe()
    outputs = network.look(b, b.regions, border)

    starts = [coding.keypoint_start + point * coding.keypoint_step for point in range(coding.keypoints)]
    rows = b.columns(b.reshape(outputs[boxes_at], count, -1), [*range(4), *(s + i for s in starts for i in (0, 1))])
    order = (1, 0, 3, 2) if coding.y_first else (0, 1, 2, 3)
    anchors, scales = coding.anchors[:, order], tuple(coding.scales[i] for i in order)
    boxes = b.op("DECODE_BOXES", rows, anchors, scales=scales, exponential=coding.exponential)
    activation = settings.activation or ("sigmoid" if coding.logits else None)
    scores = calibrated(b, b.activate(b.reshape(outputs[scores_at], count, -1), activation), metadata, scores_at)
    threshold = given(metadata.output(scores_at).threshold, 0.5 if weighted else 0.3)
    rows, best, scores, found = _suppressed(
        b, settings, boxes, scores, threshold, 0.3, weighted=weighted, by_class=False
    )
    labels = (
        Labels("", [subject], None) if subject and classes == 1 and not network.labels() else network.labels(classes)
    )
    return Found(rows, best, scores, found, labels, fit, order)
