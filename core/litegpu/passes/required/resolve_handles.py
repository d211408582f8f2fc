"""Names each resource variable in the nodes that use it, so that no handle is left to pass around.

h = VAR_HANDLE{"cache"}; y = READ_VARIABLE(h)      becomes      y = READ_VARIABLE{variable: "cache"}

Handles that WHILE and IF carry into their subgraphs leave those lists of inputs and outputs. Hash tables are named in
the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ...errors import UnsupportedError
from ...graph import Graph, Node, Tensor
from ...ops.hash_tables import TABLE_USERS
from ..inference import describe

T = TypeVar("T")
# For each tensor of a list, the variable that it is a handle of, or None.
Keys = list[str | None]


def resolve_handles(graph: Graph) -> Graph:
    resolved, returned = _resolve(graph, [None] * len(graph.inputs))
    if any(returned):
        raise UnsupportedError("The model returns a variable's handle; return the variable's value instead")
    return resolved


def _resolve(graph: Graph, given: Keys) -> tuple[Graph, Keys]:
    """The graph without handles, and those that it returned."""
    keys: dict[Tensor | None, str | None] = dict(zip(graph.inputs, given, strict=True))
    nodes = []
    for node in graph.nodes:
        passed = [keys.get(tensor) for tensor in node.inputs]
        if node.op == "VAR_HANDLE":
            keys[node.output] = f"resource:{node.attrs.get('container') or ''}:{node.attrs.get('shared_name') or ''}"
        elif node.op == "HASHTABLE":
            keys[node.output] = f"table:{node.attrs['table_id']}"
        elif node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE", *TABLE_USERS):
            if not passed or passed[0] is None or any(passed[1:]):
                raise _unresolved(node)
            nodes.append(
                node.like(inputs=node.inputs[1:], attrs={"table" if node.op in TABLE_USERS else "variable": passed[0]})
            )
        elif node.subgraphs:
            call, returned = _resolve_call(node, passed)
            keys.update(zip(node.outputs, returned, strict=True))
            nodes.append(call)
        elif any(passed):
            raise _unresolved(node)
        else:
            nodes.append(node)
    returned = [keys.get(tensor) for tensor in graph.outputs]
    return Graph(nodes, _values(graph.inputs, given), _values(graph.outputs, returned), graph.name), returned


def _resolve_call(node: Node, passed: Keys) -> tuple[Node, Keys]:
    arguments = passed[1:] if node.op == "IF" else passed
    subgraphs, results = zip(*(_resolve(subgraph, arguments) for subgraph in node.subgraphs), strict=True)
    returned = results[-1]
    if returned != (passed if node.op == "WHILE" else results[0]):
        raise _unresolved(node)
    inputs, outputs = _values(node.inputs, passed), _values(node.outputs, returned)
    return node.like(inputs=inputs, outputs=outputs, subgraphs=subgraphs), returned


def _values(tensors: Sequence[T], keys: Keys) -> list[T]:
    return [tensor for tensor, key in zip(tensors, keys, strict=True) if key is None]


def _unresolved(node: Node) -> UnsupportedError:
    return UnsupportedError(
        f"{describe(node)} uses a variable that is only known at run time. "
        "Pass litegpu.Delegate to LiteRT's interpreter, which then keeps the variables."
    )
