"""The table of operator cases."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ...graph import Tensor
from ..builder import GraphBuilder

Define = Callable[[GraphBuilder], Tensor | Sequence[Tensor]]
DefineT = TypeVar("DefineT", bound=Define)


@dataclass(frozen=True)
class Case:
    name: str
    define: Define

    @property
    def family(self) -> str:
        """The name of the module that defines the case."""
        define = getattr(self.define, "func", self.define)
        return define.__module__.rpartition(".")[2]

    def make(self) -> tuple[bytes, list[np.ndarray]]:
        """The model and its inputs, the same every time."""
        builder = GraphBuilder(seed=zlib.crc32(self.name.encode()))
        outputs = self.define(builder)
        data = builder.build(outputs) if isinstance(outputs, Tensor) else builder.build(*outputs)
        return data, builder.samples


CASES: dict[str, Case] = {}


def case(name: str) -> Callable[[DefineT], DefineT]:
    """Registers a function that adds operators to a builder and returns the outputs."""

    def register(define: DefineT) -> DefineT:
        if name in CASES:
            raise ValueError(f"there are two cases named {name!r}")
        CASES[name] = Case(name, define)
        return define

    return register
