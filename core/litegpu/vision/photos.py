"""Pictures as people have them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from ..errors import InputError, PictureWarning
from .media import VIDEO_SUFFIXES, refuse_empty

# Pillow knows these by name, though they are no pictures or need another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
# Phones write these. Where Pillow cannot read them they are listed as unreadable, rather than passed over.
_PHONE_SUFFIXES = {".avif", ".heic", ".heif", ".jxl"}
# Other formats of several pictures hold previews or sizes.
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
# This tag's bits mark a TIFF's previews and masks.
_SUBFILE_TYPE, _NO_PAGE = 254, 0b101


@cache
def picture_suffixes() -> set[str]:
    known = Image.registered_extensions()
    return _PHONE_SUFFIXES | {suffix for suffix, kind in known.items() if kind not in _NOT_PICTURES}


@contextmanager
def opened_picture(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Whatever goes wrong while it is open is put down to the file."""
    refuse_empty(path)
    try:
        with Image.open(path) as opened:
            if opened.format in _NOT_PICTURES:
                raise UnidentifiedImageError
            yield opened
    except UnidentifiedImageError:
        if os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES:
            raise InputError(f"{path} is a video, not one picture; vision.read_video gives its frames") from None
        raise InputError(f"cannot read {path}: it is no picture that Pillow knows; save it as PNG or JPEG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def pages_of(opened: Image.Image) -> Sequence[int]:
    """Where to seek for each frame of an animation, or each page of a TIFF."""
    if not isinstance(opened, TiffImageFile):
        return range(getattr(opened, "n_frames", 1) if opened.format in _ANIMATIONS else 1)
    # The iterator moves `opened` itself from page to page.
    kinds = [opened.tag_v2.get(_SUBFILE_TYPE, 0) for _ in ImageSequence.Iterator(opened)]
    return [number for number, kind in enumerate(kinds) if not kind & _NO_PAGE] or [0]


def read_picture(path: str | os.PathLike[str]) -> Image.Image:
    """Upright, 8-bit RGB, with anything transparent laid over white."""
    with opened_picture(path) as opened:
        pages = pages_of(opened)
        opened.seek(pages[0])
        picture = upright_rgb(opened)
    if len(pages) > 1:
        problem = f"{path} has {len(pages)} pages or frames, and only the first is used here"
        warnings.warn(f"{problem}; `litegpu run` and vision.read_video take them all", PictureWarning, stacklevel=2)
    return picture


def upright_rgb(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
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
