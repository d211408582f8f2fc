"""An operator's parsed options (builtin_op_data.h) -> `Node.attrs`."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

from ..errors import UnsupportedError
from ..tflite.attributes import OPTIONS, default_attrs
from ..tflite.schema import DTYPES, ENUMS, TABLES, Field
from . import abi

_ACTIVATION = "fused_activation_function"

# The options whose struct has the fields of the schema's table, in their order.
_AS_IN_SCHEMA = """
    Add ArgMax ArgMin BatchMatMul BidirectionalSequenceLSTM BidirectionalSequenceRNN Cast Concatenation Conv2D Cumsum
    DepthToSpace DepthwiseConv2D Div FakeQuant Gather Gelu L2Norm LSTM LeakyRelu LocalResponseNormalization MirrorPad
    Mul OneHot Pack Pool2D RNN ReduceWindow Reducer ResizeBilinear ResizeNearestNeighbor ReverseSequence SVDF
    SequenceRNN Shape Softmax SpaceToDepth SparseToDense Split SplitV StablehloPad StridedSlice Sub TransposeConv
    UnidirectionalSequenceLSTM Unique Unpack
"""
# Appended since tflite-runtime 2.14, where it would be read past the struct's end. The bias says as much.
_TOO_NEW = "quantized_bias_type"
# The members of each struct in order, under the schema's names. Their types follow from the schema.
_MEMBERS = {
    **{
        table: " ".join(field.name for field in TABLES[table] if field.name != _TOO_NEW)
        for table in (f"{name}Options" for name in _AS_IN_SCHEMA.split())
    },
    "BucketizeOptions": "length boundaries",
    "Conv3DOptions": (
        f"padding stride_w stride_h stride_d dilation_w_factor dilation_h_factor dilation_d_factor {_ACTIVATION}"
    ),
    "FullyConnectedOptions": f"{_ACTIVATION} weights_format keep_num_dims asymmetric_quantize_inputs",
    "ReshapeOptions": "new_shape length",
    "SqueezeOptions": "squeeze_dims length",
    "StablehloGatherOptions": (
        "offset_dims num_offset_dims collapsed_slice_dims num_collapsed_slice_dims start_index_map num_start_index_map "
        "index_vector_dim slice_sizes num_slice_sizes indices_are_sorted"
    ),
}
# In C these start with "unknown"; the other enums count as in the schema.
_FROM_ONE = ("Padding", "MirrorPadMode")
_SCALARS: dict[str, Any] = {"?": c_bool, "i": c_int, "q": c_int64, "f": c_float}
_MOST_AXES = 8


def read_options(op: str, address: int | None, rank: int) -> dict[str, Any]:
    """`rank`, the first input's, is the length of the vectors for which the struct has none."""
    attrs = default_attrs(op)
    if not attrs:
        return attrs
    table = OPTIONS[op]
    if table not in _MEMBERS or not address:
        raise UnsupportedError("LiteRT does not show its options to a delegate")
    struct = _struct(table).from_address(address)
    for field in TABLES[table]:
        if hasattr(struct, field.name):
            attrs[field.name] = _attribute(field, struct, attrs[field.name], rank)
    return attrs


@cache
def _struct(table: str) -> type[ctypes.Structure]:
    types = {field.name: _c_type(field) for field in TABLES[table]}
    # The members that the schema lacks are lengths.
    members = [(name, types.get(name, c_int)) for name in _MEMBERS[table].split()]
    return type(table, (ctypes.Structure,), {"_fields_": members})


def _c_type(field: Field) -> Any:
    if field.kind == "vector":
        return _SCALARS[field.code] * _MOST_AXES if field.code in "iq" else c_void_p
    return c_int if field.kind == "enum" else _SCALARS[field.code]


def _attribute(field: Field, struct: ctypes.Structure, default: Any, rank: int) -> Any:
    value = getattr(struct, field.name)
    if field.kind == "vector":
        length = getattr(struct, f"num_{field.name}", getattr(struct, "length", rank))
        if field.code == "f":
            value = (c_float * length).from_address(value) if value else []
        return tuple(value[:length])
    if field.kind != "enum":
        return value
    names = abi.TYPES if field.target == "TensorType" else ENUMS[field.target]
    position = value - (field.target in _FROM_ONE)
    if not 0 <= position < len(names):
        raise UnsupportedError(f"its option {field.name} has the unknown value {value}")
    # LiteRT leaves a type unset where the file has no options.
    return DTYPES.get(names[position], default) if field.target == "TensorType" else names[position]
