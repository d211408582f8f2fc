"""A residual addition whose shortcut is max-pooled and given more channels. Only passes make it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph import Node
from .registry import OPS, op

# The options of a max pool that changes nothing. Beside these, "channel_margins" counts the zeros before and after.
NO_POOL: dict[str, Any] = {"filter_height": 1, "filter_width": 1, "stride_h": 1, "stride_w": 1, "padding": "VALID"}


@op("ADD_SHORTCUT", infer=lambda node: [node.input(1).shape], inputs=2)
def _add_shortcut(node: Node, shortcut: np.ndarray, other: np.ndarray) -> np.ndarray:
    pooled = OPS["MAX_POOL_2D"].run(node, shortcut)
    return other + np.pad(pooled, [(0, 0), (0, 0), (0, 0), node.attrs["channel_margins"]])
