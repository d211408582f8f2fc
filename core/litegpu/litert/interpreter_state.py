"""An interpreter's variable tensors. They stay on the device, and cross only when the caller touches them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import Graph, Shape, Tensor
from ..passes.required.thread_variables import initial_value
from ..runtime.variables import Variables


class VariableTensors:
    """`values` holds the host's copies, by tensor index, among a subgraph's other tensors."""

    def __init__(self, variables: Variables, tensors: Sequence[Tensor], lowered: Graph) -> None:
        self._variables = variables
        self._tensors = tensors
        self.keys = {node.attrs["tensor"]: node.attrs["variable"] for node in lowered.nodes if "tensor" in node.attrs}
        # An input is fed from the host at each call, so its copy must always be current.
        self._fed = [tensor.index for tensor in lowered.inputs if tensor.index in self.keys]
        self._behind: set[int] = set()
        self._ahead: set[int] = set()

    def declare(self, shapes: Sequence[Shape]) -> bool:
        """Whether any shape has changed, which outdates all that was compiled."""
        tensors = {key: self._tensors[index].like(shape=shapes[index]) for index, key in self.keys.items()}
        changed = [self._variables.declare(key, initial_value(tensor)) for key, tensor in tensors.items()]
        return any(changed)

    def reset(self, values: dict[int, np.ndarray]) -> None:
        for index, array in values.items():
            if (tensor := self._tensors[index]).is_variable:
                array[...] = initial_value(tensor.like(shape=()))
        self._behind, self._ahead = set(), self.keys.keys() & values.keys()

    def touch(self, index: int, values: dict[int, np.ndarray], writes: bool) -> None:
        """Brings the host's copy up to date before the caller sees it."""
        if index in self._behind and index in values:
            values[index][...] = self._variables.read(self.keys[index])
            self._behind.remove(index)
        if writes and index in self.keys:
            self._ahead.add(index)

    def before_call(self, values: dict[int, np.ndarray]) -> None:
        for index in self._ahead:
            self._variables.write(self.keys[index], values[index])
        self._ahead, self._behind = set(), set(self.keys)

    def after_call(self, values: dict[int, np.ndarray]) -> None:
        for index in self._fed:
            self.touch(index, values, writes=False)
