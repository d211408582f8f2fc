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
_ASYMMETRIC = "asymmetric_quantize_inputs"

# The members of each struct in order, under the schema's names. Their types follow from the schema.
# Only those that tflite-runtime 2.14 has are listed: one that was appended since would be read past the struct's end.
# So far that is `quantized_bias_type`, which says nothing that the bias does not.
_MEMBERS = {
    "BidirectionalSequenceLSTMOptions": f"{_ACTIVATION} cell_clip proj_clip merge_outputs time_major {_ASYMMETRIC}",
    "BidirectionalSequenceRNNOptions": f"time_major {_ACTIVATION} merge_outputs {_ASYMMETRIC}",
    "AddOptions": f"{_ACTIVATION} pot_scale_int16",
    "ArgMaxOptions": "output_type",
    "ArgMinOptions": "output_type",
    "BatchMatMulOptions": f"adj_x adj_y {_ASYMMETRIC}",
    "BucketizeOptions": "length boundaries",
    "CastOptions": "in_data_type out_data_type",
    "ConcatenationOptions": f"axis {_ACTIVATION}",
    "Conv2DOptions": f"padding stride_w stride_h {_ACTIVATION} dilation_w_factor dilation_h_factor",
    "Conv3DOptions": (
        f"padding stride_w stride_h stride_d dilation_w_factor dilation_h_factor dilation_d_factor {_ACTIVATION}"
    ),
    "CumsumOptions": "exclusive reverse",
    "DepthToSpaceOptions": "block_size",
    "DepthwiseConv2DOptions": (
        f"padding stride_w stride_h depth_multiplier {_ACTIVATION} dilation_w_factor dilation_h_factor"
    ),
    "DivOptions": _ACTIVATION,
    "FakeQuantOptions": "min max num_bits narrow_range",
    "FullyConnectedOptions": f"{_ACTIVATION} weights_format keep_num_dims {_ASYMMETRIC}",
    "GatherOptions": "axis batch_dims",
    "GeluOptions": "approximate",
    "L2NormOptions": _ACTIVATION,
    "LSTMOptions": f"{_ACTIVATION} cell_clip proj_clip kernel_type {_ASYMMETRIC}",
    "LeakyReluOptions": "alpha",
    "LocalResponseNormalizationOptions": "radius bias alpha beta",
    "MirrorPadOptions": "mode",
    "MulOptions": _ACTIVATION,
    "OneHotOptions": "axis",
    "PackOptions": "values_count axis",
    "Pool2DOptions": f"padding stride_w stride_h filter_width filter_height {_ACTIVATION}",
    "RNNOptions": f"{_ACTIVATION} {_ASYMMETRIC}",
    "ReduceWindowOptions": "reduce_function",
    "ReducerOptions": "keep_dims",
    "ReshapeOptions": "new_shape length",
    "ResizeBilinearOptions": "align_corners half_pixel_centers",
    "ResizeNearestNeighborOptions": "align_corners half_pixel_centers",
    "ReverseSequenceOptions": "seq_dim batch_dim",
    "SVDFOptions": f"rank {_ACTIVATION} {_ASYMMETRIC}",
    "SequenceRNNOptions": f"time_major {_ACTIVATION} {_ASYMMETRIC}",
    "ShapeOptions": "out_type",
    "SoftmaxOptions": "beta",
    "SpaceToDepthOptions": "block_size",
    "SparseToDenseOptions": "validate_indices",
    "SplitOptions": "num_splits",
    "SplitVOptions": "num_splits",
    "SqueezeOptions": "squeeze_dims length",
    "StablehloGatherOptions": (
        "offset_dims num_offset_dims collapsed_slice_dims num_collapsed_slice_dims start_index_map num_start_index_map "
        "index_vector_dim slice_sizes num_slice_sizes indices_are_sorted"
    ),
    "StablehloPadOptions": "edge_padding_low edge_padding_high interior_padding",
    "StridedSliceOptions": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset",
    "SubOptions": f"{_ACTIVATION} pot_scale_int16",
    "TransposeConvOptions": f"padding stride_w stride_h {_ACTIVATION}",
    "UnidirectionalSequenceLSTMOptions": (
        f"{_ACTIVATION} cell_clip proj_clip time_major {_ASYMMETRIC} diagonal_recurrent_tensors"
    ),
    "UniqueOptions": "idx_out_type",
    "UnpackOptions": "num axis",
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
