"""Measures for outputs that are answers rather than numbers: detections, keypoints and classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .reference import Arrays
from .subject import detections

SCORE_LIMIT = 0.05
KEYPOINT_LIMIT = 0.015

_CONFIDENT_DETECTION = 0.5
_CONFIDENT_KEYPOINT = 0.3
_LEAST_OVERLAP = 0.8


def detects_anything(calls: Sequence[Arrays], places: Sequence[int]) -> bool:
    return any(score >= _CONFIDENT_DETECTION for outputs in calls for *_, score in detections(outputs, places))


def score_gap(got: Sequence[Arrays], want: Sequence[Arrays], places: Sequence[int]) -> float:
    """Detections with like scores come in any order, so each confident one is held to its partner on the other side.

    Without any, the scores are compared by rank.
    """
    if not all(np.isfinite(outputs[place]).all() for outputs in got for place in places):
        return np.nan
    gaps, ranked = [], [0.0]
    for calls in zip(got, want, strict=True):
        ours, theirs = (detections(outputs, places) for outputs in calls)
        for own, partners in ((ours, theirs), (theirs, ours)):
            for box, index, score in (each for each in own if each[2] >= _CONFIDENT_DETECTION):
                near = [s for b, i, s in partners if i == index and _overlap(box, b) >= _LEAST_OVERLAP]
                gaps.append(min((abs(score - s) for s in near), default=score))
        ranked += [abs(a[2] - b[2]) for a, b in zip(ours, theirs, strict=False)]
    return max(gaps or ranked)


def _overlap(a: np.ndarray, b: np.ndarray) -> float:
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return float(shared / max(np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared, 1e-12))


def keypoint_distance(got: Sequence[Arrays], want: Sequence[Arrays]) -> float:
    """The median over the confident rows of (y, x, score) in the first output. NaN if there is none."""
    ours, theirs = (np.concatenate([outputs[0].reshape(-1, 3) for outputs in calls]) for calls in (got, want))
    confident = theirs[:, 2] >= _CONFIDENT_KEYPOINT
    return float(np.median(np.linalg.norm((ours - theirs)[confident, :2], axis=1))) if confident.any() else np.nan


def shares_top_class(scores: np.ndarray, *wanted: np.ndarray) -> bool:
    """Quantised scores tie, and each of the CPU's paths may have its own winner."""
    return any((want == want.max())[scores == scores.max()].any() for want in wanted)
