"""How MediaPipe's face, hand and pose models fit together. The figures are those that they were trained with."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Around:
    """How points become the region that a landmark model sees; the fields are those of REGIONS_AROUND."""

    start: int
    ends: tuple[int, ...]
    angle: float
    extent: str
    scale: float
    shift: float = 0.0
    square: bool = True


@dataclass(frozen=True)
class Subject:
    name: str
    # The sizes that the first output may have, and the values of each point in it.
    sizes: tuple[int, ...]
    values: int
    # Of the detector: its keypoints, and the overlap at which its boxes are merged.
    keypoints: int
    overlap: float
    from_detection: Around
    from_landmarks: Around
    # The landmarks that `from_landmarks` counts in; all without it.
    tracked: tuple[int, ...] | None = None
    # The landmarks that are part of the answer; all without it.
    shown: int | None = None
    depth_unit: float = 1.0
    presence_is_logit: bool = False


FACE = Subject(
    "face",
    sizes=(468 * 3, 478 * 3),
    values=3,
    keypoints=6,
    overlap=0.5,
    from_detection=Around(0, (1,), 0, "upright", 1.5, square=False),
    from_landmarks=Around(33, (263,), 0, "upright", 1.5),
    presence_is_logit=True,
)
HAND = Subject(
    "hand",
    sizes=(21 * 3,),
    values=3,
    keypoints=7,
    overlap=0.3,
    # MediaPipe's Tasks take this angle of 90 as radians, and their answers follow from that.
    from_detection=Around(0, (2,), 90, "upright", 2.6, shift=-0.5),
    from_landmarks=Around(0, (4, 6, 6, 8), math.pi / 2, "turned", 2.0, shift=-0.1),
    tracked=(0, 1, 2, 3, 5, 6, 9, 10, 13, 14, 17, 18),
    depth_unit=0.4,
)
_BODY_CIRCLE = Around(0, (1,), math.pi / 2, "circle", 1.25)
POSE = Subject(
    "person",
    sizes=(39 * 5,),
    values=5,
    keypoints=4,
    overlap=0.5,
    from_detection=_BODY_CIRCLE,
    from_landmarks=_BODY_CIRCLE,
    tracked=(33, 34),
    shown=33,
)
