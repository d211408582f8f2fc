"""A plan, loaded on a device and ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..errors import UnsupportedError
from ..graph import Graph, Tensor
from ..kernels.lowering import Batch
from ..ops.control import truth
from ..tflite.limits import MAX_LOOP_TRIPS
from .host import run_graph
from .partition import Branch, HostStep, Loop, Step
from .replay import Replay, Values
from .report import Report

if TYPE_CHECKING:
    from .loader import Holdings
    from .variables import Variables

Arrays = list[np.ndarray]


class Executable:
    """One graph at one set of shapes. Its caller checks the inputs, and runs it from one thread at a time."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        replays: Mapping[Batch, Replay],
        variables: Variables,
        report: Report,
        holdings: Holdings | None = None,
    ) -> None:
        # Without the nodes, whose weights are on the device by now.
        self.graph = Graph([], graph.inputs, graph.outputs, graph.name)
        self.report = report
        self.closed = False
        self.holdings = holdings
        self.replays = list(replays.values())
        self._steps = steps
        self._replays = replays
        self._variables = variables
        fetched = {tensor for batch in replays for tensor in batch.downloads}
        # Outputs that arrive in an array of their own need no further copy.
        self._fresh = [t in fetched and t not in graph.outputs[:i] for i, t in enumerate(graph.outputs)]

    @property
    def is_one_batch(self) -> bool:
        return len(self._steps) == len(self.replays) == 1 and isinstance(self._steps[0], Batch)

    def run(self, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        """`out` holds a contiguous array of each output's shape and type."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        self._run(self._steps, values, dict(zip(self.graph.outputs, out, strict=True)) if out else {})
        return self.results(values, out)

    def results(self, values: Values, out: Arrays | None = None) -> Arrays:
        if out is None:
            pairs = zip(self.graph.outputs, self._fresh, strict=True)
            return [values[t] if fresh else np.array(_value(t, values), order="C") for t, fresh in pairs]
        for tensor, target in zip(self.graph.outputs, out, strict=True):
            if values.get(tensor) is not target:
                target[...] = _value(tensor, values)
        return out

    def _run(self, steps: Sequence[Step], values: Values, targets: Mapping[Tensor, np.ndarray]) -> None:
        for step in steps:
            if isinstance(step, Batch):
                self._replays[step].run(values, targets)
            elif isinstance(step, HostStep):
                inputs = list({t: None for t in step.node.present_inputs if not t.is_constant})
                graph = Graph([step.node], inputs, step.node.outputs)
                results = run_graph(graph, [_value(t, values) for t in inputs], self._variables.host)
                values.update(zip(graph.outputs, results, strict=True))
            elif isinstance(step, Branch):
                self._run(step.then if truth(_value(step.flag, values)) else step.otherwise, values, {})
            else:
                self._loop(step, values)

    def _loop(self, loop: Loop, values: Values) -> None:
        trips = 0
        self._run(loop.cond, values, {})
        while truth(_value(loop.flag, values)):
            trips += 1
            if trips > MAX_LOOP_TRIPS:
                raise UnsupportedError(f"WHILE has not ended after {MAX_LOOP_TRIPS:,} trips")
            self._run(loop.body + loop.cond, values, {})

    def close(self) -> None:
        self.closed = True
        if self.holdings is not None:
            self.holdings.release()


def _value(tensor: Tensor, values: Values) -> np.ndarray:
    if tensor.data is not None:
        return tensor.data
    # Nothing is dispatched for an empty tensor, nor for an output that stays in the caller's buffer.
    return values[tensor] if tensor in values else np.zeros(tensor.shape if not tensor.size else 0, tensor.dtype)
