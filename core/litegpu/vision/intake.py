"""What callers pass as a frame, checked and described."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from ..api.conversion import as_array
from ..device.arrays import DeviceArray
from ..errors import InputError
from ..ops.frames import FrameLayout, colours_at
from .photos import read_picture, upright_rgb
from .settings import check_choice, numbers

# Kernels hold a place in the frame in a float, and an index into it in 32 bits.
MAX_SIDE = 2**16
MAX_BYTES = 2**29


@dataclass(frozen=True)
class Frame:
    data: np.ndarray | DeviceArray
    layout: FrameLayout

    def picture(self) -> Image.Image:
        layout, data = self.layout, np.asarray(self.data)
        if layout == FrameLayout(layout.width, layout.height):
            return Image.fromarray(data)
        rows, columns = np.indices((layout.height, layout.width), np.int32)
        return Image.fromarray(np.rint(colours_at(data, layout, columns, rows)).astype(np.uint8))


def as_frame(value: Any, format: str | None = None) -> Frame:
    """`format` is that of an array. Without it, one channel is grey and more are RGB."""
    check_choice("format", format)
    if isinstance(value, str | os.PathLike):
        value, format = np.asarray(read_picture(value)), None
    elif isinstance(value, Image.Image):
        try:
            value, format = np.asarray(upright_rgb(value)), None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the picture: {error}") from error
    elif isinstance(value, np.ndarray):
        value = np.asarray(value)  # A subclass may not flatten.
    elif not isinstance(value, DeviceArray):
        if not hasattr(value, "__array__"):
            raise InputError(
                f"a frame is a uint8 array, a Pillow image or a picture's path, not {type(value).__name__}"
            )
        try:
            value = as_array(value)
        except Exception as error:
            raise InputError(f"the frame is no array in host memory: {error}") from error
    if value.dtype != np.uint8:
        raise InputError(f"a frame holds uint8 pixels from 0 to 255, not {value.dtype}; the task scales them itself")
    return Frame(value, _layout(value.shape, format))


def with_seconds(item: Any, usual: float | None = None) -> tuple[Any, float]:
    """A frame of a video and the seconds for which it shows. With `usual`, the frame may come alone."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        if usual is None:
            raise InputError("each frame comes with the seconds for which it shows, as in (frame, 1 / 30)")
        return item, usual
    frame, seconds = item
    if not isinstance(seconds, int | float | np.floating) or not 0 < seconds < 1e6:
        given = repr(seconds) if np.isscalar(seconds) else type(seconds).__name__
        raise InputError(f"each frame comes with the seconds for which it shows, not with {given}")
    return frame, float(seconds)


@lru_cache(maxsize=32)
def _layout(shape: tuple[int, ...], format: str | None) -> FrameLayout:
    if 0 in shape:
        raise InputError(f"the frame is empty: its shape is {list(shape)}")
    if len(shape) not in (2, 3) or (*shape, 1)[2] not in (1, 3, 4):
        mend = "; move the channels last with x.transpose(1, 2, 0)" if len(shape) == 3 and shape[0] in (1, 3, 4) else ""
        mend = "; pass one frame, or several to map()" if len(shape) == 4 else mend
        raise InputError(f"a frame has shape [height, width] or [height, width, 1, 3 or 4], not {list(shape)}{mend}")
    height, width, channels = (*shape, 1)[:3]
    if max(height, width) > MAX_SIDE or height * width * channels > MAX_BYTES:
        limits = f"{MAX_SIDE:,} pixels a side and {MAX_BYTES >> 20} MiB"
        raise InputError(f"a frame of shape {list(shape)} is above litegpu's limit of {limits}")
    if format == "nv12":
        if channels != 1 or height % 3 or width % 2:
            raise InputError(f"an NV12 frame has shape [height * 3 / 2, width], both even, not {list(shape)}")
        return FrameLayout(width, height * 2 // 3, 1, nv12=1)
    if channels == 1:
        return FrameLayout(width, height, 1, 0, 0, 0)
    if format == "grey":
        raise InputError(f"a grey frame has shape [height, width], not {list(shape)}")
    return FrameLayout(width, height, channels, *((2, 1, 0) if format == "bgr" else (0, 1, 2)))


def region_of(layout: FrameLayout, crop: Any, rotation: Any, fit: str, aspect: float) -> np.ndarray:
    """What a model whose width is `aspect` times its height sees of the frame."""
    left, top, right, bottom = (0, 0, layout.width, layout.height) if crop is None else numbers("crop", crop, 4)
    wide, high, cos, sin = right - left, bottom - top, 1.0, 0.0
    if wide <= 0 or high <= 0:
        raise InputError(f"crop must be (left, top, right, bottom) with some area, not {crop!r}")
    if right <= 0 or bottom <= 0 or left >= layout.width or top >= layout.height:
        raise InputError(f"crop {crop!r} lies outside the frame of {layout.width} x {layout.height} pixels")
    if type(rotation) is not int or rotation:
        # To turn the picture clockwise is to turn the region the other way.
        angle = -math.radians(numbers("rotation", rotation, 1)[0])
        cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
        if abs(sin) > abs(cos):
            wide, high = high, wide
    if fit != "stretch":
        wide = (max if fit == "letterbox" else min)(wide, high * aspect)
        high = wide / aspect
    return np.array([[(left + right) / 2, (top + bottom) / 2, wide, high, cos, sin]], np.float32)
