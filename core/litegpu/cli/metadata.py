"""What a model's file says of its own pre-processing and labels. Metadata that is damaged counts as absent."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib

from flatbuffers import number_types
from flatbuffers.table import Table

from ..graph import ModelDef

# Field numbers of the TensorFlow Lite metadata schema.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS = 3, 2, 4
_UNIT_KIND, _UNIT_OPTIONS = 0, 1
_MEAN, _STD = 0, 1
_NORMALIZATION = 1
_LARGEST_LABEL_FILE = 1 << 24


def _offset(table: Table, field: int) -> int:
    return table.Offset(4 + 2 * field)


def _tables(table: Table, field: int) -> list[Table]:
    offset = _offset(table, field)
    count = table.VectorLen(offset) if offset else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * i)) for i in range(count)]


def _floats(table: Table, field: int) -> list[float]:
    offset = _offset(table, field)
    return table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist() if offset else []


def normalization(definition: ModelDef, position: int) -> tuple[list[float], list[float]] | None:
    """The mean and the divisor for an input of the main graph."""
    data = definition.metadata.get("TFLITE_METADATA", b"")
    try:
        root = Table(data, struct.unpack_from("<I", data)[0])
        described = _tables(_tables(root, _SUBGRAPHS)[0], _INPUTS)[position]
        for unit in _tables(described, _PROCESS_UNITS):
            if unit.GetSlot(4 + 2 * _UNIT_KIND, 0, number_types.Uint8Flags) == _NORMALIZATION:
                options = Table(data, unit.Indirect(unit.Pos + _offset(unit, _UNIT_OPTIONS)))
                mean, std = _floats(options, _MEAN), _floats(options, _STD)
                return (mean, std) if mean and std and all(std) else None
    except (struct.error, IndexError, TypeError, ValueError):
        pass
    return None


def packed_labels(data: bytes) -> str | None:
    """The first text file in the zip archive that metadata tools append to a model."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".txt") and entry.file_size <= _LARGEST_LABEL_FILE:
                    return archive.read(entry).decode("utf-8-sig")
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        pass
    return None
