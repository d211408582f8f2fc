"""The one interpreter of steps: control flow, variables and operators on the host, around the device's batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..compiler.host_steps import graph_steps
from ..compiler.plan import Batch, Bind, Branch, HostStep, Loop, Step
from ..errors import Error, InputError, ModelError, UnsupportedError
from ..graph import Graph, Node, Tensor
from ..ops import NeedsValue
from ..passes.inference import blame, compute, describe, reshaped, with_shapes
from ..tflite.limits import MAX_LOOP_TRIPS
from .replay import Replay, Values

Arrays = list[np.ndarray]
State = dict[str, np.ndarray]


def run_graph(graph: Graph, inputs: Sequence[np.ndarray], state: State) -> Arrays:
    """Runs a lowered graph in NumPy, working out shapes on the way. The results share memory with nothing."""
    values = {tensor: np.asarray(array, tensor.dtype) for array, tensor in zip(inputs, graph.inputs, strict=True)}
    run_steps(graph_steps(graph), values, state, {})
    return [np.array(value_of(tensor, values), order="C") for tensor in graph.outputs]


def run_steps(steps: Sequence[Step], values: Values, state: State, replays: Mapping[Batch, Replay]) -> None:
    """`state` holds the variables that lie on the host."""
    for step in steps:
        if isinstance(step, Batch):
            replays[step].run(values, {})
        elif isinstance(step, HostStep):
            arrays = [None if tensor is None else value_of(tensor, values) for tensor in step.node.inputs]
            values.update(zip(step.node.outputs, _run_node(step, arrays, state), strict=True))
            for tensor in step.spent:
                values.pop(tensor, None)
        elif isinstance(step, Bind):
            values.update(zip(step.targets, [value_of(tensor, values) for tensor in step.sources], strict=True))
        elif isinstance(step, Branch):
            run_steps(step.then if _holds(step.flag, values) else step.otherwise, values, state, replays)
        elif isinstance(step, Loop):
            _loop(step, values, state, replays)
        elif not state.keys() >= set(step.variables):
            assigned = dict(state)
            run_steps(step.body, values, assigned, replays)
            state.update(assigned | state)


def value_of(tensor: Tensor, values: Values) -> np.ndarray:
    if tensor.value is not None:
        return tensor.value.array()
    # Nothing is dispatched for an empty tensor, nor for an output that stays in the caller's buffer.
    return values[tensor] if tensor in values else np.zeros(tensor.shape if not tensor.size else 0, tensor.dtype)


def _holds(flag: Tensor, values: Values) -> bool:
    condition = value_of(flag, values)
    if condition.size != 1:
        raise ModelError(f"the condition {flag.name!r} of an IF or a WHILE must be a single value")
    return bool(condition.flat[0])


def _loop(loop: Loop, values: Values, state: State, replays: Mapping[Batch, Replay]) -> None:
    trips = 0
    run_steps(loop.cond, values, state, replays)
    while _holds(loop.flag, values):
        trips += 1
        if trips > MAX_LOOP_TRIPS:
            raise UnsupportedError(f"{loop.name} has not ended after {MAX_LOOP_TRIPS:,} trips")
        run_steps(loop.body + loop.cond, values, state, replays)


def _run_node(step: HostStep, arrays: list[np.ndarray | None], state: State) -> Arrays:
    node = step.node
    if node.op == "READ_VARIABLE":
        return [_read(node, state)]
    if node.op == "ASSIGN_VARIABLE":
        state[node.attrs["variable"]] = np.array(arrays[0], order="C")
        return []
    node = node if step.static else _shaped(node, arrays)
    # The shapes fit, so what the operator refuses now is a value, such as an index out of range.
    with blame(node, InputError):
        return compute(node, arrays)


def _shaped(node: Node, arrays: list[np.ndarray | None]) -> Node:
    inputs = [
        tensor if tensor is None or array is None or tensor.shape == array.shape else reshaped(tensor, array.shape)
        for tensor, array in zip(node.inputs, arrays, strict=True)
    ]
    try:
        with blame(node := node.like(inputs=inputs)):
            return with_shapes(node)
    except NeedsValue:
        node = node.like(inputs=[t and t.like(data=a) for t, a in zip(inputs, arrays, strict=True)])
        with blame(node, InputError):
            return with_shapes(node)


def _read(node: Node, state: State) -> np.ndarray:
    value = state.get(node.attrs["variable"], node.attrs.get("initial"))
    if value is None:
        raise Error(
            f"{describe(node)} reads {node.attrs['variable']!r} before anything assigns it; "
            "first call the signature that does"
        )
    if value.dtype != node.output.dtype:
        raise ModelError(f"{describe(node)} reads a {value.dtype} variable as {node.output.dtype}")
    return value
