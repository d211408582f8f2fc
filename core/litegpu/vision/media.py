"""Opens video and sound files through PyAV, which the `media` extra installs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError

VIDEO_SUFFIXES = {
    ".3gp",
    ".avi",
    ".flv",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".webm",
    ".wmv",
}
SOUND_SUFFIXES = {".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".wma"}


def pyav(purpose: str) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(
            f"cannot {purpose}: that needs PyAV; install litegpu's `media` extra, or `pip install av`"
        ) from None
    return av


def refuse_empty(path: str | os.PathLike[str]) -> None:
    if os.path.isfile(path) and not os.path.getsize(path):
        raise InputError(f"cannot read {path}: the file is empty")


@contextmanager
def opened_stream(path: str | os.PathLike[str], kind: str) -> Iterator[Any]:
    """The file's first "video" or "audio" stream. What goes wrong in decoding it is put down to the file."""
    av = pyav(f"read {path}")
    refuse_empty(path)
    try:
        # As a file object, since FFmpeg takes some names for addresses; and a playlist may lead nowhere else.
        with (
            open(path, "rb") as file,
            av.open(file, container_options={"protocol_whitelist": "none"}, metadata_errors="replace") as container,
        ):
            streams = getattr(container.streams, kind)
            if not streams or streams[0].codec_context is None:
                raise InputError(
                    f"cannot read {path}: it holds no {'sound' if kind == 'audio' else kind} that PyAV knows"
                )
            yield streams[0]
    except InputError:
        raise
    except (av.FFmpegError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: it is damaged or of an unknown format ({why})") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def stated_seconds(stream: Any) -> float | None:
    """The length that the file claims for a stream."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    container = stream.container
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None
