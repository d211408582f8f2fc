"""LiteRT's C delegate ABI (tflite/core/c/common.h) as ctypes. Its functions are all pointers in the context."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

OK, FAILED = 0, 1
ALLOW_DYNAMIC_TENSORS = 1

# TfLiteAllocationType
READ_ONLY, DYNAMIC, PERSISTENT_READ_ONLY = 1, 4, 5
# TfLiteQuantizationType
UNQUANTIZED, AFFINE, BLOCKWISE = 0, 1, 2
# TfLiteType, by the schema's names.
TYPES = (
    *("NONE", "FLOAT32", "INT32", "UINT8", "INT64", "STRING", "BOOL", "INT16", "COMPLEX64", "INT8", "FLOAT16"),
    *("FLOAT64", "COMPLEX128", "UINT64", "RESOURCE", "VARIANT", "UINT32", "UINT16", "INT4", "BFLOAT16", "INT2"),
    *("UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2"),
)

# Ends each struct that we give to LiteRT, so that fields which a later release appends read as zero.
_SPARE = ("spare", c_uint8 * 64)


def _pointers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names.split()]


class Quantization(ctypes.Structure):
    _fields_ = (("type", c_int), ("params", c_void_p))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        *_pointers("data dims"),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_char_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_uint8),
        ("is_variable", c_uint8),
        ("quantization", Quantization),
        *_pointers("sparsity dims_signature"),
    )


class AffineQuantization(ctypes.Structure):
    _fields_ = (("scale", c_void_p), ("zero_point", c_void_p), ("quantized_dimension", c_int))


class BlockwiseQuantization(ctypes.Structure):
    """`scales` and `zero_points` are tensor indices."""

    _fields_ = (("scales", c_int), ("zero_points", c_int), ("block_size", c_int))


class DimensionMetadata(ctypes.Structure):
    _fields_ = (("format", c_int), ("dense_size", c_int), ("array_segments", c_void_p), ("array_indices", c_void_p))


class Sparsity(ctypes.Structure):
    _fields_ = (
        *_pointers("traversal_order block_map"),
        ("dim_metadata", POINTER(DimensionMetadata)),
        ("dim_metadata_size", c_int),
    )


class Node(ctypes.Structure):
    _fields_ = (
        *_pointers("inputs outputs intermediates temporaries"),
        *_pointers("user_data builtin_data custom_initial_data"),
        ("custom_initial_data_size", c_int),
    )


Init = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
Free = CFUNCTYPE(None, c_void_p, c_void_p)
# Takes the context, and a node or the delegate.
Step = CFUNCTYPE(c_int, c_void_p, c_void_p)


class Registration(ctypes.Structure):
    _fields_ = (
        ("init", Init),
        ("free", Free),
        ("prepare", Step),
        ("invoke", Step),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        *_pointers("registration_external async_kernel"),
        ("inplace_operator", c_uint64),
        _SPARE,
    )


class Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("Prepare", Step),
        *_pointers("CopyFromBufferHandle CopyToBufferHandle FreeBufferHandle"),
        ("flags", c_int64),
        ("opaque_delegate_builder", c_void_p),
        _SPARE,
    )


class DelegateParams(ctypes.Structure):
    _fields_ = (("delegate", c_void_p), ("nodes", c_void_p), ("inputs", c_void_p), ("outputs", c_void_p))


class CompositeParams(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("subgraph_index", c_int),
        ("version", c_int),
        ("attributes", c_void_p),
        ("attributes_size", c_size_t),
    )


class Context(ctypes.Structure):
    _fields_ = (
        ("tensors_size", c_size_t),
        ("GetExecutionPlan", CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p))),
        *_pointers("tensors impl"),
        ("ResizeTensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("ReportError", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("AddTensors", c_void_p),
        ("GetNodeAndRegistration", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p), POINTER(c_void_p))),
        ("ReplaceNodeSubsetsWithDelegateKernels", CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p)),
        ("recommended_num_threads", c_int),
        *_pointers("GetExternalContext SetExternalContext"),
        ("allow_fp32_relax_to_fp16", c_uint8),
        *_pointers("profiler AllocatePersistentBuffer AllocateBufferForEval RequestScratchBufferInArena"),
        *_pointers("GetScratchBuffer ResizeTensorExplicit"),
        ("PreviewDelegatePartitioning", CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_int))),
        *_pointers("GetTensor GetEvalTensor GetModelMetadata"),
        ("AcquireSubgraphContext", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p))),
        ("ReleaseSubgraphContext", CFUNCTYPE(c_int, c_void_p, c_int)),
    )


def is_pointer(address: int | None) -> bool:
    """Whether it might be one."""
    return address is not None and address > 1 << 16 and address % 4 == 0


def read_text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def read_array(address: int | None, element: Any = c_int) -> list[Any]:
    """A TfLiteIntArray or TfLiteFloatArray: its length, then its elements."""
    if not address:
        return []
    return list((element * c_int.from_address(address).value).from_address(address + 4))


def int_array(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * (len(values) + 1))(len(values), *values)


_malloc = CFUNCTYPE(c_void_p, c_size_t)(("malloc", ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)))


def on_c_heap(value: ctypes.Array[c_int] | ctypes.Structure) -> int:
    """The address of a copy that Python never frees, and that LiteRT may."""
    address: int | None = _malloc(ctypes.sizeof(value))
    if not address:
        raise MemoryError
    ctypes.memmove(address, ctypes.addressof(value), ctypes.sizeof(value))
    return address
