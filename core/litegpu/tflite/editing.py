"""Small changes made within a file's bytes, which leave its weights and its operators exactly as they are stored."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from flatbuffers.table import Table

from ..graph import Shape
from .schema import TABLES


class _Record:
    """A table of a file that has been read once, and so is sound."""

    def __init__(self, data: bytearray, kind: str, position: int) -> None:
        self._data, self._kind, self.position = data, kind, position

    def at(self, name: str) -> int:
        """Where the field lies; 0 if the file leaves it out."""
        field = next(field for field in TABLES[self._kind] if field.name == name)
        offset = Table(self._data, self.position).Offset(4 + 2 * field.slot)
        return offset and self.position + offset

    def vector(self, name: str) -> int:
        """Where its length lies, which its elements follow."""
        return self.at(name) and _follow(self._data, self.at(name))

    def child(self, name: str, index: int, kind: str) -> _Record:
        return _Record(self._data, kind, _follow(self._data, self.vector(name) + 4 + 4 * index))

    def set_child(self, name: str, index: int, child: _Record) -> None:
        entry = self.vector(name) + 4 + 4 * index
        _put(self._data, entry, child.position - entry)


def _follow(data: bytearray, position: int) -> int:
    return position + int.from_bytes(data[position : position + 4], "little")


def _put(data: bytearray, position: int, *values: int) -> None:
    data[position : position + 4 * len(values)] = np.array(values, "<i4").tobytes()


def with_one_signature(data: bytes, signature: int, subgraph: int) -> bytes:
    """That signature's subgraph changes places with the main one. No operator may call either."""
    edited = bytearray(data)
    model = _Record(edited, "Model", _follow(edited, 0))
    main, wanted = (model.child("subgraphs", index, "SubGraph") for index in (0, subgraph))
    model.set_child("subgraphs", 0, wanted)
    model.set_child("subgraphs", subgraph, main)
    kept = model.child("signature_defs", signature, "SignatureDef")
    _put(edited, kept.at("subgraph_index"), 0)
    model.set_child("signature_defs", 0, kept)
    _put(edited, model.vector("signature_defs"), 1)
    # It describes the former main graph.
    if model.vector("metadata"):
        _put(edited, model.vector("metadata"), 0)
    return bytes(edited)


def with_shapes(data: bytes, shapes: Mapping[int, Shape]) -> bytes:
    """Fixes the sizes of the main graph's tensors of these indices. Each keeps its rank."""
    edited = bytearray(data)
    graph = _Record(edited, "Model", _follow(edited, 0)).child("subgraphs", 0, "SubGraph")
    for index, shape in shapes.items():
        tensor = graph.child("tensors", index, "Tensor")
        _put(edited, tensor.vector("shape") + 4, *shape)
        if tensor.vector("shape_signature") not in (0, tensor.vector("shape")):
            _put(edited, tensor.vector("shape_signature"), 0)
    return bytes(edited)
