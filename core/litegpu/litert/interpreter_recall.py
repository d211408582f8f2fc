"""Works out an intermediate tensor that the last call did not keep, by running what leads to it once more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..graph import Graph, Node, Tensor
from ..graph.walking import parts_first
from ..passes import lower
from ..runtime.engine import Engine
from ..runtime.runner import Runner

# A caller who asks for more than this after one call is going through them all.
_FEW = 2


@dataclass
class History:
    """What has happened to the state that an interpreter's subgraphs share."""

    calls: int = 0
    # Whether the caller has written or reset any of it.
    edited: bool = False


def has_state(nodes: list[Node]) -> bool:
    return any(
        node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE") or any(tensor.is_variable for tensor in node.present_inputs)
        for node in Graph(nodes, [], []).walk()
    )


class LastCall:
    """It holds the very arrays that a call read, until the caller is about to change them."""

    def __init__(self, engine: Engine, graph: Graph, history: History) -> None:
        self._engine, self._graph, self._history = engine, graph, history
        # By tensor index; None before the first call at these shapes.
        self.inputs: dict[int, np.ndarray] | None = None
        self._spares: dict[int, np.ndarray] = {}
        self._recalled: dict[Tensor, np.ndarray] = {}

    def note(self, inputs: dict[int, np.ndarray]) -> None:
        self.inputs, self._recalled = inputs, {}
        self._history.calls += 1

    def forget(self) -> None:
        self.inputs, self._spares, self._recalled = None, {}, {}

    def before_writing(self, values: dict[int, np.ndarray], index: int, in_place: bool) -> None:
        """An input that is overwritten whole alternates between two arrays, which costs no copy."""
        if self.inputs is None or self.inputs.get(index) is not values[index]:
            return
        if index not in self._spares:
            self._spares[index] = np.empty_like(values[index])
        if in_place:
            self.inputs[index] = self._spares[index]
            self.inputs[index][...] = values[index]
        else:
            values[index], self._spares[index] = self._spares[index], values[index]

    def recall(self, tensor: Tensor, intermediates: list[Tensor]) -> np.ndarray | None:
        """None if it follows from state that the call has overwritten."""
        if tensor not in self._recalled:
            choices = [[tensor]] if len(self._recalled) < _FEW else [intermediates, [tensor]]
            any(map(self._compute, choices))
        return self._recalled.get(tensor)

    def _compute(self, wanted: list[Tensor]) -> bool:
        assert self.inputs is not None
        graph, made = self._graph, self._graph.producers()
        nodes = list(parts_first([made[t] for t in wanted], lambda node: [made[t] for t in node.inputs if t in made]))
        replays = has_state(nodes)
        # The first call began from the initial state, so repeating all of it leaves the state as it is now.
        if replays and self._history != History(calls=1):
            return False
        runner = Runner(self._engine, lower(Graph(graph.nodes if replays else nodes, graph.inputs, wanted)))
        try:
            inputs = [self.inputs[tensor.index] for tensor in graph.inputs]
            runner.prepare([array.shape for array in inputs])
            if replays:
                self._engine.variables.reset()
            self._recalled.update(zip(wanted, runner.run(inputs), strict=True))
        finally:
            runner.close()
        return True
