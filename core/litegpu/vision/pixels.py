"""How a model's input holds a picture: the order of its axes, and what becomes of a pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..api.conversion import TensorSpec
from ..errors import InputError

# The orders in which inputs have their axes, likeliest first.
_LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW")
# The real values that 8-bit inputs span when their steps are simply the pixels'.
_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))

Affine = tuple[tuple[float, ...], tuple[float, ...]]


def layout_of(spec: TensorSpec) -> str | None:
    """A letter for each axis of an input that can take a picture."""
    if spec.dtype.kind not in "fiu":
        return None
    for layout in (each for each in _LAYOUTS if len(each) == len(spec.shape)):
        sizes = dict(zip(layout, spec.shape, strict=True))
        grey = "C" not in sizes and sizes["N"] in (1, -1)
        if (grey or sizes.get("C") in (1, 3, 4)) and not {sizes["H"], sizes["W"]} & {0, 1}:
            return layout
    return None


@dataclass(frozen=True)
class Scaling:
    """real = (pixel - mean) / scale, with one number or one for each channel."""

    mean: Sequence[float] = (0.0,)
    scale: Sequence[float] = (255.0,)

    def __str__(self) -> str:
        mean, scale = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.scale))
        return f"(pixel - {mean}) / {scale}"


def stores_pixels(spec: TensorSpec) -> bool:
    """Whether the input's own type and quantisation say that pixels fill its range."""
    if spec.dtype not in (np.uint8, np.int8):
        return False
    if spec.scale is None:
        return spec.dtype == np.uint8
    low = (np.iinfo(spec.dtype).min - spec.zero_point) * spec.scale
    return any(np.allclose((low, low + 255 * spec.scale), ends, 0, 2 * spec.scale) for ends in _PIXEL_RANGES)


def stored_affine(spec: TensorSpec, channels: int, scaling: Scaling | None) -> Affine:
    """For each channel, stored = pixel * gain + bias. Without `scaling`, pixels fill the range of a byte."""
    colours = min(channels, 3)
    if scaling is None:
        gain, bias = np.ones(colours), np.full(colours, -128.0 if spec.dtype == np.int8 else 0.0)
    elif {len(scaling.mean), len(scaling.scale)} - {1, colours}:
        raise InputError(f"input {spec.name!r} has {colours} channel(s), which {scaling} does not fit")
    else:
        gain = np.ones(colours) / scaling.scale / (spec.scale or 1)
        bias = spec.zero_point - gain * scaling.mean
    # Models with a fourth channel take their previous mask there.
    return (*gain.tolist(), 0.0)[:channels], (*bias.tolist(), float(spec.zero_point))[:channels]
