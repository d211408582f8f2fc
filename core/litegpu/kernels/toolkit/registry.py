"""Which operators have kernels, and for which types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...graph import Node

if TYPE_CHECKING:
    from .context import Lowering

Build = Callable[["Lowering", Node], None]

FLOAT = frozenset({"float32"})
# Integers and bools are 32-bit ints on the device, and an int64 is two.
NUMBERS = FLOAT | {"int8", "uint8", "int16", "uint16", "int32", "int64", "bool"}
# Types that survive being moved, though not all can be computed with.
MOVABLE = NUMBERS | {"float16", "uint32"}


class Unsupported(Exception):
    """The node cannot run on this device. The message is the reason that the report gives."""


@dataclass(frozen=True)
class KernelDef:
    build: Build
    # The types that its inputs and outputs may have.
    types: frozenset[str]
    # For the operator table: what it refuses.
    limits: str
    # It copes with an input that has no elements.
    takes_empty: bool


KERNELS: dict[str, KernelDef] = {}
# Why some operators have none.
CPU_ONLY: dict[str, str] = {}


def kernel(
    *ops: str, types: frozenset[str] = FLOAT, limits: str = "", takes_empty: bool = False
) -> Callable[[Build], Build]:
    """Registers the decorated function as what lowers `ops` to kernels and views."""

    def register(build: Build) -> Build:
        for op in ops:
            KERNELS[op] = KernelDef(build, types, limits, takes_empty)
        return build

    return register
