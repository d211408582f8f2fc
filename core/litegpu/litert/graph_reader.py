"""LiteRT's subgraph -> the Graph that the file reader makes of it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import Error, UnsupportedError
from ..graph import CUSTOM, Graph, Node, Origin, Tensor
from ..ops import OPS
from ..ops.quantization import same_encoding
from ..tflite import limits
from ..tflite.attributes import default_attrs
from ..tflite.checks import check_calls, check_dataflow
from ..tflite.flatbuffer import Record
from ..tflite.reader import operator_name
from . import abi
from .builtin_options import read_options
from .native import Subgraph
from .subgraph_ends import read_ends
from .tensor_reader import TensorReader

COMPOSITE = "STABLEHLO_COMPOSITE"
# Control flow may work on resources, whose contents the ABI hides.
KEPT_BY_LITERT = ("WHILE", "IF", "CALL_ONCE", "STABLEHLO_CASE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


@dataclass
class ReadSubgraph:
    """The graph's inputs and outputs are in the order of their indices. Its constants are views of LiteRT's.

    Each composite that is not unreadable has its decomposition, whose nodes are among these too.
    """

    graph: Graph
    # Nodes with options or tensors that a Graph cannot hold, and why.
    unreadable: dict[Node, str]
    # Custom operators that LiteRT has no kernel for.
    unresolved: set[Node]


def read_subgraph(subgraph: Subgraph, index: int) -> ReadSubgraph:
    reader, tensors, plan = _NodeReader(), TensorReader(subgraph), subgraph.execution_plan()
    graph = Graph(reader.nodes(subgraph, plan, tensors, (index,)), [], [])
    made = graph.producers()
    given = [t for t in graph.readers() if t not in made and not t.is_constant and not t.is_variable]
    graph.inputs = sorted(given, key=lambda tensor: tensor.index)
    graph.outputs = [tensors.get(i) for subset in subgraph.preview(plan) for i in subset.outputs]
    return ReadSubgraph(graph, reader.unreadable, reader.unresolved)


def callee(composite: Node) -> int:
    """The index of its decomposition."""
    return int(composite.attrs["decomposition_subgraph_index"])


class _NodeReader:
    def __init__(self) -> None:
        self.unreadable: dict[Node, str] = {}
        self.unresolved: set[Node] = set()
        # By index: the graph, or why there is none.
        self._decompositions: dict[int, Graph | str] = {}

    def nodes(
        self, subgraph: Subgraph, plan: Sequence[int], tensors: TensorReader, path: tuple[int, ...]
    ) -> list[Node]:
        """`path` has the indices of the subgraphs that call this one, and then its own."""
        nodes = []
        for position in plan:
            raw, registration = subgraph.node(position)
            op = operator_name(registration.builtin_code, abi.read_text(registration.custom_name))
            inputs = [None if i < 0 else tensors.get(i) for i in abi.read_array(raw.inputs)]
            outputs = [tensors.get(i) for i in abi.read_array(raw.outputs) if i >= 0]
            node = Node(op, inputs, outputs, origins=(Origin(path[-1], position, op),))
            nodes.append(node)
            if op.startswith(CUSTOM) and not registration.prepare:
                self.unresolved.add(node)
            try:
                node.attrs = _attrs(op, raw, tensors, inputs[0].rank if inputs and inputs[0] else 0)
                if op == COMPOSITE:
                    node.subgraphs = (self._decomposition(subgraph, node, path),)
                    _check_composite(node)
            except Error as error:
                self.unreadable[node] = str(error)
            for tensor in node.present_inputs + outputs:
                if tensor in tensors.problems:
                    self.unreadable[node] = tensors.problems[tensor]
        return nodes

    def _decomposition(self, caller: Subgraph, node: Node, path: tuple[int, ...]) -> Graph:
        index = callee(node)
        if index in path:
            raise UnsupportedError("it calls itself")
        limits.check_limit(len(path), limits.MAX_NESTING, "the nesting of subgraphs")
        if index not in self._decompositions:
            try:
                with caller.acquired(index) as subgraph:
                    self._decompositions[index] = self._graph(subgraph, caller, node, (*path, index))
            except Error as error:
                self._decompositions[index] = str(error)
        if isinstance(found := self._decompositions[index], str):
            raise UnsupportedError(found)
        return found

    def _graph(self, subgraph: Subgraph, caller: Subgraph, node: Node, path: tuple[int, ...]) -> Graph:
        tensors = TensorReader(subgraph)
        inputs, outputs = read_ends(subgraph, caller, len(node.inputs), len(node.outputs))
        graph = Graph(
            self.nodes(subgraph, subgraph.plan_without_ours(), tensors, path),
            [tensors.get(i) if i >= 0 else Tensor("unused", (), np.dtype(np.float32)) for i in inputs],
            [tensors.get(i) for i in outputs],
        )
        if problem := next((tensors.problems[t] for t in graph.outputs if t in tensors.problems), ""):
            raise UnsupportedError(problem)
        graph.tensors = [*graph.inputs, *graph.outputs, *graph.readers()]
        # It would also show up lists that are not the inputs and outputs after all.
        check_dataflow(graph)
        return graph


def _check_composite(node: Node) -> None:
    """That its decomposition may stand in its place."""
    check_calls([Graph([node], [], [])])
    (body,) = node.subgraphs
    used = {*body.readers(), *body.outputs}
    if any(tensor.is_variable for tensor in (*used, *node.present_inputs)):
        raise UnsupportedError("it works on a variable tensor")
    # LiteRT passes bytes, which each side reads by its own type and scales.
    for outer, inner in zip(node.present_inputs + node.outputs, body.inputs + body.outputs, strict=True):
        if inner in used and not same_encoding(outer, inner):
            raise UnsupportedError(f"its decomposition gives {outer.name!r} another type or scale")


def _attrs(op: str, node: abi.Node, tensors: TensorReader, rank: int) -> Record:
    if op == COMPOSITE:
        return _composite_attrs(abi.CompositeParams.from_address(node.builtin_data))
    attrs = read_options(op, node.builtin_data, rank) if op in OPS and op not in KEPT_BY_LITERT else {}
    if op.startswith(CUSTOM):
        size = node.custom_initial_data_size
        attrs["custom_options"] = ctypes.string_at(node.custom_initial_data, size) if size else b""
    if intermediates := abi.read_array(node.intermediates):
        attrs["intermediates"] = tuple(map(tensors.get, intermediates))
    return attrs


def _composite_attrs(params: abi.CompositeParams) -> Record:
    size = params.attributes_size
    return default_attrs(COMPOSITE) | {
        "name": abi.read_text(params.name),
        "decomposition_subgraph_index": params.subgraph_index,
        "version": params.version,
        "composite_attributes": ctypes.string_at(params.attributes, size) if size else b"",
    }
