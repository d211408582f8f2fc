"""Spells out the rarer recurrent layers with operators that have kernels.

BIDIRECTIONAL_SEQUENCE_LSTM(x)      becomes      LSTM(x), REVERSE(LSTM(REVERSE(x))), and so does the RNN
LSTM{BASIC}(x, h, w, b, c)          becomes      FULLY_CONNECTED(CONCATENATION(x, h), w, b) -> SPLIT -> gates
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Graph, Node, Tensor, constant
from ...ops.quantized import INTEGER
from ...ops.quantized.cells import is_integer_cell
from ...ops.recurrent import BIDIRECTIONAL, is_basic_lstm
from ...ops.registry import require
from ...tflite.attributes import default_attrs
from ..inference import describe
from .expanding import expand

INTEGER_CELL = INTEGER + "LSTM_CELL"


def rewrite_recurrent(graph: Graph) -> Graph:
    return expand(expand(graph, is_basic_lstm, _basic), lambda node: node.op in BIDIRECTIONAL, _bidirectional)


class _Rewrite:
    def __init__(self, node: Node) -> None:
        self.nodes: list[Node] = []
        self._node = node

    def fresh(self) -> Tensor:
        """Its shape is left for inference to find."""
        return Tensor(f"{self._node.output.name}/{len(self.nodes)}", (), np.dtype(np.float32))

    def add(self, op: str, *inputs: Tensor | None, into: list[Tensor] | None = None, **attrs: Any) -> Tensor:
        outputs = into or [self.fresh()]
        self.nodes.append(Node(op, list(inputs), outputs, default_attrs(op) | attrs, (), self._node.origins))
        return outputs[0]


def _basic(node: Node) -> list[Node]:
    require(len(node.present_inputs) == 5 and len(node.outputs) == 4, "it needs 5 inputs and 4 outputs")
    if node.input(1).is_variable or node.input(4).is_variable:
        raise UnsupportedError(
            f"{describe(node)} keeps the state of LSTM's basic kernel in variables; reconvert the model"
        )
    return [node.like(op=INTEGER_CELL, attrs={})] if is_integer_cell(node) else cell_in_steps(node)


def cell_in_steps(node: Node) -> list[Node]:
    (x, h, weights, bias, c), (new_h, new_c, joined, sums) = node.present_inputs, node.outputs
    rewrite = _Rewrite(node)
    add = rewrite.add
    add("FULLY_CONNECTED", add("CONCATENATION", x, h, into=[joined], axis=-1), weights, bias, into=[sums])
    admit, cell, forget, emit = gates = [rewrite.fresh() for _ in range(4)]
    add("SPLIT", constant(1, np.int32), sums, into=gates, num_splits=4)
    admitted = add("MUL", add("LOGISTIC", admit), add("TANH", cell))
    add("ADD", admitted, add("MUL", add("LOGISTIC", forget), c), into=[new_c])
    add("MUL", add("LOGISTIC", emit), add("TANH", new_c), into=[new_h])
    return rewrite.nodes


def _bidirectional(node: Node) -> list[Node]:
    rewrite, layout, merged = _Rewrite(node), BIDIRECTIONAL[node.op], node.attrs["merge_outputs"]
    require(len(node.outputs) == (1 if merged else 2), "it needs one output if they are merged, else two")
    attrs = {name: value for name, value in node.attrs.items() if name != "merge_outputs"}
    time = constant([0 if attrs["time_major"] else 1], np.int32)
    results = [rewrite.fresh(), rewrite.fresh()] if merged else node.outputs
    extra = node.optional(layout.extra_input)
    for side, result in enumerate(results):
        x = node.input(0)
        operands = [node.optional(position) for position in layout.operands[side]]
        extra_weights = [node.optional(position) for position in layout.extra_weights[side]]
        if any(extra_weights):
            # Two inputs with weights of their own act as one longer input.
            require(extra, "it has weights for an auxiliary input, but no such input")
            x = rewrite.add("CONCATENATION", x, extra, axis=2)
            for gate, more in enumerate(extra_weights):
                require(bool(more) == bool(operands[gate]), "its auxiliary weights are only partly there")
                operands[gate] = more and rewrite.add("CONCATENATION", operands[gate], more, axis=1)
        elif extra and side == 1:
            x = extra
        if side == 0:
            rewrite.add(layout.one_way, x, *operands, into=[result], **attrs)
        else:
            backwards = rewrite.add(layout.one_way, rewrite.add("REVERSE_V2", x, time), *operands, **attrs)
            rewrite.add("REVERSE_V2", backwards, time, into=[result])
    if merged:
        rewrite.add("CONCATENATION", *results, into=node.outputs, axis=2)
    return rewrite.nodes
