"""Says in a few values what a model's outputs hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec
from ..errors import InputError
from ..verify.subject import Subject, detections, real_values
from .labels import Labels

_MOST_VALUES_LISTED = 16
_LOWEST_SCORE_LISTED = 0.3


def summary(array: np.ndarray, spec: TensorSpec) -> dict[str, Any]:
    found: dict[str, Any] = {"name": spec.name, "dtype": array.dtype.name, "shape": list(array.shape)}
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
    mend = "use the list made for this model"
    if len(labels) + 1 in counts:
        mend = "if its class 0 is the background, add a first line for that"
    elif len(labels) - 1 in counts:
        mend = "if the list has a heading, remove it"
    scored = " or ".join(map(str, dict.fromkeys(counts)))
    raise InputError(f"{labels.source} has {len(labels)} labels, but the model scores {scored} classes; {mend}")
