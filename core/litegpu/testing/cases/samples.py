"""Random inputs that the families of cases share."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder


def floats(b: GraphBuilder, *shape: int) -> Tensor:
    return b.input(b.random(*shape))


def integers(b: GraphBuilder, *shape: int, low: int = -50, high: int = 50, dtype: Any = np.int32) -> Tensor:
    return b.input(np.asarray(b.rng.integers(low, high, shape), dtype))


def booleans(b: GraphBuilder, *shape: int) -> Tensor:
    return b.input(np.asarray(b.rng.random(shape) < 0.5))
