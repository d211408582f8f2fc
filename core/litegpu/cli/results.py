"""Says in a few values what a model's outputs, or a task's result, hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec
from ..errors import InputError
from ..verify.subject import Subject, detections, real_values
from ..vision.drawing import mask_shares
from ..vision.findings import Result
from ..vision.label_lists import Labels

_MOST_VALUES_LISTED = 16
_LOWEST_SCORE_LISTED = 0.3


def summary(array: np.ndarray, spec: TensorSpec) -> dict[str, Any]:
    found: dict[str, Any] = {"name": spec.name, "key": spec.key, "dtype": array.dtype.name, "shape": list(array.shape)}
    values = real_values(array, spec)
    if values.dtype.kind in "fiub" and values.size:
        found |= {"min": float(values.min()), "max": float(values.max()), "mean": float(values.mean(dtype=np.float64))}
        found["argmax"] = int(values.argmax())
        if values.size <= _MOST_VALUES_LISTED:
            found["values"] = values.ravel().tolist()
    return found


def best_classes(
    subject: Subject, outputs: Sequence[np.ndarray], labels: Labels, top: int, required: bool
) -> list[dict[str, Any]]:
    """The detections, or the highest scores of the first output that has one for each label."""
    if places := subject.detection_outputs:
        return [
            {"class": index, "label": labels.name(index), "score": score, "box": box.tolist()}
            for box, index, score in detections(outputs, places)[:top]
            if score >= _LOWEST_SCORE_LISTED
        ]
    counts = []
    for array, spec in zip(outputs, subject.outputs, strict=True):
        # A batch may come first; any other long axis makes it a map or a sequence.
        scores = real_values(array[0] if array.ndim > 1 and len(array) else array, spec).squeeze()
        if scores.ndim == 1 and scores.dtype.kind in "fiu":
            counts.append(scores.size)
            if names := labels.for_classes(scores.size):
                order = np.argsort(-scores.astype(np.float64), kind="stable")[:top]
                return [{"class": int(i), "label": names[i], "score": float(scores[i])} for i in order]
    if not required:
        return []
    if not counts:
        raise InputError("--labels needs an output with one score for each class, and this model has none")
    raise InputError(labels.misfit(counts))


def answer(result: Result, kind: str, shape: Sequence[int], top: int) -> dict[str, Any]:
    """In "top", a box is as the models give it: top, left, bottom and right, as fractions of the frame."""
    found: dict[str, Any] = {"top": [{"class": c.index, "label": c.label, "score": c.score} for c in result.classes]}
    if kind in ("detection", "landmarks"):
        found["detections"] = []
    for number, each in enumerate(result.detections):
        entry = {"class": each.index, "label": each.label, "score": each.score}
        if number < top:
            found["top"].append(entry | {"box": [each.box[i] / shape[1 - i % 2] for i in (1, 0, 3, 2)]})
        points = {"landmarks": result.landmarks[number]} if result.landmarks else {"keypoints": each.keypoints}
        found["detections"].append(entry | {"box": list(each.box)} | points)
    if result.mask is not None:
        found["mask"] = [
            {"class": index, "label": label, "share": share} for label, share, index in mask_shares(result)
        ]
    if result.embedding is not None:
        found["embedding"] = result.embedding
    return found
