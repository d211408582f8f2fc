"""Between points and the regions of a frame, which `frames` describes. No file holds these operators.

Points are [subjects, points, values], and their values start with x and y.
"""

from __future__ import annotations

import math

import numpy as np

from ..graph import Node
from .detection import overlaps
from .frames import REGION_FIELDS
from .registry import op, same_shape

HEAT_REACH = 3
LEAST_HEAT = 0.5


@op("PROJECT_POINTS", infer=same_shape, inputs=2)
def _project(node: Node, points: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """From each subject's region, or one for all, to the frame. Values are first divided by `units`.

    A third value is a depth, which grows with the region's width.
    """
    centre_x, centre_y, wide, high, cos, sin = regions.T[..., None]
    values = points / np.array(node.attrs["units"], np.float32)
    u, v = (values[..., 0] - 0.5) * wide, (values[..., 1] - 0.5) * high
    values[..., 0], values[..., 1] = centre_x + u * cos - v * sin, centre_y + u * sin + v * cos
    values[..., 2:3] *= wide[..., None]
    return values


@op("REFINE_POINTS", infer=same_shape, inputs=2)
def _refine(node: Node, points: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Moves each point to the centre of the heat around it, if there is enough.

    `heat` holds logits, [subjects, height, width, points], and spans `units` of x and of y.
    """
    refined, (height, width) = points.copy(), heat.shape[1:3]
    cell = np.array(node.attrs["units"], np.float32) / np.array([width, height], np.float32)
    for subject, point in np.ndindex(points.shape[:2]):
        x, y = np.trunc(points[subject, point, :2] / cell)
        if 0 <= x < width and 0 <= y < height:
            columns = np.arange(max(int(x) - HEAT_REACH, 0), min(int(x) + HEAT_REACH + 1, width))
            rows = np.arange(max(int(y) - HEAT_REACH, 0), min(int(y) + HEAT_REACH + 1, height))
            weights = 1 / (1 + np.exp(-heat[subject, rows[:, None], columns, point]))
            if weights.max() >= LEAST_HEAT:
                refined[subject, point, :2] = cell * [weights.sum(0) @ columns, weights.sum(1) @ rows] / weights.sum()
    return refined


@op("REGIONS_AROUND", infer=lambda node: [(node.input(0).shape[0], REGION_FIELDS)], inputs=1)
def _around(node: Node, points: np.ndarray) -> np.ndarray:
    """Each subject's region, turned so that the line from point `start` to the mean of the points `ends` lies at
    `angle`, anticlockwise from the right.

    By `extent`, it has the size of the "upright" or the "turned" box around the first `members` points, or of the
    "circle" about `start` that the line spans. It is then moved down by `shift` heights, perhaps made `square`, and
    grown by `scale`.
    """
    attrs, places = node.attrs, points[..., 0] + 1j * points[..., 1]
    start = places[:, attrs["start"]]
    line = (places[:, list(attrs["ends"])] - start[:, None]).mean(1)
    length = abs(line)
    turn = np.where(length > 0, line / length, 1) * complex(math.cos(attrs["angle"]), math.sin(attrs["angle"]))
    if attrs["extent"] == "circle":
        centre, wide, high = start, 2 * length, 2 * length
    else:
        axis = turn if attrs["extent"] == "turned" else np.ones_like(turn)
        members = (places[:, : attrs["members"]] - start[:, None]) / axis[:, None]
        wide, high = np.ptp(members.real, 1), np.ptp(members.imag, 1)
        centre = start + (members.real.min(1) + wide / 2 + 1j * (members.imag.min(1) + high / 2)) * axis
    centre = centre + 1j * turn * high * attrs["shift"]
    if attrs["square"]:
        wide = high = np.maximum(wide, high)
    return np.stack([centre.real, centre.imag, wide * attrs["scale"], high * attrs["scale"], turn.real, turn.imag], 1)


@op("MERGE_REGIONS", infer=same_shape, inputs=3)
def _merge(node: Node, tracked: np.ndarray, found: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """The first of the tracked and then the found regions, but only one of any two that overlap by more than `overlap`.

    With `newest_wins` that is the later one; otherwise it is the earlier one, and tracked regions all stay.
    """
    regions = np.concatenate([tracked, found])
    boxes = np.concatenate([regions[:, :2] - regions[:, 2:4] / 2, regions[:, :2] + regions[:, 2:4] / 2], 1)
    kept, clashes = regions[:, 2] > 0, overlaps(boxes, boxes) > overlap[0]
    for later in range(len(regions)):
        if node.attrs["newest_wins"]:
            kept[:later] &= ~clashes[later, :later]
        elif later >= len(tracked):
            kept[later] &= not (clashes[later, :later] & kept[:later]).any()
    return np.concatenate([regions[kept], np.zeros_like(tracked)])[: len(tracked)]
