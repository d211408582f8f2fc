"""What a task answers. Every place is in the frame's pixels."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from .drawing import draw
from .intake import as_frame


@dataclass(slots=True)
class Category:
    label: str
    score: float
    index: int


@dataclass(eq=False, slots=True)
class Detection:
    # Left, top, right and bottom, cut to the frame.
    box: tuple[float, float, float, float]
    label: str
    score: float
    index: int
    # x and y of each; there may be none.
    keypoints: np.ndarray = field(repr=False)


@dataclass(eq=False, slots=True)
class Result:
    """Classes and boxes are best first. A list is empty where the task has no such answer."""

    classes: list[Category] = field(default_factory=list)
    # A landmark task has one for each subject, in the order of `landmarks`.
    detections: list[Detection] = field(default_factory=list)
    # x, y and depth of each point.
    landmarks: list[np.ndarray] = field(default_factory=list, repr=False)
    # For bodies: how likely each point is to be in view.
    visibility: list[np.ndarray] = field(default_factory=list, repr=False)
    # uint8 [height, width]: each pixel's class, or with `soft` its foreground's share of 255.
    mask: np.ndarray | None = field(default=None, repr=False)
    # The names of the mask's values; none for a soft one.
    mask_labels: tuple[str, ...] = field(default=(), repr=False)
    embedding: np.ndarray | None = field(default=None, repr=False)

    def draw(self, frame: Any, format: str | None = None) -> Image.Image:
        """A new picture of `frame`, given as to the task, with this answer on it."""
        return draw(self, as_frame(frame, format).picture())
