"""Gives a model TFLite metadata and packed files, and zips models into bundles."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from ..tflite import read_model, write_model

# A table, by field number. A value is a table, a list of tables, a string, bytes, or a NumPy scalar or array.
Fields = Mapping[int, Any]


def flatbuffer(root: Fields, identifier: bytes = b"M001") -> bytes:
    builder = flatbuffers.Builder()

    def add(value: Any) -> int:
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, bytes | np.ndarray):
            return builder.CreateNumpyVector(np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value)
        if isinstance(value, list):
            items = [add(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        offsets = {field: add(each) for field, each in value.items() if not isinstance(each, np.generic)}
        builder.StartObject(max(value, default=-1) + 1)
        for field, each in value.items():
            if field in offsets:
                builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
            else:
                getattr(builder, f"Prepend{each.dtype.name.capitalize()}Slot")(field, each.item(), None)
        return builder.EndObject()

    builder.Finish(add(root), identifier)
    return bytes(builder.Output())


def picture_input(mean: Any, scale: Any) -> Fields:
    options = {0: np.array(mean, np.float32, ndmin=1), 1: np.array(scale, np.float32, ndmin=1)}
    return {0: "image", 3: {0: np.uint8(2), 1: {0: np.int8(1)}}, 4: [{0: np.uint8(1), 1: options}]}


def sound_input(rate: int, channels: int = 1) -> Fields:
    return {0: "sound", 3: {0: np.uint8(4), 1: {0: np.uint32(rate), 1: np.uint32(channels)}}}


def labelled_output(file: str = "labels.txt", name: str = "scores") -> Fields:
    return {0: name, 6: [{0: file, 2: np.int8(2)}]}


def zipped(files: Mapping[str, bytes | str], after: bytes = b"") -> bytes:
    buffer = io.BytesIO(after)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_metadata(
    data: bytes,
    source: Fields,
    outputs: Sequence[Fields] = (),
    files: Mapping[str, bytes | str] | None = None,
    custom: Mapping[str, bytes] | None = None,
) -> bytes:
    """`source` describes the input. Outputs that are not described get an empty description."""
    definition = read_model(data)
    described = [*outputs, *[{}] * (len(definition.subgraphs[0].outputs) - len(outputs))]
    graph = {2: [source], 3: described, 9: [{0: name, 1: content} for name, content in (custom or {}).items()]}
    definition.metadata["TFLITE_METADATA"] = flatbuffer({3: [graph]})
    return zipped(files, write_model(definition)) if files else write_model(definition)
