"""Gives each fused activation a node of its own, so that no kernel has to know of them.

x -> CONV_2D{RELU6} -> y      becomes      x -> CONV_2D -> RELU6 -> y
"""

from __future__ import annotations

from ...errors import UnsupportedError
from ...graph import Graph, Node
from ...ops.quantized import INTEGER
from ...ops.recurrent import STATE_INPUTS
from ..inference import describe
from .expanding import expand

_ATTR = "fused_activation_function"


def split_activations(graph: Graph) -> Graph:
    return expand(graph, lambda node: fused_activation(node) != "NONE", _split)


def _split(node: Node) -> list[Node]:
    if (activation := node.attrs[_ATTR]) not in ("RELU", "RELU6", "RELU_N1_TO_1", "TANH"):
        raise UnsupportedError(f"{describe(node)} has the fused activation {activation}, which litegpu lacks")
    linear = node.output.like(name=f"{node.output.name}/linear", index=-1)
    bare = node.like(outputs=[linear, *node.outputs[1:]], attrs={**node.attrs, _ATTR: "NONE"})
    return [bare, Node(activation, [linear], [node.output], origins=node.origins)]


def fused_activation(node: Node) -> str:
    """What follows the operator. A recurrent or an integer one applies its activation inside, and so keeps it."""
    return "NONE" if node.op in STATE_INPUTS or node.op.startswith(INTEGER) else node.attrs.get(_ATTR, "NONE")
