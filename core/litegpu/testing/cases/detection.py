"""Non-maximum suppression, and the post-processing of SSD detectors."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ...graph import CUSTOM, Tensor
from ..builder import GraphBuilder
from .registry import case
from .samples import floats

_BOXES = 60
_OPTIONS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "num_classes": 4,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
_MANY = {"num_classes": 5, "max_detections": 50, "nms_iou_threshold": 0.7}


def _postprocess(changes: dict[str, Any], b: GraphBuilder, computed: bool = False) -> list[Tensor]:
    anchors = np.concatenate([b.rng.random((_BOXES, 2)), b.rng.uniform(0.3, 0.5, (_BOXES, 2))], axis=1)
    # Sixteenths, so that scores tie as quantised ones do.
    scores = b.input(b.rng.integers(0, 16, (1, _BOXES, 5)) / 16)
    scores = b.op("ABS", scores) if computed else scores
    options = bytes(flexbuffers.Dumps(_OPTIONS | changes))
    name = CUSTOM + "TFLite_Detection_PostProcess"
    return b.op(name, floats(b, 1, _BOXES, 4), scores, anchors, dtype=[np.float32] * 4, custom_options=options)


case("detection_fast")(partial(_postprocess, {}))
case("detection_without_background")(partial(_postprocess, {"num_classes": 5}))
case("detection_of_computed_scores")(partial(_postprocess, {}, computed=True))
case("detection_of_most_boxes")(partial(_postprocess, _MANY, computed=True))
case("detection_two_classes_a_box")(partial(_postprocess, {"max_classes_per_detection": 2}))
case("detection_regular")(partial(_postprocess, {"use_regular_nms": True}))
case("detection_regular_few")(partial(_postprocess, {"use_regular_nms": True, "detections_per_class": 2}))


def _candidates(b: GraphBuilder) -> tuple[Tensor, Tensor]:
    # The corners are in any order.
    return b.input(b.rng.random((_BOXES, 4))), b.input(b.rng.random(_BOXES))


@case("non_max_suppression")
def _(b: GraphBuilder) -> list[Tensor]:
    return b.op("NON_MAX_SUPPRESSION_V4", *_candidates(b), 30, 0.2, 0.5, dtype=[np.int32] * 2)


@case("soft_non_max_suppression")
def _(b: GraphBuilder) -> list[Tensor]:
    types = [np.int32, np.float32, np.int32]
    return b.op("NON_MAX_SUPPRESSION_V5", *_candidates(b), 30, 0.6, 0.4, 0.1, dtype=types)
