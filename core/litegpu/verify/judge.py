"""How far a result may be from the CPU's.

Error is |got - want| / |want| on real values. Where two CPU paths are further apart than the usual
limit, the model is sensitive to rounding, and the limit is three times their distance.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .reference import Arrays
from .subject import Subject, detections, real_values

FP32_LIMIT = 1e-4
FP16_LIMIT = 2e-2
QUANTIZED_LIMIT = 5e-2

_CONFIDENT_SCORE = 0.5
_SCORE_LIMIT = 0.05
_LEAST_OVERLAP = 0.8


@dataclass(frozen=True)
class Distance:
    error: float
    limit: float
    # "relative error", "steps", "share of wrong elements" or "score gap".
    measure: str = "relative error"

    @property
    def ok(self) -> bool:
        return bool(self.error <= self.limit)

    def __str__(self) -> str:
        if np.isnan(self.error):
            return "NaN, infinity or another shape than the CPU's"
        return f"{self.measure} {self.error:.3g}, limit {self.limit:.3g}"

    def as_json(self) -> dict[str, object]:
        return {"measure": self.measure, "error": self.error, "limit": self.limit, "ok": self.ok}


def relative(got: np.ndarray, want: np.ndarray, least_size: float = 0.0) -> float:
    """NaN unless both have the same shape, and are finite in the same places and equal in the others.

    A `want` whose typical element is below `least_size` counts as being that large.
    """
    if got.shape != want.shape:
        return np.nan
    wide = np.result_type(want, np.float64)
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return np.nan
        got, want = got[finite], want[finite]
    if not np.isfinite(got).all():
        return np.nan
    want = want.astype(wide).ravel()
    distance = float(np.linalg.norm(got.ravel() - want))
    size = max(float(np.linalg.norm(want)), least_size * want.size**0.5)
    return distance / size if size else np.inf if distance else 0.0


def wrong_share(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.count_nonzero(got != want) / max(want.size, 1)) if got.shape == want.shape else np.nan


def widened(limit: float, spread: float) -> float:
    return max(limit, 3 * spread) if np.isfinite(spread) else limit


def usual_limit(subject: Subject, fp16: bool) -> float:
    return QUANTIZED_LIMIT if subject.is_quantized else FP16_LIMIT if fp16 else FP32_LIMIT


class OutputJudge:
    """Holds the outputs of consecutive calls to the CPU's."""

    def __init__(self, subject: Subject, cpu: Mapping[str, Sequence[Arrays]]) -> None:
        self._subject = subject
        self._want, self._other = next(iter(cpu.values())), list(cpu.values())[-1]

    def require_numbers(self) -> None:
        for outputs in self._want:
            for spec, array in zip(self._subject.outputs, outputs, strict=True):
                if array.dtype.kind in "fc" and np.isnan(array).any():
                    raise InputError(
                        f"output {spec.name!r} holds NaN on the CPU too, so nothing can be judged; "
                        "pass inputs that suit the model"
                    )

    def distances(self, got: Sequence[Arrays], limit: float, want: Sequence[Arrays] | None = None) -> list[Distance]:
        """One for each output. `want` replaces the CPU's results, which still set the limit."""
        places, found = self._subject.detection_outputs, []
        for position in range(len(self._subject.outputs)):
            if position in places:
                gap, spread = (
                    _score_gap(a, b, places) for a, b in ((got, want or self._want), (self._other, self._want))
                )
                found.append(Distance(gap, widened(_SCORE_LIMIT, spread if spread < 0.5 else 0), "score gap"))
                continue
            error, measure = self._error(got, want or self._want, position)
            spread, _ = self._error(self._other, self._want, position)
            exact = measure != "relative error" and limit <= FP32_LIMIT
            found.append(Distance(error, widened(0.0 if exact else limit, spread), measure))
        return found

    def worst_call(self, got: Sequence[Arrays]) -> int:
        def error(call: int) -> float:
            positions = range(len(self._subject.outputs))
            errors = [self._error([got[call]], [self._want[call]], position)[0] for position in positions]
            return float(np.nan_to_num(errors, nan=np.inf).max(initial=0))

        return max(range(len(got)), key=error)

    def _error(self, got: Sequence[Arrays], want: Sequence[Arrays], position: int) -> tuple[float, str]:
        spec = self._subject.outputs[position]
        ours, theirs = ([real_values(outputs[position], spec) for outputs in calls] for calls in (got, want))
        is_real = spec.scale is not None or spec.dtype.kind in "fc"
        measure = "relative error" if is_real else "share of wrong elements"
        if [array.shape for array in ours] != [array.shape for array in theirs]:
            return np.nan, measure
        # Rounding makes one call of a quantised model too noisy to judge, so its calls are taken together.
        if self._subject.is_quantized:
            ours, theirs = ([np.concatenate([array.ravel() for array in arrays])] for arrays in (ours, theirs))
        errors = []
        for a, b in zip(ours, theirs, strict=True):
            if spec.scale is not None and np.abs(a - b).max(initial=0) < 1.5 * spec.scale:
                # Beside a result of few steps, one step is a large error, yet no engine can promise less.
                errors.append(relative(a, b, spec.scale / QUANTIZED_LIMIT * 1.001))
            else:
                errors.append(relative(a, b) if is_real else wrong_share(a, b))
        return float(np.max(errors)), measure


def _overlap(a: np.ndarray, b: np.ndarray) -> float:
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return float(shared / max(np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared, 1e-12))


def _score_gap(got: Sequence[Arrays], want: Sequence[Arrays], places: Sequence[int]) -> float:
    """Detections with like scores come in any order, so each confident one is held to its partner on the other side."""
    gaps = [0.0]
    for calls in zip(got, want, strict=True):
        if not all(np.isfinite(calls[0][place]).all() for place in places):
            return np.nan
        ours, theirs = (detections(outputs, places) for outputs in calls)
        for own, partners in ((ours, theirs), (theirs, ours)):
            for box, index, score in (each for each in own if each[2] >= _CONFIDENT_SCORE):
                near = [s for b, i, s in partners if i == index and _overlap(box, b) >= _LEAST_OVERLAP]
                gaps.append(min((abs(score - s) for s in near), default=score))
    return max(gaps)
