"""Faces, hands and bodies: a detector's results become a landmark model's crops without leaving the device."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from ..errors import InputError, ModelError
from ..graph import Graph, Tensor
from ..ops.frames import REGION_FIELDS, FrameLayout
from .detectors import CORNERS, head_of
from .findings import Detection, Result
from .network import Network
from .parts import Arrays, Pipeline, bounds, fitting
from .settings import given
from .subjects import FACE, HAND, POSE, Around, Subject
from .task_graph import Builder

DEFAULT_SUBJECTS = 4
MAX_SUBJECTS = 32
_MOVENET = (1, 1, 17, 3)
# A subject's row: presence, handedness, its bounds, the region that it was seen in, and the one for the next frame.
_SEEN_WIDTH, _NEXT = 8, 6 + REGION_FIELDS


def subject_of(network: Network) -> Subject | None:
    sizes = [math.prod(shape) for shape in network.shapes]
    found = (each for each in (FACE, HAND, POSE) if sizes[0] in each.sizes)
    return next((each for each in found if sizes.count(1) >= (2 if each is HAND else 1)), None)


def is_landmark_model(network: Network) -> bool:
    return network.shapes == [_MOVENET] or subject_of(network) is not None


@dataclass
class Landmarker(Pipeline):
    """With a detector, `graph` also takes the tracked regions, and the overlap at which those meet new ones."""

    subject: Subject = FACE
    slots: int = 1
    threshold: float = 0.5
    # Takes a frame, its layout and a region for each slot. None if `graph` is the same, for want of a detector.
    tracking: Graph | None = None

    def present(self, outputs: Arrays) -> list[int]:
        """The slots that hold a subject."""
        rows = enumerate(outputs[0].tolist())
        slots = [
            slot for slot, row in rows if row[0] >= self.threshold and row[_SEEN_WIDTH] > 0 and math.isfinite(sum(row))
        ]
        return _distinct_hands(slots, outputs) if self.subject is HAND and len(slots) > 1 else slots

    def next_regions(self, outputs: Arrays, slots: list[int]) -> np.ndarray:
        regions = np.zeros((self.slots, REGION_FIELDS), np.float32)
        regions[: len(slots)] = outputs[0][slots, _NEXT:]
        return regions

    def result(self, outputs: Arrays, slots: list[int]) -> Result:
        result, rows = Result(), outputs[0].tolist()
        for slot in slots:
            presence, right_handed, left, top, right, bottom = rows[slot][:6]
            index, points = int(self.subject is HAND and right_handed > 0.5), outputs[1][slot]
            box = (left, top, right, bottom)
            result.detections.append(Detection(box, self.labels[index], presence, index, points[:, :2]))
            result.landmarks.append(points)
            result.visibility += [visibility[slot] for visibility in outputs[2:]]
        return result


def landmarks(network: Network, detector: Network | None) -> Pipeline:
    settings, subject = network.settings, subject_of(network)
    if network.shapes == [_MOVENET] and detector is None:
        return _one_body(network)
    if subject is None:
        raise InputError(
            f"the outputs of {network.title} are no face's, hand's or body's landmarks: {network.outputs_text}"
        )
    slots = given(settings.max_results, DEFAULT_SUBJECTS) if detector else 1
    if slots > MAX_SUBJECTS:
        raise InputError(f"max_results can be at most {MAX_SUBJECTS} for landmarks, not {slots}")
    b = Builder(slots)
    graph, tracking, fit = _landmark_graph(b, network, subject, b.regions), None, settings.fit or "letterbox"
    if detector is not None:
        b, tracking = detector.builder(), graph
        regions, fit = _detected_regions(b, detector, subject, slots)
        graph = _landmark_graph(b, network, subject, regions)

    def read(outputs: Arrays, _: FrameLayout) -> Result:
        return made.result(outputs, made.present(outputs))

    labels, threshold = ("Left", "Right") if subject is HAND else (subject.name,), given(settings.threshold, 0.5)
    made = Landmarker(detector or network, graph, read, labels, fit, False, subject, slots, threshold, tracking)
    return made


def _detected_regions(b: Builder, detector: Network, subject: Subject, slots: int) -> tuple[Tensor, str]:
    merging = given(detector.settings.overlap, subject.overlap)
    detector.settings = replace(detector.settings, max_results=slots, overlap=merging)
    head = head_of(detector)
    found = head(b) if head else None
    if found is None or found.rows.shape[1] != 4 + 2 * subject.keypoints:
        raise ModelError(
            f"{detector.title} is not made for the landmarks of a {subject.name}: it gives {detector.outputs_text}"
        )
    around = subject.from_detection
    around = replace(around, start=CORNERS + around.start, ends=tuple(CORNERS + end for end in around.ends))
    tracked, overlap = b.input("tracked", (slots, REGION_FIELDS)), b.input("overlap", (1,))
    regions = _around(b, found.points(b), around, CORNERS)
    return b.op("MERGE_REGIONS", tracked, regions, overlap, newest_wins=subject is not HAND), found.fit


def _around(b: Builder, points: Tensor, around: Around, members: int) -> Tensor:
    return b.op("REGIONS_AROUND", points, members=members, **asdict(around))


def _landmark_graph(b: Builder, network: Network, subject: Subject, regions: Tensor) -> Graph:
    slots, outputs = regions.shape[0], network.look(b, regions)
    raw = b.reshape(outputs[0], slots, -1, subject.values)
    presence, *others = (b.reshape(tensor, slots, 1) for tensor in outputs if tensor.size == slots)
    presence = b.op("LOGISTIC", presence) if subject.presence_is_logit else presence
    points, size = b.columns(raw, range(3)), (network.width, network.height)
    for heat in (tensor for tensor in outputs[1:] if tensor.rank == 4 and tensor.shape[3] == raw.shape[1]):
        points = b.op("REFINE_POINTS", points, heat, units=size)
    points = b.op("PROJECT_POINTS", points, regions, units=(*size, network.width * subject.depth_unit))

    tracked = b.columns(points, subject.tracked, axis=1) if subject.tracked else points
    following = _around(b, tracked, subject.from_landmarks, tracked.shape[1])
    shown = range(subject.shown or points.shape[1])
    points = b.columns(points, shown, axis=1)
    handedness = others[0] if subject is HAND else presence
    table = b.op("CONCATENATION", presence, handedness, *bounds(b, points), regions, following, axis=1)
    if subject.values == 3:
        return b.graph(table, points)
    return b.graph(table, points, b.op("LOGISTIC", b.reshape(b.columns(b.columns(raw, shown, axis=1), [3]), slots, -1)))


def _distinct_hands(slots: list[int], outputs: Arrays) -> list[int]:
    """Two crops may have settled on one hand. Then their boxes overlap, and half their points nearly meet."""
    kept: list[int] = []
    boxes, points = outputs[0][:, 2:6].tolist(), outputs[1][..., :2]

    def same(a: int, b: int) -> bool:
        (left, top, right, bottom), other = boxes[a], boxes[b]
        both = max(min(right, other[2]) - max(left, other[0]), 0) * max(min(bottom, other[3]) - max(top, other[1]), 0)
        either = (right - left) * (bottom - top) + (other[2] - other[0]) * (other[3] - other[1]) - both
        if both <= 0.2 * either:
            return False
        palms = points[[a, b]][:, [0, 5, 17]]
        reach = 0.2 * np.linalg.norm(palms - np.roll(palms, 1, 1), axis=2).max()
        return bool((np.linalg.norm(points[a] - points[b], axis=1) < reach).sum() >= 10)

    for slot in slots:
        if not any(same(slot, earlier) for earlier in kept):
            kept.append(slot)
    return kept


def _one_body(network: Network) -> Pipeline:
    """MoveNet gives y, x and a score for each point, and no depth."""
    b, (fit, border) = network.builder(), fitting(network, "letterbox")
    threshold = given(network.settings.threshold, 0.2)
    raw = b.reshape(network.look(b, b.regions, border)[0], 1, -1, 3)
    flat = b.op("MUL", b.columns(raw, (1, 0, 2)), [1.0, 1.0, 0.0])
    graph = b.graph(b.op("PROJECT_POINTS", flat, b.regions, units=(1, 1, 1)), b.columns(raw, [2]))

    def read(outputs: Arrays, layout: FrameLayout) -> Result:
        points, scores = outputs[0][0], outputs[1].reshape(-1)
        if not scores.mean() >= threshold:
            return Result()
        seen = points[scores >= min(threshold, scores.max()), :2].clip(0, layout[:2])
        box = tuple(seen.min(0).tolist() + seen.max(0).tolist())
        found = Detection(box, POSE.name, float(scores.mean()), 0, points[:, :2])
        return Result(detections=[found], landmarks=[points], visibility=[scores])

    return Pipeline(network, graph, read, (POSE.name,), fit)
