"""The facts of the .tflite schema, shared by the reader and the writer.

schema.json lists each enum's names by value, and each table's fields as name: [slot, kind, default].
"""

from __future__ import annotations

import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

IDENTIFIER = b"TFL3"
VERSION = 3


class Field(NamedTuple):
    name: str
    slot: int
    # scalar, enum, vector (of scalars), string, table, tables or union (whose tag is at slot - 1).
    kind: str
    # The `struct` code of a scalar, an enum or a vector's element.
    code: str
    # The name of the enum, table or union.
    target: str
    default: Any


def _field(name: str, slot: int, description: str, default: Any) -> Field:
    kind, *words = description.split()
    code = words.pop(0) if kind in ("scalar", "enum", "vector") else ""
    return Field(name, slot, kind, code, words[0] if words else "", default)


_FACTS = json.loads((resources.files(__package__) / "schema.json").read_bytes())
ENUMS: dict[str, list[str]] = _FACTS["enums"]
TABLES: dict[str, list[Field]] = {
    table: [_field(name, *facts) for name, facts in fields.items()] for table, fields in _FACTS["tables"].items()
}
OPERATORS = ENUMS["BuiltinOperator"]

_NUMPY_NAMES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}
# Types that NumPy holds as they are stored.
PLAIN_TYPES: dict[str, np.dtype] = {
    name: np.dtype(name.lower()) for name in ENUMS["TensorType"] if name.lower() in _NUMPY_NAMES
}
OBJECT_TYPES = ("STRING", "RESOURCE", "VARIANT")
# Types that only constants may have: bits a value, and the type they unpack to.
PACKED_TYPES: dict[str, tuple[int, np.dtype]] = {
    "INT2": (2, np.dtype(np.int8)),
    "INT4": (4, np.dtype(np.int8)),
    "UINT4": (4, np.dtype(np.uint8)),
    "BFLOAT16": (16, np.dtype(np.float32)),
}
DTYPES: dict[str, np.dtype] = {
    **PLAIN_TYPES,
    **{name: np.dtype(object) for name in OBJECT_TYPES},
    **{name: dtype for name, (_, dtype) in PACKED_TYPES.items()},
}


def type_name(dtype: Any) -> str:
    dtype = np.dtype(dtype)
    return "STRING" if dtype.kind in "OSU" else dtype.name.upper()
