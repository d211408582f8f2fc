"""Quantised operators, one a case, so that each result is one step off at most where they are computed in floats."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...graph import Quantization, Shape, Tensor
from ..builder import GraphBuilder, quantization
from .registry import case

_TYPES = ("int8", "uint8", "int16")


def _spanning(dtype: str, span: float, offset: int = 0) -> Quantization:
    """Values across about `span`. 16-bit operators need a zero point of 0."""
    if dtype == "int16":
        return quantization(span / 65536)
    return quantization(span / 256, offset + (128 if dtype == "uint8" else 0))


def _integers(b: GraphBuilder, dtype: str, shape: Shape) -> np.ndarray:
    limits = np.iinfo(dtype)
    return b.rng.integers(limits.min, limits.max, shape, np.dtype(dtype), endpoint=True)


def _input(b: GraphBuilder, dtype: str, *shape: int, span: float = 5.0, offset: int = -9) -> Tensor:
    return b.input(_integers(b, dtype, shape), _spanning(dtype, span, offset))


def _weights(b: GraphBuilder, shape: Shape, axis: int | None, int4: bool = False) -> Tensor:
    """Symmetric weights with a scale for each index of `axis`, or one in all."""
    most = 7 if int4 else 127
    scales = b.rng.uniform(0.2, 0.5, 1 if axis is None else shape[axis]) / most
    values = b.rng.integers(-most, most, shape, np.int8, endpoint=True)
    return b.constant(values, quantization(scales, 0, axis or 0), int4=int4)


# The input's shape, the weights', the weights' output axis, and the options.
_PRODUCTS: dict[str, tuple[Shape, Shape, int, dict[str, Any]]] = {
    "CONV_2D": ((2, 6, 5, 4), (6, 3, 3, 4), 0, {"fused_activation_function": "RELU6"}),
    "DEPTHWISE_CONV_2D": ((2, 6, 5, 4), (1, 3, 3, 8), 3, {"depth_multiplier": 2, "stride_h": 2}),
    "FULLY_CONNECTED": ((3, 32), (10, 32), 0, {"fused_activation_function": "RELU_N1_TO_1"}),
    "TRANSPOSE_CONV": ((1, 3, 4, 4), (5, 3, 3, 4), 0, {"stride_h": 2, "stride_w": 2}),
}


def _product(op: str, dtype: str, b: GraphBuilder, int4: bool = False) -> Tensor:
    image, shape, axis, options = _PRODUCTS[op]
    x = _input(b, dtype, *image)
    if dtype == "uint8":
        weights = b.constant(_integers(b, dtype, shape), quantization(0.003, 119))
    else:
        weights = _weights(b, shape, axis, int4)
    assert x.quant and weights.quant
    scale = x.quant.scale * weights.quant.scale
    steps = (b.random(shape[axis]) / scale).astype(np.int64 if dtype == "int16" else np.int32)
    bias = b.constant(steps, quantization(scale))
    inputs = [[1, 6, 8, 5], weights, x, bias] if op == "TRANSPOSE_CONV" else [x, weights, bias]
    # LiteRT's 16-bit kernels keep only 15 bits of their multiplier, which shows in a narrower output.
    return b.op(op, *inputs, quant=_spanning(dtype, 40 if dtype == "int16" else 9, 11), **options)


def _on_whole_steps(b: GraphBuilder, shape: Shape, low: int) -> Tensor:
    """An input that LiteRT's dynamic-range kernels quantise without loss, as litegpu does not at all."""
    values = b.rng.integers(low, 128, shape)
    values[..., 0], values[..., 1] = low, 127
    return b.input(values / 64)


def _dynamic_range(op: str, per_channel: bool, b: GraphBuilder, int4: bool = False) -> Tensor:
    image, shape, axis, options = _PRODUCTS[op]
    x = _on_whole_steps(b, image, -128 if per_channel and op != "FULLY_CONNECTED" else -127)
    return b.op(op, x, _weights(b, shape, axis if per_channel else None, int4), b.random(shape[axis]), **options)


for _op in _PRODUCTS:
    for _dtype in _TYPES:
        case(f"{_op.lower()}_{_dtype}")(partial(_product, _op, _dtype))
for _op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
    case(f"{_op.lower()}_int4")(partial(_product, _op, "int8", int4=True))
    case(f"{_op.lower()}_dynamic_range")(partial(_dynamic_range, _op, True))
case("fully_connected_dynamic_range_one_scale")(partial(_dynamic_range, "FULLY_CONNECTED", False))
case("fully_connected_dynamic_range_int4")(partial(_dynamic_range, "FULLY_CONNECTED", True, int4=True))


@case("fully_connected_blockwise")
def _(b: GraphBuilder) -> Tensor:
    scales = b.rng.integers(8, 64, (6, 2)) / 512
    weights = b.constant(b.rng.integers(-8, 8, (6, 64), np.int8), quantization(scales, 0, 1, 32), int4=True)
    values = b.rng.integers(-127, 128, (3, 64))
    values[:, ::32], values[:, 1::32] = -128, 127
    return b.op("FULLY_CONNECTED", b.input(values / 64), weights, b.random(6))


@case("batch_matmul_int8")
def _(b: GraphBuilder) -> Tensor:
    x, y = _input(b, "int8", 2, 5, 8), _input(b, "int8", 2, 6, 8, span=2, offset=4)
    return b.op("BATCH_MATMUL", x, y, adj_y=True, quant=_spanning("int8", 12, 3))


@case("embedding_lookup_per_row_scales")
def _(b: GraphBuilder) -> Tensor:
    return b.op("EMBEDDING_LOOKUP", b.input([4, 0, 8, 4]), _weights(b, (9, 6), 0), dtype=np.float32, shape=(4, 6))


def _binary(op: str, dtype: str, activation: str, b: GraphBuilder) -> Tensor:
    x, y = _input(b, dtype, 2, 5, 6), _input(b, dtype, 5, 1, span=3, offset=20)
    return b.op(op, x, y, quant=_spanning(dtype, 4.4, -30), fused_activation_function=activation)


def _probabilities(op: str, dtype: str, b: GraphBuilder) -> Tensor:
    quant = quantization(1 / 256, -128 if dtype == "int8" else 0)
    return b.op(op, _input(b, dtype, 4, 11, span=12), quant=quant)


def _pool(op: str, dtype: str, b: GraphBuilder) -> Tensor:
    x = _input(b, dtype, 2, 5, 7, 3)
    return b.op(op, x, filter_height=3, filter_width=2, stride_w=2, fused_activation_function="RELU")


def _pad(dtype: str, b: GraphBuilder) -> Tensor:
    return b.op("PAD", _input(b, dtype, 2, 3, 5), [[0, 1], [2, 0], [1, 1]])


_OTHERS: dict[str, Callable[[GraphBuilder], Tensor]] = {
    "add_int8": partial(_binary, "ADD", "int8", "RELU"),
    "add_int16": partial(_binary, "ADD", "int16", "NONE"),
    "sub_uint8": partial(_binary, "SUB", "uint8", "RELU_N1_TO_1"),
    "mul_int8": partial(_binary, "MUL", "int8", "NONE"),
    "logistic_int8": partial(_probabilities, "LOGISTIC", "int8"),
    "softmax_uint8": partial(_probabilities, "SOFTMAX", "uint8"),
    "average_pool_uint8": partial(_pool, "AVERAGE_POOL_2D", "uint8"),
    "max_pool_int8": partial(_pool, "MAX_POOL_2D", "int8"),
    "softmax_int16": lambda b: b.op("SOFTMAX", _input(b, "int16", 4, 11, span=12), quant=quantization(2**-15)),
    "resize_bilinear_uint8": lambda b: b.op("RESIZE_BILINEAR", _input(b, "uint8", 1, 3, 5, 4), [7, 6]),
    "pad_int8": partial(_pad, "int8"),
    "pad_uint8": partial(_pad, "uint8"),
    "mean_int8": lambda b: b.op(
        "MEAN", _input(b, "int8", 2, 5, 3, 6), [1, 2], quant=_spanning("int8", 2, 5), keep_dims=True
    ),
}
for _name, _define in _OTHERS.items():
    case(f"quantized_{_name}")(_define)


@case("quantized_inverted_residual")
def _(b: GraphBuilder) -> Tensor:
    """Large enough for matrix units. Its last steps are coarse, so that a step in a layer moves them by one at most."""
    y = x = _input(b, "int8", 1, 6, 6, 32)
    for op, shape, axis in (
        ("CONV_2D", (48, 1, 1, 32), 0),
        ("DEPTHWISE_CONV_2D", (1, 3, 3, 48), 3),
        ("CONV_2D", (32, 1, 1, 48), 0),
    ):
        weights = _weights(b, shape, axis)
        assert y.quant and weights.quant
        bias = b.constant(np.zeros(shape[axis], np.int32), quantization(y.quant.scale * weights.quant.scale))
        y = b.op(op, y, weights, bias, padding="SAME", quant=_spanning("int8", 9, 11))
    return b.op("ADD", x, y, quant=_spanning("int8", 40, -3))


@case("quantized_concatenation_rescales")
def _(b: GraphBuilder) -> Tensor:
    x, y = _input(b, "uint8", 2, 3), _input(b, "uint8", 2, 6, span=11, offset=30)
    return b.op("CONCATENATION", x, y, axis=1)


@case("quantized_move_ignores_scales")
def _(b: GraphBuilder) -> Tensor:
    return b.op("TRANSPOSE", _input(b, "int8", 3, 5), [1, 0], quant=_spanning("int8", 1, 40))


@case("quantized_to_indices_and_flags")
def _(b: GraphBuilder) -> list[Tensor]:
    x, y = _input(b, "int8", 4, 9), _input(b, "int8", 9, span=3.3, offset=2)
    return [b.op("ARG_MAX", x, 1, dtype=np.int32, output_type=np.int32), b.op("LESS", x, y, dtype=bool)]


@case("cast_ignores_scales")
def _(b: GraphBuilder) -> Tensor:
    return b.op("CAST", _input(b, "uint8", 3, 5), dtype=np.float32)


@case("quantize")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(3, 7) * 2)
    return [b.op("QUANTIZE", x, dtype=dtype, quant=_spanning(dtype, 5, 13)) for dtype in _TYPES]


@case("dequantize")
def _(b: GraphBuilder) -> list[Tensor]:
    return [b.op("DEQUANTIZE", _input(b, dtype, 3, 7), dtype=np.float32) for dtype in _TYPES]


@case("quantize_between_types")
def _(b: GraphBuilder) -> list[Tensor]:
    x = _input(b, "int8", 3, 7)
    spans = {"int8": 3, "uint8": 5, "int16": 4}
    return [b.op("QUANTIZE", x, dtype=dtype, quant=_spanning(dtype, n, -9)) for dtype, n in spans.items()]


@case("quantize_per_channel")
def _(b: GraphBuilder) -> list[Tensor]:
    quant = quantization([0.01, 0.05, 0.002], [3, -20, 0], axis=1)
    stored = b.input(_integers(b, "int8", (2, 3, 5)), quant)
    return [
        b.op("QUANTIZE", b.input(b.random(2, 3, 5)), dtype=np.int8, quant=quant),
        b.op("DEQUANTIZE", stored, dtype=np.float32),
    ]


@case("float16_weights")
def _(b: GraphBuilder) -> Tensor:
    weights = b.op("DEQUANTIZE", b.random(5, 8).astype(np.float16), dtype=np.float32)
    return b.op("FULLY_CONNECTED", b.input(b.random(2, 8)), weights, None)


@case("float16_activations")
def _(b: GraphBuilder) -> list[Tensor]:
    half = b.op("CAST", b.input(b.random(3, 5) * 100), dtype=np.float16)
    given = b.input(b.random(7).astype(np.float16))
    return [half, b.op("CAST", half, dtype=np.float32), b.op("DEQUANTIZE", given, dtype=np.float32)]


@case("fake_quant")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(4, 9))
    ranges = [(-0.9, 1.3, 8), (0.2, 2.0, 4)]
    return [b.op("FAKE_QUANT", x, min=low, max=high, num_bits=bits) for low, high, bits in ranges]
