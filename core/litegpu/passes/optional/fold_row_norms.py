"""Leaves the RMS normalisation of a single row to the dense layer that reads it, which sums the squares as it goes.

x -> NORMALIZE -> MUL(gains) -> FULLY_CONNECTED      becomes      x -> NORMALIZED_DENSE
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.sizes import is_same
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite


def fold_row_norms(graph: Graph) -> Graph:
    return rewrite(graph, _fold, "NORMALIZE")


def _fold(sweep: Sweep, node: Node) -> Replacement:
    if node.op != "FULLY_CONNECTED" or node.output.dtype != np.float32 or not has_constant_parameters(node):
        return None
    (units, depth), source = node.input(1).shape, node.input(0)
    gains: Tensor | None = None
    while is_same(source.size, depth) and (step := sweep.producer(source, "RESHAPE", "MUL", "NORMALIZE")):
        if step.op == "NORMALIZE":
            if step.attrs["centred"] or len(step.attrs["axes"]) < source.rank:
                return None
            inputs = [step.input(0), node.input(1), node.optional(2), gains]
            attrs = {"gain": step.attrs["gain"], "epsilon": step.attrs["epsilon"]}
            dense = Node("NORMALIZED_DENSE", inputs, [fresh(node.output, (units,))], attrs)
            return [dense, reshape_node(dense.output, node.output)]
        if step.op == "MUL":
            if gains or not step.input(1).is_constant or step.input(1).size != depth:
                return None
            gains = step.input(1)
        source = step.input(0)
    return None
