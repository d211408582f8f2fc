"""A subgraph's inputs and outputs in their order, which the C ABI does not show.

They are members of the C++ object that the context is part of (tflite/core/subgraph.h), soon after it:

    context, ..., vector of nodes, bool, vector of inputs, vector of outputs, ...

The ABI does show where the nodes lie, so the first of these vectors is known by its contents.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_uint8

from ..errors import UnsupportedError
from . import abi
from .native import Subgraph

# The context is this near the object's start, and many more members follow than are looked through.
_MOST_BYTES_BEFORE = 128
_MOST_WORDS_BETWEEN = 16


class _Vector(ctypes.Structure):
    _fields_ = (("begin", c_size_t), ("end", c_size_t), ("end_of_room", c_size_t))

    def holds(self, size: int) -> bool:
        return self.begin + size == self.end <= self.end_of_room and (not size or abi.is_pointer(self.begin))


class _Members(ctypes.Structure):
    _fields_ = (("nodes", _Vector), ("consistent", c_uint8), ("inputs", _Vector), ("outputs", _Vector))


def read_ends(subgraph: Subgraph, caller: Subgraph, inputs: int, outputs: int) -> tuple[list[int], list[int]]:
    """The indices of so many inputs and outputs. An input is -1 if LiteRT has found it unused.

    `subgraph` may have no node to go by, but its caller has one, and is an object of the same class.
    """
    members = _Members.from_address(subgraph.address + _offset(caller))
    if members.consistent != 1:
        raise _hidden()
    known = subgraph.context.tensors_size
    return _indices(members.inputs, inputs, range(-1, known)), _indices(members.outputs, outputs, range(known))


def _offset(subgraph: Subgraph) -> int:
    word, first = ctypes.sizeof(c_size_t), ctypes.addressof(subgraph.node(0)[0])
    if 0 <= subgraph.address - subgraph.context.impl <= _MOST_BYTES_BEFORE:
        for between in range(_MOST_WORDS_BETWEEN):
            offset = ctypes.sizeof(abi.Context) + between * word
            nodes = _Vector.from_address(subgraph.address + offset)
            if first == nodes.begin < nodes.end <= nodes.end_of_room:
                return offset
    raise _hidden()


def _indices(vector: _Vector, count: int, allowed: range) -> list[int]:
    if not vector.holds(count * ctypes.sizeof(c_int)):
        raise _hidden()
    indices = list((c_int * count).from_address(vector.begin))
    if not all(index in allowed for index in indices):
        raise _hidden()
    return indices


def _hidden() -> UnsupportedError:
    return UnsupportedError("LiteRT does not show inputs and outputs of its decomposition that match its own")
