"""The stored forms of constants that are not plain arrays: sub-byte integers, bfloat16 and strings."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from .flatbuffer import damaged
from .schema import PACKED_TYPES


def unpack_numbers(raw: np.ndarray, stored_type: str, count: int) -> np.ndarray:
    bits, dtype = PACKED_TYPES[stored_type]
    if stored_type == "BFLOAT16":
        return (raw.view("<u2").astype(np.uint32) << 16).view(dtype)
    # The first value is in the lowest bits. Shifting it to the top and back extends its sign.
    values = np.empty((raw.size, 8 // bits), dtype)
    for lane in range(8 // bits):
        values[:, lane] = (raw << (8 - bits * (lane + 1))).view(dtype) >> (8 - bits)
    return values.ravel()[:count]


def pack_int4(values: np.ndarray) -> np.ndarray:
    if values.size and not -8 <= values.min() <= values.max() <= 7:
        raise ValueError("int4 values must lie in [-8, 7]")
    nibbles = np.pad(values.ravel().astype(np.uint8) & 0xF, (0, values.size % 2))
    return nibbles[0::2] | nibbles[1::2] << 4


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
