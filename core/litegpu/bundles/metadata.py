"""What a model's file says of its own inputs and outputs. Metadata that is damaged counts as absent."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import Error
from ..graph import ModelDef
from .archive import Archive
from .fields import DAMAGE, Table

# Of the packed files that are read; larger ones are left out.
MAX_PACKED_BYTES = 2**24
# The numbers of fields, union members and enum values are those of TensorFlow Lite's metadata schema.
_BOUNDING_BOX, _AUDIO = 3, 4
_NORMALIZATION, _CALIBRATION, _THRESHOLDING = 1, 2, 3
_AXIS_LABELS, _VALUE_LABELS, _CALIBRATION_FILE = 2, 3, 4
_TRANSFORMS = ("identity", "log", "inverse_logistic")


@dataclass(frozen=True)
class Calibration:
    """score' = scale * logistic(slope * transform(score) + offset), with a line of `file` for each class."""

    transform: str
    default: float
    file: str


@dataclass(frozen=True)
class TensorMetadata:
    name: str = ""
    # real = (pixel - mean) / scale, with one number or one for each channel.
    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    labels: tuple[str, ...] = field(default=(), repr=False)
    threshold: float | None = None
    calibration: Calibration | None = None
    # Where left, top, right and bottom lie in a box.
    box_order: tuple[int, ...] | None = None
    sample_rate: int | None = None
    channels: int | None = None


@dataclass(frozen=True)
class Metadata:
    """`mean`, `scale`, `sample_rate` and `channels` are the first input's, and `labels` the first of any output."""

    name: str = ""
    description: str = ""
    labels: tuple[str, ...] = field(default=(), repr=False)
    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    sample_rate: int | None = None
    channels: int | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    inputs: tuple[TensorMetadata, ...] = field(default=(), repr=False)
    outputs: tuple[TensorMetadata, ...] = field(default=(), repr=False)
    # Further FlatBuffers by name, such as a detector's anchors.
    custom: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def input(self, position: int) -> TensorMetadata:
        return self.inputs[position] if position < len(self.inputs) else TensorMetadata()

    def output(self, position: int) -> TensorMetadata:
        return self.outputs[position] if position < len(self.outputs) else TensorMetadata()


def described_by(definition: ModelDef) -> bytes:
    return bytes(definition.metadata.get("TFLITE_METADATA", b""))


def read_metadata(data: bytes | memoryview, description: bytes) -> Metadata:
    """`description` is what `described_by` finds in `data`. The result keeps none of the model's own bytes alive."""
    files: dict[str, bytes] = {}
    with contextlib.suppress(Error):
        archive, room = Archive(data), MAX_PACKED_BYTES
        for name in archive:
            if archive.size(name) <= room:
                files[name], room = archive[name], room - archive.size(name)
    texts = {name: _lines(content) for name, content in files.items() if name.endswith(".txt")}
    with contextlib.suppress(*DAMAGE):
        root = Table(description)
        graph = root.tables(3)[0]
        inputs, outputs = (tuple(_tensor(each, files, texts) for each in graph.tables(side)) for side in (2, 3))
        first = inputs[0] if inputs else TensorMetadata()
        return Metadata(
            root.text(0),
            root.text(1),
            next((each.labels for each in outputs if each.labels), ()) or _exported_names(files),
            first.mean,
            first.scale,
            first.sample_rate,
            first.channels,
            files,
            inputs,
            outputs,
            {each.text(0): each.raw(1) for each in graph.tables(9)},
        )
    return Metadata(labels=_exported_names(files) or next(iter(texts.values()), ()), files=files)


def _lines(content: bytes) -> tuple[str, ...]:
    return tuple(line.strip() for line in content.decode("utf-8-sig", "replace").rstrip().splitlines())


def _exported_names(files: Mapping[str, bytes]) -> tuple[str, ...]:
    """Ultralytics appends a JSON file instead of metadata."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        names = json.loads(files["metadata.json"])["names"]
        return tuple(str(names[str(index)]) for index in range(len(names)))
    return ()


def _tensor(table: Table, files: Mapping[str, bytes], texts: dict[str, tuple[str, ...]]) -> TensorMetadata:
    units = {unit.number(0, "B"): unit.table(1) for unit in table.tables(4)}
    # The first file of each type; later ones are translations.
    named = {each.number(2, "b"): each.text(0) for each in reversed(table.tables(6))}
    content = table.table(3)
    kind, properties = content.number(0, "B"), content.table(1)

    mean = scale = calibration = None
    if unit := units.get(_NORMALIZATION):
        mean, scale = unit.numbers(0, "f"), unit.numbers(1, "f")
        if not (mean and scale and all(scale) and all(map(math.isfinite, mean + scale))):
            mean = scale = None
    if unit := units.get(_CALIBRATION):
        calibration = Calibration(
            _TRANSFORMS[unit.number(0, "B")], unit.number(1, "f"), named.get(_CALIBRATION_FILE, "")
        )
    label_file = named.get(_AXIS_LABELS) or named.get(_VALUE_LABELS, "")
    if label_file in files and label_file not in texts:
        texts[label_file] = _lines(files[label_file])
    return TensorMetadata(
        table.text(0),
        mean,
        scale,
        texts.get(label_file, ()),
        units[_THRESHOLDING].number(0, "f") if _THRESHOLDING in units else None,
        calibration,
        (properties.numbers(0, "I") or (0, 1, 2, 3)) if kind == _BOUNDING_BOX else None,
        (properties.number(0, "I") or None) if kind == _AUDIO else None,
        (properties.number(1, "I") or None) if kind == _AUDIO else None,
    )
