"""How far one array is from another, and how far it may be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

FP32_LIMIT = 1e-4
FP16_LIMIT = 2e-2
QUANTIZED_LIMIT = 5e-2
# A wider limit would pass real faults.
WIDEST_LIMIT = 0.15


@dataclass(frozen=True)
class Distance:
    error: float
    limit: float
    # "relative error", "steps", "share of wrong elements" or "score gap".
    measure: str = "relative error"
    # The same measure between the CPU's own two paths.
    spread: float = 0.0

    @classmethod
    def widened(cls, error: float, limit: float, spread: float, measure: str = "relative error") -> Distance:
        """Where the CPU's paths are far apart the model is sensitive to rounding, and the limit follows."""
        spread = spread if np.isfinite(spread) else 0.0
        return cls(error, max(limit, min(3 * spread, WIDEST_LIMIT)), measure, spread)

    @property
    def ok(self) -> bool:
        return bool(self.error <= self.limit)

    @property
    def cannot_tell(self) -> bool:
        """Past the limit, but no further than rounding alone could take it."""
        return bool(self.limit < self.error <= 3 * self.spread)

    @property
    def wrong(self) -> bool:
        return not (self.ok or self.cannot_tell)

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return self.wrong, self.cannot_tell, float(np.nan_to_num(self.error, nan=np.inf))

    def __str__(self) -> str:
        if np.isnan(self.error):
            return "NaN, infinity or another shape than the CPU's"
        text = f"{self.measure} {self.error:.3g}, limit {self.limit:.3g}"
        return f"{text}; cannot tell, as the CPU's own paths are {self.spread:.3g} apart" if self.cannot_tell else text

    def as_json(self) -> dict[str, object]:
        fields = ("measure", "error", "limit", "spread", "ok", "cannot_tell")
        return {field: getattr(self, field) for field in fields}


def _overflowed(array: np.ndarray) -> np.ndarray:
    """LiteRT's own arithmetic stops at the largest float where XNNPACK's gives infinity, so the two count as one."""
    if array.dtype.kind != "f":
        return array
    return np.where(np.abs(array) == np.finfo(np.float32).max, np.copysign(np.inf, array), array)


def relative_error(got: Any, want: Any, least_size: float = 0.0) -> float:
    """‖got - want‖ / ‖want‖. NaN unless both have one shape, and the same infinities and NaNs in the same places.

    A `want` whose typical element is below `least_size` counts as being that large.
    """
    got, want = _overflowed(np.asarray(got)), _overflowed(np.asarray(want))
    if got.shape != want.shape:
        return np.nan
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return np.nan
        got, want = got[finite], want[finite]
    if not np.isfinite(got).all():
        return np.nan
    want = want.astype(np.result_type(want, np.float64)).ravel()
    distance = float(np.linalg.norm(got.ravel() - want))
    size = max(float(np.linalg.norm(want)), least_size * want.size**0.5)
    return distance / size if size else np.inf if distance else 0.0


def wrong_share(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape:
        return np.nan
    both_nan = np.isnan(got) & np.isnan(want) if want.dtype.kind == "f" else np.False_
    return float(np.count_nonzero((got != want) & ~both_nan) / max(want.size, 1))
