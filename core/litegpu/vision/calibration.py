"""Score calibration, as TFLite's metadata describes it."""

from __future__ import annotations

import numpy as np

from ..bundles.metadata import Metadata
from ..errors import ModelError
from ..graph import Tensor
from .task_graph import Builder

_LEAST_SCORE = 1e-16
_NEVER, _ALWAYS = 3e38, -3e38


def calibrated(b: Builder, scores: Tensor, metadata: Metadata, position: int, classes: Tensor | None = None) -> Tensor:
    """Output `position` has a score for each of `classes`, or else for each class along the last axis."""
    calibration = metadata.output(position).calibration
    if calibration is None:
        return scores
    if calibration.file not in metadata.files:
        raise ModelError(f"the metadata asks for score calibration, but the model lacks the file {calibration.file!r}")
    table = _table(metadata.files[calibration.file], scores.shape[-1] if classes is None else None)
    parts: list[Tensor | np.ndarray] = list(table.T)
    if classes is not None:
        rows = b.op("CAST", b.op("MINIMUM", b.op("RELU", classes), len(table) - 1.0), dtype=np.int32)
        parts = [b.op("GATHER", part, rows) for part in parts]
    scale, slope, offset, least = parts

    def log(values: Tensor) -> Tensor:
        return b.op("LOG", b.op("MAXIMUM", values, _LEAST_SCORE))

    values = scores if calibration.transform == "identity" else log(scores)
    if calibration.transform == "inverse_logistic":
        values = b.op("SUB", values, log(b.op("SUB", 1.0, scores)))
    values = b.op("MUL", b.op("LOGISTIC", b.op("ADD", b.op("MUL", values, slope), offset)), scale)
    return b.op("SELECT_V2", b.op("LESS", scores, least, dtype=bool), float(calibration.default), values)


def _table(content: bytes, count: int | None) -> np.ndarray:
    """Scale, slope, offset and least score of each class. A class without a line always gets the default."""
    rows = []
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        try:
            row = [float(cell) for cell in line.split(",")] if line.strip() else [0, 0, 0, _NEVER]
        except ValueError:
            row = []
        if len(row) not in (3, 4) or not np.isfinite(row).all():
            raise ModelError(f"line {number} of the model's score calibration must hold 3 or 4 numbers, not {line!r}")
        rows.append([*row, _ALWAYS][:4])
    # The last line may be an empty one.
    if count is not None and count - len(rows) not in (0, 1):
        raise ModelError(f"the model's score calibration has {len(rows)} lines for {count} classes")
    return np.array([*rows, [0, 0, 0, _NEVER]][:count], np.float32)
