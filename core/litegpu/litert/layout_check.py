"""Checks that LiteRT's structs lie as abi.py says, by their plain values, before any pointer in them is followed."""

from __future__ import annotations

import ctypes
import math
import sys

from ..errors import UnsupportedError
from ..tflite.schema import PLAIN_TYPES
from . import abi

_FUNCTIONS = (
    *("GetExecutionPlan", "ResizeTensor", "ReportError", "AddTensors", "GetNodeAndRegistration"),
    *("ReplaceNodeSubsetsWithDelegateKernels", "GetExternalContext", "SetExternalContext"),
    *("PreviewDelegatePartitioning", "GetModelMetadata", "AcquireSubgraphContext", "ReleaseSubgraphContext"),
)
# They all come from one source file, and so lie close together.
_CODE_SPAN = 1 << 27
# Generous bounds, which leave room for later releases' additions.
_MOST_ITEMS = 1 << 24
_MOST_KINDS = 64
_MOST_OPERATORS = 1024


class LayoutMismatch(UnsupportedError):
    def __init__(self, struct: str) -> None:
        super().__init__(
            f"this LiteRT lays out {struct} differently from the releases that litegpu knows; "
            "install ai-edge-litert 2.4.1, upgrade litegpu, or use litegpu.Interpreter, which needs no LiteRT"
        )


def _word(struct: ctypes.Structure, field: str) -> int:
    return ctypes.c_size_t.from_address(ctypes.addressof(struct) + getattr(type(struct), field).offset).value


def _are_code(context: abi.Context, functions: tuple[str, ...]) -> bool:
    addresses = [_word(context, name) for name in functions]
    return min(addresses) > 1 << 16 and max(addresses) - min(addresses) < _CODE_SPAN


def can_report(context: abi.Context) -> bool:
    """Whether the head of the context, which ends with ReportError, is as expected."""
    return context.tensors_size < _MOST_ITEMS and _are_code(context, _FUNCTIONS[:4])


def check_context(context: abi.Context) -> None:
    sound = sys.byteorder == "little" and can_report(context) and _are_code(context, _FUNCTIONS)
    if not sound or not abi.is_pointer(context.impl) or (context.tensors_size and not abi.is_pointer(context.tensors)):
        raise LayoutMismatch("TfLiteContext")
    tensors = (abi.Tensor * context.tensors_size).from_address(context.tensors or 0)
    # With a wrong size, the second tensor is already nonsense.
    if not all(map(_is_plausible, tensors)):
        raise LayoutMismatch("TfLiteTensor")
    sized = [tensor for tensor in tensors if tensor.dims and tensor.bytes and _item_size(tensor)]
    if sized and not any(t.bytes == math.prod(abi.read_array(t.dims)) * _item_size(t) for t in sized):
        raise LayoutMismatch("TfLiteTensor")


def _is_plausible(tensor: abi.Tensor) -> bool:
    kinds = (tensor.type, tensor.allocation_type, tensor.quantization.type)
    # Older releases leave the parameters of an unquantised tensor unset.
    parameters = None if tensor.quantization.type == abi.UNQUANTIZED else tensor.quantization.params
    pointers = (tensor.dims, parameters, tensor.sparsity, tensor.dims_signature)
    return (
        all(0 <= kind < _MOST_KINDS for kind in kinds)
        and all(address is None or abi.is_pointer(address) for address in pointers)
        and max(tensor.is_variable, tensor.data_is_stale) <= 1
        and (tensor.buffer_handle == -1 or abi.is_pointer(tensor.delegate))
    )


def _item_size(tensor: abi.Tensor) -> int:
    name = abi.TYPES[tensor.type] if tensor.type < len(abi.TYPES) else ""
    return PLAIN_TYPES[name].itemsize if name in PLAIN_TYPES and not tensor.sparsity else 0


def check_node(node: abi.Node, registration: abi.Registration, tensor_count: int) -> None:
    lists = (node.inputs, node.outputs, node.intermediates)
    if not all(map(abi.is_pointer, (*lists, node.temporaries))) or node.custom_initial_data_size < 0:
        raise LayoutMismatch("TfLiteNode")
    for address in lists:
        length = ctypes.c_int.from_address(address).value
        if not 0 <= length < _MOST_ITEMS or not all(-1 <= i < tensor_count for i in abi.read_array(address)):
            raise LayoutMismatch("TfLiteNode")
    if not 0 <= registration.builtin_code < _MOST_OPERATORS or not 0 <= registration.version < _MOST_OPERATORS:
        raise LayoutMismatch("TfLiteRegistration")
