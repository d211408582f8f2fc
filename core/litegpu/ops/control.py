"""Control flow and variables. These nodes have no NumPy function: whoever runs a graph steers them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import Graph, Node, Shape, Tensor
from .registry import Infer, InvalidNode, op, require

_SUBGRAPHS = {"WHILE": 2, "IF": 2, "CALL_ONCE": 1, "STABLEHLO_COMPOSITE": 1}
# Their subgraph only says how two values are combined.
_WITH_REGION = ("STABLEHLO_SCATTER", "STABLEHLO_REDUCE_WINDOW")


def assigned_variables(graph: Graph) -> set[str]:
    """The keys that a lowered graph may assign."""
    return {node.attrs["variable"] for node in graph.walk() if node.op == "ASSIGN_VARIABLE"}


def check_call(node: Node) -> None:
    """Holds a file's node to its subgraphs' inputs and outputs, or to the variable that it names."""
    count = max(len(node.subgraphs), 1) if node.op == "STABLEHLO_CASE" else _SUBGRAPHS.get(node.op, 0)
    require(len(node.subgraphs) == count + (node.op in _WITH_REGION), "it has the wrong number of subgraphs")
    if node.op in ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"):
        counts = {"VAR_HANDLE": (0, 1), "READ_VARIABLE": (1, 1), "ASSIGN_VARIABLE": (2, 0)}[node.op]
        fits = (len(node.present_inputs), len(node.outputs)) == counts
        require(fits, f"it must have {counts[0]} inputs and {counts[1]} outputs")
    if not count:
        return
    require(None not in node.inputs, "none of its inputs may be omitted")
    arguments, results = node.present_inputs, node.subgraphs
    if node.op == "IF":
        require(arguments.pop(0).dtype == bool, "its condition must be a bool")
    if node.op == "STABLEHLO_CASE":
        index = arguments.pop(0)
        require(index.dtype == np.int32 and index.size == 1, "its index must be one int32")
    if node.op == "WHILE":
        results = node.subgraphs[1:]
        require(_types(node.subgraphs[0].outputs) == [bool], "its condition must be one bool")
        require(_types(node.outputs) == _types(arguments), "its outputs must have its inputs' types")
    for graph in node.subgraphs:
        require(_types(graph.inputs) == _types(arguments), "its inputs do not fit those of its subgraph")
    for graph in results:
        require(_types(graph.outputs) == _types(node.outputs), "its outputs do not fit those of its subgraph")


def _types(tensors: Sequence[Tensor]) -> list[np.dtype]:
    return [tensor.dtype for tensor in tensors]


def steered(node: Node, *arrays: np.ndarray) -> None:
    raise InvalidNode("it can only run as part of a graph")


def _as_inputs(node: Node) -> list[Shape]:
    return [tensor.shape for tensor in node.present_inputs]


def _as_subgraph(node: Node) -> list[Shape]:
    return [tensor.shape for tensor in node.subgraphs[0].outputs]


def as_declared(node: Node) -> list[Shape]:
    return [tensor.shape for tensor in node.outputs]


# READ_VARIABLE and ASSIGN_VARIABLE lose their handle when they are lowered.
_OPERATORS: dict[str, tuple[Infer, tuple[int, int | None]]] = {
    "WHILE": (_as_inputs, (0, None)),
    "IF": (_as_subgraph, (1, None)),
    "CALL_ONCE": (lambda node: [], (0, 0)),
    "STABLEHLO_COMPOSITE": (_as_subgraph, (0, None)),
    "VAR_HANDLE": (lambda node: [()], (0, 0)),
    "READ_VARIABLE": (as_declared, (0, 1)),
    "ASSIGN_VARIABLE": (lambda node: [], (1, 2)),
}
for _name, (_infer, _inputs) in _OPERATORS.items():
    op(_name, infer=_infer, inputs=_inputs, keeps_quantization=True, has_effects=True)(steered)
