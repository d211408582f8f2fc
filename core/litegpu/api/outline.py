"""What a Model must know of its file before it has a plan. It is cached too, so that a warm load parses nothing."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..backend.choice import Needs
from ..bundles.metadata import Metadata, described_by, read_metadata
from ..compiler.encoding import decode, encode, plain_data
from ..device.cache import Cache
from ..graph import Graph, ModelDef, Shape, Signature
from ..passes import lower
from ..runtime.engine import memory_needed
from ..runtime.plan_cache import KeyedGraph, code_identity, uses_registered_operators
from ..tflite.source import Snapshot
from .choosing import Name, with_outputs
from .conversion import TensorSpec, specs_of


@dataclass(frozen=True)
class Interface:
    subgraph: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The position of each input, by any of its names.
    aliases: dict[str, int]
    # The inputs' shapes in the file.
    shapes: list[Shape]
    indices: list[int]


@dataclass(frozen=True)
class Outline:
    needs: Needs
    main: Interface
    signatures: dict[str, Interface]
    # The TFLite metadata, as the file has it.
    description: bytes


plain_data(Interface, Needs, Outline, TensorSpec)


class ModelFile:
    """It lives, and keeps the file's bytes, for as long as any graph that it has handed out."""

    def __init__(self, snapshot: Snapshot, outputs: tuple[Name, ...] | None = None) -> None:
        self._snapshot, self._outputs = snapshot, outputs
        self._digest = f"{snapshot.digest}{outputs or ''}"
        self._lowered: dict[int, Graph] = {}

    @cached_property
    def _definition(self) -> ModelDef:
        whole = self._snapshot.parse()
        return with_outputs(whole, self._outputs) if self._outputs else whole

    def _lower(self, subgraph: int) -> Graph:
        if subgraph not in self._lowered:
            self._lowered[subgraph] = lower(self._definition.subgraphs[subgraph])
        return self._lowered[subgraph]

    def graph(self, subgraph: int) -> KeyedGraph:
        key, backing = f"{self._digest}:{subgraph}", [np.frombuffer(self._snapshot.data, np.uint8)]
        return KeyedGraph(lambda: self._lower(subgraph), key, backing)

    def outline(self, cache: Cache) -> tuple[Outline, dict[str, bytes]]:
        """And its record for a blob. Only a file that has passed every check has one."""
        name = f"outline {code_identity()}{self._digest}"
        if (stored := cache.get(name)) is not None:
            outline = decode(stored)
        else:
            outline = self._read_outline()
            graphs = [self._lower(each.subgraph) for each in (outline.main, *outline.signatures.values())]
            if any(map(uses_registered_operators, graphs)):
                return outline, {}
            stored = encode(outline)
        cache.put(dict.fromkeys(cache.not_on_disk([name]), stored))
        return outline, {name: stored}

    def _read_outline(self) -> Outline:
        subgraphs, signatures = self._definition.subgraphs, self._definition.signatures
        numbers = {graph: number for number, graph in enumerate(subgraphs)}
        of_main = next((each for each in signatures.values() if each.graph is subgraphs[0]), None)
        interfaces = {key: _interface(numbers[each.graph], each) for key, each in signatures.items()}
        main = _interface(0, of_main or Signature(subgraphs[0], {}, {}))
        return Outline(memory_needed(subgraphs), main, interfaces, described_by(self._definition))

    def metadata(self, outline: Outline) -> Metadata:
        return read_metadata(self._snapshot.data, outline.description)


def _interface(subgraph: int, signature: Signature) -> Interface:
    graph = signature.graph
    positions = {tensor: position for position, tensor in enumerate(graph.inputs)}
    aliases = {tensor.name: position for tensor, position in positions.items()}
    aliases |= {name: positions[tensor] for name, tensor in signature.inputs.items()}
    inputs, outputs = specs_of(graph.inputs, signature.inputs), specs_of(graph.outputs, signature.outputs)
    shapes, indices = [tensor.shape for tensor in graph.inputs], [tensor.index for tensor in graph.inputs]
    return Interface(subgraph, inputs, outputs, aliases, shapes, indices)
