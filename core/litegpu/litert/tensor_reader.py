"""LiteRT's tensors -> the Tensors that the file reader makes of them."""

from __future__ import annotations

import ctypes
import math

import numpy as np

from ..errors import Error, ModelError, UnsupportedError
from ..graph import Tensor
from ..tflite.flatbuffer import Record
from ..tflite.packing import stored_value
from ..tflite.scales import read_quantization
from ..tflite.schema import DTYPES, PACKED_TYPES
from ..tflite.tensors import shape_signature
from . import abi
from .native import Subgraph


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


class TensorReader:
    """Reads tensors on demand, since those that kernels add for themselves may be only half made."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.problems: dict[Tensor, str] = {}
        self._subgraph = subgraph
        self._tensors: dict[int, Tensor] = {}

    def get(self, index: int) -> Tensor:
        if index not in self._tensors:
            raw = self._subgraph.tensor(index)
            shape = tuple(abi.read_array(raw.dims))
            tensor = Tensor(
                abi.read_text(raw.name), shape, np.dtype(object), is_variable=bool(raw.is_variable), index=index
            )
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
        tensor.shape_signature = shape_signature(abi.read_array(raw.dims_signature), tensor)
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
