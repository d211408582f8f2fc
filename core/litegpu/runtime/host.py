"""Runs a lowered graph in NumPy. It need not be specialised: shapes are worked out on the way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import Error, InputError, ModelError, UnsupportedError
from ..graph import Graph, Node, Tensor
from ..ops import NeedsValue
from ..ops.control import assigned_variables, truth
from ..passes.inference import blame, compute, describe, reshaped, with_shapes
from ..tflite.limits import MAX_LOOP_TRIPS

Arrays = list[np.ndarray]
Variables = dict[str, np.ndarray]


def run_graph(graph: Graph, inputs: Sequence[np.ndarray], variables: Variables) -> Arrays:
    """Reads and updates `variables`. The results share no memory with the graph, the inputs or the state."""
    arrays = [np.asarray(array, tensor.dtype) for array, tensor in zip(inputs, graph.inputs, strict=True)]
    return [np.array(result, order="C") for result in _run(graph, arrays, variables)]


def run_static(node: Node, arrays: Sequence[np.ndarray | None], variables: Variables) -> Arrays:
    """As `run_graph` for one node whose shapes are known, which spares working them out in every call."""
    if node.op in _CONTROL:
        with blame(node):
            results = _CONTROL[node.op](node, [array for array in arrays if array is not None], variables)
    else:
        with blame(node, InputError):
            results = compute(node, arrays)
    return [np.array(result, order="C") for result in results]


def _run(graph: Graph, inputs: Arrays, variables: Variables) -> Arrays:
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {tensor: node for node in graph.nodes for tensor in node.present_inputs}
    for tensor in graph.outputs:
        last_reader.pop(tensor, None)

    def value(tensor: Tensor) -> np.ndarray:
        return values[tensor] if tensor.data is None else tensor.data

    for node in graph.nodes:
        if node.op in _CONTROL:
            with blame(node):
                results = _CONTROL[node.op](node, [value(t) for t in node.present_inputs], variables)
        else:
            results = _compute(node, [None if t is None else value(t) for t in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
        for tensor in node.present_inputs:
            if last_reader.get(tensor) is node:
                values.pop(tensor, None)
    return [value(tensor) for tensor in graph.outputs]


def _compute(node: Node, arrays: list[np.ndarray | None]) -> Arrays:
    inputs = [
        tensor if tensor is None or array is None or tensor.shape == array.shape else reshaped(tensor, array.shape)
        for tensor, array in zip(node.inputs, arrays, strict=True)
    ]
    node = node.like(inputs=inputs)
    try:
        with blame(node):
            node = with_shapes(node)
    except NeedsValue:
        node = node.like(inputs=[t and t.like(data=a) for t, a in zip(inputs, arrays, strict=True)])
        with blame(node, InputError):
            node = with_shapes(node)
    # The shapes fit, so what the operator refuses now is a value, such as an index out of range.
    with blame(node, InputError):
        return compute(node, arrays)


def _read(node: Node, arrays: Arrays, variables: Variables) -> Arrays:
    value = variables.get(node.attrs["variable"], node.attrs.get("initial"))
    if value is None:
        raise Error(
            f"{describe(node)} reads {node.attrs['variable']!r} before anything assigns it; "
            "first call the signature that does"
        )
    if value.dtype != node.output.dtype:
        raise ModelError(f"{describe(node)} reads a {value.dtype} variable as {node.output.dtype}")
    return [value]


def _assign(node: Node, arrays: Arrays, variables: Variables) -> Arrays:
    variables[node.attrs["variable"]] = np.array(arrays[0], order="C")
    return []


def _call_once(node: Node, arrays: Arrays, variables: Variables) -> Arrays:
    # Its only effects are assignments, so it has run once all of its variables are there.
    (init,) = node.subgraphs
    if not variables.keys() >= assigned_variables(init):
        assigned = dict(variables)
        _run(init, [], assigned)
        variables.update(assigned | variables)
    return []


def _if(node: Node, arrays: Arrays, variables: Variables) -> Arrays:
    return _run(node.subgraphs[0 if truth(arrays[0]) else 1], arrays[1:], variables)


def _while(node: Node, arrays: Arrays, variables: Variables) -> Arrays:
    cond, body = node.subgraphs
    trips = 0
    while truth(_run(cond, arrays, variables)[0]):
        trips += 1
        if trips > MAX_LOOP_TRIPS:
            raise UnsupportedError(f"{describe(node)} has not ended after {MAX_LOOP_TRIPS:,} trips")
        arrays = _run(body, arrays, variables)
    return arrays


_CONTROL = {
    "READ_VARIABLE": _read,
    "ASSIGN_VARIABLE": _assign,
    "CALL_ONCE": _call_once,
    "IF": _if,
    "WHILE": _while,
}
