"""Runs a graph whose shapes depend on run-time values, in stages that each have static shapes.

A stage ends before a node whose shapes are not yet known. Once the stage has run, either the few values
that the node asks for become constants of the next stage, or the node runs on the host.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

import numpy as np

from ..errors import InputError, ModelError, UnsupportedError
from ..graph import Graph, Node, Shape, Tensor
from ..ops.control import assigned_variables
from ..passes import DynamicShape, specialize
from ..passes.remove_dead_nodes import remove_dead_nodes
from .report import Report
from .steps import run_graph

# Stages are kept for about this many different calls.
_KEPT_CALLS = 8
# Sizes, axes and paddings are few. More values are data, which would need a new stage in every call.
_MOST_PINNED_VALUES = 16
_SHAPED_BY_DATA = {"UNIQUE"}

Values = dict[Tensor, np.ndarray]


class Program(Protocol):
    @property
    def report(self) -> Report: ...

    def run(self, inputs: list[np.ndarray], /) -> list[np.ndarray]: ...

    def close(self) -> None: ...


@dataclass
class _Stage:
    # The tensors of the unspecialised graph that `static` takes and gives.
    inputs: list[Tensor]
    outputs: list[Tensor]
    static: Graph
    # None if there is nothing to compute.
    program: Program | None
    # What remains to be run, starting with the node that ended the stage.
    rest: Graph | None
    # The tensors that the next stage takes as constants. Without any, that node runs on the host.
    pinned: tuple[Tensor, ...]


class Staged:
    """`graph` is lowered but not specialised; so is each stage that `compile` is given, with its inputs' shapes and
    the constants that stages have found.

    Only the first stage is compiled up front, so `parts` and `host_nodes` may grow with each run.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Sequence[Shape],
        variables: dict[str, Shape],
        compile: Callable[[Graph, Sequence[Shape], Container[Tensor]], Program],
    ) -> None:
        self.graph = graph
        self._variables = variables
        self._compile = compile
        self._found: WeakSet[Tensor] = WeakSet()
        self._stages: OrderedDict[Hashable, _Stage] = OrderedDict()
        self._host_nodes: dict[Hashable, Node] = {}
        self._most_stages = 1
        self._stages[()] = self._plan(graph, dict(zip(graph.inputs, shapes, strict=True)))

    @property
    def parts(self) -> list[Program]:
        return [stage.program for stage in self._stages.values() if stage.program is not None]

    @property
    def host_nodes(self) -> list[Node]:
        return list(self._host_nodes.values())

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._run(dict(zip(self.graph.inputs, inputs, strict=True)))
        finally:
            self._stages.move_to_end(())
            while len(self._stages) > _KEPT_CALLS * self._most_stages:
                _, stage = self._stages.popitem(last=False)
                if stage.program is not None:
                    stage.program.close()

    def close(self) -> None:
        for program in self.parts:
            program.close()
        self._stages.clear()

    def _run(self, values: Values) -> list[np.ndarray]:
        # A stage is known by all that was learnt on the way to it.
        key: tuple[Hashable, ...] = ()
        stage = self._stages[key]
        while True:
            results = _execute(stage, values)
            if stage.rest is None:
                return results
            values.update(zip(stage.outputs, results, strict=True))
            rest = stage.rest
            if stage.pinned:
                key += (tuple(values[tensor].tobytes() for tensor in stage.pinned),)
            else:
                self._run_on_host(rest.nodes[0], values)
                key += (tuple(values[tensor].shape for tensor in rest.nodes[0].outputs),)
            self._most_stages = max(self._most_stages, len(key) + 1)
            if key not in self._stages:
                self._stages[key] = self._plan_next(rest, stage.pinned, values)
            self._stages.move_to_end(key)
            stage = self._stages[key]

    def _plan_next(self, rest: Graph, pinned: tuple[Tensor, ...], values: Values) -> _Stage:
        constants = {t: t.like(shape=values[t].shape, data=np.array(values[t])) for t in pinned}
        self._found.update(constants.values())
        graph = _part(rest.nodes if pinned else rest.nodes[1:], rest.outputs, constants)
        try:
            return self._plan(graph, {tensor: values[tensor].shape for tensor in graph.inputs})
        except ModelError as error:
            raise InputError(f"The inputs' values lead to shapes that do not fit: {error}") from error

    def _plan(self, graph: Graph, shapes: Mapping[Tensor, Shape]) -> _Stage:
        try:
            static = self._specialize(graph, shapes)
            return _Stage(graph.inputs, graph.outputs, static, self._program(static, graph), None, ())
        except DynamicShape as dynamic:
            position, needed = dynamic.position, dynamic.tensors
        before, after = graph.nodes[:position], graph.nodes[position:]
        made = {tensor for node in before for tensor in node.outputs}
        head = _part(before, [t for t in _part(after, graph.outputs, {}).inputs if t in made], {})
        static = self._specialize(head, shapes)
        # What has folded stays constant in later stages, which may need it for their own shapes.
        results = dict(zip(head.outputs, static.outputs, strict=True))
        folded = {tensor: result for tensor, result in results.items() if result.is_constant}
        self._found.update(folded.values())
        outputs = [tensor for tensor in head.outputs if tensor not in folded]
        head = Graph(head.nodes, head.inputs, outputs)
        static = Graph(static.nodes, static.inputs, [results[tensor] for tensor in outputs], graph.name)

        node = graph.nodes[position]
        sizes = [results[t].size if t in results else int(np.prod(shapes[t])) for t in needed]
        if runs_on_host(node, sizes):
            needed = ()
            self._host_nodes[node.op, node.origins] = node
        rest = _part(after, graph.outputs, folded)
        return _Stage(head.inputs, outputs, static, self._program(static, head), rest, needed)

    def _specialize(self, graph: Graph, shapes: Mapping[Tensor, Shape]) -> Graph:
        variables = dict(self._variables)
        static = specialize(graph, [shapes[tensor] for tensor in graph.inputs], variables)
        for key, shape in variables.items():
            if self._variables.setdefault(key, shape) != shape:
                raise UnsupportedError(
                    f"The shape of the variable {key!r} depends on run-time values. "
                    "Pass litegpu.Delegate to LiteRT's interpreter, which then keeps the variables."
                )
        return static

    def _program(self, static: Graph, graph: Graph) -> Program | None:
        return self._compile(graph, [tensor.shape for tensor in static.inputs], self._found) if static.nodes else None

    def _run_on_host(self, node: Node, values: Values) -> None:
        """Variables live wherever programs keep them, so little programs fetch and store those it uses."""
        graph = _part([node], node.outputs, {})
        reads = {n.attrs["variable"]: n for n in graph.walk() if n.op == "READ_VARIABLE"}
        state = {key: self._run_alone(read)[0] for key, read in reads.items()}
        results = run_graph(graph, [values[tensor] for tensor in graph.inputs], state)
        values.update(zip(node.outputs, results, strict=True))
        for key in sorted(assigned_variables(graph) & state.keys()):
            tensor = Tensor(key, state[key].shape, state[key].dtype)
            assign = Node("ASSIGN_VARIABLE", [tensor], [], {"variable": key}, origins=node.origins)
            self._run_alone(assign, state[key])

    def _run_alone(self, node: Node, *inputs: np.ndarray) -> list[np.ndarray]:
        key = (node.op, node.attrs["variable"], *(array.shape for array in inputs))
        if key not in self._stages:
            shapes = {tensor: tensor.shape for tensor in node.present_inputs}
            self._stages[key] = self._plan(_part([node], node.outputs, {}), shapes)
        self._stages.move_to_end(key)
        stage = self._stages[key]
        return _execute(stage, dict(zip(stage.inputs, inputs, strict=True)))


def runs_on_host(node: Node, sizes: Sequence[int]) -> bool:
    """`sizes` are those of the inputs whose values decide the shapes of `node`'s outputs."""
    return not sizes or node.op in _SHAPED_BY_DATA or max(sizes) > _MOST_PINNED_VALUES


def _execute(stage: _Stage, values: Values) -> list[np.ndarray]:
    inputs = [values[tensor] for tensor in stage.inputs]
    return run_graph(stage.static, inputs, {}) if stage.program is None else stage.program.run(inputs)


def _part(nodes: list[Node], outputs: list[Tensor], constants: Mapping[Tensor, Tensor]) -> Graph:
    """A graph of `nodes`, whose inputs are all that they and `outputs` need from elsewhere."""
    graph = remove_dead_nodes(Graph([], [], outputs).with_nodes(nodes, constants))
    made = graph.producers()
    read = [tensor for node in graph.nodes for tensor in node.present_inputs] + graph.outputs
    inputs = [tensor for tensor in dict.fromkeys(read) if tensor not in made and not tensor.is_constant]
    return Graph(graph.nodes, inputs, graph.outputs)
