"""Builds small .tflite models in a few lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import CUSTOM, Graph, ModelDef, Node, Quantization, Shape, Tensor
from ..ops import OPS
from ..tflite import write_model
from ..tflite.attributes import default_attrs

# The operators whose result does not have the type of their first input, but of this one.
_TYPED_BY = {
    "CONV_3D_TRANSPOSE": 2,
    "EMBEDDING_LOOKUP": 1,
    "FILL": 1,
    "ONE_HOT": 2,
    "SCATTER_ND": 1,
    "SELECT": 1,
    "SELECT_V2": 1,
    "SPLIT": 1,
    "TRANSPOSE_CONV": 2,
}


def quantization(scale: Any, zero_point: Any = 0, axis: int = 0, block_size: int = 0) -> Quantization:
    """One scale, one for each index of `axis`, or one for each block of the last axis."""
    scales = np.atleast_1d(np.asarray(scale, np.float32))
    zero_points = np.broadcast_to(np.asarray(zero_point, np.int64), scales.shape).copy()
    return Quantization(scales, zero_points, axis, block_size)


def _as_array(value: Any) -> np.ndarray:
    """Python's numbers and NumPy's default float become 32 bits wide; other arrays keep their type."""
    array = np.asarray(value)
    if array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype.kind == "i" and not isinstance(value, np.ndarray | np.generic):
        return array.astype(np.int32)
    return array.astype(object) if array.dtype.kind in "SU" else array


def _attrs(op: str, given: dict[str, Any]) -> dict[str, Any]:
    attrs: dict[str, Any] = {"custom_options": b""} if op.startswith(CUSTOM) else default_attrs(op)
    ones: dict[str, Any] = {name: 1 for name in attrs if name.startswith("stride_")}
    attrs |= {"beta": 1.0} if op == "SOFTMAX" else ones
    for name, value in given.items():
        if name not in attrs and name != "intermediates":
            raise TypeError(f"{op} has no option {name!r}; it has {sorted(attrs)}")
        if isinstance(attrs.get(name), np.dtype):
            value = np.dtype(value)
        attrs[name] = tuple(value) if isinstance(value, list) else value
    return attrs


class GraphBuilder:
    """
    b = GraphBuilder()
    x = b.input(b.random(1, 8, 8, 3))
    data = b.build(b.op("CONV_2D", x, b.random(4, 3, 3, 3), b.random(4), padding="VALID"))
    """

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        # One array for each input.
        self.samples: list[np.ndarray] = []
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._int4: list[Tensor] = []
        self._count = 0

    def random(self, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(shape, np.float32))

    def input(
        self,
        sample: Any,
        quant: Quantization | None = None,
        name: str | None = None,
        signature: Sequence[int] | None = None,
    ) -> Tensor:
        """An input like `sample`. `signature` is its shape with -1 for each axis that may vary."""
        array = _as_array(sample)
        tensor = Tensor(name or f"input_{len(self._inputs)}", array.shape, array.dtype, quant)
        tensor.shape_signature = None if signature is None else tuple(signature)
        self._inputs.append(tensor)
        self.samples.append(array)
        return tensor

    def constant(self, value: Any, quant: Quantization | None = None, int4: bool = False) -> Tensor:
        """With `int4`, int8 values in [-8, 7] are stored in four bits."""
        array = _as_array(value)
        tensor = Tensor(self._name("constant"), array.shape, array.dtype, quant, array)
        if int4:
            self._int4.append(tensor)
        return tensor

    def variable(self, shape: Sequence[int], dtype: Any, quant: Quantization | None = None) -> Tensor:
        return Tensor(self._name("variable"), tuple(shape), np.dtype(dtype), quant, is_variable=True)

    def op(
        self,
        name: str,
        /,
        *inputs: Any,
        dtype: Any = None,
        quant: Quantization | list[Quantization | None] | None = None,
        shape: Shape | list[Shape] | None = None,
        subgraphs: Sequence[Graph] = (),
        **attrs: Any,
    ) -> Any:
        """Adds an operator and returns its output, or a list unless there is exactly one.

        An input is a tensor, None, or a value that becomes a constant. Shapes are inferred unless given.
        `dtype` and `quant` default to those of the data input. `shape`, `dtype` and `quant` may be lists,
        with an entry for each output. Omitted options take the schema's defaults, but strides and
        softmax's beta are 1.
        """
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        node = Node(name, tensors, [], _attrs(name, attrs), tuple(subgraphs))
        model = node.optional(_TYPED_BY.get(name, 0)) or Tensor("", (), np.dtype(np.float32))

        def outputs(shapes: Sequence[Shape]) -> list[Tensor]:
            made = []
            for i, extents in enumerate(shapes):
                own_type = dtype[i] if isinstance(dtype, list) else dtype
                own_type = model.dtype if own_type is None else np.dtype(own_type)
                inherited = model.quant if own_type == model.dtype else None
                own_quant = quant[i] if isinstance(quant, list) else quant or inherited
                made.append(Tensor(self._name(name.lower()), tuple(map(int, extents)), own_type, own_quant))
            return made

        if shape is None:
            # Inference may look at the number and types of the outputs.
            count = node.attrs.get("num_splits") or node.attrs.get("num") or 1
            node.outputs = outputs([()] * (len(dtype) if isinstance(dtype, list) else count))
            shape = list(OPS[name].infer(node))
        node.outputs = outputs(shape if isinstance(shape, list) else [shape])
        self._nodes.append(node)
        return node.output if len(node.outputs) == 1 else list(node.outputs)

    def graph(self, *outputs: Tensor) -> Graph:
        return Graph(list(self._nodes), list(self._inputs), list(outputs), "main")

    def build(self, *outputs: Tensor) -> bytes:
        return write_model(ModelDef([self.graph(*outputs)]), self._int4)

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}_{self._count}"
