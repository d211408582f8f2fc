"""A plan, loaded on a device and ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy, deepcopy

import numpy as np

from ..compiler.plan import Batch, Bind, Branch, HostStep, Loop, Plan, Step, walk
from ..device.holdings import Holdings
from ..graph import Graph, Tensor
from .replay import Replay, Values
from .report import Report
from .steps import run_steps, value_of
from .variables import Variables

Arrays = list[np.ndarray]


class Executable:
    """One graph at one set of shapes. Its caller checks the inputs, and runs it from one thread at a time."""

    def __init__(
        self, plan: Plan, replays: Mapping[Batch, Replay], variables: Variables, holdings: Holdings, report: Report
    ) -> None:
        # The plan itself is not kept, since its weights refer to the file.
        self.graph = Graph([], plan.inputs, plan.outputs)
        self.blocks = plan.blocks
        self.report = report
        self.closed = False
        self.holdings = holdings
        self.replays = list(replays.values())
        # What a cache needs to load it again, beside the binaries.
        self.records: dict[str, bytes] = {}
        self._steps = plan.steps
        self._replays = replays
        self.before_close: list[Callable[[], None]] = []
        self._variables = variables
        fetched = {transfer.tensor for batch in replays for transfer in batch.downloads}
        # Outputs that arrive in an array of their own need no further copy.
        self._fresh: list[bool] = []
        for tensor in plan.outputs:
            self._fresh.append(tensor in fetched)
            fetched.discard(tensor)
        self.is_one_batch = len(plan.steps) == 1 and isinstance(plan.steps[0], Batch)
        # A call that was started early would still change the state, if the one before it failed.
        self.may_overlap = self.is_one_batch and not (plan.variables and any(batch.flag for batch in replays))
        # Every input is read before any output is written, so `out` may be an input's memory.
        self._direct = self.is_one_batch and all(self._fresh)

    def run(self, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        """`out` holds a contiguous array of each output's shape and type."""
        graph = self.graph
        values = dict(zip(graph.inputs, inputs, strict=True))
        if self._direct:
            self.replays[0].run(values, dict(zip(graph.outputs, out, strict=True)) if out else {})
            results = [values[tensor] for tensor in graph.outputs]
        else:
            self.interpret(values, self._replays)
            results = self.results(values)
        if out is None:
            return results
        for target, result in zip(out, results, strict=True):
            if target is not result:
                target[...] = result
        return out

    def results(self, values: Values) -> Arrays:
        pairs = zip(self.graph.outputs, self._fresh, strict=True)
        return [values[t] if fresh else np.array(value_of(t, values), order="C") for t, fresh in pairs]

    @property
    def batches(self) -> Mapping[Batch, Replay]:
        return self._replays

    def with_batches(self, replays: Mapping[Batch, Replay]) -> Executable:
        """The same plan and memory, with other transfers. It lives as long as this, and is not itself closed."""
        made = copy(self)
        made._replays, made.replays = replays, list(replays.values())
        return made

    def rest(self) -> None:
        for replay in self.replays:
            replay.rest()

    def interpret(self, values: Values, replays: Mapping[Batch, Replay]) -> None:
        # As on the device, assignments count only once the call has not failed.
        state = dict(self._variables.host)
        run_steps(self._steps, values, state, replays)
        self._variables.host = state

    def read_on_host(self) -> set[Tensor]:
        return set(_read_on_host(self._steps))

    def close(self) -> None:
        while self.before_close:
            self.before_close.pop()()
        self.closed = True
        self._steps = []
        self.holdings.release()


def unpack_for_host(plan: Plan, unpacked: MutableMapping[str, np.ndarray]) -> None:
    """Gives the constants that the host reads memory of their own: one view of the file would keep all of it."""
    for tensor in [*plan.outputs, *_read_on_host(plan.steps)]:
        if tensor.value is not None:
            key = tensor.value.key
            array = unpacked.get(key)
            if array is None:
                array = unpacked[key] = np.array(tensor.value.array(), order="C")
            # A key is the same for every shape.
            tensor.data, tensor.quant = array.reshape(tensor.shape), deepcopy(tensor.quant)


def _read_on_host(steps: Sequence[Step]) -> Iterator[Tensor]:
    for step in walk(steps):
        if isinstance(step, HostStep):
            yield from step.node.present_inputs
        elif isinstance(step, Bind):
            yield from step.sources
        elif isinstance(step, Loop | Branch):
            yield step.flag
