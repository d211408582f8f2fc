"""Applies a rule to each node of a specialised graph in one sweep, and does the rule's bookkeeping."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from ...graph import CUSTOM, Graph, Node, Origin, Shape, Tensor, constant
from ..families import RESHAPES
from ..remove_dead_nodes import remove_dead_nodes

# What stands for a node of one output: a tensor of the same shape, or nodes of which the last makes that output.
Replacement = Tensor | list[Node] | None
Rule = Callable[["Sweep", Node], Replacement]


def rewrite(graph: Graph, rule: Rule, *needs: str) -> Graph:
    """Nodes that lose their last reader go, and leave their origins to the nodes that now do their work.

    If the rule `needs` one of some operators, a graph without any is spared the sweep.
    """
    if needs and not any(node.op in needs for node in graph.nodes):
        return graph
    sweep = Sweep(graph)
    for node in graph.nodes:
        sweep.visit(node, rule)
    return sweep.finish()


class Sweep:
    """What a rule may ask about the nodes before the one that it is given."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = set(graph.outputs)
        self.uses = Counter(filter(None, chain(graph.outputs, *[node.inputs for node in graph.nodes])))
        self._empty = {tensor for tensor in self.uses if 0 in tensor.shape}
        self._aliases: dict[Tensor, Tensor] = {}
        self._positions: dict[Tensor, int] = {}
        # Replaced nodes stay in the list, after their replacements, until their origins are handed on.
        self._nodes: list[Node] = []
        # Each is mapped to the node that took over its work.
        self._replaced: dict[Node, Node | None] = {}
        self._still_read: dict[Node, list[Tensor]] = {}

    def producer(self, tensor: Tensor, *ops: str) -> Node | None:
        """The node that makes `tensor`, if it is one of `ops` or none are named."""
        node = self._nodes[self._positions[tensor]] if tensor in self._positions else None
        return node if node and (not ops or node.op in ops) else None

    def private_producer(self, tensor: Tensor, *ops: str) -> Node | None:
        """As `producer`, for a tensor that is read once and is no output of the graph."""
        return self.producer(tensor, *ops) if self.uses[tensor] == 1 else None

    def behind_reshapes(self, tensor: Tensor, *ops: str) -> Node | None:
        """As `private_producer`, through reshapes that nothing else reads."""
        while reshape := self.private_producer(tensor, *RESHAPES):
            tensor = reshape.input(0)
        return self.private_producer(tensor, *ops)

    def position(self, tensor: Tensor) -> int:
        """Larger for a tensor that is made later; -1 for inputs and constants."""
        return self._positions.get(tensor, -1)

    def visit(self, original: Node, rule: Rule) -> None:
        node = original
        if not self._aliases.keys().isdisjoint(node.inputs):
            node = original.like(inputs=[t and self._aliases.get(t, t) for t in original.inputs])
        applies = len(node.outputs) == 1 and 0 not in node.output.shape and self._empty.isdisjoint(original.inputs)
        replacement = rule(self, node) if applies else None
        if replacement is None:
            return self._append(node)
        result = node.output
        if isinstance(replacement, Tensor) and result not in self._outputs:
            self._aliases[result] = replacement
            self.uses[replacement] += self.uses.pop(result, 0)
            result, successor = replacement, self.producer(replacement)
        else:
            # Callers tell the graph's outputs apart, so each keeps its own tensor.
            nodes = [reshape_node(replacement, result)] if isinstance(replacement, Tensor) else replacement
            for added in nodes:
                self.uses.update(added.present_inputs)
                self._append(added)
            successor = next((added for added in nodes[::-1] if added.op not in ("RESHAPE", "TRANSPOSE")), nodes[-1])
        self._nodes.append(node.like(outputs=[result]))
        self._replaced[self._nodes[-1]] = successor
        self._release(node.present_inputs)

    def _append(self, node: Node) -> None:
        for tensor in node.outputs:
            self._positions[tensor] = len(self._nodes)
        self._nodes.append(node)

    def _release(self, tensors: list[Tensor]) -> None:
        while tensors:
            tensor = tensors.pop()
            self.uses[tensor] -= 1
            node = self.producer(tensor)
            if node and not self.uses[tensor] and self._is_unread(node):
                tensors += node.present_inputs

    def _is_unread(self, node: Node) -> bool:
        """An output that has lost its readers is looked at once, since a split may have thousands."""
        if node not in self._still_read:
            self._still_read[node] = list(node.outputs)
        outputs = self._still_read[node]
        while outputs and not self.uses[outputs[-1]]:
            outputs.pop()
        return not outputs and not any(self.uses[output] for output in node.outputs)

    def finish(self) -> Graph:
        if not self._replaced:
            return self._graph
        graph = remove_dead_nodes(self._graph.with_nodes([n for n in self._nodes if n not in self._replaced]))
        origins: dict[Node, list[Origin]] = defaultdict(list)
        alive = set(graph.nodes)
        heirs: dict[Tensor, Node] = {}
        for node in reversed(self._nodes):
            heir = node if node in alive else next((heirs[t] for t in node.outputs if t in heirs), None)
            successor = self._replaced.get(node)
            # A custom operator may run on the CPU, and should not take others with it in the report.
            if successor and successor in alive and not (heir and successor.op.startswith(CUSTOM)):
                heir = successor
            if heir:
                origins[heir] += node.origins
                heirs.update(dict.fromkeys(node.present_inputs, heir))
        merged = {node: tuple(sorted(set(origins[node]))) for node in graph.nodes}
        return graph.with_nodes(
            [node if own == node.origins else node.like(origins=own) for node, own in merged.items()]
        )


def fresh(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A new intermediate of the same type."""
    return tensor.like(shape=tuple(shape), data=None, index=-1, shape_signature=None)


def reshape_node(source: Tensor, result: Tensor) -> Node:
    return Node("RESHAPE", [source, constant(result.shape, np.int32)], [result])


def transpose_node(source: Tensor, order: Shape, result: Tensor | None = None) -> Node:
    result = result or fresh(source, [source.shape[axis] for axis in order])
    return Node("TRANSPOSE", [source, constant(order, np.int32)], [result])


def has_constant_parameters(node: Node) -> bool:
    """Whether every input but the first is constant."""
    return all(tensor.is_constant for tensor in node.present_inputs[1:])
