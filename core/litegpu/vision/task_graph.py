"""Builds the one graph of a task, already lowered: its models, and the operators around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Graph, Tensor
from ..ops.frames import LAYOUT_FIELDS, REGION_FIELDS
from ..passes.sketch import Sketch


class Builder(Sketch):
    """Every graph's first inputs are a frame's bytes, its layout, and `regions` regions of it.

    With a `size`, the one region is the host's choice, and the layout has room to settle its ties at that size.
    """

    def __init__(self, regions: int = 1, size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.frame = self.input("frame", (4,), np.uint8)
        self.settles = size is not None
        self.layout = self.input("layout", (LAYOUT_FIELDS + (1 + -(-sum(size) // 32) if size else 0),), np.int32)
        self.regions = self.input("regions", (regions, REGION_FIELDS))

    def op(self, name: str, /, *inputs: Any, dtype: Any = np.float32, **attrs: Any) -> Tensor:
        return self.ops(name, inputs, [dtype], **attrs)[0]

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.op("RESHAPE", tensor, shape, dtype=tensor.like())

    def columns(self, tensor: Tensor, wanted: Sequence[int], axis: int = -1) -> Tensor:
        """Those indices of one axis."""
        wanted, axis = list(wanted), axis % tensor.rank
        if wanted != list(range(wanted[0], wanted[0] + len(wanted))):
            return self.op("GATHER", tensor, wanted, axis=axis)
        begin = [wanted[0] if each == axis else 0 for each in range(tensor.rank)]
        return self.op("SLICE", tensor, begin, (*tensor.shape[:axis], len(wanted), *tensor.shape[axis + 1 :]))

    def real(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == np.float32:
            return tensor
        return self.op("DEQUANTIZE" if tensor.quant or tensor.dtype.kind == "f" else "CAST", tensor)

    def activate(self, scores: Tensor, activation: str | None) -> Tensor:
        if activation == "softmax":
            return self.op("SOFTMAX", scores, beta=1.0)
        return self.op("LOGISTIC", scores) if activation == "sigmoid" else scores

    def inline(self, graph: Graph, source: Tensor, first_subgraph: int = 0) -> list[Tensor]:
        """Adds a copy of a graph of one input. Reports number its subgraphs from `first_subgraph`."""
        known = {graph.inputs[0]: source}
        for node in graph.nodes:
            known.update({tensor: tensor.like() for tensor in node.outputs})
            inputs, outputs = [t and known.get(t, t) for t in node.inputs], [known[t] for t in node.outputs]
            origins = tuple(origin._replace(subgraph=origin.subgraph + first_subgraph) for origin in node.origins)
            self._nodes.append(node.like(inputs=inputs, outputs=outputs, origins=origins))
        return [known.get(tensor, tensor) for tensor in graph.outputs]
