"""Nodes, graphs and whole models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .tensor import Tensor, copy_with

# Prefix of a custom operator's name, so that it can never be taken for a builtin.
CUSTOM = "CUSTOM:"


class Origin(NamedTuple):
    """An operator of the file."""

    subgraph: int
    position: int
    op: str


@dataclass(eq=False)
class Node:
    """One operator.

    `op` is the schema's builtin name ("CONV_2D") or `CUSTOM` + name. `attrs` holds every field of the
    schema's options table under its schema name ("stride_h", "fused_activation_function"), defaults
    filled in: enums as their names ("SAME", "RELU6"), tensor types as `np.dtype`, vectors as tuples.
    A custom operator has the bytes "custom_options". An omitted optional input is None.
    """

    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    # WHILE: (cond, body). IF: (then, else). CALL_ONCE: (init,). STABLEHLO_COMPOSITE: (decomposition,).
    subgraphs: tuple[Graph, ...] = ()
    # The file's operators that this node stands for; a pass that merges nodes joins them.
    origins: tuple[Origin, ...] = ()

    def input(self, position: int) -> Tensor:
        """An input that must be there."""
        tensor = self.inputs[position]
        assert tensor is not None, f"{self.op} lacks input {position}"
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def present_inputs(self) -> list[Tensor]:
        return list(filter(None, self.inputs))

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def like(self, **changes: Any) -> Node:
        """A new node with the same fields, but for `changes`."""
        return copy_with(self, changes)


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run.

    A pass returns a new graph and changes no node or tensor of the one it was given.
    """

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    name: str = ""
    # Every tensor of the file's subgraph, by index. Only graphs that no pass has seen have it.
    tensors: list[Tensor] = field(default_factory=list, repr=False)

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def readers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, once per use. Being a graph output is not listed."""
        found: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.present_inputs:
                found[tensor].append(node)
        return found

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()

    def with_nodes(self, nodes: list[Node], aliases: Mapping[Tensor, Tensor] | None = None) -> Graph:
        """A graph of `nodes`, in which whoever read a key of `aliases` reads its value."""
        if not aliases:
            return Graph(nodes, self.inputs, self.outputs, self.name)

        def resolve(tensor: Tensor) -> Tensor:
            while tensor in aliases:
                tensor = aliases[tensor]
            return tensor

        nodes = [node.like(inputs=[t and resolve(t) for t in node.inputs]) for node in nodes]
        return Graph(nodes, self.inputs, [resolve(t) for t in self.outputs], self.name)


@dataclass
class Signature:
    """A named entry point; `inputs` and `outputs` map names to tensors of `graph`."""

    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class ModelDef:
    """A whole file. `subgraphs[0]` is the main graph."""

    subgraphs: list[Graph]
    signatures: dict[str, Signature] = field(default_factory=dict)
    metadata: dict[str, bytes] = field(default_factory=dict, repr=False)
