"""Gives static shapes to TensorFlow's form of "set item i of a list", with which a loop gathers its results.

CONCATENATION(x[:i], row, x[i + 1:])      becomes      DYNAMIC_UPDATE_SLICE(x, row, [RANGE(len(x))[i], 0...])

The lookup makes an i outside the list an error, where the update alone would move it inside.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from ...ops.quantization import same_encoding
from ...tflite.attributes import default_attrs
from .expanding import expand

Producers = Mapping[Tensor, Node]

_ACTIVATION = "fused_activation_function"
# The first size, or the new axis, that gives an item one row.
_ONE_ROW = {"RESHAPE": 1, "EXPAND_DIMS": 0}


def rewrite_list_writes(graph: Graph) -> Graph:
    return expand(graph, lambda node: node.op == "CONCATENATION", partial(_rewrite, graph.producers()))


def _rewrite(made: Producers, node: Node) -> list[Node]:
    if len(node.inputs) != 3 or node.attrs["axis"] or node.attrs[_ACTIVATION] != "NONE":
        return [node]
    head, tail = (_operands(made, tensor, "SLICE") for tensor in node.inputs[::2])
    if not (len(head) == len(tail) == 3 and head[0] is tail[0] and _all(head[1], 0) and _all(tail[2], -1)):
        return [node]
    x, index, after = head[0], _first(made, head[2], -1), _first(made, tail[1], 0)
    if not (index and after and _is_next(made, index, after) and _has_one_row(made.get(node.input(1)))):
        return [node]
    if not all(same_encoding(tensor, node.output) for tensor in (x, *node.present_inputs)):
        return [node]
    nodes: list[Node] = []

    def integers(op: str, *inputs: Any) -> Tensor:
        tensors = [each if isinstance(each, Tensor) else constant(each, np.int32) for each in inputs]
        output = Tensor(f"{node.output.name}/start", (), np.dtype(np.int32))
        nodes.append(node.like(op=op, inputs=tensors, outputs=[output], attrs=default_attrs(op)))
        return output

    places = integers("RANGE", 0, integers("GATHER", integers("SHAPE", x), 0), 1)
    start = integers("MUL", integers("GATHER", places, index), np.arange(head[1].size) == 0)
    return [*nodes, node.like(op="DYNAMIC_UPDATE_SLICE", inputs=[x, node.input(1), start], attrs={})]


def _operands(made: Producers, tensor: Tensor | None, *ops: str) -> list[Tensor]:
    """Those of its producer, if that is one of `ops`."""
    node = made.get(tensor) if tensor else None
    return node.present_inputs if node and node.op in ops and node.attrs.get(_ACTIVATION, "NONE") == "NONE" else []


def _all(tensor: Tensor, value: int) -> bool:
    return tensor.is_constant and bool(np.all(tensor.data == value))


def _first(made: Producers, vector: Tensor, rest: int) -> Tensor | None:
    """The computed i of [i, rest, rest...]."""
    first, *others = _operands(made, vector, "CONCATENATION", "PACK") or [vector]
    if first.is_constant or first.size != 1 or not all(_all(tensor, rest) for tensor in others):
        return None
    return (_operands(made, first, "RESHAPE", "EXPAND_DIMS") or [first])[0]


def _is_next(made: Producers, index: Tensor, after: Tensor) -> bool:
    terms = _operands(made, after, "ADD")
    return len(terms) == 2 and any(a is index and _all(b, 1) for a, b in (terms, terms[::-1]))


def _has_one_row(node: Node | None) -> bool:
    """By its parameter, since the shapes in a file may be mere placeholders."""
    if node is None or node.op not in _ONE_ROW or not (given := node.optional(1)) or given.data is None:
        return False
    return bool(given.size and given.data.flat[0] == _ONE_ROW[node.op])
