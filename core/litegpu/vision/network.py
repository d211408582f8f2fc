"""A model that takes one picture."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from ..api.conversion import spec_of
from ..bundles.metadata import Metadata, described_by, read_metadata
from ..errors import InputError, ModelError, UnsupportedError
from ..graph import Graph, ModelDef, Shape, Tensor
from ..ops.quantized.as_xnnpack import rounding_as_xnnpack
from ..passes import DynamicShape, lower, specialize
from .label_lists import Labels
from .pixels import Scaling, layout_of, stored_affine, stores_pixels
from .settings import Settings
from .task_graph import Builder


class Network:
    def __init__(
        self, data: bytes | memoryview, definition: ModelDef, settings: Settings, title: str = "the model"
    ) -> None:
        """`title` is what messages call it."""
        self.title, self.settings, self.definition = title, settings, definition
        self.metadata: Metadata = read_metadata(data, described_by(definition))
        # In reports, the number of its main graph.
        self.first_subgraph = 0
        self.file_graph = graph = definition.subgraphs[0]
        specs = [spec_of(tensor) for tensor in graph.inputs]
        layout = layout_of(specs[0]) if len(specs) == 1 else None
        if layout is None:
            wanted = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs) or "nothing"
            raise UnsupportedError(f"{title} takes {wanted}, which is not one picture; run it with litegpu.load")
        self.spec, self._layout = specs[0], layout
        sizes = {"N": 1, "C": 1} | dict(zip(layout, graph.inputs[0].shape, strict=True))
        self.channels, self.width, self.height = sizes["C"], sizes["W"], sizes["H"]
        if sizes["N"] != 1:
            raise UnsupportedError(f"{title} takes {sizes['N']} pictures at once; convert it with a batch of 1")
        if settings.size is not None:
            self.width, self.height = map(int, settings.size)
        elif 1 in (self.width, self.height):
            raise InputError(f"{title} takes pictures of any size; choose one with size=(width, height)")
        self.planar = layout.endswith("CHW")
        if settings.output is not None:
            graph = Graph(graph.nodes, graph.inputs, [_named_tensor(graph, settings.output)], graph.name)
            self.metadata = replace(self.metadata, outputs=(), labels=(), custom={})
        self._lowered = lower(graph)

    def round_as_mediapipe(self) -> None:
        """For a detector of MediaPipe's kinds: one step of an 8-bit layer may let another box win."""
        self._lowered = rounding_as_xnnpack(self._lowered)
        vars(self).pop("graph", None)

    def builder(self) -> Builder:
        """For a task in which this model is the first to see the frame."""
        return Builder(size=(self.width, self.height))

    @cached_property
    def graph(self) -> Graph:
        """Lowered and specialised, for one picture."""
        try:
            return specialize(self._lowered, [self._shape(1)], {})
        except DynamicShape:
            problem = f"the shapes in {self.title} depend on the picture; run it with litegpu.load"
            raise UnsupportedError(problem) from None

    @property
    def shapes(self) -> list[Shape]:
        return [tensor.shape for tensor in self.graph.outputs]

    @property
    def outputs_text(self) -> str:
        return ", ".join(str(list(shape)) for shape in self.shapes)

    def _shape(self, batch: int) -> Shape:
        sizes = {"N": batch, "H": self.height, "W": self.width, "C": self.channels}
        return tuple(sizes[axis] for axis in self._layout)

    @property
    def scaling(self) -> Scaling | None:
        """None if pixels go in as they are. As in MediaPipe, they do for a uint8 input that has metadata."""
        mean, scale = self.metadata.mean, self.metadata.scale
        if scaling := self.settings.scaling:
            return scaling
        if mean and scale:
            return None if self.spec.dtype == np.uint8 else Scaling(mean, scale)
        if stores_pixels(self.spec):
            return None
        raise InputError(
            f"{self.title} does not say how it wants its pixels; pass mean= and scale=, so that they become "
            "(pixel - mean) / scale: 0 and 255 give values from 0 to 1, and 127.5 and 127.5 values from -1 to 1"
        )

    def labels(self, count: int | None = None) -> Labels:
        """With `count`, a name for exactly so many classes."""
        own = self.settings.read_labels()
        labels = own or Labels("the model's labels", list(self.metadata.labels), None)
        if count is None:
            return labels
        names = labels.for_classes(count)
        if names is None and own:
            raise InputError(own.misfit([count]))
        return Labels(labels.source, names or [f"class {index}" for index in range(count)], None)

    def look(self, b: Builder, regions: Tensor, border: float | None = None) -> list[Tensor]:
        """The real values of each output for each region of the frame. For several, their first axis is the region."""
        count, source = regions.shape[0], self.graph.inputs[0]
        if count > 1 and self._batched(count) is None:
            each = [self.look(b, b.columns(regions, [i], axis=0), border) for i in range(count)]
            rows = [
                [b.reshape(t, 1, *t.shape[t.shape[:1] == (1,) :]) for t in same] for same in zip(*each, strict=True)
            ]
            return [b.op("CONCATENATION", *same, axis=0) for same in rows]
        gain, bias = stored_affine(self.spec, self.channels, self.scaling)
        attrs = {"size": (self.height, self.width), "gain": gain, "bias": bias, "planar": self.planar, "border": border}
        attrs["settled"] = b.settles and regions is b.regions
        pixels = b.op("SAMPLE_FRAME", b.frame, b.layout, regions, dtype=source.like(shape_signature=None), **attrs)
        if pixels.shape != self._shape(count):
            pixels = b.reshape(pixels, *self._shape(count))
        graph = self._batched(count) or self.graph
        return [b.real(tensor) for tensor in b.inline(graph, pixels, self.first_subgraph)]

    def _batched(self, count: int) -> Graph | None:
        """None if the model has its batch of one built in."""
        if count == 1 or "N" not in self._layout:
            return None
        try:
            graph = specialize(self._lowered, [self._shape(count)], {})
        except (ModelError, DynamicShape):
            return None
        fits = [tensor.shape for tensor in graph.outputs] == [(count, *shape[1:]) for shape in self.shapes]
        return graph if fits and all(shape[:1] == (1,) for shape in self.shapes) else None


def _named_tensor(graph: Graph, key: str | int) -> Tensor:
    made = graph.producers()
    found = [tensor for tensor in graph.tensors if key in (tensor.name, tensor.index) and tensor in made]
    if not found:
        raise InputError(f"output={key!r} is not the name or index of a tensor that the model computes")
    return found[0]
