"""Draws an answer on its frame."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..errors import InputError

if TYPE_CHECKING:
    from .findings import Result

Colour = tuple[int, int, int]

# Dark enough for white text.
_COLOURS: tuple[Colour, ...] = (
    *((220, 20, 60), (0, 140, 90), (40, 100, 225), (215, 105, 0), (140, 60, 190)),
    *((0, 135, 160), (200, 40, 150), (120, 125, 0), (60, 150, 20), (80, 80, 160)),
)
_SLATE = (40, 44, 52)
_MASK_OPACITY = 0.55
_LEAST_VISIBILITY = {33: 0.5, 17: 0.3}
_LONGEST_CAPTION = 40
# By the number of landmarks: the runs of points that lines join.
_BONES: dict[int, tuple[tuple[int, ...], ...]] = {
    21: ((0, 1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11, 12), (13, 14, 15, 16), (17, 18, 19, 20), (0, 5, 9, 13, 17, 0)),
    17: ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (5, 11, 13, 15), (6, 12, 14, 16), (11, 12)),
    33: (
        *((7, 3, 2, 1, 0, 4, 5, 6, 8), (9, 10), (21, 15, 17, 19, 15, 13, 11, 12, 14, 16, 18, 20, 16, 22), (23, 24)),
        *((11, 23, 25, 27, 29, 31, 27), (12, 24, 26, 28, 30, 32, 28)),
    ),
}


def _colour(index: int) -> Colour:
    return _COLOURS[index % len(_COLOURS)]


@lru_cache(maxsize=8)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


class _Sheet:
    """Lines and text grow with the picture."""

    def __init__(self, picture: Image.Image) -> None:
        self.pen, self.size = ImageDraw.Draw(picture), picture.size
        self.line = max(round(max(picture.size) / 400), 1)
        self._font = _font(max(round(max(picture.size) / 48), 11))
        self._captions: list[tuple[float, float, float, float]] = []

    def dot(self, x: float, y: float, radius: float, colour: Colour | str) -> None:
        if 0 <= x < self.size[0] and 0 <= y < self.size[1]:
            if radius < 1:
                self.pen.point((x, y), colour)
            else:
                self.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)

    def caption(self, text: str, left: float, bottom: float, colour: Colour) -> None:
        """Within the picture, and above or else below any earlier ones that it would hide."""
        text = "".join(letter if letter.isprintable() else " " for letter in text)
        margin = self.line + 1
        wide, high = self._font.getlength(text) + 2 * margin, self._font.getbbox("Ag")[3] + margin
        left, top = max(min(left, self.size[0] - wide), 0), max(bottom - high, 0)
        near = [box for box in self._captions if left < box[2] and box[0] < left + wide]
        places = [top, *sorted((box[1] - high for box in near), reverse=True), *sorted(box[3] for box in near)]
        top = next(y for y in places if y >= 0 and all(y >= box[3] or y + high <= box[1] + 0.01 for box in near))
        self._captions.append((left, top, left + wide, top + high))
        self.pen.rectangle(self._captions[-1], colour)
        self.pen.text((left + margin, top), text, "white", self._font)

    def landmarks(self, points: np.ndarray, visibility: np.ndarray | None, colour: Colour) -> None:
        # Far outside the picture, Pillow would take long over a line.
        places = [(x, y) for x, y in points[:, :2].clip(-max(self.size), 2 * max(self.size)).tolist()]
        seen = [True] * len(places) if visibility is None else (visibility >= _LEAST_VISIBILITY[len(places)]).tolist()
        extent, bones = float(np.ptp(points[:, :2], axis=0).max()), _BONES.get(len(places), ())
        line = min(max(round(extent / 45), 1), self.line + 1)
        for a, b in (pair for run in bones for pair in itertools.pairwise(run)):
            if seen[a] and seen[b]:
                self.pen.line((places[a], places[b]), "white", line)
        for x, y in itertools.compress(places, seen):
            self.dot(x, y, line if bones else max(extent / 200, extent >= 90), colour if bones else "springgreen")


def _scored(label: str, score: float) -> str:
    label = label if len(label) <= _LONGEST_CAPTION else f"{label[: _LONGEST_CAPTION - 3]}..."
    return f"{label} {score:.0%}" if 0 <= score <= 1 else f"{label} {score:.3g}"


def _tinted(picture: Image.Image, mask: np.ndarray, soft: bool) -> Image.Image:
    if mask.shape[::-1] != picture.size:
        raise InputError(f"the mask is for a frame of size {mask.shape[::-1]}, not {picture.size}")
    values = Image.fromarray(mask)
    opacity = values.point([round(_MASK_OPACITY * (value if soft else 255 * (value > 0))) for value in range(256)])
    values.putpalette([part for value in range(256) for part in _colour(1 if soft else value)])
    return Image.composite(values.convert("RGB"), picture, opacity)


def draw(result: Result, picture: Image.Image) -> Image.Image:
    """May change `picture`."""
    if result.mask is not None:
        picture = _tinted(picture, result.mask, not result.mask_labels)
    sheet = _Sheet(picture)
    for subject, points in enumerate(result.landmarks):
        visibility = result.visibility[subject] if result.visibility else None
        sheet.landmarks(points, visibility, _colour(result.detections[subject].index))
    for found in reversed(result.detections) if not result.landmarks else ():
        sheet.pen.rectangle(
            found.box, outline=_colour(found.index), width=sheet.line + (found.score >= 0.5) * (sheet.line + 1)
        )
        for x, y in found.keypoints.tolist():
            sheet.dot(x, y, sheet.line + 1, "springgreen")
    for found in result.detections:
        gap = 3 * sheet.line if result.landmarks else 0
        sheet.caption(_scored(found.label, found.score), found.box[0], found.box[1] - gap, _colour(found.index))
    for each in result.classes:
        sheet.caption(_scored(each.label, each.score), 0, 0, _SLATE)
    for share in mask_shares(result):
        if share[2] and share[1] >= 0.005:
            sheet.caption(share[0], 0, 0, _colour(share[2]))
    return picture


def mask_shares(result: Result) -> list[tuple[str, float, int]]:
    """The label, share of the frame and index of each class in a mask, largest first."""
    if result.mask is None or not result.mask_labels:
        return []
    counts = Image.fromarray(result.mask).histogram()
    found = [(label, counts[i] / result.mask.size, i) for i, label in enumerate(result.mask_labels) if counts[i]]
    return sorted(found, key=lambda share: -share[1])
