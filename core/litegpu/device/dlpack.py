"""Reads and writes DLPack capsules of tensors that lie in CUDA's memory."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ..graph import Shape

CPU, CUDA = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Dense(NamedTuple):
    """A row-major tensor, which lives as long as `capsule`."""

    capsule: Any
    ordinal: int
    address: int
    shape: Shape
    dtype: np.dtype


def is_on_cuda(value: Any) -> bool:
    # Whatever is wrong with a value that cannot tell shows when it is read as an array.
    with suppress(Exception):
        return bool(value.__dlpack_device__()[0] == CUDA)
    return False


def dense_tensor(value: Any) -> Dense | None:
    """None if it is strided or empty, of a type that NumPy lacks, or withheld."""
    try:
        capsule = (value.detach() if hasattr(value, "detach") else value).__dlpack__()
    except BufferError:
        return None
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    shape, step = tuple(tensor.shape[: tensor.ndim]), 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides and shape[axis] > 1 and tensor.strides[axis] != step:
            return None
        step *= shape[axis]
    if not step or tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        return None
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    return Dense(capsule, tensor.device_id, tensor.data + tensor.byte_offset, shape, dtype)


class _Described:
    def __init__(self, owner: object, address: int, shape: Shape, dtype: np.dtype) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}


def cuda_capsule(owner: object, ordinal: int, address: int, shape: Shape, dtype: np.dtype) -> Any:
    """NumPy makes it, and never looks at the memory. Its deleter, which frees `owner`, is safe on any thread."""
    capsule = np.asarray(_Described(owner, address, shape, dtype)).__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = CUDA, ordinal
    return capsule
