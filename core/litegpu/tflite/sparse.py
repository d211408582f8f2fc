"""Sparse constants.

A tensor's axes, some split into blocks, are walked in a stated order. Each level of that walk is
dense, or lists its indices in compressed rows.
"""

from __future__ import annotations

import numpy as np

from ..graph import Shape
from .flatbuffer import Record, damaged


def _integers(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else vector.tolist()


def _index_vector(union: tuple[str, Record] | None) -> np.ndarray:
    values = union[1].get("values") if union else None
    return np.zeros(0, np.int64) if values is None else values.astype(np.int64)


def stored_positions(sparsity: Record, shape: Shape, name: str) -> np.ndarray:
    """For each stored value, its flat position in the dense tensor."""

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise damaged(f"sparse tensor {name!r} has {problem}")

    order, blocked = _integers(sparsity["traversal_order"]), _integers(sparsity["block_map"])
    levels = sparsity["dim_metadata"] or []
    rank = len(shape)
    require(sorted(order) == list(range(rank + len(blocked))), "an invalid traversal order")
    require(len(levels) == len(order), "the wrong number of levels")
    require(len(set(blocked) & set(range(rank))) == len(blocked), "an invalid block map")

    extents = list(shape)
    strides = [int(np.prod(shape[axis + 1 :], dtype=np.int64)) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)]["dense_size"]
        require(size > 0 and shape[axis] % size == 0, "blocks that do not divide its shape")
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        extent, stride = extents[axis], strides[axis]
        if level["format"] == "DENSE":
            require(level["dense_size"] == extent, "a level that does not match its shape")
            positions = np.add.outer(positions, np.arange(extent) * stride).ravel()
            continue
        segments, indices = _index_vector(level["array_segments"]), _index_vector(level["array_indices"])
        counts = np.diff(segments)
        require(segments.size == positions.size + 1 and segments[0] == 0, "invalid segments")
        require((counts >= 0).all() and segments[-1] == indices.size, "invalid segments")
        require((counts <= extent).all(), "more indices than its shape holds")
        require(((indices >= 0) & (indices < extent)).all(), "an index out of range")
        positions = np.repeat(positions, counts) + indices * stride
    return positions
