"""Reads a subgraph's tensors and the values of its constants."""

from __future__ import annotations

import math

import numpy as np

from ..errors import UnsupportedError
from ..graph import Shape, Tensor
from . import limits
from .flatbuffer import Record, damaged
from .packing import unpack_numbers, unpack_strings
from .scales import read_quantization
from .schema import DTYPES, PACKED_TYPES, PLAIN_TYPES
from .sparse import stored_positions

_NO_BYTES = np.frombuffer(b"", np.uint8)
# A Python object and the pointer to it, roughly.
_STRING_BYTES = 48


class TensorReader:
    def __init__(self, data: bytes, buffers: list[Record]) -> None:
        self._data = data
        self._buffers = buffers
        # Signatures share weights by naming one buffer; they then share one array.
        self._values: dict[tuple[int, str, Shape], np.ndarray] = {}
        self._unpacked = 0

    def span(self, offset: int, size: int, what: str) -> np.ndarray:
        """Bytes stored after the FlatBuffer."""
        if offset + size > len(self._data):
            raise damaged(f"{what} lies past the end of the file, which may be cut short")
        return np.frombuffer(self._data, np.uint8, size, offset)

    def buffer(self, index: int) -> np.ndarray:
        if index >= len(self._buffers):
            if index == 0:
                return _NO_BYTES
            raise damaged(f"buffer {index} is named, but there are only {len(self._buffers)}")
        buffer = self._buffers[index]
        # Offsets 0 and 1 both mean none.
        if buffer["offset"] > 1:
            return self.span(buffer["offset"], buffer["size"], f"buffer {index}")
        return _NO_BYTES if buffer["data"] is None else buffer["data"]

    def charge(self, size: int) -> None:
        """Counts bytes that are about to be allocated."""
        self._unpacked += size
        limit = limits.MAX_UNPACKED_BYTES + limits.MAX_UNPACKED_RATIO * len(self._data)
        limits.check_limit(self._unpacked, limit, "the size in bytes of the unpacked constants")

    def read(self, records: list[Record]) -> list[Tensor]:
        tensors = [self._tensor(record, index) for index, record in enumerate(records)]
        for tensor, record in zip(tensors, records, strict=True):
            tensor.quant = read_quantization(record["quantization"], tensor, tensors)
            if tensor.quant:
                self.charge(tensor.quant.scale.nbytes)
        return tensors

    def _tensor(self, record: Record, index: int) -> Tensor:
        name, stored_type = record["name"] or "", record["type"]
        if record["external_buffer"]:
            raise UnsupportedError(f"tensor {name!r} is stored in another file; export with weights inside")
        # As in LiteRT, buffer 0 stands for none, whatever it holds.
        raw = self.buffer(record["buffer"]) if record["buffer"] else _NO_BYTES
        if stored_type not in DTYPES or (stored_type in PACKED_TYPES and not raw.size):
            raise UnsupportedError(
                f"tensor {name!r} has type {stored_type}, in which litegpu does not compute; "
                "convert the model with float32, int8 or int16 activations"
            )
        dtype = DTYPES[stored_type]
        shape = _shape(record["shape"], dtype, name)
        tensor = Tensor(name, shape, dtype, is_variable=record["is_variable"], index=index)
        tensor.shape_signature = _shape_signature(record["shape_signature"], tensor)
        if raw.size and tensor.is_variable:
            raise damaged(f"tensor {name!r} is both a variable and a constant")
        if record["sparsity"] and record["buffer"]:
            tensor.data = self._densify(raw, record, tensor)
        elif raw.size:
            key = (record["buffer"], stored_type, shape)
            if key not in self._values:
                self._values[key] = self._elements(raw, stored_type, tensor.size, name).reshape(shape)
            tensor.data = self._values[key]
        if tensor.data is not None:
            tensor.data.flags.writeable = False
        return tensor

    def _elements(self, raw: np.ndarray, stored_type: str, count: int, name: str) -> np.ndarray:
        if stored_type == "STRING":
            self.charge(raw.size + count * _STRING_BYTES)
            return unpack_strings(raw, count, name)
        if stored_type in PLAIN_TYPES:
            bits = 8 * PLAIN_TYPES[stored_type].itemsize
        elif stored_type in PACKED_TYPES:
            bits = PACKED_TYPES[stored_type][0]
        else:
            raise UnsupportedError(f"tensor {name!r} is a constant of type {stored_type}")
        size = (count * bits + 7) // 8
        if raw.size < size:
            raise damaged(f"tensor {name!r} holds {raw.size} bytes, but its shape and type need {size}")
        # LiteRT allows padding after the values.
        raw = raw[:size]
        dtype = DTYPES[stored_type]
        if stored_type in PLAIN_TYPES and stored_type != "BOOL":
            values = raw.view(dtype)
            if values.flags.aligned:
                return values
        self.charge(count * dtype.itemsize)
        if stored_type in PACKED_TYPES:
            return unpack_numbers(raw, stored_type, count)
        return raw != 0 if stored_type == "BOOL" else raw.view(dtype).copy()

    def _densify(self, raw: np.ndarray, record: Record, tensor: Tensor) -> np.ndarray:
        if tensor.dtype == object:
            raise damaged(f"tensor {tensor.name!r} is sparse, but holds no numbers")
        # The positions take up to eight bytes an element on the way.
        self.charge(math.prod(max(n, 1) for n in tensor.shape) * max(tensor.dtype.itemsize, 8))
        positions = stored_positions(record["sparsity"], tensor.shape, tensor.name)
        values = self._elements(raw, record["type"], positions.size, tensor.name)
        dense = np.zeros(tensor.size, tensor.dtype)
        dense[positions] = values
        return dense.reshape(tensor.shape)


def _shape(vector: np.ndarray | None, dtype: np.dtype, name: str) -> Shape:
    if vector is None or not vector.size:
        return ()
    if vector.size > limits.MAX_RANK:
        limits.check_limit(vector.size, limits.MAX_RANK, f"the rank of tensor {name!r}")
    shape = tuple(vector.tolist())
    if min(shape) < 0:
        raise damaged(f"tensor {name!r} has the negative shape {shape}")
    # An empty tensor's other axes count too: operators loop over them.
    size = math.prod(filter(None, shape)) * dtype.itemsize
    if size > limits.MAX_TENSOR_BYTES:
        limits.check_limit(size, limits.MAX_TENSOR_BYTES, f"the size in bytes of tensor {name!r}")
    return shape


def _shape_signature(vector: np.ndarray | None, tensor: Tensor) -> Shape | None:
    if vector is None:
        return None
    signature = vector.tolist()
    # LiteRT goes by the shape wherever the two disagree.
    if -1 not in signature or len(signature) != tensor.rank:
        return None
    return tuple(-1 if free == -1 else n for free, n in zip(signature, tensor.shape, strict=True))
