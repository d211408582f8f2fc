"""Steadies one subject's landmarks over a video, with the One Euro filter at MediaPipe's settings."""

from __future__ import annotations

import math

import numpy as np

# In hertz: the cutoff at rest, its rise for each size of the subject a second, and the cutoff for that speed.
_RESTING, _RISE, _FOR_SPEED = 0.05, 80.0, 1.0
# Of each new visibility, whatever the frame rate.
_VISIBILITY_SHARE = 0.1


class Smoother:
    def __init__(self) -> None:
        # By the time for which the last frame showed.
        self._fps = 0.0
        # The points as they came and as they were given back, and their speed.
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._visibility: np.ndarray | None = None

    def reset(self) -> None:
        self._last = self._visibility = None

    def smooth(self, points: np.ndarray, size: float, seconds: float) -> None:
        """Changes `points` in place. Their frame shows for `seconds`."""
        raw, speed = points.copy(), np.zeros_like(points)
        if self._last is not None and size > 0:
            before, smoothed, speed = self._last
            speed = speed + self._share(_FOR_SPEED) * ((raw - before) * (self._fps / size) - speed)
            points[...] = smoothed + self._share(_RESTING + _RISE * abs(speed)) * (raw - smoothed)
        self._last, self._fps = (raw, points.copy(), speed), 1 / seconds

    def smooth_visibility(self, visibility: np.ndarray) -> None:
        """Changes `visibility` in place."""
        if self._visibility is not None:
            visibility[...] = self._visibility + _VISIBILITY_SHARE * (visibility - self._visibility)
        self._visibility = visibility.copy()

    def _share(self, cutoff: float | np.ndarray) -> float | np.ndarray:
        return 1 / (1 + self._fps / (2 * math.pi * cutoff))
