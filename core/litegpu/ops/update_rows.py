"""A SCATTER_ND together with the arithmetic that puts it into another tensor. Only passes make it."""

from __future__ import annotations

import numpy as np

from ..graph import Node, Shape
from .registry import OPS, op


def _infer(node: Node) -> list[Shape]:
    return [node.input(0).shape]


@op("UPDATE_ROWS", infer=_infer, inputs=3)
def _update_rows(node: Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    total, hits = (
        OPS["SCATTER_ND"].run(node, indices, each, np.array(x.shape)) for each in (updates, np.ones_like(updates))
    )
    if node.attrs["how"] == "SELECT":
        return np.where(hits != 0, total, x)
    if node.attrs["how"] == "BLEND":
        return (1 - hits) * x + total
    return x + total if node.attrs["how"] == "ADD" else x - total
