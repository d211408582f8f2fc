"""LiteRT's subgraph -> the Graph that the file reader makes of it."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from ..errors import Error, ModelError, UnsupportedError
from ..graph import CUSTOM, Graph, Node, Origin, Tensor
from ..ops import OPS
from ..tflite.flatbuffer import Record
from ..tflite.packing import stored_value
from ..tflite.scales import read_quantization
from ..tflite.schema import DTYPES, OPERATORS, PACKED_TYPES
from . import abi
from .builtin_options import read_options
from .native import Subgraph

# The ABI hides the order of a subgraph's inputs and outputs, and the contents of resources.
KEPT_BY_LITERT = (
    *("WHILE", "IF", "CALL_ONCE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"),
    *("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
)


@dataclass
class ReadSubgraph:
    """The graph's inputs and outputs are in the order of their indices. Its constants are views of LiteRT's."""

    graph: Graph
    # Nodes with options or tensors that a Graph cannot hold, and why.
    unreadable: dict[Node, str]
    # Custom operators that LiteRT has no kernel for.
    unresolved: set[Node]


def read_subgraph(subgraph: Subgraph, index: int) -> ReadSubgraph:
    tensors = _TensorReader(subgraph)
    plan = subgraph.execution_plan()
    read = ReadSubgraph(Graph([], [], []), {}, set())
    for position in plan:
        raw, registration = subgraph.node(position)
        op = _operator_name(registration)
        inputs = [None if i < 0 else tensors.get(i) for i in abi.read_array(raw.inputs)]
        outputs = [tensors.get(i) for i in abi.read_array(raw.outputs) if i >= 0]
        node = Node(op, inputs, outputs, origins=(Origin(index, position, op),))
        read.graph.nodes.append(node)
        if op.startswith(CUSTOM) and not registration.prepare:
            read.unresolved.add(node)
        try:
            node.attrs = _attrs(op, raw, tensors, inputs[0].rank if inputs and inputs[0] else 0)
        except UnsupportedError as error:
            read.unreadable[node] = str(error)
        for tensor in node.present_inputs + outputs:
            if tensor in tensors.problems:
                read.unreadable[node] = tensors.problems[tensor]

    graph, made = read.graph, read.graph.producers()
    given = [t for t in graph.readers() if t not in made and not t.is_constant and not t.is_variable]
    graph.inputs = sorted(given, key=lambda tensor: tensor.index)
    graph.outputs = [tensors.get(i) for subset in subgraph.preview(plan) for i in subset.outputs]
    return read


def _operator_name(registration: abi.Registration) -> str:
    code = registration.builtin_code
    if code >= len(OPERATORS):
        return f"BUILTIN_{code}"
    return CUSTOM + _text(registration.custom_name) if OPERATORS[code] == "CUSTOM" else OPERATORS[code]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _attrs(op: str, node: abi.Node, tensors: _TensorReader, rank: int) -> Record:
    attrs = read_options(op, node.builtin_data, rank) if op in OPS and op not in KEPT_BY_LITERT else {}
    if op.startswith(CUSTOM):
        size = node.custom_initial_data_size
        attrs["custom_options"] = ctypes.string_at(node.custom_initial_data, size) if size else b""
    if intermediates := abi.read_array(node.intermediates):
        attrs["intermediates"] = tuple(map(tensors.get, intermediates))
    return attrs


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


class _TensorReader:
    """Reads tensors on demand, since those that kernels add for themselves may be only half made."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.problems: dict[Tensor, str] = {}
        self._subgraph = subgraph
        self._tensors: dict[int, Tensor] = {}

    def get(self, index: int) -> Tensor:
        if index not in self._tensors:
            raw = self._subgraph.tensor(index)
            shape = tuple(abi.read_array(raw.dims))
            tensor = Tensor(_text(raw.name), shape, np.dtype(object), is_variable=bool(raw.is_variable), index=index)
            self._tensors[index] = tensor
            try:
                self._fill(tensor, raw)
            except Error as error:
                self.problems[tensor] = str(error)
        return self._tensors[index]

    def _fill(self, tensor: Tensor, raw: abi.Tensor) -> None:
        stored_type = abi.TYPES[raw.type] if raw.type < len(abi.TYPES) else str(raw.type)
        is_constant = raw.allocation_type == abi.READ_ONLY and raw.data is not None
        if stored_type not in DTYPES or (stored_type in PACKED_TYPES and not is_constant):
            raise UnsupportedError(f"tensor {tensor.name!r} has type {stored_type}, in which litegpu does not compute")
        tensor.dtype = DTYPES[stored_type]
        signature = abi.read_array(raw.dims_signature)
        if -1 in signature and len(signature) == tensor.rank:
            tensor.shape_signature = tuple(
                -1 if free == -1 else n for free, n in zip(signature, tensor.shape, strict=True)
            )
        if is_constant:
            stored = bytes_at(raw.data, raw.bytes)
            stored.flags.writeable = False
            tensor.value = stored_value(tensor, stored, stored_type, _sparsity(raw.sparsity) if raw.sparsity else None)
        record, operands = self._quantization(raw.quantization, tensor)
        tensor.quant = read_quantization(record, tensor, operands)

    def _quantization(self, raw: abi.Quantization, tensor: Tensor) -> tuple[Record | None, list[Tensor]]:
        """As the file has it, and the tensors that it refers to by position."""
        if raw.type == abi.UNQUANTIZED or not raw.params:
            return None, []
        if raw.type == abi.AFFINE:
            affine = abi.AffineQuantization.from_address(raw.params)
            return {
                "details": None,
                "scale": np.array(abi.read_array(affine.scale, ctypes.c_float), np.float32),
                "zero_point": _integers(affine.zero_point),
                "quantized_dimension": affine.quantized_dimension,
            }, []
        if raw.type != abi.BLOCKWISE:
            raise UnsupportedError(f"tensor {tensor.name!r} is quantised neither per tensor, per channel nor blockwise")
        blocks = abi.BlockwiseQuantization.from_address(raw.params)
        known = range(self._subgraph.context.tensors_size)
        if blocks.scales not in known:
            raise ModelError(f"tensor {tensor.name!r} names scales that the subgraph lacks")
        # LiteRT 1.4 leaves the index of the zero points unset.
        shifted = blocks.zero_points in known and self._may_shift(blocks.zero_points, blocks.scales)
        indices = [blocks.zero_points, blocks.scales] if shifted else [blocks.scales]
        details = {
            "block_size": blocks.block_size,
            "block_shape": None,
            "zero_points": 0 if shifted else -1,
            "scales": len(indices) - 1,
        }
        return {"details": ("BlockwiseQuantization", details)}, [self.get(index) for index in indices]

    def _may_shift(self, zero_points: int, scales: int) -> bool:
        raw, shape = self._subgraph.tensor(zero_points), self._subgraph.shape
        fits = math.prod(shape(zero_points)) == math.prod(shape(scales))
        return fits and raw.allocation_type == abi.READ_ONLY and "INT" in "".join(abi.TYPES[raw.type : raw.type + 1])


def _integers(address: int | None) -> np.ndarray:
    return np.array(abi.read_array(address), np.int64)


def _sparsity(address: int) -> Record:
    sparsity = abi.Sparsity.from_address(address)
    levels = [
        {
            "format": "SPARSE_CSR" if level.format else "DENSE",
            "dense_size": level.dense_size,
            "array_segments": ("Int32Vector", {"values": _integers(level.array_segments)}),
            "array_indices": ("Int32Vector", {"values": _integers(level.array_indices)}),
        }
        for level in sparsity.dim_metadata[: sparsity.dim_metadata_size]
    ]
    return {
        "traversal_order": _integers(sparsity.traversal_order),
        "block_map": _integers(sparsity.block_map),
        "dim_metadata": levels,
    }
