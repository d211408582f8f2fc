"""Turns StableHLO's operators into TFLite's where it has them, and the subgraph of a reduction into an option.

STABLEHLO_MULTIPLY                       becomes      MUL
STABLEHLO_SCATTER{STABLEHLO_ADD}         becomes      STABLEHLO_SCATTER{combine: ADD}
STABLEHLO_REDUCE_WINDOW{MAXIMUM}         becomes      STABLEHLO_PAD -> REDUCE_WINDOW{MAXIMUM}
STABLEHLO_CASE(i){a, b, c}               becomes      IF(0 <= i < 1){a, IF(0 <= i < 2){b, c}}
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import UnsupportedError
from ...graph import Graph, Node, Tensor, constant
from ...ops.registry import require
from ...ops.stablehlo import COMBINERS
from ..inference import describe
from .expanding import expand

_ARITHMETIC = {
    "STABLEHLO_ADD": "ADD",
    "STABLEHLO_MULTIPLY": "MUL",
    "STABLEHLO_MAXIMUM": "MAXIMUM",
    "STABLEHLO_MINIMUM": "MINIMUM",
}
_ON_BOOLS = {"ADD": "LOGICAL_OR", "MUL": "LOGICAL_AND", "MAXIMUM": "LOGICAL_OR", "MINIMUM": "LOGICAL_AND"}
_COMBINED_BY = _ARITHMETIC | {"STABLEHLO_AND": "ALL", "LOGICAL_AND": "ALL", "LOGICAL_OR": "ANY"}


def rewrite_stablehlo(graph: Graph) -> Graph:
    return expand(graph, lambda node: node.op in _ARITHMETIC or node.subgraphs, _rewrite)


def _rewrite(node: Node) -> list[Node]:
    if node.op in _ARITHMETIC:
        op = _ARITHMETIC[node.op]
        # Of a NaN and a number, these extremes give the first, and TFLite's the second.
        inputs = node.inputs[::-1] if op in ("MAXIMUM", "MINIMUM") else node.inputs
        return [node.like(op=_ON_BOOLS[op] if node.output.dtype == bool else op, inputs=inputs)]
    if node.op == "STABLEHLO_SCATTER":
        return [_without_region(node, attrs={**node.attrs, "combine": _combiner(node)})]
    if node.op == "STABLEHLO_REDUCE_WINDOW":
        return _reduce_window(node)
    node = node.like(subgraphs=tuple(map(rewrite_stablehlo, node.subgraphs)))
    return _choose(node, node.present_inputs, node.outputs, node.subgraphs) if node.op == "STABLEHLO_CASE" else [node]


def _combiner(node: Node) -> str | None:
    """None for a region that computes nothing, which stands for replacing."""
    ops = [inner.op for inner in node.subgraphs[0].nodes]
    how = _COMBINED_BY.get(ops[0], ops[0]) if ops else None
    if len(ops) > 1 or (how and how not in COMBINERS) or (how in ("ALL", "ANY") and node.output.dtype != bool):
        raise UnsupportedError(
            f"{describe(node)} combines {node.output.dtype} values by {', '.join(ops)}; "
            "like LiteRT, litegpu takes one sum, product, maximum or minimum, or a logical operator of bools"
        )
    return how


def _without_region(node: Node, **changes: object) -> Node:
    inner = tuple(origin for each in node.subgraphs[0].nodes for origin in each.origins)
    return node.like(subgraphs=(), origins=inner + node.origins, **changes)


def _reduce_window(node: Node) -> list[Node]:
    (x, initial), attrs, nodes = node.present_inputs, node.attrs, []
    ones = (1,) * x.rank
    padding, gaps = attrs["padding"] or (0, 0) * x.rank, tuple(step - 1 for step in attrs["base_dilations"] or ones)
    if any(padding + gaps):
        margins = {"edge_padding_low": padding[::2], "edge_padding_high": padding[1::2], "interior_padding": gaps}
        x = x.like(data=None, index=-1, is_variable=False)
        nodes.append(node.like(op="STABLEHLO_PAD", outputs=[x], attrs=margins, subgraphs=()))
    require(attrs["window_dimensions"], "it needs a window")
    names = ("window_dimensions", "window_strides", "window_dilations")
    inputs = [x, initial, *(constant(attrs[name] or ones, np.int64) for name in names)]
    return [
        *nodes,
        _without_region(node, op="REDUCE_WINDOW", inputs=inputs, attrs={"reduce_function": _combiner(node)}),
    ]


def _choose(
    case: Node, inputs: Sequence[Tensor], outputs: list[Tensor], branches: Sequence[Graph], first: int = 0
) -> list[Node]:
    """Halves `branches`, of which the first has the number `first`. An index out of range ends up at the last."""
    index, *arguments = inputs
    if len(branches) == 1:
        return [Node("STABLEHLO_COMPOSITE", [*arguments], outputs, {}, tuple(branches), case.origins)]
    half, sides = len(branches) // 2, []
    for start, some in ((first, branches[:half]), (first + half, branches[half:])):
        given, made = ([t.like(data=None, index=-1, is_variable=False) for t in each] for each in (inputs, outputs))
        sides.append(Graph(_choose(case, given, made, some, start), given, made))
    below, natural, both = (Tensor(f"{index.name}/chosen", index.shape, np.dtype(bool)) for _ in range(3))
    return [
        Node("LESS", [index, constant(first + half, np.int32)], [below], origins=case.origins),
        Node("GREATER_EQUAL", [index, constant(0, np.int32)], [natural], origins=case.origins),
        Node("LOGICAL_AND", [below, natural], [both], origins=case.origins),
        Node("IF", [both, *inputs], outputs, {}, tuple(sides), case.origins),
    ]
