"""Holds results to expected ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..verify.measures import relative_error

# One element may be off by this many times the tolerance, relative to itself plus the typical element.
_ELEMENT_FACTOR = 10


def assert_close(
    got: Any,
    want: Any,
    tolerance: float = 1e-4,
    *,
    quantized: bool | Sequence[bool] = False,
    atol: float = 0.0,
    name: str = "output",
) -> None:
    """Compares two arrays, or two lists of arrays. Shapes and types must be equal.

    Integers and booleans must match exactly, or within one step if `quantized` (which may have an
    entry for each array). Floats must be within `tolerance` by relative norm, and no element may stray
    far; differences up to `atol` do not count. NaN and infinity pass only where they are expected.
    """
    if isinstance(want, list | tuple):
        require(len(got) == len(want), f"{len(got)} {name}s, expected {len(want)}")
        flags = quantized if isinstance(quantized, Sequence) else [quantized] * len(want)
        for i, (one, wanted, flag) in enumerate(zip(got, want, flags, strict=True)):
            assert_close(one, np.asarray(wanted), tolerance, quantized=flag, atol=atol, name=f"{name} {i}")
        return

    got, want = np.asarray(got), np.asarray(want)
    require(got.shape == want.shape, f"{name} has shape {got.shape}, expected {want.shape}")
    require(got.dtype == want.dtype, f"{name} has type {got.dtype}, expected {want.dtype}")
    if want.dtype.kind in "fc":
        _compare_floats(got, want, tolerance, atol, name)
    elif quantized and want.dtype.kind in "iu":
        wrong = np.maximum(got, want) > np.minimum(got, want).astype(np.int64) + 1
        _require_none(wrong, got, want, f"{name} is more than one step off")
    else:
        _require_none(got != want, got, want, f"{name} differs")


def _compare_floats(got: np.ndarray, want: np.ndarray, tolerance: float, atol: float, name: str) -> None:
    finite = np.isfinite(want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    _require_none(np.where(finite, ~np.isfinite(got), ~same), got, want, f"{name} differs in NaN or infinity")
    if not finite.any():
        return
    wide = np.result_type(want, np.float64)
    expected = np.where(finite, want, 0).astype(wide)
    excess = np.maximum(np.abs(np.where(finite, got, 0) - expected) - atol, 0)
    size = np.linalg.norm(expected.ravel())
    bound = _ELEMENT_FACTOR * tolerance * (np.abs(expected) + size / np.sqrt(finite.sum()))
    _require_none(excess > bound, got, want, f"{name} strays")
    error = relative_error(expected + excess, expected)
    require(error <= tolerance, f"{name} has relative error {error:.3g}, above {tolerance:.3g}")


def require(condition: object, problem: str) -> None:
    # Not `assert`, which `python -O` removes.
    if not condition:
        raise AssertionError(problem)


def _require_none(wrong: np.ndarray, got: np.ndarray, want: np.ndarray, problem: str) -> None:
    if np.any(wrong):
        first = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), want.shape))
        raise AssertionError(
            f"{problem} at {np.count_nonzero(wrong)} of {want.size} elements; "
            f"at {first} it is {got[first]}, expected {want[first]}"
        )
