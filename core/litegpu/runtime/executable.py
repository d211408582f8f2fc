"""A plan, loaded on a device and ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..compiler.partition import Branch, HostStep, Loop, Step
from ..errors import UnsupportedError
from ..graph import Graph, Tensor
from ..kernels.toolkit.context import Batch
from ..ops.control import truth
from ..tflite.limits import MAX_LOOP_TRIPS
from .host import run_static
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
        self._fresh: list[bool] = []
        for tensor in graph.outputs:
            self._fresh.append(tensor in fetched)
            fetched.discard(tensor)
        self.is_one_batch = len(steps) == len(self.replays) == 1 and isinstance(steps[0], Batch)
        # Every input is read before any output is written, so `out` may be an input's memory.
        self._direct = self.is_one_batch and all(self._fresh)
        if holdings is not None:
            _detach([*graph.outputs, *_host_tensors(steps)])

    def run(self, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        """`out` holds a contiguous array of each output's shape and type."""
        graph = self.graph
        values = dict(zip(graph.inputs, inputs, strict=True))
        if self._direct:
            self.replays[0].run(values, dict(zip(graph.outputs, out, strict=True)) if out else {})
            results = [values[tensor] for tensor in graph.outputs]
        else:
            self._run(self._steps, values)
            results = self.results(values)
        if out is None:
            return results
        for target, result in zip(out, results, strict=True):
            if target is not result:
                target[...] = result
        return out

    def results(self, values: Values) -> Arrays:
        pairs = zip(self.graph.outputs, self._fresh, strict=True)
        return [values[t] if fresh else np.array(_value(t, values), order="C") for t, fresh in pairs]

    def _run(self, steps: Sequence[Step], values: Values) -> None:
        for step in steps:
            if isinstance(step, Batch):
                self._replays[step].run(values, {})
            elif isinstance(step, HostStep):
                arrays = [None if tensor is None else _value(tensor, values) for tensor in step.node.inputs]
                values.update(zip(step.node.outputs, run_static(step.node, arrays, self._variables.host), strict=True))
            elif isinstance(step, Branch):
                self._run(step.then if truth(_value(step.flag, values)) else step.otherwise, values)
            else:
                self._loop(step, values)

    def _loop(self, loop: Loop, values: Values) -> None:
        trips = 0
        self._run(loop.cond, values)
        while truth(_value(loop.flag, values)):
            trips += 1
            if trips > MAX_LOOP_TRIPS:
                raise UnsupportedError(f"WHILE has not ended after {MAX_LOOP_TRIPS:,} trips")
            self._run(loop.body + loop.cond, values)

    def close(self) -> None:
        self.closed = True
        self._steps = ()
        if self.holdings is not None:
            self.holdings.release()


def _host_tensors(steps: Sequence[Step]) -> Iterator[Tensor]:
    """All that the host may read while it runs `steps`."""
    for step in steps:
        if isinstance(step, HostStep):
            for node in Graph([step.node], [], []).walk():
                yield from node.present_inputs
                yield from (tensor for graph in node.subgraphs for tensor in graph.outputs)
        elif isinstance(step, Loop):
            yield step.flag
            yield from _host_tensors(step.cond + step.body)
        elif isinstance(step, Branch):
            yield step.flag
            yield from _host_tensors(step.then + step.otherwise)


def _detach(tensors: Iterable[Tensor]) -> None:
    """Gives constants memory of their own, since one view of the file would keep all of it on the host."""
    for tensor in tensors:
        if tensor.data is not None and tensor.data.base is not None:
            tensor.data = tensor.data.copy()
        if tensor.packed is not None:
            _detach([tensor.packed])


def _value(tensor: Tensor, values: Values) -> np.ndarray:
    if tensor.data is not None:
        return tensor.data
    # Nothing is dispatched for an empty tensor, nor for an output that stays in the caller's buffer.
    return values[tensor] if tensor in values else np.zeros(tensor.shape if not tensor.size else 0, tensor.dtype)
