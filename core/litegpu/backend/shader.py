"""A kernel as a plugin receives it."""

from __future__ import annotations

import string
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..descriptors import GPUBufferDescriptor, GPUImage2DDescriptor

_SPACED = str.maketrans(dict.fromkeys(set(string.punctuation) - {"_"}, " "))


def words_in(code: str) -> set[str]:
    return set(code.translate(_SPACED).split())


@dataclass(frozen=True)
class SharedArray:
    """Work-group memory: `type name[length]`."""

    type: str
    name: str
    length: int

    @property
    def nbytes(self) -> int:
        return self.length * (16 if self.type.endswith("vec4") else 4)


@dataclass(frozen=True)
class Binding:
    name: str
    resource: GPUBufferDescriptor | GPUImage2DDescriptor


@dataclass(frozen=True)
class Shader:
    """A kernel with its selectors resolved, still in the kernel language."""

    bindings: tuple[Binding, ...]
    shared: tuple[SharedArray, ...]
    # Pure helper functions, each defined before its first use.
    functions: str
    body: str
    # Invocations in a work group, all along the first axis.
    threads: int

    @cached_property
    def words(self) -> frozenset[str]:
        """Every name in the code, so that a dialect can enable just the extensions it needs."""
        return frozenset(words_in(self.functions + self.body))


class SourceWriter(Protocol):
    """What the core asks of a `Dialect`."""

    def program(self, shader: Shader) -> str: ...
