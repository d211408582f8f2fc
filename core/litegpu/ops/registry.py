"""What litegpu knows of an operator without a GPU: its output shapes and its NumPy result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..graph import Node, Shape, Tensor

Infer = Callable[[Node], Sequence[Shape]]
# Called as run(node, *arrays), with None for an omitted input. Returns an array, or a list of them.
# By then the outputs have their shapes, and the inputs that decide those are constants.
Run = Callable[..., Any]
RunT = TypeVar("RunT", bound=Run)


class NeedsValue(Exception):
    """An output's shape depends on the values of `tensors`, which are not constant."""

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__(", ".join(tensor.name for tensor in tensors))
        self.tensors = tensors


class InvalidNode(Exception):
    """A node's shapes, types or options do not fit together. The caller names the node."""


@dataclass(frozen=True)
class OpDef:
    name: str
    infer: Infer
    run: Run
    # Fewest and most inputs (None: any number). The first `inputs[0]` may not be omitted.
    inputs: tuple[int, int | None]
    # It only moves or picks values, so a quantised tensor needs no rounding after it.
    moves_data: bool = False
    # It must see stored integers and their scales, rather than dequantised floats.
    keeps_quantization: bool = False
    # It may be neither folded nor dropped.
    has_effects: bool = False
    # A user's functions implement it, and another process may have others.
    registered: bool = False


OPS: dict[str, OpDef] = {}


def op(*names: str, infer: Infer, inputs: int | tuple[int, int | None], **traits: bool) -> Callable[[RunT], RunT]:
    """Registers the decorated function as the NumPy implementation of `names`."""

    def register(run: RunT) -> RunT:
        arity = (inputs, inputs) if isinstance(inputs, int) else inputs
        for name in names:
            OPS[name] = OpDef(name, infer, run, arity, **traits)
        return run

    return register


def static(node: Node, position: int) -> np.ndarray:
    """The value of an input that decides a shape."""
    tensor = node.input(position)
    if tensor.value is None:
        raise NeedsValue(tensor)
    return tensor.value.array()


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidNode(problem)


def same_shape(node: Node) -> list[Shape]:
    return [node.input(0).shape]


def evaluate(node: Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Runs `node` in NumPy. The results have the types of its outputs."""
    with np.errstate(all="ignore"):
        results = OPS[node.op].run(node, *arrays)
        if not isinstance(results, list | tuple):
            results = [results]
        return [np.asarray(r).astype(t.dtype, copy=False) for r, t in zip(results, node.outputs, strict=True)]
