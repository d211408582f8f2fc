"""Plans as compressed JSON. Reading one makes only the listed types, and runs no code that it names but recipes.

Objects stand in a table, each after those that it refers to, so that shared ones stay shared. An array that lies in
one of the `backing` arrays, such as the model's file, is stored as its place there.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend.shader import Binding, Repeat, Shader, SharedArray
from ..descriptors import Access, DataType, GPUBufferDescriptor, GPUImage2DDescriptor, MemoryType
from ..graph import Constant, Graph, Node, Origin, Quantization, Tensor
from ..graph.values import RECIPES, digest_of
from . import plan

_ENUMS = {kind.__name__: kind for kind in (Access, DataType, MemoryType)}
_RECORDS: dict[str, type] = {}
_FIELDS: dict[type, list[str]] = {}


class NotPlainData(Exception):
    """Only a plugin's pass or a user's graph can bring such a value."""


def plain_data(*kinds: type) -> None:
    """Lets dataclasses and named tuples be stored."""
    for kind in kinds:
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        # A tensor's `data` would be worked out.
        _RECORDS[kind.__name__], _FIELDS[kind] = kind, ["value" if name == "data" else name for name in names]


plain_data(Binding, Repeat, Shader, SharedArray, GPUBufferDescriptor, GPUImage2DDescriptor)
plain_data(Graph, Node, Origin, Quantization, Tensor)
plain_data(plan.Batch, plan.Bind, plan.Block, plan.Branch, plan.HostStep, plan.Launch, plan.Loop, plan.Once)
plain_data(plan.Plan, plan.Region, plan.Transfer, plan.Variable, plan.Weight)


class _Writer:
    """In JSON, [n] refers to row n of the table, and other lists start with a word that says what they are."""

    def __init__(self, array: Callable[[np.ndarray], list[Any]]) -> None:
        self.table: list[list[Any]] = []
        self._array = array
        # The objects are kept, so that their ids stay theirs.
        self._rows: dict[int, tuple[int, Any]] = {}

    def write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (int, str, bool, float):
            return value
        if kind in (list, tuple, dict):
            return [kind.__name__, *map(self.write, value.items() if kind is dict else value)]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, np.generic):
            return value.item()
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if _ENUMS.get(kind.__name__) is kind:
            return [kind.__name__, value.value]
        if kind in _FIELDS and isinstance(value, tuple):
            return self._record(value)
        if id(value) not in self._rows:
            is_constant = isinstance(value, Constant)
            for each in value.lineage(lambda constant: id(constant) in self._rows) if is_constant else [value]:
                self.table.append(self._row(each))
                self._rows[id(each)] = len(self.table) - 1, each
        return [self._rows[id(value)][0]]

    def _row(self, value: Any) -> list[Any]:
        if isinstance(value, Constant):
            return ["constant", value.function.__name__, *map(self.write, (value.shape, value.dtype, *value.args))]
        if isinstance(value, np.ndarray):
            return self._array(value)
        if type(value) not in _FIELDS:
            raise NotPlainData(type(value).__name__)
        return self._record(value)

    def _record(self, value: Any) -> list[Any]:
        return [type(value).__name__, *(self.write(getattr(value, name)) for name in _FIELDS[type(value)])]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _unstretched(array: np.ndarray) -> np.ndarray:
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def encode(value: Any, backing: Sequence[np.ndarray] = ()) -> bytes:
    spans = sorted(
        (_address(each), each.nbytes, number) for number, each in enumerate(backing) if each.flags.c_contiguous
    )

    def array(whole: np.ndarray) -> list[Any]:
        if whole.dtype == object:
            raise NotPlainData("object")
        part = _unstretched(whole)
        form = [whole.dtype.str, ["tuple", *part.shape], ["tuple", *whole.shape]]
        if part.flags.c_contiguous and (at := bisect_right(spans, _address(part), key=lambda span: span[0])):
            start, size, number = spans[at - 1]
            if _address(part) + part.nbytes <= start + size:
                return ["placed", *form, number, _address(part) - start]
        return ["array", *form, ["bytes", base64.b64encode(part.tobytes()).decode()]]

    writer = _Writer(array)
    root = writer.write(value)
    return zlib.compress(json.dumps([*writer.table, root], separators=(",", ":")).encode(), 1)


def decode(data: bytes, backing: Sequence[np.ndarray] = ()) -> Any:
    def array(dtype: str, part: tuple[int, ...], whole: tuple[int, ...], buffer: Any, offset: int = 0) -> np.ndarray:
        found: np.ndarray = np.ndarray(part, dtype, buffer, offset)
        return found if part == whole else np.broadcast_to(found, whole)

    makers: dict[str, Callable[..., Any]] = {
        "list": lambda *items: list(items),
        "tuple": lambda *items: items,
        "dict": lambda *items: dict(items),
        "dtype": np.dtype,
        "bytes": base64.b64decode,
        "constant": lambda name, *rest: Constant(RECIPES[name], *rest),
        "array": array,
        "placed": lambda dtype, part, whole, number, offset: array(dtype, part, whole, backing[number], offset),
        **_ENUMS,
        **_RECORDS,
    }
    table: list[Any] = []
    for row in json.loads(zlib.decompress(data)):
        table.append(_read(row, table, makers))
    return table[-1]


# Not a closure, whose reference to itself would keep the file's bytes until the next garbage collection.
def _read(value: list[Any], table: list[Any], makers: dict[str, Callable[..., Any]]) -> Any:
    head, *items = value
    if type(head) is int:
        return table[head]
    return makers[head](*[_read(item, table, makers) if type(item) is list else item for item in items])


def fingerprint(graph: Graph) -> tuple[str, list[np.ndarray]]:
    """A digest of all that the graph says, and its arrays, which back any plan of a graph with that digest."""
    arrays: list[np.ndarray] = []

    def array(whole: np.ndarray) -> list[Any]:
        arrays.append(_unstretched(whole))
        return [whole.shape, digest_of(arrays[-1]), arrays[-1].flags.c_contiguous]

    writer = _Writer(array)
    root = writer.write(graph)
    return hashlib.sha256(json.dumps([*writer.table, root]).encode()).hexdigest(), arrays
