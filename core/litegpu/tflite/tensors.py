"""Reads a subgraph's tensors and the values of its constants."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from ..errors import UnsupportedError
from ..graph import Constant, Shape, Tensor
from . import limits
from .flatbuffer import Record, damaged
from .packing import stored_value
from .scales import read_quantization
from .schema import DTYPES, PACKED_TYPES, PLAIN_TYPES

_NO_BYTES = np.frombuffer(b"", np.uint8)
# A Python object and the pointer to it, roughly.
_STRING_BYTES = 48


class TensorReader:
    def __init__(self, data: memoryview, model: Record) -> None:
        self._data = data
        self._buffers = model["buffers"] or []
        self._namers = Counter(t["buffer"] for subgraph in model["subgraphs"] for t in subgraph["tensors"] or [])
        # Signatures share weights by naming one buffer; they then share one constant.
        self._values: dict[tuple[int, str, Shape], Constant] = {}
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
        """Counts bytes that unpacking would allocate."""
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
        shape = _shape(record["shape"], name)
        tensor = Tensor(name, shape, dtype, is_variable=record["is_variable"], index=index)
        check_declared_size(tensor, limits.MAX_TENSOR_BYTES if raw.size else limits.MAX_SCORE_BYTES)
        if record["shape_signature"] is not None:
            tensor.shape_signature = shape_signature(record["shape_signature"].tolist(), tensor)
        if raw.size and tensor.is_variable:
            raise damaged(f"tensor {name!r} is both a variable and a constant")
        if record["sparsity"] and record["buffer"]:
            # The positions take up to eight bytes an element on the way.
            self.charge(math.prod(max(n, 1) for n in shape) * max(dtype.itemsize, 8))
            tensor.value = stored_value(tensor, raw, stored_type, record["sparsity"])
        elif raw.size:
            key = (record["buffer"], stored_type, shape)
            if key not in self._values:
                if stored_type not in PLAIN_TYPES:
                    self.charge(raw.size + tensor.size * (_STRING_BYTES if dtype.kind == "O" else dtype.itemsize))
                self._values[key] = stored_value(tensor, raw, stored_type)
            tensor.value = self._values[key]
            tensor.reused = self._namers[record["buffer"]] > 1
        return tensor


def _shape(vector: np.ndarray | None, name: str) -> Shape:
    if vector is None or not vector.size:
        return ()
    if vector.size > limits.MAX_RANK:
        limits.check_limit(vector.size, limits.MAX_RANK, f"the rank of tensor {name!r}")
    shape = tuple(vector.tolist())
    if min(shape) < 0:
        raise damaged(f"tensor {name!r} has the negative shape {shape}")
    return shape


def check_declared_size(tensor: Tensor, limit: int) -> None:
    # An empty tensor's other axes count too: operators loop over them.
    size = math.prod(filter(None, tensor.shape)) * tensor.dtype.itemsize
    if size > limit:
        limits.check_limit(size, limit, f"the size in bytes of tensor {tensor.name!r}")


def shape_signature(signature: list[int], tensor: Tensor) -> Shape | None:
    # LiteRT goes by the shape wherever the two disagree.
    if -1 not in signature or len(signature) != tensor.rank:
        return None
    return tuple(-1 if free == -1 else n for free, n in zip(signature, tensor.shape, strict=True))
