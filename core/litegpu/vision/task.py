"""`vision.load` and the Task that it returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from ..device.opened import out_of_memory
from ..errors import InputError
from ..ops.frames import LAYOUT_FIELDS, REGION_FIELDS, FrameLayout
from ..options import Options
from ..runtime.engine import resolve_options
from ..runtime.report import Report
from ..tflite.source import ModelSource
from .findings import Result
from .intake import as_frame, region_of, with_seconds
from .kinds import Choice, choose
from .landmarks import Landmarker
from .parts import Arrays
from .program import Inputs, Program
from .settings import KEYWORDS, Settings, numbers
from .smoothing import Smoother
from .subjects import HAND, POSE
from .ties import parities

# For each frame: its inputs, its layout, and the seconds for which it shows.
_Calls = Iterator[tuple[Inputs, FrameLayout, float]]

# A new region that overlaps a tracked one by more is the same subject. In a single picture, none is.
_SAME_SUBJECT, _NEVER_THE_SAME = np.array([0.5], np.float32), np.array([2.0], np.float32)


def _described(layout: FrameLayout, crop: Any, rotation: float, fit: str, size: tuple[int, int], words: int) -> Arrays:
    """The layout tensor, which has that many `words`, and the region for a model of that `size`."""
    region, described = region_of(layout, crop, rotation, fit, size[0] / size[1]), np.zeros(words, np.int32)
    described[:LAYOUT_FIELDS] = layout
    if words > LAYOUT_FIELDS and crop is None and type(rotation) is int and not rotation:
        described[LAYOUT_FIELDS:] = 1, *parities(region[0], *size)
    return [described, region]


# A camera's frames are all alike, and a call has few microseconds to spare.
_described_whole = lru_cache(maxsize=32)(_described)


class Task:
    """A model with all that comes before and after it. See docs/vision.md."""

    def __init__(self, choice: Choice, options: Options) -> None:
        self.kind, network, pipeline = choice
        self.options, self.metadata, self.labels = options, network.metadata, pipeline.labels
        self._pipeline, self._format = pipeline, network.settings.format
        self._seen_as = (pipeline.network.width, pipeline.network.height), pipeline.graph.inputs[1].size
        graphs, self._untracked = [pipeline.graph], []
        if isinstance(pipeline, Landmarker) and pipeline.tracking:
            graphs.append(pipeline.tracking)
            self._untracked = [np.zeros((pipeline.slots, REGION_FIELDS), np.float32), _NEVER_THE_SAME]
        self._program = Program(options, graphs, pipeline.gives_mask)

    def _inputs(self, value: Any, format: str | None, crop: Any, rotation: float) -> tuple[Inputs, FrameLayout]:
        frame, fit = as_frame(value, format or self._format), self._pipeline.fit
        if crop is None and type(rotation) is int:
            described = _described_whole(frame.layout, None, rotation, fit, *self._seen_as)
        else:
            described = _described(frame.layout, crop, rotation, fit, *self._seen_as)
        return [frame.data.reshape(-1) if isinstance(frame.data, np.ndarray) else frame.data, *described], frame.layout

    def __call__(self, frame: Any, *, format: str | None = None, crop: Any = None, rotation: float = 0) -> Result:
        """The answer for one frame. The model sees `crop` of it, turned clockwise by `rotation` degrees."""
        inputs, layout = self._inputs(frame, format, crop, rotation)
        return self._pipeline.read(self._program.run(self._pipeline.graph, inputs + self._untracked), layout)

    def map(
        self,
        frames: Iterable[Any],
        *,
        format: str | None = None,
        crop: Any = None,
        rotation: float = 0,
        fps: float = 30,
    ) -> Iterator[Result]:
        """The answer for each frame of a video. Landmarks are tracked; other tasks read their frames one ahead.

        A frame may come with its seconds, as from `read_video`, which then count instead of `fps`.
        """
        if numbers("fps", fps, 1)[0] <= 0:
            raise InputError(f"fps must be positive, not {fps!r}")
        if isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
            raise InputError(f"map takes frames, not {type(frames).__name__}; vision.read_video gives those of a file")
        if isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] in (3, 4):
            raise InputError("map takes several frames, but this is one; call the task with it")
        timed = (with_seconds(each, 1 / fps) for each in frames)
        calls = ((*self._inputs(frame, format, crop, rotation), seconds) for frame, seconds in timed)
        if isinstance(self._pipeline, Landmarker):
            return self._tracked(self._pipeline, calls)
        return self._overlapped(calls)

    def _overlapped(self, calls: _Calls) -> Iterator[Result]:
        layouts: deque[FrameLayout] = deque()

        def noted() -> Iterator[Inputs]:
            for inputs, layout, _ in calls:
                layouts.append(layout)
                yield inputs

        for outputs in self._program.map(self._pipeline.graph, noted()):
            yield self._pipeline.read(outputs, layouts.popleft())

    def _tracked(self, pipeline: Landmarker, calls: _Calls) -> Iterator[Result]:
        """Each subject is looked for where its landmarks were. The detector rests while every slot is taken."""
        # Not when the slots first fill, which would stall the video.
        self._program.compile(pipeline.tracking or pipeline.graph)
        slots: list[int] = []
        size, smoother = None, Smoother()
        for inputs, layout, seconds in calls:
            if size != layout[:2] or not slots:
                size, slots = layout[:2], []
                tracked = np.zeros((pipeline.slots, REGION_FIELDS), np.float32)
                smoother.reset()
            if len(slots) == pipeline.slots:
                following = [inputs[0], inputs[1][:LAYOUT_FIELDS], tracked]
                outputs = self._program.run(pipeline.tracking or pipeline.graph, following)
            else:
                with_detector = [tracked, _SAME_SUBJECT] if pipeline.tracking else []
                outputs = self._program.run(pipeline.graph, inputs + with_detector)
            slots = pipeline.present(outputs)
            tracked, result = pipeline.next_regions(outputs, slots), pipeline.result(outputs, slots)
            if slots and pipeline.slots == 1 and pipeline.subject is not HAND:
                points = result.landmarks[0]
                extent = tracked[0, 2:4] if pipeline.subject is POSE else np.ptp(points[:, :2], axis=0)
                smoother.smooth(points, float(extent.mean()), seconds)
                if result.visibility:
                    smoother.smooth_visibility(result.visibility[0])
            yield result

    @property
    def report(self) -> Report:
        """For the frame that came last."""
        return self._program.report

    def reset(self) -> None:
        """Puts back the state of a model that has any. Each `map` starts its tracking afresh without this."""
        self._program.reset()

    def close(self) -> None:
        self._program.close()

    def __enter__(self) -> Task:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(model: ModelSource, options: Options | None = None, **keywords: Any) -> Task:
    """Loads a .tflite file or a .task bundle. Keywords say what the file does not, or set fields of `Options`."""
    known = [*KEYWORDS, *(field.name for field in fields(Options))]
    if unknown := sorted(keywords.keys() - set(known)):
        raise InputError(f"unknown keyword {unknown[0]!r}; the keywords are {', '.join(known)}")
    settings = Settings(**{name: keywords.pop(name) for name in KEYWORDS if name in keywords})
    options = resolve_options(options, keywords)
    try:
        return Task(choose(model, settings), options)
    except MemoryError as error:
        raise out_of_memory(error) from error
