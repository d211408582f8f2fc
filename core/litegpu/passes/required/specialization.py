"""Gives every tensor its shape for one set of input shapes, and folds what is then constant.

x[?, 6] -> RESHAPE(x, PACK(SHAPE(x)[0], 2, 3))      becomes      x[4, 6] -> RESHAPE(x, [4, 2, 3])

An IF on a constant becomes the nodes of the branch that it takes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Graph, Node, Shape, Tensor
from ...graph.scores import possible_scores
from ...ops import NeedsValue
from ...ops.control import assigned_variables
from ...ops.registry import require
from ...tflite.limits import MAX_SCORE_BYTES, MAX_TENSOR_BYTES
from ..folding import Folder
from ..inference import blame, check_tensor_size, reshaped, with_shapes
from ..remove_dead_nodes import remove_dead_nodes


class DynamicShape(Exception):
    """The output shapes of the node at `position` depend on run-time values.

    `tensors` are those of its inputs whose values it asks for. There are none if no values would help.
    """

    def __init__(self, position: int, tensors: Sequence[Tensor]) -> None:
        super().__init__(f"the shapes after node {position} depend on run-time values")
        self.position = position
        self.tensors = tuple(tensors)


def specialize(graph: Graph, input_shapes: Sequence[Shape], variables: dict[str, Shape]) -> Graph:
    """`graph` must be lowered. `variables` gives the variables' shapes and, on success, receives them."""
    inputs = [reshaped(tensor, shape) for tensor, shape in zip(graph.inputs, input_shapes, strict=True)]
    for tensor in inputs:
        check_tensor_size(tensor)
    sweep = _Sweep(dict(variables), Folder(graph))
    outputs = sweep.run(graph, inputs)
    variables.update(sweep.variables)
    return remove_dead_nodes(Graph(sweep.nodes, inputs, outputs, graph.name))


class _Sweep:
    def __init__(self, variables: dict[str, Shape], folder: Folder) -> None:
        self.nodes: list[Node] = []
        self.variables = variables
        self._folder = folder

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Adds the nodes of `graph`, and returns its outputs."""
        scores = possible_scores(graph)
        known = dict(zip(graph.inputs, inputs, strict=True))
        for position, original in enumerate(graph.nodes):
            node = original.like(inputs=[t and known.get(t, t) for t in original.inputs])
            try:
                with blame(node):
                    outputs = self._add(node, MAX_TENSOR_BYTES if scores.isdisjoint(node.outputs) else MAX_SCORE_BYTES)
            except NeedsValue as need:
                wanted = [t for t in original.present_inputs if known.get(t, t) in need.tensors]
                raise DynamicShape(position, list(dict.fromkeys(wanted))) from None
            known.update(zip(original.outputs, outputs, strict=True))
        return [known.get(tensor, tensor) for tensor in graph.outputs]

    def _add(self, node: Node, most_bytes: int) -> list[Tensor]:
        try:
            if node.op == "WHILE":
                return self._keep(self._loop(node))
            if node.op == "IF":
                return self._choice(node)
            if node.op == "CALL_ONCE":
                return self._keep(self._call_once(node))
        except DynamicShape:
            raise NeedsValue() from None
        if node.op == "READ_VARIABLE":
            shape = self.variables.setdefault(node.attrs["variable"], node.output.shape)
            return self._keep(with_shapes(node, [shape]))
        if node.op == "ASSIGN_VARIABLE":
            self.variables[node.attrs["variable"]] = node.input(0).shape
        node = with_shapes(node, most_bytes=most_bytes)
        return self._folder.fold(node) or self._keep(node)

    def _keep(self, node: Node) -> list[Tensor]:
        self.nodes.append(node)
        return node.outputs

    def _subgraph(self, graph: Graph, arguments: Sequence[Tensor], fixed: Sequence[bool]) -> Graph:
        """`graph` for `arguments`. It has all its inputs still, but reads the `fixed` ones as constants."""
        inputs = [reshaped(t, argument.shape) for t, argument in zip(graph.inputs, arguments, strict=True)]
        seen = [a if is_fixed else t for t, a, is_fixed in zip(inputs, arguments, fixed, strict=True)]
        sweep = _Sweep(dict(self.variables), self._folder)
        outputs = sweep.run(graph, seen)
        # It may run any number of times, so it must leave each variable's shape as it found it.
        for key, shape in sweep.variables.items():
            if self.variables.setdefault(key, shape) != shape:
                raise NeedsValue()
        return remove_dead_nodes(Graph(sweep.nodes, inputs, outputs, graph.name))

    def _loop(self, node: Node) -> Node:
        arguments = node.present_inputs
        body = node.subgraphs[1]
        fixed = [a.is_constant and x is y for a, x, y in zip(arguments, body.inputs, body.outputs, strict=True)]
        cond, body = (self._subgraph(graph, arguments, fixed) for graph in node.subgraphs)
        require(cond.outputs[0].size == 1, "its condition must be a single value")
        shapes = [tensor.shape for tensor in arguments]
        if [tensor.shape for tensor in body.outputs] != shapes:
            raise NeedsValue()
        outputs = [x if same else y for x, y, same in zip(body.inputs, body.outputs, fixed, strict=True)]
        body = Graph(body.nodes, body.inputs, outputs, body.name)
        return with_shapes(node.like(subgraphs=(cond, body)), shapes)

    def _choice(self, node: Node) -> list[Tensor]:
        condition, *arguments = node.present_inputs
        require(condition.size == 1, "its condition must be a single value")
        if condition.data is not None:
            return self.run(node.subgraphs[0 if condition.data.item() else 1], arguments)
        fixed = [tensor.is_constant for tensor in arguments]
        try:
            branches = tuple(self._subgraph(graph, arguments, fixed) for graph in node.subgraphs)
        except (DynamicShape, NeedsValue):
            raise NeedsValue(condition) from None
        first, second = ([tensor.shape for tensor in branch.outputs] for branch in branches)
        if first != second:
            raise NeedsValue(condition)
        return self._keep(with_shapes(node.like(subgraphs=branches), first))

    def _call_once(self, node: Node) -> Node:
        """The subgraph runs on the host, where it needs no shapes; only those that it assigns matter."""
        (init,) = node.subgraphs
        if not self.variables.keys() >= assigned_variables(init):
            sweep = _Sweep(dict(self.variables), self._folder)
            sweep.run(init, [])
            self.variables = sweep.variables | self.variables
        return node
