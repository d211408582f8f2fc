"""What a plugin's own kernel is given, to turn a node into dispatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike, DTypeLike

from ..graph import Shape, Tensor
from .info import GpuInfo
from .shader import SharedArray


class Emitter(Protocol):
    """`read`, `write` and `linear` make the arguments of `emit`; they are opaque, but for their selectors."""

    info: GpuInfo

    def read(self, tensor: Tensor, shape: Shape | None = None) -> object:
        """`Read(i)`, `Read4(i)`, `Length()` and `Dim<axis>()`, with coordinates in `shape` if given."""

    def write(self, tensor: Tensor, shape: Shape | None = None) -> object:
        """`Write(value, i)` and `Write4(value, i)`. Each element must be written exactly once."""

    def linear(self, values: ArrayLike) -> object:
        """Float constants as 4-vectors: `Read(i)` and `Length()`."""

    def scratch(self, shape: Shape, dtype: DTypeLike = ...) -> Tensor:
        """A tensor to pass from one of the node's dispatches to a later one."""

    def emit(
        self, name: str, code: str, args: dict[str, Any], groups: int, threads: int, shared: Sequence[SharedArray] = ()
    ) -> object:
        """Adds a dispatch of `groups` work groups of `threads` invocations, each running `code`.

        `code` is in the kernel language, and reaches `args` as `args.name.Selector(...)`, or a number
        as `args.name`. Raises `Unsupported` if the device cannot bind or dispatch that much.
        """
