"""Tensors: dense, row-major, in the model's own axis order and rank."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

Shape = tuple[int, ...]
T = TypeVar("T")


def copy_with(original: T, changes: dict[str, Any]) -> T:
    """As `dataclasses.replace`, which is several times slower. Passes copy every node and tensor many times."""
    assert changes.keys() <= vars(original).keys()
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point).

    `scale` (float32) and `zero_point` (int64) have one shape: (1,) for the whole tensor, or one
    entry per index of `axis`. With `block_size`, they have one entry per block of the last axis.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 0
    block_size: int = 0

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1


@dataclass(eq=False)
class Tensor:
    """A value in a graph. Tensors compare by identity, and each has at most one producer."""

    name: str
    shape: Shape
    # Strings and resource handles have dtype object; int4 and sparse constants arrive unpacked.
    dtype: np.dtype
    quant: Quantization | None = None
    # The value of a constant. It is shared between graphs, so it is never written to.
    data: np.ndarray | None = field(default=None, repr=False)
    # `shape` with -1 for each axis the file lets vary; None if it lets none.
    shape_signature: Shape | None = None
    # State that an operator such as LSTM updates in place.
    is_variable: bool = False
    # Position in the file's subgraph; -1 for a tensor that a pass made.
    index: int = -1
    # For a dequantised constant, the quantised one, so that a kernel may keep it small.
    packed: Tensor | None = field(default=None, repr=False)
    # Half precision would lose what this tensor must hold.
    needs_fp32: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    def like(self, **changes: Any) -> Tensor:
        """A new tensor with the same fields, but for `changes`."""
        return copy_with(self, changes)


def constant(value: Any, dtype: Any = None, name: str = "constant") -> Tensor:
    data = np.asarray(value, dtype)
    return Tensor(name, data.shape, data.dtype, data=data)
