"""What `litegpu run` found in a file, as the record that its tables and its JSON are made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Error, InputError
from . import terminal
from .answering import Answerer, Moment
from .inputs import Call
from .results import answer, best_classes, summary

Record = dict[str, Any]


class _Misfit(Error):
    """The labels are not for this model, whatever the file, so the command ends."""


def recorded(
    answerer: Answerer, call: Call, record: Record, steps: terminal.Steps, labels_given: bool
) -> Iterator[Moment]:
    """The call's moments, which fill in `record` as they pass."""
    frames: list[Record] = []
    clock = 0.0
    steps.begin(str(call))
    for number, moment in enumerate(answerer.moments(call)):
        if number:
            steps.begin(f"{call} at {clock:.1f} s")
        found = _described(answerer, moment, labels_given)
        if number == 0:
            record |= {"outputs": []} | found
        if moment.seconds is not None:
            frames.append({"frame": number, "time": clock, "seconds": moment.seconds} | found)
            clock += moment.seconds
        yield moment
    if frames:
        for name in ("detections", "mask", "embedding"):
            record.pop(name, None)
        record |= {"ms": float(np.median([each["ms"] for each in frames])), "frames": frames}
        record["top"] = _overall(frames, answerer.top)


def _described(answerer: Answerer, moment: Moment, labels_given: bool) -> Record:
    found: Record = {"ms": moment.ms, "top": []}
    subject, outputs = answerer.subject, moment.outputs
    if subject and outputs is not None:
        found["outputs"] = [summary(*pair) for pair in zip(outputs, subject.outputs, strict=True)]
    if answerer.task and moment.result and moment.frame is not None:
        return found | answer(moment.result, answerer.task.kind, moment.frame.shape, answerer.top)
    if subject and outputs is not None and answerer.labels:
        try:
            found["top"] = best_classes(subject, outputs, answerer.labels, answerer.top, labels_given)
        except InputError as error:
            raise _Misfit(str(error)) from error
    return found


def _overall(frames: list[Record], top: int) -> list[Record]:
    """Classes by their mean score, which counts as zero in a frame that does not list them."""
    totals: Counter[tuple[int, str]] = Counter()
    for frame in frames:
        totals.update({(each["class"], each["label"]): each["score"] for each in reversed(frame["top"])})
    return [
        {"class": index, "label": label, "score": total / len(frames)}
        for (index, label), total in totals.most_common(top)
    ]
