"""Computes float16 and quantised operators in float32, rounding where the file stores a result.

Lowering spares the operators that ops/quantized/ has in integers, and those that only move integers. For a plugin
that was promised floats, a second run takes those too:

x:int8 -> CONV_2D(w:int8) -> y:int8      becomes      x -> DEQUANTIZE -> CONV_2D(w:float32) -> QUANTIZE -> y

Such a tensor thus has two forms, its stored one and its real one. Each is made when first asked for.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Origin, Quantization, Tensor, constant
from ...ops import OPS
from ...ops.quantization import real_value, same_encoding, zero_point
from ...ops.quantized.layers import gives_raw_sums
from ...ops.quantized.rules import in_integers, is_quantized, plain
from ...ops.quantized.terms import operand_places
from ...ops.recurrent import STATE_INPUTS
from ...ops.registry import require
from ..inference import blame
from .split_activations import fused_activation

_FLOAT = np.dtype(np.float32)

_PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV"}
# Elsewhere 32- and 64-bit integers are indices and sizes, whatever scale a converter left on them.
_SCALES_WIDE_INTEGERS = {"QUANTIZE", "DEQUANTIZE", *_PRODUCTS, *STATE_INPUTS}
# LiteRT computes these on the stored integers.
_BLIND_TO_SCALES = {"ARG_MAX", "ARG_MIN", "FLOOR_DIV", "FLOOR_MOD", "NEG", "RANK", "SHAPE", "WHERE", "ZEROS_LIKE"}
_BLIND_TO_SCALES |= {"BITWISE_XOR", "RIGHT_SHIFT", "SCATTER_ND"}


def compute_in_float(graph: Graph, spare_integers: bool) -> Graph:
    rewriter = _Rewriter(graph, spare_integers)
    for node in graph.nodes:
        with blame(node):
            rewriter.add(node)
    outputs = [rewriter.stored(tensor) for tensor in graph.outputs]
    return Graph(rewriter.nodes, graph.inputs, outputs, graph.name)


class _Rewriter:
    def __init__(self, graph: Graph, spare_integers: bool) -> None:
        self.nodes: list[Node] = []
        self._spares = spare_integers
        self._stored = {tensor: tensor for tensor in graph.inputs}
        self._real: dict[Tensor, Tensor] = {}
        # What to quantise for a tensor's stored form, and on behalf of which operators.
        self._sources: dict[Tensor, tuple[Tensor, tuple[Origin, ...]]] = {}
        self._producers: dict[Tensor, Node] = {}

    def add(self, node: Node) -> None:
        node = plain(node)
        if (self._spares or gives_raw_sums(node)) and (exact := _on_integers(node)):
            self._keep(exact)
        elif node.op in ("DEQUANTIZE", "DENSIFY", "QUANTIZE") or _casts_floats(node):
            self._convert(node)
        elif _sees_stored_values(node):
            self._keep(node)
        else:
            self._compute(node)

    def _keep(self, node: Node) -> None:
        self._emit(node.like(inputs=[tensor and self.stored(tensor) for tensor in node.inputs]))
        self._stored.update({tensor: tensor for tensor in node.outputs})

    def stored(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stored and tensor in self._sources:
            source, origins = self._sources[tensor]
            self._emit(Node("QUANTIZE", [source], [tensor], origins=origins))
            self._stored[tensor] = tensor
        return self._stored.get(tensor, tensor)

    def real(self, tensor: Tensor, node: Node) -> Tensor:
        """What `node` computes with in place of `tensor`."""
        if not _is_encoded(tensor, node):
            return self.stored(tensor)
        if tensor not in self._real:
            stored = self.stored(tensor)
            if stored.is_constant:
                self._real[tensor] = _dequantized(stored)
            else:
                self._real[tensor] = _as_float(tensor)
                self._emit(Node("DEQUANTIZE", [stored], [self._real[tensor]], origins=node.origins))
        return self._real[tensor]

    def _emit(self, node: Node) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))

    def _convert(self, node: Node) -> None:
        """A change of type alone needs no node beside those that make each form."""
        source, target = node.input(0), node.output
        value = self.real(source, node)
        require(len(node.outputs) == 1, "it must have one output")
        require(node.op == "DENSIFY" or value.dtype == _FLOAT, "its input has no scale")
        if not _is_encoded(target, node):
            require(value.dtype == target.dtype, "its output has no scale")
            self._stored[target] = value
        else:
            self._sources[target] = (value, node.origins)
            if not same_encoding(source, target):
                return
            self._real[target] = value
        if producer := self._producers.get(value):
            producer.origins = tuple(dict.fromkeys(producer.origins + node.origins))

    def _compute(self, node: Node) -> None:
        inputs = [tensor and self.real(tensor, node) for tensor in _as_litert_reads(node)]
        outputs = [_as_float(t) if _is_encoded(t, node) else t for t in node.outputs]
        self._emit(node.like(inputs=inputs, outputs=outputs))
        for tensor, value in zip(node.outputs, outputs, strict=True):
            if value is not tensor:
                self._sources[tensor] = (value, node.origins)
                if fused_activation(node) == "NONE" and _keeps_its_steps(node, tensor):
                    self._real[tensor] = value


def _on_integers(node: Node) -> Node | None:
    """The node as it runs on stored integers, if LiteRT's does."""
    if not node.outputs or node.op == "DENSIFY":
        return None
    if exact := in_integers(node):
        return exact
    coded = [tensor for tensor in node.present_inputs if is_quantized(tensor)]
    if node.op in _BLIND_TO_SCALES:
        return node if coded else None
    # Constants stay real, so that a table is read as it is packed.
    if not OPS[node.op].moves_data or all(tensor.is_constant for tensor in coded) or fused_activation(node) != "NONE":
        return None
    output = node.output
    if any(tensor.dtype != output.dtype for tensor in coded) or not is_quantized(output):
        return None
    if node.op in ("PAD", "PADV2") and node.optional(2) is None:
        return node.like(inputs=[*node.inputs[:2], constant(zero_point(output), output.dtype).like(quant=output.quant)])
    return node if node.op not in ("CONCATENATION", "PACK") or _keeps_its_steps(node, output) else None


def _is_encoded(tensor: Tensor, node: Node) -> bool:
    """Whether, to `node`, the tensor stands for float32 values."""
    if tensor.dtype == np.float16:
        return True
    if tensor.quant is None or tensor.dtype.kind not in "iu" or node.op == "CAST":
        return False
    if tensor.dtype.itemsize <= 2:
        return True
    is_output_shape = node.op == "TRANSPOSE_CONV" and tensor is node.inputs[0]
    return node.op in _SCALES_WIDE_INTEGERS and not is_output_shape


def _casts_floats(node: Node) -> bool:
    types = {node.input(0).dtype.name, node.output.dtype.name} if node.op == "CAST" else set()
    return "float16" in types and types <= {"float16", "float32"}


def _keeps_its_steps(node: Node, output: Tensor) -> bool:
    """Whether every value that `node` gives is one that `output` can hold."""
    one_scale = output.quant is not None and output.quant.per_tensor and _is_encoded(output, node)
    if not OPS[node.op].moves_data or not (output.dtype == np.float16 or one_scale):
        return False
    moved = [t for t in node.present_inputs if t.dtype.kind == "f" or _is_encoded(t, node)]
    return bool(moved) and all(same_encoding(tensor, output) for tensor in moved)


def _sees_stored_values(node: Node) -> bool:
    definition = OPS[node.op]
    if node.op == "CAST":
        return False
    if definition.keeps_quantization or not node.outputs:
        return True
    # Where scales differ LiteRT copies the integers as they are, but for the operators that add others.
    adds_values = node.op in ("CONCATENATION", "PACK", "PAD") or fused_activation(node) != "NONE"
    output = node.output
    if not definition.moves_data or adds_values or output.dtype.kind not in "iu" or output.dtype.itemsize > 2:
        return False
    return any(t.dtype == output.dtype for t in node.present_inputs) and not _keeps_its_steps(node, output)


def _as_litert_reads(node: Node) -> list[Tensor | None]:
    """The inputs, with the scales that LiteRT's kernels assume whatever the file says."""
    inputs, places = list(node.inputs), operand_places(node)
    source, weights, bias = map(node.optional, places)
    if node.op in _PRODUCTS and bias is not None and bias.is_constant and bias.dtype.kind == "i":
        if source and source.quant and weights and weights.quant and not weights.quant.block_size:
            scale = source.quant.scale.flat[0] * weights.quant.scale.ravel()
            quant = Quantization(scale, np.zeros(scale.shape, np.int64))
            inputs[places[2]] = bias.like(quant=quant)
    elif source and source.dtype == _FLOAT and (node.op in _PRODUCTS or node.op in STATE_INPUTS):
        inputs = [tensor and _signed(tensor) for tensor in inputs]
    return inputs


def _signed(weights: Tensor) -> Tensor:
    """Early dynamic-range converters labelled their signed weights as uint8."""
    if weights.dtype != np.uint8 or weights.value is None or weights.quant is None:
        return weights
    quant = Quantization(weights.quant.scale, np.zeros_like(weights.quant.zero_point), weights.quant.axis)
    return weights.like(dtype=np.dtype(np.int8), value=weights.value.astype(np.int8), quant=quant)


def _as_float(tensor: Tensor) -> Tensor:
    many_steps = tensor.dtype.kind in "iu" and tensor.dtype.itemsize > 1
    return tensor.like(dtype=_FLOAT, quant=None, data=None, is_variable=False, needs_fp32=many_steps)


def _dequantized(tensor: Tensor) -> Tensor:
    real = _as_float(tensor).like(value=real_value(tensor))
    # The int32 bias of an 8-bit operator is rounded to 8 bits with the sum that it joins.
    return real.like(needs_fp32=False) if tensor.dtype == np.int32 else real
