"""Frames from and to videos, animations and folders. Each comes with the seconds for which it shows."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from ..errors import InputError
from .intake import as_frame, with_seconds
from .media import VIDEO_SUFFIXES, opened_stream, pyav, stated_seconds
from .photos import opened_picture, pages_of, picture_suffixes, upright_rgb

Frames = Iterator[tuple[np.ndarray, float]]

_USUAL_SECONDS = 1 / 25
_TICK = Fraction(1, 60000)
# A GIF counts hundredths of a second in 16 bits, and browsers show a frame of less than two for ten.
_GIF_HUNDREDTHS = (2, 2**16 - 1)
# FFmpeg's format and codec for each suffix.
_WRITERS = {
    ".m4v": ("mp4", "h264"),
    ".mkv": ("matroska", "h264"),
    ".mov": ("mov", "h264"),
    ".mp4": ("mp4", "h264"),
    ".webm": ("webm", "libvpx-vp9"),
}
WRITABLE_SUFFIXES = {".gif", *_WRITERS}


def count_frames(path: Path) -> int | None:
    """As the file says; None for a video that does not."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        with opened_stream(path, "video") as stream:
            return stream.frames or round((stated_seconds(stream) or 0) * (stream.average_rate or 0)) or None
    with opened_picture(path) as opened:
        return len(pages_of(opened))


def read_video(path: str | os.PathLike[str]) -> Frames:
    """Each upright RGB frame of a video, an animation, a TIFF or a folder, with the seconds for which it shows."""
    path = Path(path)
    if path.is_dir():
        files = [file for file in path.glob("[!.]*") if file.suffix.lower() in picture_suffixes()]
        if not files:
            raise InputError(f"{path} holds no pictures")
        # 2.png comes before 10.png.
        for file in sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)):
            yield from read_video(file)
    elif path.suffix.lower() in picture_suffixes():
        with opened_picture(path) as opened:
            for page in pages_of(opened):
                opened.seek(page)
                yield np.asarray(upright_rgb(opened)), opened.info.get("duration", 0) / 1000 or _USUAL_SECONDS
    else:
        yield from _decoded(path)


def _decoded(path: Path) -> Frames:
    with opened_stream(path, "video") as stream:
        usual, clock = float(1 / stream.average_rate) if stream.average_rate else _USUAL_SECONDS, 0.0
        for frame, following in itertools.pairwise(itertools.chain(stream.container.decode(stream), [None])):
            assert frame is not None
            if following is not None and None not in (frame.time, following.time):
                seconds = following.time - frame.time
            else:
                seconds = float((frame.duration or 0) * stream.time_base)
            seconds = seconds if seconds > 0 else usual
            clock += seconds
            # Phones store upright video sideways, with a note of the angle.
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), seconds
        if not clock:
            raise InputError(f"cannot read {path}: it holds no frames")
        if clock + 3 * usual < 0.9 * (stated := stated_seconds(stream) or 0):
            raise InputError(f"cannot read {path}: it is cut short, after {clock:.1f} of {stated:.1f} seconds")


def write_video(path: str | os.PathLike[str], frames: Iterable[tuple[Any, float]]) -> None:
    """Writes frames, each with its seconds, to a new video or GIF. There is no sound."""
    path = Path(path)
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"cannot write {path}: a video's name ends in one of {', '.join(sorted(WRITABLE_SUFFIXES))}")
    try:
        file = path.open("xb")
    except FileExistsError:
        raise InputError(f"{path} is already there; choose another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    try:
        with file:
            encode_video(file, path, frames)
    except BaseException:
        path.unlink()
        raise


def encode_video(file: IO[bytes], name: Path, frames: Iterable[tuple[Any, float]]) -> None:
    """`name` gives the format. Every frame takes the size of the first."""
    pictures = ((as_frame(frame).picture(), seconds) for frame, seconds in map(with_seconds, frames))
    first = next(pictures, None)
    if first is None:
        raise InputError(f"cannot write {name}: there are no frames")
    if name.suffix.lower() == ".gif":
        # Held with a palette, at a third of the memory.
        stills = [(p.resize(first[0].size).quantize(), s) for p, s in itertools.chain([first], pictures)]
        times = _gif_milliseconds([seconds for _, seconds in stills])
        stills[0][0].save(file, "GIF", save_all=True, append_images=[p for p, _ in stills[1:]], duration=times, loop=0)
    else:
        _encode(file, name, first, pictures)


def _gif_milliseconds(seconds: list[float]) -> list[int]:
    """Each frame makes up for the rounding of those before it, so that the pace is kept."""
    times, shown, (least, most) = [], 0, _GIF_HUNDREDTHS
    for end in itertools.accumulate(seconds):
        times.append(10 * max(round(100 * end) - shown, least))
        shown += times[-1] // 10
    if max(times) > 10 * most:
        raise InputError(f"a GIF shows a frame for at most {most // 100} seconds, not for {max(seconds):g}")
    return times


def _encode(
    file: IO[bytes], name: Path, first: tuple[Image.Image, float], rest: Iterable[tuple[Image.Image, float]]
) -> None:
    av, (form, codec) = pyav(f"write {name}"), _WRITERS[name.suffix.lower()]
    try:
        with av.open(file, "w", form) as video:
            stream, clock, ticks = video.add_stream(codec, Fraction(1 / first[1]).limit_denominator(1001)), 0.0, -1
            lengths: dict[int, int] = {}

            def mux(packets: list[Any]) -> None:
                # Else the last frame would show for as long as the first.
                for packet in packets:
                    packet.duration = lengths.pop(packet.pts)
                    video.mux(packet)

            # Encoders want even sizes.
            stream.width, stream.height = (side + side % 2 for side in first[0].size)
            stream.codec_context.time_base = _TICK
            for picture, seconds in itertools.chain([first], rest):
                frame, ticks = av.VideoFrame.from_image(picture), max(round(clock / _TICK), ticks + 1)
                frame.pts, frame.time_base = ticks, _TICK
                lengths[ticks] = max(round(seconds / _TICK), 1)
                mux(stream.encode(frame))
                clock += seconds
            mux(stream.encode())
    except av.FFmpegError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from error
