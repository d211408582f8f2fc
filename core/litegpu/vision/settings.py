"""The keywords of `vision.load`, which say what a file does not."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import InputError
from ..tflite.source import ModelSource
from .label_lists import Labels, read_labels
from .pixels import Scaling

KINDS = ("classification", "embedding", "detection", "segmentation", "landmarks")
FITS = ("stretch", "letterbox", "cover")
FORMATS = ("rgb", "bgr", "grey", "nv12")
MAX_RESULTS = 10_000
_CHOICES = {"kind": KINDS, "fit": FITS, "format": FORMATS, "activation": ("none", "sigmoid", "softmax")}


@dataclass(frozen=True)
class Settings:
    """See docs/vision.md for each field. None leaves it to the file, or to the kind of task."""

    kind: str | None = None
    mean: float | Sequence[float] | None = None
    scale: float | Sequence[float] | None = None
    labels: str | os.PathLike[str] | Sequence[str] | Labels | None = None
    max_results: int | None = None
    threshold: float | None = None
    overlap: float | None = None
    activation: str | None = None
    soft: bool = False
    fit: str | None = None
    format: str | None = None
    size: tuple[int, int] | None = None
    output: str | int | None = None
    detector: ModelSource | None = None
    anchors: Any = None
    box_scales: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in _CHOICES:
            check_choice(name, getattr(self, name))
        if self.max_results is not None and not _is_count(self.max_results, MAX_RESULTS):
            raise InputError(f"max_results must be a whole number from 1 to {MAX_RESULTS:,}, not {self.max_results!r}")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
            raise InputError(f"threshold must be a number, not {self.threshold!r}")
        if self.overlap is not None and not (isinstance(self.overlap, Real) and 0 <= float(self.overlap) <= 1):
            raise InputError(f"overlap must be a number from 0 to 1, not {self.overlap!r}")
        if self.size is not None and not all(side >= 2 and side % 1 == 0 for side in numbers("size", self.size, 2)):
            raise InputError(f"size must be the input's width and height in pixels, not {self.size!r}")

    @property
    def scaling(self) -> Scaling | None:
        if self.mean is None and self.scale is None:
            return None
        if self.mean is None or self.scale is None:
            missing = "mean" if self.mean is None else "scale"
            raise InputError(f"{missing}= is missing: pixels become (pixel - mean) / scale, so give both")
        scaling = Scaling(numbers("mean", self.mean, 1, 3), numbers("scale", self.scale, 1, 3))
        if not all(scaling.scale):
            raise InputError("scale divides the pixels, so it cannot be 0")
        return scaling

    def read_labels(self) -> Labels | None:
        if self.labels is None or isinstance(self.labels, Labels):
            return self.labels
        if isinstance(self.labels, str | os.PathLike):
            return read_labels(self.labels)
        if not isinstance(self.labels, Sequence | np.ndarray) or isinstance(self.labels, bytes):
            raise InputError(f"labels must be a list of names or a file's path, not {type(self.labels).__name__}")
        return Labels("labels=", [str(name) for name in self.labels], None)


KEYWORDS = tuple(field.name for field in fields(Settings))


def _is_count(value: Any, most: int) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= most


def check_choice(name: str, value: object) -> None:
    if value is not None and value not in _CHOICES[name]:
        raise InputError(f"unknown {name} {value!r}; use one of {', '.join(_CHOICES[name])}")


def numbers(name: str, value: Any, *counts: int) -> tuple[float, ...]:
    try:
        found = tuple(np.asarray(value, float).reshape(-1).tolist())
    except (TypeError, ValueError):
        found = ()
    if len(found) not in counts or not all(map(math.isfinite, found)):
        raise InputError(f"{name} takes {' or '.join(map(str, counts))} finite number(s), not {value!r}")
    return found


def given(value: Any, default: Any) -> Any:
    return default if value is None else value
