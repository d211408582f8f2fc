"""Runs each of `litegpu run`'s files: pictures through a vision task, and the rest through the plain model."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from ..api.conversion import TensorSpec
from ..api.model import Model, load
from ..bundles.archive import is_archive
from ..errors import Error, InputError
from ..options import Options
from ..runtime.report import Report
from ..tflite.source import Source
from ..verify.subject import Subject
from ..vision import Result, Task, read_video
from ..vision.kinds import Choice, choose
from ..vision.label_lists import Labels
from ..vision.media import SOUND_SUFFIXES, VIDEO_SUFFIXES
from ..vision.photos import picture_suffixes, read_picture
from ..vision.pixels import Scaling, layout_of, stores_pixels
from ..vision.settings import MAX_RESULTS, Settings
from ..vision.video import count_frames
from .inputs import ARRAY_SUFFIXES, Arrays, Call, Reader
from .sound import Windows, windows_for

_KEYWORD = re.compile(r"\b(mean|scale|kind|detector)=")


@dataclass
class Moment:
    """A call, a frame of a video, or a window of sound."""

    # For how long it lasts; None if it is the file's only one by nature.
    seconds: float | None = None
    frame: np.ndarray | None = None
    outputs: Arrays | None = None
    result: Result | None = None
    ms: float = 0.0


class Answerer(contextlib.ExitStack):
    """`subject` is None for two models, which only run as a task."""

    def __init__(
        self,
        path: Path,
        signature: str | None,
        scaling: Scaling | None,
        settings: Settings,
        top: int,
        sample_rate: int | None,
    ) -> None:
        super().__init__()
        paired = settings.detector is not None or is_archive(Source(path).read())
        if paired and signature is not None:
            raise InputError("--signature is for a single model, not for a detector with a landmark model")
        self.subject = None if paired else Subject(path, signature)
        self.reader = Reader(self.subject, scaling) if self.subject else None
        self.labels = settings.read_labels()
        if self.labels is None and self.reader and self.reader.metadata.labels:
            self.labels = Labels("the model's labels", list(self.reader.metadata.labels), None)
        self.top = top
        self.model: Model | None = None
        self.task: Task | None = None
        self._path, self._scaling, self._settings, self._sample_rate = path, scaling, settings, sample_rate
        self._one_input = self.subject is None or len(self.subject.inputs) == 1
        self._takes_frames = self.subject is None or (self._one_input and _takes_pictures(self.subject.inputs[0]))
        self._every_output = False

    @property
    def suffixes(self) -> set[str]:
        """Of the files in a folder that are meant for this model."""
        found = picture_suffixes() | (ARRAY_SUFFIXES if self.subject else set())
        return found | (VIDEO_SUFFIXES if self._takes_frames else SOUND_SUFFIXES if self._one_input else set())

    def open(self, calls: Sequence[Call], options: Options, wanted: str) -> None:
        """Loads what `calls` need, for results that are `wanted` as "arrays", a "drawing", a "table" or "text"."""
        media = {medium for call in calls for medium in call.media}
        self._every_output = wanted == "arrays"
        if wanted == "drawing" and not self._takes_frames:
            raise InputError("the model does not take one picture, so nothing can be drawn; save a .csv or .json")
        if self.subject is None or wanted == "drawing" or (self._takes_frames and media & {"picture", "video"}):
            choice = self._choice(wanted, "video" in media)
            if choice and choice.kind == "embedding" and wanted == "drawing":
                raise InputError("an embedding cannot be drawn; save it as .csv, .json or .npy")
            self.task = self.enter_context(Task(choice, options)) if choice else None
        if self.subject and (self.task is None or wanted in ("arrays", "text") or media - {"picture", "video"}):
            self.model = self.enter_context(load(self.subject.data, options))

    def _choice(self, wanted: str, has_video: bool) -> Choice | None:
        settings, scaling = self._settings, self._scaling or self._usual_scaling()
        asked = (settings.kind, settings.threshold) != (None, None) or self.subject is None or wanted == "drawing"
        settings = replace(settings, mean=scaling.mean, scale=scaling.scale) if scaling else settings
        try:
            source = self.subject.data if self.subject else self._path
            choice = choose(source, settings)
            if choice.kind == "classification":
                choice = choose(source, replace(settings, max_results=min(self.top, MAX_RESULTS)))
        except Error as error:
            if asked:
                raise type(error)(_KEYWORD.sub(r"--\1", str(error))) from error
            return None
        # Any vector or map would pass for classes or a mask, so those take labels, or a wish for an answer.
        plain = choice.kind in ("classification", "segmentation") and self.labels is None
        return None if plain and not (asked or has_video or wanted == "table") else choice

    def _usual_scaling(self) -> Scaling | None:
        """What a single model gets if its file is silent. The command says so, and `vision.load` would refuse."""
        if not (self.subject and self.reader and self._takes_frames) or self.reader.metadata.mean is not None:
            return None
        spec = self.subject.inputs[0]
        if spec.dtype.kind == "f":
            return Scaling()
        if stores_pixels(spec) or (spec.scale is not None and spec.dtype.itemsize > 1):
            return None
        return Scaling([spec.zero_point + 128 * (spec.dtype == np.int8)], [1 / (spec.scale or 1)])

    @property
    def report(self) -> Report:
        ran = self.task or self.model
        assert ran is not None
        return ran.report

    def steps(self, call: Call) -> int:
        """About how many moments it has."""
        with contextlib.suppress(InputError):
            if self._one_input and call.media == {"sound"}:
                return self._windows().count(call.files[0]) or 1
            if self._takes_frames and call.files[0].suffix.lower() in (".gif", ".tif", ".tiff", *VIDEO_SUFFIXES):
                return count_frames(call.files[0]) or 1
        return 1

    def is_sequence(self, call: Call) -> bool:
        if not self._one_input or call.media == {"array"}:
            return False
        return call.media != {"picture"} or count_frames(call.files[0]) != 1

    def moments(self, call: Call) -> Iterator[Moment]:
        for each in (self.model, self.task) if self.subject and self.subject.has_state else ():
            if each is not None:
                each.reset()
        if self._one_input and call.media == {"sound"}:
            for window, seconds in self._windows().read(call.files[0]):
                yield self._plain(Moment(seconds), [window])
        elif self._takes_frames and call.media != {"array"}:
            yield from self._frames(call.files[0], self.is_sequence(call))
        elif self.reader is None:
            raise InputError(f"{call} holds arrays, but a detector with a landmark model takes pictures and videos")
        elif self._one_input and call.media == {"video"}:
            raise InputError(f"{call} is a video, but the model takes no pictures")
        else:
            yield self._plain(Moment(), self.reader.read(call))

    def _windows(self) -> Windows:
        if self.subject is None or self.reader is None or self._takes_frames:
            raise InputError("the file is sound, but the model takes pictures or spectra, not a sound wave")
        return windows_for(self.subject.inputs[0], self.reader.metadata, self._sample_rate)

    def _plain(self, moment: Moment, arrays: Arrays) -> Moment:
        assert self.model is not None
        start = time.perf_counter()
        moment.outputs = self.model(*arrays)
        moment.ms = moment.ms or (time.perf_counter() - start) * 1e3
        return moment

    def _frames(self, path: Path, moving: bool) -> Iterator[Moment]:
        timed = read_video(path) if moving else iter([(np.asarray(read_picture(path)), None)])
        moments: Iterator[Moment] = (Moment(seconds, frame) for frame, seconds in timed)
        for number, moment in enumerate(_answered(self.task, moments) if self.task else moments):
            if self.model and self.reader and (self.task is None or self._every_output or number == 0):
                assert moment.frame is not None
                self._plain(moment, [self.reader.from_picture(Image.fromarray(moment.frame))])
            yield moment


def _takes_pictures(spec: TensorSpec) -> bool:
    """A batch of waves, such as [-1, 43844, 1], would otherwise pass for a grey picture of any height."""
    return layout_of(spec) is not None and not (
        len(spec.shape) == 3 and spec.shape[::2] == (-1, 1) and spec.shape[1] > 1
    )


def _answered(task: Task, moments: Iterator[Moment]) -> Iterator[Moment]:
    """Times the task alone, though it reads ahead in `moments`."""
    waiting, reading = [next(moments)], 0.0

    def frames() -> Iterator[tuple[np.ndarray | None, float | None]]:
        nonlocal reading
        yield waiting[0].frame, waiting[0].seconds
        while True:
            start = time.perf_counter()
            moment = next(moments, None)
            reading += time.perf_counter() - start
            if moment is None:
                return
            waiting.append(moment)
            yield moment.frame, moment.seconds

    # A single picture has nothing to track or to overlap with.
    results = task.map(frames()) if waiting[0].seconds else (task(frame) for frame, _ in frames())
    start = time.perf_counter()
    for result in results:
        moment = waiting.pop(0)
        moment.result, moment.ms = result, (time.perf_counter() - start - reading) * 1e3
        yield moment
        start, reading = time.perf_counter(), 0.0
