"""A picture as the input of a plain model call, for the commands that show or compare a model's own outputs."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from ..api.conversion import TensorSpec
from ..errors import InputError
from ..graph import Shape
from ..ops.frames import scale_pixels
from ..vision.photos import picture_suffixes, read_picture
from ..vision.pixels import Scaling, layout_of, stored_affine

# Released programs import these from here.
__all__ = ["Scaling", "parse_scaling", "picture_suffixes", "read_picture", "to_input"]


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
        raise InputError(f"input {spec.key!r} is {spec.dtype}{list(spec.shape)}, which no picture fits; pass a .npy")
    sizes = {"N": 1, "C": 1} | dict(zip(layout, spec.shape, strict=True))
    width, height = (sizes[axis] if sizes[axis] > 0 else own for axis, own in zip("WH", picture.size, strict=True))
    picture = picture.convert("L") if sizes["C"] == 1 else picture
    pixels = np.atleast_3d(np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32))
    if scaling is None and spec.scale is not None and spec.dtype == np.int16:
        # Their steps are symmetric about zero, so there is no range that pixels plainly fill.
        raise InputError(f"input {spec.key!r} is quantised to 16 bits; say what it expects with --mean and --scale")
    gain, bias = stored_affine(spec, sizes["C"], scaling or (Scaling() if spec.dtype.kind == "f" else None))
    array = scale_pixels(np.pad(pixels, [(0, 0), (0, 0), (0, int(sizes["C"] == 4))]), gain, bias, spec.dtype)
    if layout.endswith("CHW"):
        array = array.transpose(2, 0, 1)
    shape: Shape = tuple({"N": max(sizes["N"], 1), "H": height, "W": width, "C": sizes["C"]}[axis] for axis in layout)
    return np.broadcast_to(array if "C" in layout else array[..., 0], shape).copy()
