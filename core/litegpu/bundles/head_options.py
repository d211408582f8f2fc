"""MediaPipe's additions to the metadata: how to read a detector's or a segmenter's raw outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from .fields import DAMAGE, Table
from .metadata import Metadata

_MOST_ANCHORS = 1 << 20


@dataclass(frozen=True)
class BoxCoding:
    """How a row of a detector's output, which starts with a centre and a size, stands for a box."""

    # Centre x and y, width and height, as fractions of the input.
    anchors: np.ndarray
    # They divide x, y, width and height.
    scales: tuple[float, float, float, float]
    exponential: bool = False
    y_first: bool = False
    logits: bool = True
    keypoints: int = 0
    # The column of the first keypoint, and the columns that each takes.
    keypoint_start: int = 4
    keypoint_step: int = 2


def grid_anchors(height: int, width: int, layers: Iterable[tuple[int, int]], offset: float = 0.5) -> np.ndarray:
    """Anchors as large as the input. Each layer is a stride, and a number of anchors for each of its cells."""
    centres: list[np.ndarray] = []
    for stride, count in layers:
        rows, columns = math.ceil(height / stride), math.ceil(width / stride)
        if not 0 < rows * columns * count <= _MOST_ANCHORS - sum(map(len, centres)):
            raise ValueError("the number of anchors is out of range")
        cells = (np.indices((rows, columns)).reshape(2, -1)[::-1].T + offset) / (columns, rows)
        centres.append(cells.repeat(count, 0))
    return np.pad(np.concatenate(centres), ((0, 0), (0, 2)), constant_values=1).astype(np.float32)


def box_coding(metadata: Metadata, height: int, width: int) -> BoxCoding | None:
    """`height` and `width` are the input's."""
    try:
        if data := metadata.custom.get("DETECTOR_METADATA"):
            return _of_objects(Table(data))
        if data := metadata.custom.get("FACE_DETECTOR_METADATA"):
            return _of_faces(Table(data), height, width)
    except (*DAMAGE, ZeroDivisionError) as error:
        raise ModelError(f"the detector's options in the metadata are damaged: {error}") from error
    return None


def _scales(decoding: Table, first: int) -> tuple[float, float, float, float]:
    x, y, width, height = scales = [decoding.number(first + i, "f") for i in range(4)]
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError("a scale is not positive")
    return x, y, width, height


def _of_objects(root: Table) -> BoxCoding:
    anchors = [[anchor.number(i, "f") for i in range(4)] for anchor in root.table(1).table(0).tables(0)]
    decoding = root.table(2)
    start, keypoints, step = (decoding.number(i, "i") for i in (3, 4, 5))
    exponential, logits = decoding.number(10, "?"), decoding.number(11, "?")
    return BoxCoding(
        np.array(anchors, np.float32), _scales(decoding, 6), exponential, True, logits, keypoints, start, step
    )


def _of_faces(root: Table, height: int, width: int) -> BoxCoding | None:
    grid, decoding = root.table(1), root.table(2)
    if not grid.number(8, "?") or decoding.number(3, "i") or grid.number(4, "f") != grid.number(5, "f"):
        raise ValueError("they differ from every face detector that litegpu knows; pass anchors= and box_scales=")
    each = len(grid.numbers(7, "f")) + (grid.number(9, "f") > 0)
    layers = [(stride, each * len(list(same))) for stride, same in itertools.groupby(grid.numbers(6, "i"))]
    start, keypoints, step = (decoding.number(i, "i") for i in (4, 5, 6))
    anchors, y_first = grid_anchors(height, width, layers, grid.number(4, "f")), not decoding.number(12, "?")
    return BoxCoding(anchors, _scales(decoding, 7), False, y_first, decoding.number(13, "?"), keypoints, start, step)


def mask_activation(metadata: Metadata) -> str | None:
    try:
        data = metadata.custom.get("SEGMENTER_METADATA")
        return (None, "sigmoid", "softmax")[Table(data).number(0, "B")] if data else None
    except DAMAGE as error:
        raise ModelError(f"the segmenter's options in the metadata are damaged: {error}") from error
