"""Sound files, resampled and cut into the windows that a model takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..api.conversion import TensorSpec
from ..bundles.metadata import Metadata
from ..errors import InputError
from ..vision.media import opened_stream, pyav, stated_seconds

MAX_SAMPLE_RATE = 768_000


@dataclass(frozen=True)
class Windows:
    """They follow each other without overlap, and the last is filled up with silence."""

    spec: TensorSpec
    rate: int
    channels: int
    length: int

    def count(self, path: Path) -> int:
        """As the file says."""
        with opened_stream(path, "audio") as stream:
            return math.ceil((stated_seconds(stream) or 0) * self.rate / self.length)

    def read(self, path: Path) -> Iterator[tuple[np.ndarray, float]]:
        """Each window, and the seconds of the file that it holds."""
        waiting, total = np.empty((0, self.channels), np.float32), 0
        for piece in self._pieces(path):
            waiting, total = np.concatenate([waiting, piece]), total + len(piece)
            while len(waiting) >= self.length:
                yield self._stored(waiting[: self.length]), self.length / self.rate
                waiting = waiting[self.length :]
        if not total:
            raise InputError(f"cannot read {path}: it holds no sound")
        if len(waiting):
            yield self._stored(np.pad(waiting, ((0, self.length - len(waiting)), (0, 0)))), len(waiting) / self.rate

    def _pieces(self, path: Path) -> Iterator[np.ndarray]:
        with opened_stream(path, "audio") as stream:
            _refuse_cut_wave(path)
            resampler = pyav(f"read {path}").AudioResampler("flt", None, self.rate)
            for frame in itertools.chain(stream.container.decode(stream), [None]):
                for piece in resampler.resample(frame):
                    samples = piece.to_ndarray().reshape(piece.samples, -1)
                    # FFmpeg's own mix of the channels would be louder than their mean.
                    if samples.shape[1] != self.channels:
                        samples = samples.mean(1, keepdims=True).repeat(self.channels, 1)
                    yield samples

    def _stored(self, samples: np.ndarray) -> np.ndarray:
        spec = self.spec
        if spec.dtype.kind != "f":
            limits = np.iinfo(spec.dtype)
            samples = np.rint(samples / (spec.scale or 2.0**-15) + spec.zero_point).clip(limits.min, limits.max)
        shape = _shape(spec, self.length)
        planar = self.channels > 1 and shape[-1] == self.length
        return (samples.T if planar else samples).astype(spec.dtype).reshape(shape)


def _refuse_cut_wave(path: Path) -> None:
    """FFmpeg takes what is there. Some writers count the header, and one to a pipe claims 2 GB or more."""
    with path.open("rb") as file:
        start = file.read(8)
    stated, size = int.from_bytes(start[4:], "little"), path.stat().st_size
    if start[:4] == b"RIFF" and size + 64 < stated < 0x7FFF0000:
        raise InputError(f"cannot read {path}: it is cut short, after {size:,} of {stated + 8:,} bytes")


def _shape(spec: TensorSpec, length: int) -> list[int]:
    """Of the open axes, the last is the length if no other axis is long."""
    shape = [abs(size) for size in spec.shape]
    if max(shape) == 1:
        shape[max(axis for axis, size in enumerate(spec.shape) if size == -1)] = length
    return shape


def windows_for(spec: TensorSpec, metadata: Metadata, rate: int | None) -> Windows:
    """`rate` is what the user asked for. A model that takes any length gets a second at a time."""
    channels, rate = metadata.channels or 1, rate or metadata.sample_rate
    long_axes = [size for size in spec.shape if size > 1 and size != channels]
    is_wave = spec.dtype.kind == "f" or spec.scale is not None or spec.dtype == np.int16
    any_length = not long_axes and -1 in spec.shape and channels == 1
    if not is_wave or not (len(long_axes) == 1 or any_length) or abs(math.prod(spec.shape)) % channels:
        raise InputError(f"the model takes {spec.dtype}{list(spec.shape)}, which is no sound wave")
    if rate is None:
        raise InputError("the model does not say how many samples a second it takes; pass --sample-rate")
    if rate > MAX_SAMPLE_RATE:
        raise InputError(f"{rate:,} samples a second are above litegpu's limit of {MAX_SAMPLE_RATE:,}")
    return Windows(spec, rate, channels, rate if any_length else abs(math.prod(spec.shape)) // channels)
