"""The stored forms of constants: plain arrays, sub-byte integers, bfloat16, sparse tensors and strings."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from ..errors import UnsupportedError
from ..graph import Constant, Tensor, recipe
from .flatbuffer import Record, damaged
from .schema import DTYPES, PACKED_TYPES, PLAIN_TYPES
from .sparse import stored_positions


def stored_value(tensor: Tensor, raw: np.ndarray, stored_type: str, sparsity: Record | None = None) -> Constant:
    """Checks `raw`, the tensor's bytes, and refers to them."""
    name, dtype = tensor.name, tensor.dtype
    if sparsity is None:
        return _elements(raw, stored_type, tensor.size, name).reshape(tensor.shape)
    if dtype.kind == "O":
        raise damaged(f"tensor {name!r} is sparse, but holds no numbers")
    values = _elements(raw, stored_type, stored_positions(sparsity, tensor.shape, name).size, name)
    return Constant(densified, tensor.shape, dtype, values, sparsity, tensor.shape)


def _elements(raw: np.ndarray, stored_type: str, count: int, name: str) -> Constant:
    dtype = DTYPES[stored_type]
    if stored_type == "STRING":
        unpack_strings(raw, count, name)
        return Constant(unpack_strings, (count,), dtype, raw, count, name)
    if stored_type not in PLAIN_TYPES and stored_type not in PACKED_TYPES:
        raise UnsupportedError(f"tensor {name!r} is a constant of type {stored_type}")
    size = (count * (PACKED_TYPES[stored_type][0] if stored_type in PACKED_TYPES else 8 * dtype.itemsize) + 7) // 8
    if raw.size < size:
        raise damaged(f"tensor {name!r} holds {raw.size} bytes, but its shape and type need {size}")
    # LiteRT allows padding after the values.
    raw = raw[:size]
    if stored_type in PACKED_TYPES:
        return Constant(unpack_numbers, (count,), dtype, Constant.of(raw), stored_type, count)
    return Constant.of(raw).astype(dtype) if stored_type == "BOOL" else Constant.of(raw.view(dtype))


def stored_bits(value: Constant) -> int:
    """What the file gives each element."""
    source = value.unarranged
    return PACKED_TYPES[source.args[1]][0] if source.function is unpack_numbers else 8 * value.dtype.itemsize


@recipe
def densified(values: np.ndarray, sparsity: Record, shape: tuple[int, ...]) -> np.ndarray:
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[stored_positions(sparsity, shape, "")] = values
    return dense


@recipe
def unpack_numbers(raw: np.ndarray, stored_type: str, count: int) -> np.ndarray:
    bits, dtype = PACKED_TYPES[stored_type]
    if stored_type == "BFLOAT16":
        return (raw.view("<u2").astype(np.uint32) << 16).view(dtype)
    # The first value is in the lowest bits. Shifting it to the top and back extends its sign.
    values = np.empty((raw.size, 8 // bits), dtype)
    for lane in range(8 // bits):
        values[:, lane] = (raw << (8 - bits * (lane + 1))).view(dtype) >> (8 - bits)
    return values.ravel()[:count]


def pack_numbers(values: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack_numbers`, for integers of a byte or less."""
    each = 8 // bits
    fields = np.pad(values.ravel().view(np.uint8) & (2**bits - 1), (0, -values.size % each))
    raw = fields[::each].copy()
    for lane in range(1, each):
        raw |= fields[lane::each] << (bits * lane)
    return raw


def pack_int4(values: np.ndarray) -> np.ndarray:
    if values.size and not -8 <= values.min() <= values.max() <= 7:
        raise ValueError("int4 values must lie in [-8, 7]")
    return pack_numbers(values.astype(np.int8), 4)


@recipe
def unpack_strings(raw: np.ndarray, count: int, name: str) -> np.ndarray:
    """Stored as their number, the offset of each and of the end, then the bytes."""
    header_size = 4 * (count + 2)
    if raw.size < header_size:
        raise damaged(f"tensor {name!r} is too short for its {count} strings")
    stored_count, *offsets = raw[:header_size].view("<i4").tolist()
    if stored_count != count or any(a > b for a, b in pairwise([header_size, *offsets, raw.size])):
        raise damaged(f"the strings of tensor {name!r} do not match its shape and size")
    strings = np.empty(count, object)
    strings[:] = [raw[start:end].tobytes() for start, end in pairwise(offsets)]
    return strings


def pack_strings(values: np.ndarray) -> np.ndarray:
    strings = [s.encode() if isinstance(s, str) else bytes(s) for s in values.ravel().tolist()]
    offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
    header = np.array([len(strings), *offsets], "<i4")
    return np.frombuffer(header.tobytes() + b"".join(strings), np.uint8)
