"""A FlatBuffer <-> nested dicts, led by the schema.

A table is a dict of all its fields, an enum a name, a vector of scalars an array, a union a
(table name, table) pair, and whatever is absent None. The `flatbuffers` package checks no offset
when it reads, so it only does the writing.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from ..errors import ModelError, UnsupportedError
from .limits import MAX_OPERATORS, MAX_SUBGRAPHS, MAX_TENSORS, check_limit
from .schema import ENUMS, IDENTIFIER, TABLES, Field

Record = dict[str, Any]

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_U16 = struct.Struct("<H").unpack_from
_ELEMENTS = {code: np.dtype(f"<{code}") for code in "?bBHiIqQf"}
_DEFAULTS = {table: {field.name: field.default for field in fields} for table, fields in TABLES.items()}
_COUNT_LIMITS = {"Operator": MAX_OPERATORS, "Tensor": MAX_TENSORS, "SubGraph": MAX_SUBGRAPHS}
# Weights are aligned for any vector load.
_ALIGNMENT = 16


def damaged(problem: str) -> ModelError:
    return ModelError(f"the model file is damaged: {problem}. Download or convert it again")


class _Layout(NamedTuple):
    """Where the fields lie in every table that shares one vtable."""

    scalars: list[tuple[str, int, Callable[..., tuple[Any, ...]]]]
    # Each with its offset and, for a union, its tag's.
    others: list[tuple[Field, int, int]]


class _Decoder:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        self.layouts: dict[tuple[str, int], _Layout] = {}
        self.counts = dict.fromkeys(_COUNT_LIMITS, 0)
        # Many offsets may lead to one object. This keeps the work linear in the file's size even so.
        self.allowance = 4 * len(data) + 2**20

    def spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise damaged("its parts refer to the same bytes over and over")

    def layout(self, table: str, vtable: int) -> _Layout:
        if vtable < 0:
            raise damaged(f"a {table} lies outside the file")
        slots = _U16(self.data, vtable)[0] // 2 - 2

        def offset_of(slot: int) -> int:
            return _U16(self.data, vtable + 4 + 2 * slot)[0] if slot < slots else 0

        layout = self.layouts[table, vtable] = _Layout([], [])
        for field in TABLES[table]:
            offset = offset_of(field.slot)
            if offset and field.kind == "scalar":
                layout.scalars.append((field.name, offset, struct.Struct(f"<{field.code}").unpack_from))
            elif offset:
                tag = offset_of(field.slot - 1) if field.kind == "union" else 0
                layout.others.append((field, offset, tag))
        return layout

    def table(self, table: str, start: int) -> Record:
        data = self.data
        vtable = start - _I32(data, start)[0]
        scalars, others = self.layouts.get((table, vtable)) or self.layout(table, vtable)
        self.spend(32)
        record = _DEFAULTS[table].copy()
        for name, offset, unpack in scalars:
            record[name] = unpack(data, start + offset)[0]
        for field, offset, tag in others:
            name, _, kind, code, target, _ = field
            at = start + offset
            if kind == "enum":
                record[name] = self.enum(field, at)
                continue
            at += _U32(data, at)[0]
            if kind == "vector":
                record[name] = self.vector(_ELEMENTS[code], at, name)
            elif kind == "string":
                record[name] = self.string(at, name)
            elif kind == "table":
                record[name] = self.table(target, at)
            elif kind == "tables":
                record[name] = self.tables(target, at, name)
            elif tag and data[start + tag]:
                record[name] = self.union(target, data[start + tag], at)
        return record

    def enum(self, field: Field, at: int) -> str:
        (value,) = struct.unpack_from(f"<{field.code}", self.data, at)
        names = ENUMS[field.target]
        if 0 <= value < len(names):
            return names[value]
        if value > 0 and field.target == "TensorType":
            raise UnsupportedError(f"tensor type {value} is unknown: the file is damaged or newer than litegpu")
        raise damaged(f"{value} is no valid {field.name}")

    def union(self, union: str, tag: int, at: int) -> tuple[str, Record]:
        names = ENUMS[union]
        # A newer table belongs to a newer operator, which is reported by itself.
        return (names[tag], self.table(names[tag], at)) if tag < len(names) else (f"{union} {tag}", {})

    def length(self, at: int, item_size: int, name: str) -> int:
        (count,) = _U32(self.data, at)
        if at + 4 + count * item_size > len(self.data):
            raise damaged(f"'{name}' runs past the end of the file, which may be cut short")
        return count

    def vector(self, dtype: np.dtype, at: int, name: str) -> np.ndarray:
        count = self.length(at, dtype.itemsize, name)
        # Weights stay views, and so cost nothing.
        if name != "data":
            self.spend(count * dtype.itemsize)
        return np.frombuffer(self.data, dtype, count, at + 4)

    def string(self, at: int, name: str) -> str:
        count = self.length(at, 1, name)
        self.spend(count)
        return str(self.data[at + 4 : at + 4 + count], errors="replace")

    def tables(self, table: str, at: int, name: str) -> list[Record]:
        count = self.length(at, 4, name)
        if table in self.counts:
            self.counts[table] += count
            check_limit(self.counts[table], _COUNT_LIMITS[table], f"the number of {name}")
        else:
            check_limit(count, 2 * MAX_TENSORS, f"the number of {name}")
        offsets = struct.unpack_from(f"<{count}I", self.data, at + 4)
        return [self.table(table, at + 4 + 4 * i + offset) for i, offset in enumerate(offsets)]


def decode(data: bytes | memoryview) -> Record:
    """The file's Model table. Its arrays are read-only views of `data`."""
    try:
        return _Decoder(data).table("Model", _U32(data, 0)[0])
    except (struct.error, IndexError):
        raise damaged("an offset points past the end of the file, which may be cut short") from None


def _encode_object(builder: flatbuffers.Builder, field: Field, value: Any) -> int:
    if field.kind == "string":
        return builder.CreateString(value)
    if field.kind == "table":
        return _encode_table(builder, field.target, value)
    if field.kind == "union":
        return _encode_table(builder, *value)
    if field.kind == "vector":
        array = np.asarray(value, _ELEMENTS[field.code]).ravel()
        if field.name == "data":
            builder.Prep(_ALIGNMENT, array.nbytes)
        return builder.CreateNumpyVector(array)
    offsets = [_encode_table(builder, field.target, item) for item in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _encode_table(builder: flatbuffers.Builder, table: str, record: Record) -> int:
    fields = [field for field in TABLES[table] if record.get(field.name) is not None]
    offsets = {
        field.name: _encode_object(builder, field, record[field.name])
        for field in fields
        if field.kind not in ("scalar", "enum")
    }
    builder.StartObject(max((field.slot + 1 for field in fields), default=0))
    for field in fields:
        value = record[field.name]
        if field.name in offsets:
            builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field.name], 0)
            if field.kind == "union":
                builder.PrependUint8Slot(field.slot - 1, ENUMS[field.target].index(value[0]), 0)
        elif value != field.default:
            number = ENUMS[field.target].index(value) if isinstance(value, str) else value
            flags = getattr(flatbuffers.number_types, f"{_ELEMENTS[field.code].name.capitalize()}Flags")
            builder.PrependSlot(flags, field.slot, flags.py_type(number), None)
    return builder.EndObject()


def encode(model: Record) -> bytes:
    """The inverse of `decode`. Fields may be left out."""
    weights = sum(len(buffer["data"]) for buffer in model["buffers"] if buffer.get("data") is not None)
    builder = flatbuffers.Builder(weights + 2**16)
    builder.Finish(_encode_table(builder, "Model", model), IDENTIFIER)
    return bytes(builder.Output())
