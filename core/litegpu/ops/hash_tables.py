"""Hash tables. Once lowered, a table is a variable that holds one object: a dict, or None until it is filled."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ..graph import Node, Shape
from .control import steered
from .operands import ANY, INTEGER, STRING, as_bytes, common_type, index_input, returns
from .registry import op, require

TABLE_USERS = ("HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE")

op("HASHTABLE", infer=lambda node: [(1,)], inputs=0, has_effects=True)(steered)


def _keys(array: np.ndarray) -> list[Hashable]:
    return as_bytes(array).ravel().tolist()


def _infer_import(node: Node) -> list[Shape]:
    common_type(INTEGER + STRING, node.input(1))
    require(node.input(1).shape == node.input(2).shape, "it needs a value for each key")
    return [()]


@op("HASHTABLE_IMPORT", infer=_infer_import, inputs=3, has_effects=True)
def _import(node: Node, table: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """As in LiteRT, only the first import counts, and only the first value of a key."""
    if table.item() is not None:
        return table
    return np.array(dict(zip(_keys(keys)[::-1], values.ravel().tolist()[::-1], strict=True)), object)


def _infer_find(node: Node) -> list[Shape]:
    common_type(INTEGER + STRING, node.input(1))
    returns(node, common_type(ANY, node.input(2)))
    require(node.input(2).size, "it needs a default value")
    return [node.input(1).shape]


@op("HASHTABLE_FIND", infer=_infer_find, inputs=3)
def _find(node: Node, table: np.ndarray, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
    entries = table.item()
    require(entries is not None, "its table is empty; first call the signature that fills it")
    return np.array([entries.get(key, default.flat[0]) for key in _keys(keys)], default.dtype).reshape(keys.shape)


@op("HASHTABLE_SIZE", infer=lambda node: [(1,)], inputs=1)
def _size(node: Node, table: np.ndarray) -> np.ndarray:
    return np.array([len(table.item() or ())])


def _infer_lookup(node: Node) -> list[Shape]:
    wanted, keys, values = index_input(node, 0), index_input(node, 1), node.input(2)
    returns(node, common_type(ANY, values), np.dtype(np.uint8))
    require(wanted.rank == keys.rank == 1, "its keys must be vectors")
    require(keys.size and values.shape[:1] == keys.shape, "it needs a row for each key")
    return [wanted.shape + values.shape[1:], wanted.shape]


@op("HASHTABLE_LOOKUP", infer=_infer_lookup, inputs=3, keeps_quantization=True)
def _lookup(node: Node, wanted: np.ndarray, keys: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The keys are sorted. The second result tells which were found."""
    rows = np.minimum(np.searchsorted(keys, wanted), keys.size - 1)
    hits, found = keys[rows] == wanted, values[rows]
    found[~hits] = b"" if values.dtype == object else 0
    return [found, hits]
