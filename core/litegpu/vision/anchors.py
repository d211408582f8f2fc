"""How to read a detector's raw boxes: by keywords, by its metadata, or by the shape of MediaPipe's own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..bundles.head_options import BoxCoding, box_coding, grid_anchors
from ..errors import InputError, ModelError
from .network import Network
from .settings import numbers

# MediaPipe's grids, each as (stride, anchors a cell). The number of boxes tells which a model has.
_GRIDS = (((8, 2), (16, 6)), ((4, 1),), ((8, 2), (16, 2), (32, 6)), ((16, 2), (32, 6)))


def coding_of(network: Network, count: int, columns: int, classes: int) -> BoxCoding:
    settings, (height, width) = network.settings, (network.height, network.width)
    keypoints = (columns - 4) // 2
    coding = (
        None
        if settings.anchors is not None and settings.box_scales is not None
        else box_coding(network.metadata, height, width)
    )
    if coding is None and keypoints > 0 and classes == 1:
        grids = [grid_anchors(height, width, layers) for layers in _GRIDS]
        anchors = next((grid for grid in grids if len(grid) == count), np.empty((0, 4), np.float32))
        coding = BoxCoding(anchors, (width, height, width, height), keypoints=keypoints)
    absent = {"anchors": coding is None or not len(coding.anchors), "box_scales": coding is None}
    if missing := [f"{name}=" for name in absent if absent[name] and getattr(settings, name) is None]:
        raise InputError(
            f"{network.title} gives {count} raw boxes, and not how to read them; pass {' and '.join(missing)}. "
            "Anchors are rows of centre x, centre y, width and height, and box_scales divide those four values"
        )
    coding = coding or BoxCoding(np.empty((0, 4)), (1, 1, 1, 1), exponential=True, y_first=True, keypoints=keypoints)
    if settings.anchors is not None:
        try:
            coding = replace(coding, anchors=np.asarray(settings.anchors, np.float32))
        except (TypeError, ValueError) as error:
            raise InputError(f"anchors must be an array of shape [{count}, 4]: {error}") from error
    if settings.box_scales is not None:
        x, y, wide, high = scales = numbers("box_scales", settings.box_scales, 4)
        if min(scales) <= 0:
            raise InputError(f"box_scales must be positive, not {settings.box_scales!r}")
        coding = replace(coding, scales=(x, y, wide, high))
    if coding.anchors.shape != (count, 4):
        raise InputError(f"anchors must have shape [{count}, 4], one for each box, not {list(coding.anchors.shape)}")
    last = coding.keypoint_start + (coding.keypoints - 1) * coding.keypoint_step + 2
    if coding.keypoints < 0 or (
        coding.keypoints and (min(coding.keypoint_start, coding.keypoint_step) < 2 or last > columns)
    ):
        raise ModelError(f"the metadata's {coding.keypoints} keypoints do not fit rows of {columns} values")
    return coding
