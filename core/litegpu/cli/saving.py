"""Where `litegpu run` puts its results: arrays, drawings or a table, by the name that it is given."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from ..verify.subject import Subject
from ..vision.media import VIDEO_SUFFIXES
from ..vision.video import WRITABLE_SUFFIXES, encode_video
from .answering import Moment
from .files import check_targets, created
from .inputs import ARRAY_SUFFIXES, Call
from .records import Record
from .spreadsheet import as_csv
from .terminal import json_text

_PICTURE_FORMATS = {".bmp": "BMP", ".jpeg": "JPEG", ".jpg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_EACH_NAME = "{}"


class Saver:
    def __init__(self, output: Path | None, overwrite: bool) -> None:
        self._output, self._overwrite = output, overwrite
        self._suffix = "" if output is None or output.is_dir() else output.suffix.lower()
        self._targets: dict[Call, Path] = {}
        self.wanted = "text" if output is None else "arrays"
        if self._suffix in (".csv", ".json"):
            self.wanted = "table"
        elif self._suffix in _PICTURE_FORMATS or self._suffix in WRITABLE_SUFFIXES:
            self.wanted = "drawing"
        elif self._suffix in VIDEO_SUFFIXES:
            raise InputError(
                f"cannot write {output}: a video's name ends in one of {', '.join(sorted(WRITABLE_SUFFIXES))}"
            )

    def plan(self, subject: Subject | None, calls: Sequence[Call]) -> None:
        """Refuses before the work begins what would be refused at its end."""
        output = self._output
        if output is None:
            return
        if self.wanted == "arrays" and self._suffix not in ARRAY_SUFFIXES:
            # The input's own suffix stays, so that cat.png and cat.jpg do not meet.
            self._targets = {call: output / f"{call.name}.npz" for call in calls}
        elif self.wanted == "drawing" and _EACH_NAME in str(output):
            self._targets = {call: Path(str(output).replace(_EACH_NAME, str(call.name))) for call in calls}
        elif self.wanted != "table":
            if len(calls) > 1:
                mend = (
                    "name a folder"
                    if self.wanted == "arrays"
                    else f"use a name such as 'drawn/{_EACH_NAME}{self._suffix}'"
                )
                raise InputError(f"{output} can hold the results of one input, not of {len(calls)}; {mend}")
            self._targets = {calls[0]: output}
        if self._suffix == ".npy" and (subject is None or len(subject.outputs) != 1):
            count = len(subject.outputs) if subject else "several"
            raise InputError(f"a .npy file holds one array, but the model has {count} outputs; use .npz")
        targets = list(self._targets.values()) or [output]
        if self.wanted == "drawing":
            inputs = {os.path.realpath(file) for call in calls for file in call.files}
            if lost := next((target for target in targets if os.path.realpath(target) in inputs), None):
                raise InputError(f"{lost} is an input, which a drawing would replace; choose another name")
        check_targets(targets, self._overwrite)

    def save(self, call: Call, moments: Iterable[Moment]) -> str | None:
        """Goes through all of `moments`. An existing file is touched only once they have all come."""
        target = self._targets.get(call)
        if target is None:
            for _ in moments:
                pass
            return None
        with tempfile.TemporaryFile() as draft:
            if self.wanted == "arrays":
                arrays = _arrays(moments)
                np.save(draft, arrays["output_0"]) if self._suffix == ".npy" else np.savez(draft, **arrays)
            elif self._suffix in _PICTURE_FORMATS:
                ((picture, _),) = _drawn(call, moments, still=True)
                picture.save(draft, _PICTURE_FORMATS[self._suffix], quality=92)
            else:
                encode_video(draft, target, _drawn(call, moments, still=False))
            draft.seek(0)
            with created(target, self._overwrite) as file:
                shutil.copyfileobj(draft, file)
        return str(target)

    def save_table(self, document: Record) -> None:
        if self._output is not None and self.wanted == "table":
            text = json_text(document) if self._suffix == ".json" else as_csv(document["results"])
            with created(self._output, self._overwrite) as file:
                file.write(text.encode(errors="backslashreplace"))


def _drawn(call: Call, moments: Iterable[Moment], still: bool) -> Iterator[tuple[Image.Image, float]]:
    for moment in moments:
        if moment.result is None:
            raise InputError(f"{call} is no picture or video, so nothing can be drawn on it; save a .csv or .json")
        if still and moment.seconds is not None:
            raise InputError(f"{call} has several frames, so name a video for it, such as drawn.mp4 or drawn.gif")
        yield moment.result.draw(moment.frame), moment.seconds or 1.0


def _arrays(moments: Iterable[Moment]) -> dict[str, Any]:
    """A model's outputs, with a first axis for a file's frames or windows; or else a row for each subject."""
    columns: dict[str, list[Any]] = {}
    stacked = True
    for number, moment in enumerate(moments):
        if moment.outputs is not None:
            stacked = moment.seconds is not None
            for position, array in enumerate(moment.outputs):
                # As bytes, strings can be read back without unpickling.
                columns.setdefault(f"output_{position}", []).append(
                    array.astype(bytes) if array.dtype == object else array
                )
        elif moment.result is not None:
            found = moment.result.detections
            rows: dict[str, list[Any]] = {"frames": [number] * len(found), "classes": [each.index for each in found]}
            rows |= {"scores": [each.score for each in found], "boxes": [each.box for each in found]}
            for name, values in (
                rows | {"points": moment.result.landmarks or [each.keypoints for each in found]}
            ).items():
                columns.setdefault(name, []).extend(values)
    try:
        return {name: np.array(values) if stacked else values[0] for name, values in columns.items()}
    except ValueError as error:
        raise InputError("the outputs change their shape from frame to frame, so they make no array") from error
