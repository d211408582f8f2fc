"""The model that a command is about."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec, specs_of
from ..backend.discovery import DeviceEntry
from ..errors import InputError
from ..graph import Graph, ModelDef, Shape, Signature
from ..ops.detection import POSTPROCESS
from ..passes.inference import check_tensor_size
from ..tflite import write_model
from ..tflite.editing import with_one_signature, with_shapes
from ..tflite.source import Source
from .twin import rounds_activations


class Subject:
    """In `data`, the graph that was asked for is the main one.

    `shapes` holds sizes for inputs, each with the input's name or else in the inputs' order.
    """

    def __init__(
        self, model: Path | bytes, signature: str | None = None, shapes: Sequence[tuple[str | None, Shape]] = ()
    ) -> None:
        self.path = model if isinstance(model, Path) else Path("model")
        self.signature = signature
        self._read(Source(model))
        signatures = self.definition.signatures
        self.signature_keys = list(signatures)
        if signature is not None and signature not in signatures:
            raise InputError(f"the model has no signature {signature!r}; it has: {', '.join(signatures) or 'none'}")
        if signature is not None and signatures[signature].graph is not self.graph:
            self._read(Source(self._promoted(signature)))
        self.sizes_vary = bool(shapes) or any(-1 in spec.shape for spec in self.inputs)
        if shapes:
            self._read(Source(with_shapes(self.data, self._by_tensor_index(shapes))))

    def _read(self, source: Source) -> None:
        self.definition, self.data = source.parse(), source.read()
        self.graph = self.definition.subgraphs[0]
        own = {key: each for key, each in self.definition.signatures.items() if each.graph is self.graph}
        names = own.get(self.signature or next(iter(own), "")) or Signature(self.graph, {}, {})
        self.inputs = list(specs_of(self.graph.inputs, names.inputs))
        self.outputs = list(specs_of(self.graph.outputs, names.outputs))

    def _promoted(self, key: str) -> bytes:
        graphs, chosen = self.definition.subgraphs, self.definition.signatures[key]
        called = {subgraph for graph in graphs for node in graph.nodes for subgraph in node.subgraphs}
        if called & {self.graph, chosen.graph}:
            return write_model(ModelDef([chosen.graph], {key: chosen}))
        return with_one_signature(self.data, self.signature_keys.index(key), graphs.index(chosen.graph))

    def _by_tensor_index(self, shapes: Sequence[tuple[str | None, Shape]]) -> dict[int, Shape]:
        positions, found = range(len(self.inputs)), {}
        for order, (name, shape) in enumerate(shapes):
            meant = [i for i in positions if (name in self.names_of_input(i) if name else i == order)]
            if not meant:
                known = ", ".join(repr(spec.key) for spec in self.inputs) or "none"
                raise InputError(f"the model has no input {name or order!r} to give a shape; its inputs are {known}")
            tensor, spec = self.graph.inputs[meant[0]], self.inputs[meant[0]]
            if tensor.index in found or len(shape) != tensor.rank:
                raise InputError(f"input {spec.key!r} takes one shape, of {tensor.rank} sizes like {list(spec.shape)}")
            check_tensor_size(tensor.like(shape=shape))
            found[tensor.index] = shape
        return found

    def names_of_input(self, position: int) -> list[str]:
        tensor = self.graph.inputs[position]
        signatures = self.definition.signatures.values()
        return [tensor.name, *(name for each in signatures for name, t in each.inputs.items() if t is tensor)]

    @cached_property
    def has_state(self) -> bool:
        return any(
            node.op == "ASSIGN_VARIABLE" or any(tensor.is_variable for tensor in node.present_inputs)
            for node in self.graph.walk()
        )

    @cached_property
    def is_quantized(self) -> bool:
        """Whether it has integer activations. Quantised weights alone leave it a float model."""
        return any(map(rounds_activations, self.graph.walk()))

    @property
    def calls_to_judge(self) -> int:
        return 8 if self.is_quantized else 4 if self.has_state else 2

    @cached_property
    def detection_outputs(self) -> list[int]:
        """Where boxes, classes, scores and their count are among the outputs, if the model is such a detector."""
        for node in self.graph.nodes:
            if node.op == POSTPROCESS and all(tensor in self.graph.outputs for tensor in node.outputs):
                return [self.graph.outputs.index(tensor) for tensor in node.outputs]
        return []


def as_model(graph: Graph) -> bytes:
    return write_model(ModelDef([graph]))


def device_text(device: DeviceEntry | None) -> str:
    return "the CPU, through NumPy" if device is None else f"{device.id} ({device.name}, {device.kind})"


def device_json(device: DeviceEntry | None) -> dict[str, Any] | None:
    if device is None:
        return None
    return {"id": device.id, "backend": device.backend, "name": device.name, "kind": device.kind}


def real_values(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    return array if spec.scale is None else (array.astype(np.float64) - spec.zero_point) * spec.scale


def detections(outputs: Sequence[np.ndarray], places: Sequence[int]) -> list[tuple[np.ndarray, int, float]]:
    """Box (top, left, bottom, right), class and score, for the first picture of the batch."""
    boxes, classes, scores, count = (outputs[place] for place in places)
    found = list(zip(boxes[0], classes[0], scores[0], strict=True))[: int(np.nan_to_num(count[0]))]
    return [(box, int(np.nan_to_num(index)), float(score)) for box, index, score in found]
