"""A kernel as a plugin receives it."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass, field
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
class Repeat:
    """A loop over a thread's own arrays, which go to slow memory unless it is unrolled."""

    counter: str
    count: int
    body: tuple[str | Repeat, ...]


def spell(outline: Sequence[str | Repeat], written_out: bool = False) -> str:
    """The code, with each Repeat as an UNROLL loop, or written out as one block for each trip."""
    lines, depth = [], 0
    # Templates nest at any depth, so the layout is made anew from the braces.
    for line in filter(None, map(str.strip, _joined(outline, written_out).splitlines())):
        lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)


def _joined(outline: Sequence[str | Repeat], written_out: bool) -> str:
    parts = []
    for piece in outline:
        if isinstance(piece, str):
            parts.append(piece)
            continue
        name, body = piece.counter, _joined(piece.body, written_out)
        # The counter is not `const`, which would make an index out of range an error even in a branch never taken.
        trips = (f"{{ int {name} = {trip};\n{body}\n}}\n" for trip in range(piece.count))
        loop = f"UNROLL for (int {name} = 0; {name} < {piece.count}; {name}++) {{\n{body}\n}}\n"
        parts.append(f"{{\n{''.join(trips)}}}\n" if written_out else loop)
    return "".join(parts)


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
    # `body` in pieces, if it has loops that a dialect may want written out.
    outline: tuple[str | Repeat, ...] = field(default=(), repr=False)

    @cached_property
    def words(self) -> frozenset[str]:
        """Every name in the code, so that a dialect can enable just the extensions it needs."""
        return frozenset(words_in(self.functions + self.body))


class SourceWriter(Protocol):
    """What the core asks of a `Dialect`."""

    def program(self, shader: Shader) -> str: ...
