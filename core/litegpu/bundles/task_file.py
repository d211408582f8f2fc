"""MediaPipe's `.task` bundles of a detector and a landmark model."""

from __future__ import annotations

from pathlib import PurePosixPath

from ..errors import ModelError
from .archive import Archive

_SUBJECTS = ("face", "hand", "pose")
_MOST_NAMES_LISTED = 8


def landmark_models(data: bytes | memoryview) -> tuple[bytes, bytes]:
    """The detector and the landmark model. They may lie in a folder, as they do once unpacked and zipped again."""
    archive = Archive(data)
    paths = {PurePosixPath(path).name: path for path in archive}
    wanted = {subject: (f"{subject}_detector.tflite", f"{subject}_landmarks_detector.tflite") for subject in _SUBJECTS}
    present = [names for names in wanted.values() if paths.keys() & names]
    if len(present) == 1:
        if missing := [name for name in present[0] if name not in paths]:
            raise ModelError(f"the bundle lacks {missing[0]}")
        detector, landmarks = (archive[paths[name]] for name in present[0])
        return detector, landmarks
    held = ", ".join(map(repr, list(archive)[:_MOST_NAMES_LISTED])) or "nothing"
    more = " and more" if len(archive) > _MOST_NAMES_LISTED else ""
    raise ModelError(
        f"it is a zip archive, but no bundle of one face, hand or pose landmarker: it holds {held}{more}. "
        "If a .tflite or .task file is among them, unpack that and load it"
    )
