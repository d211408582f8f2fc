"""Pictures as people have them, made into a model's input."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..api.conversion import TensorSpec
from ..errors import InputError
from ..graph import Shape

# Pillow knows these by name, though they are no pictures or need another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
# Phones write these. Where Pillow cannot read them they are listed as unreadable, rather than passed over.
_PHONE_SUFFIXES = {".avif", ".heic", ".heif", ".jxl"}
# The orders in which inputs have their axes, likeliest first.
_LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW")


@cache
def picture_suffixes() -> set[str]:
    known = Image.registered_extensions()
    return _PHONE_SUFFIXES | {suffix for suffix, kind in known.items() if kind not in _NOT_PICTURES}


def read_picture(path: str | os.PathLike[str]) -> Image.Image:
    """Upright, 8-bit RGB, with anything transparent laid over white."""
    try:
        with Image.open(path) as opened:
            if opened.format in _NOT_PICTURES:
                raise UnidentifiedImageError
            return _as_rgb(ImageOps.exif_transpose(opened))
    except UnidentifiedImageError:
        raise InputError(f"cannot read {path}: it is no picture that Pillow knows; save it as PNG or JPEG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _as_rgb(picture: Image.Image) -> Image.Image:
    # Pillow would clip these at 255.
    if picture.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(picture, np.float64))
        whites = {"F": (1, 255, 65535), "I": (65535,)}[picture.mode[0]]
        white = next((each for each in whites if values.max() <= each), None)
        if white is None:
            raise ValueError("its values are beyond 16 bits; save it with 8 or 16 bits a channel")
        picture = Image.fromarray(np.rint(values.clip(0) * 255 / white).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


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


def parse_scaling(mean: str | None, scale: str | None) -> Scaling | None:
    if mean is None and scale is None:
        return None
    scaling = Scaling(_numbers("--mean", mean or "0"), _numbers("--scale", scale or "1"))
    if not all(scaling.scale):
        raise InputError("--scale divides the pixels, so it cannot be 0")
    return scaling


def _numbers(option: str, text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes one number, or three such as 123.7,116.3,103.5, not {text!r}")
    return numbers


def to_input(picture: Image.Image, spec: TensorSpec, scaling: Scaling | None = None) -> np.ndarray:
    """Stretches an RGB picture to the input's size. Without `scaling`, floats span 0 to 1 and integers their range."""
    layout = layout_of(spec)
    if layout is None:
        raise InputError(f"input {spec.name!r} is {spec.dtype}{list(spec.shape)}, which no picture fits; pass a .npy")
    sizes = {"N": 1, "C": 1} | dict(zip(layout, spec.shape, strict=True))
    width, height = (sizes[axis] if sizes[axis] > 0 else own for axis, own in zip("WH", picture.size, strict=True))
    picture = picture.convert("L") if sizes["C"] == 1 else picture
    pixels = np.atleast_3d(np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32))
    array = _stored(pixels, spec, scaling)
    if sizes["C"] == 4:
        # Such models take their previous mask there.
        array = np.dstack([array, np.full((height, width), spec.zero_point, spec.dtype)])
    if layout.endswith("CHW"):
        array = array.transpose(2, 0, 1)
    shape: Shape = tuple({"N": max(sizes["N"], 1), "H": height, "W": width, "C": sizes["C"]}[axis] for axis in layout)
    return np.broadcast_to(array if "C" in layout else array[..., 0], shape).copy()


def _stored(pixels: np.ndarray, spec: TensorSpec, scaling: Scaling | None) -> np.ndarray:
    if scaling is None and spec.dtype.kind != "f":
        if spec.scale is not None and spec.dtype == np.int16:
            # Their steps are symmetric about zero, so there is no range that pixels plainly fill.
            raise InputError(
                f"input {spec.name!r} is quantised to 16 bits; say what it expects with --mean and --scale"
            )
        return (pixels - 128 if spec.dtype == np.int8 else pixels).astype(spec.dtype)
    scaling = scaling or Scaling()
    if {len(scaling.mean), len(scaling.scale)} - {1, pixels.shape[-1]}:
        raise InputError(f"input {spec.name!r} has {pixels.shape[-1]} channel(s), which {scaling} does not fit")
    real = (pixels - np.array(scaling.mean, np.float32)) / np.array(scaling.scale, np.float32)
    if spec.dtype.kind == "f":
        return real.astype(spec.dtype)
    limits = np.iinfo(spec.dtype)
    return np.rint(real / (spec.scale or 1) + spec.zero_point).clip(limits.min, limits.max).astype(spec.dtype)
