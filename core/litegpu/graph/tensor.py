"""Tensors: dense, row-major, in the model's own axis order and rank."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .sizes import varies
from .values import Constant, LazyArray, Shape, listed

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
    entry per index of `axis`. With `block_size`, they have one entry per block of the last axis, in the file's types.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 0
    block_size: int = 0

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    @cached_property
    def symmetric(self) -> bool:
        # One zero may be broadcast over millions of blocks.
        return not (self.zero_point if any(self.zero_point.strides) else self.zero_point.flat[:1]).any()


@dataclass(eq=False)
class Tensor:
    """A value in a graph. Tensors compare by identity, and each has at most one producer."""

    name: str
    shape: Shape
    # Strings and resource handles have dtype object; 4-bit and 2-bit constants count as bytes.
    dtype: np.dtype
    quant: Quantization | None = None
    # The elements of a constant, never to be written to. A large one is made anew from `value` at each use.
    data: LazyArray = LazyArray()  # noqa: RUF009
    # `shape` with -1 for each axis the file lets vary; None if it lets none.
    shape_signature: Shape | None = None
    # State that an operator such as LSTM updates in place.
    is_variable: bool = False
    # Position in the file's subgraph; -1 for a tensor that a pass made.
    index: int = -1
    # Unused. Plugins of API version 1 may set it.
    packed: None = None
    # Half precision would lose what this tensor must hold.
    needs_fp32: bool = False
    # A constant that other operators or signatures read too, so that a private form of it would be a second copy.
    reused: bool = False

    if TYPE_CHECKING:
        value: Constant | None = field(init=False)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}{list(self.shape)})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    @property
    def known(self) -> Constant:
        """The value of a tensor that must be a constant."""
        assert self.value is not None, f"{self.name!r} is no constant"
        return self.value

    def like(self, **changes: Any) -> Tensor:
        """A new tensor with the same fields, but for `changes`."""
        if "data" in changes:
            data = changes.pop("data")
            changes["value"] = None if data is None else Constant.of(data)
        return copy_with(self, changes)


def constant(value: Any, dtype: Any = None, name: str = "constant") -> Tensor:
    if isinstance(value, tuple | list) and varies(*value):
        shape, dtype = (len(value),), np.dtype(dtype or np.int64)
        value = Constant(listed, shape, dtype, shape, dtype, *value)
    made = value.astype(dtype or value.dtype) if isinstance(value, Constant) else Constant.of(np.asarray(value, dtype))
    return Tensor(name, made.shape, made.dtype, data=made)
