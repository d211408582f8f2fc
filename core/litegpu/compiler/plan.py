"""What the compiler makes of a graph. It is all plain data: it names weights, and knows no device object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..backend.shader import Shader
from ..graph import Constant, Node, Origin, Shape, Tensor
from ..graph.sizes import Formula


class Region(NamedTuple):
    """Bytes of one of the plan's arena buffers, weights or variables, of its sizes, or of the caller's ports."""

    space: Literal["arena", "weight", "texture", "variable", "port", "sizes"]
    number: int
    offset: int
    size: int
    # In the arena: which of `Plan.blocks` it is, so that a call can put another buffer in its place.
    block: int = -1


class Launch(NamedTuple):
    # A position in `Plan.shaders`.
    shader: int
    bindings: tuple[Region, ...]
    groups: int
    barrier: bool
    name: str
    origins: tuple[Origin, ...]
    # The key of the tuning choice that its time counts for.
    choice: str | None
    # It starts a new submission.
    flush: bool = False


class Transfer(NamedTuple):
    tensor: Tensor
    region: Region
    # The type in which the tensor's bytes are those of the region.
    wire: np.dtype
    # Kernels write over it.
    overwritten: bool = False


@dataclass(eq=False)
class Batch:
    """Work for the device that needs no word from the host between its uploads and its downloads."""

    uploads: list[Transfer]
    launches: list[Launch]
    downloads: list[Transfer]
    # Kernels set `flag` to one more than the position of their complaint in `errors`.
    flag: Region | None
    errors: list[str]
    # The inputs that kernels write over, but only while `flag` is sure to stay clear.
    guarded: Sequence[Tensor] = ()


@dataclass(eq=False)
class HostStep:
    """One operator in NumPy. Unless it is `static`, its shapes are worked out at each run."""

    node: Node
    static: bool
    # Values that nothing reads after it.
    spent: tuple[Tensor, ...] = ()


@dataclass(eq=False)
class Bind:
    """Gives values on the host other names, all at once."""

    sources: list[Tensor]
    targets: list[Tensor]


@dataclass(eq=False)
class Loop:
    name: str
    cond: list[Step]
    flag: Tensor
    body: list[Step]


@dataclass(eq=False)
class Branch:
    flag: Tensor
    then: list[Step]
    otherwise: list[Step]


@dataclass(eq=False)
class Once:
    """An initialiser. Its only effects are assignments, so it has run once all of its variables are there."""

    variables: list[str]
    body: list[Step]


Step = Batch | HostStep | Bind | Loop | Branch | Once


class Weight(NamedTuple):
    key: str
    # How it is packed from the file's bytes.
    value: Constant


class Variable(NamedTuple):
    """State on the device."""

    key: str
    size: int
    dtype: np.dtype
    initial: np.ndarray | None


class Block(NamedTuple):
    """A tensor's place in the arena, and the first and last step that use it."""

    name: str
    buffer: int
    offset: int
    size: int
    first: int
    last: int


@dataclass(eq=False)
class Plan:
    inputs: list[Tensor]
    outputs: list[Tensor]
    steps: list[Step]
    shaders: list[Shader]
    weights: list[Weight]
    # The size of each buffer, and what lies in them.
    arena: list[int]
    blocks: list[Block]
    variables: list[Variable]
    # Variables that operators on the host use, each with why those are there.
    host_variables: dict[str, str]
    # The shapes of all variables after a run.
    variable_shapes: dict[str, Shape]
    # They give variables on the device their first values, when the plan is loaded.
    initialisers: list[Step]
    on_gpu: list[Origin]
    on_cpu: list[tuple[Origin, str]]
    # The names of the variants that tuning may choose among, by key.
    offered: dict[str, tuple[str, ...]]
    # The tables from which kernels read run-time sizes, as one buffer holds them.
    sizes: Sequence[int] = ()
    # If there are any, a number anywhere above may be a row of these, and the plan must be bound before it is loaded.
    formulas: Sequence[Formula] = ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, those inside others too."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.cond + step.body)
        elif isinstance(step, Branch):
            yield from walk(step.then + step.otherwise)
        elif isinstance(step, Once):
            yield from walk(step.body)
