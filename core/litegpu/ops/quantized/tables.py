"""Functions of one value that LiteRT tabulates."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...graph import Tensor
from ..quantization import round_half_away, zero_point
from .rules import scale
from .terms import INT, Value, lookup

Curve = Callable[[np.ndarray], np.ndarray]


@cache
def c_function(name: str) -> Curve:
    """One of the C library's functions of a float, as LiteRT calls it. NumPy's may differ in the last bit."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(
        (name, ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None))
    )
    return lambda values: np.array(list(map(function, values.tolist())), np.float32)


def every_value(tensor: Tensor) -> np.ndarray:
    whole = np.iinfo(tensor.dtype)
    return np.arange(whole.min, whole.max + 1, dtype=INT)


def tabulated(source: Tensor, x: Value, function: Callable[[np.ndarray], np.ndarray]) -> Value:
    """`function` of the stored value x, which is worked out beforehand for every one."""
    return lookup(function(every_value(source)), x - int(np.iinfo(source.dtype).min))


def held(steps: np.ndarray, dtype: Any) -> np.ndarray:
    whole = np.iinfo(dtype)
    return np.clip(np.nan_to_num(steps), whole.min, whole.max).astype(INT)


def through_table(curve: Curve, source: Tensor, x: Value, output: Tensor) -> Value:
    """A function of real values: each entry is rounded for bytes, and 513 are interpolated for 16 bits."""
    if source.dtype == np.int16:
        return interpolated(knots(curve, scale(source), zero_point(source), scale(output), zero_point(output)), x)

    def entries(stored: np.ndarray) -> np.ndarray:
        real = curve((stored - zero_point(source)).astype(np.float32) * scale(source))
        return held(round_half_away(real * (np.float32(1) / scale(output))) + zero_point(output), output.dtype)

    return tabulated(source, x, entries)


def knots(curve: Curve, step_in: Any, zero_in: int, step_out: Any, zero_out: int) -> np.ndarray:
    """Each is moved by half the error in the middle of its stretch. The steps' type is that of the arithmetic."""
    real = type(step_in)
    low, high = (step_in * real(end - zero_in) for end in (-32768, 32767))
    factor = real(65536) / (step_out * real(32767 - zero_out) - step_out * real(-32768 - zero_out))
    stretch = (high - low) / real(512)
    places = low + np.arange(513, dtype=real) * stretch
    ends, middles = curve(places) * factor, round_half_away(curve(places[:-1] + stretch / real(2)) * factor)
    starts = round_half_away(ends[:-1])
    errors = round_half_away((ends[1:] + starts) / real(2)) - middles
    last = round_half_away(curve(np.array([high])) * factor)
    return held(np.concatenate([starts - round_half_away(errors / real(2)), last]), np.int16)


def interpolated(table: np.ndarray, x: Value) -> Value:
    index = (x >> 7) + 256
    # LiteRT keeps the slope and the result in 16 bits.
    slopes = np.diff(table).astype(np.int16)
    return ((lookup(table, index) + ((lookup(slopes, index) * (x & 127) + 64) >> 7)) << 16) >> 16


@cache
def logistic_knots() -> np.ndarray:
    """The logistic function at steps of 1 / 24, in 16 unsigned bits, moved as in `knots`."""
    at, middle, after = (65536 / (1 + np.exp(-(np.arange(255) + shift) / 24)) for shift in (0, 0.5, 1))
    return np.append(np.round(at - ((at + after) / 2 - middle) / 2), 65535).astype(INT)
