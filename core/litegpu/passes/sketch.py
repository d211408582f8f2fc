"""Builds the graphs that litegpu adds around a user's models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Graph, Node, Origin, Shape, Tensor, constant
from ..ops import OPS
from ..tflite.attributes import default_attrs
from .remove_dead_nodes import remove_dead_nodes

# In reports, the subgraph of the operators that no file holds.
ADDED = -1


class Sketch:
    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> Tensor:
        self._inputs.append(Tensor(name, shape, np.dtype(dtype)))
        return self._inputs[-1]

    def ops(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], /, **attrs: Any) -> list[Tensor]:
        """An input is a tensor, or a value that becomes a constant.

        An output is a type, a tensor to take after, or None for the first input's type.
        """
        tensors = [each if isinstance(each, Tensor) else _constant(each) for each in inputs]
        kinds = [tensors[0].dtype if each is None else each for each in outputs]
        # Such tensors hold places and ids too large for halves, and are too small to matter.
        made = [t if isinstance(t, Tensor) else Tensor(name.lower(), (), np.dtype(t), needs_fp32=True) for t in kinds]
        origins = (Origin(ADDED, len(self._nodes), name),)
        node = Node(name, list(tensors), made, default_attrs(name) | attrs, origins=origins)
        node.outputs = [
            tensor.like(shape=tuple(shape)) for tensor, shape in zip(made, OPS[name].infer(node), strict=True)
        ]
        self._nodes.append(node)
        return node.outputs

    def graph(self, *outputs: Tensor) -> Graph:
        return remove_dead_nodes(Graph(self._nodes, self._inputs, list(outputs), "added"))


def _constant(value: Any) -> Tensor:
    array = np.asarray(value)
    return constant(array, {"f": np.float32, "i": np.int32}.get(array.dtype.kind))
