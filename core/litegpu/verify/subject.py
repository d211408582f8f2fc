"""The model that a command is about."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec, spec_of
from ..backend.discovery import DeviceEntry
from ..errors import InputError
from ..graph import CUSTOM, Graph, ModelDef
from ..tflite import read_model, write_model
from ..tflite.source import Source
from .twin import rounds_activations

_DETECTION = f"{CUSTOM}TFLite_Detection_PostProcess"


class Subject:
    """In `data`, the graph that was asked for is the main one."""

    def __init__(self, model: Path | bytes, signature: str | None = None) -> None:
        source = Source(model)
        self.path = model if isinstance(model, Path) else Path("model")
        self.definition = source.parse()
        self.data = source.read()
        self.graph = self.definition.subgraphs[0]
        signatures = self.definition.signatures
        if signature is not None and signature not in signatures:
            raise InputError(f"the model has no signature {signature!r}; it has: {', '.join(signatures) or 'none'}")
        if signature is not None and signatures[signature].graph is not self.graph:
            # Written with that graph first and read again, so that all commands number operators alike.
            self.data = write_model(ModelDef([signatures[signature].graph], signatures))
            self.definition = read_model(self.data)
            self.graph = self.definition.subgraphs[0]
        self.inputs = [spec_of(tensor) for tensor in self.graph.inputs]
        self.outputs = [spec_of(tensor) for tensor in self.graph.outputs]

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
            if node.op == _DETECTION and all(tensor in self.graph.outputs for tensor in node.outputs):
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
