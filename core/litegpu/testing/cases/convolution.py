"""Float convolutions. The quantised ones are with the other quantised cases."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

from ...graph import Shape, Tensor
from ...ops.convolution import TRANSPOSE_BIAS
from ..builder import GraphBuilder
from .registry import case


def _options(stride: Shape = (), dilation: Shape = (), activation: str = "NONE", **rest: Any) -> dict[str, Any]:
    options = {f"stride_{axis}": n for axis, n in zip("whd", reversed(stride), strict=False)}
    options |= {f"dilation_{axis}_factor": n for axis, n in zip("whd", reversed(dilation), strict=False)}
    return {**options, "fused_activation_function": activation, **rest}


def _operands(b: GraphBuilder, shape: Shape, units: int, kind: str) -> list[Tensor | None]:
    """The filter and the bias: "constant", "run_time" or "no_bias"."""
    make = b.input if kind == "run_time" else b.constant
    return [make(b.random(*shape) / 2), None if kind == "no_bias" else make(b.random(units))]


def _forward(
    op: str, image: Shape, weights: Shape, options: dict[str, Any], b: GraphBuilder, kind: str = "constant"
) -> Tensor:
    x = b.input(b.random(*image))
    operands = _operands(b, weights, weights[0 if op == "CONV_2D" else -1], kind)
    if op == "DEPTHWISE_CONV_2D":
        options = {**options, "depth_multiplier": weights[3] // image[3]}
    return b.op(op, x, *operands, **_options(**options))


def _transposed(
    image: Shape,
    weights: Shape,
    size: Shape,
    options: dict[str, Any],
    b: GraphBuilder,
    kind: str = "constant",
) -> Tensor:
    op, units = ("TRANSPOSE_CONV", weights[0]) if len(image) == 4 else ("CONV_3D_TRANSPOSE", weights[3])
    x = b.input(b.random(*image))
    kernel, bias = _operands(b, weights, units, kind)
    return b.op(op, [image[0], *size, units], kernel, x, *filter(None, [bias]), **_options(**options))


_VALID = {"padding": "VALID"}

# The input's shape, the filter's, and the options; the padding is SAME unless given.
_CONV_2D: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
    "3x3": ((2, 9, 7, 8), (12, 3, 3, 8), {"activation": "RELU"}),
    "3x3_odd_channels": ((3, 6, 5, 5), (7, 3, 3, 5), {"activation": "RELU_N1_TO_1"}),
    "first_layer": ((1, 14, 11, 3), (8, 3, 3, 3), {"stride": (2, 2), "activation": "RELU6"}),
    "pointwise": ((2, 5, 7, 16), (24, 1, 1, 16), {}),
    "pointwise_strided": ((2, 7, 6, 6), (5, 1, 1, 6), {"stride": (2, 3)}),
    "pointwise_deep": ((1, 1, 1, 520), (9, 1, 1, 520), _VALID),
    "wide": ((1, 9, 9, 36), (68, 3, 3, 36), {}),
    "valid_uneven": ((2, 11, 12, 4), (3, 2, 5, 4), {"stride": (3, 2), **_VALID}),
    "dilated": ((1, 10, 9, 4), (6, 3, 2, 4), {"dilation": (2, 3)}),
    "dilated_strided": ((2, 12, 11, 3), (4, 3, 3, 3), {"dilation": (3, 2), "stride": (2, 2), **_VALID}),
    "filter_beyond_input": ((1, 2, 3, 1), (1, 6, 7, 1), {}),
    "groups": ((2, 6, 5, 8), (16, 3, 3, 4), {}),
    "groups_odd": ((1, 7, 5, 9), (6, 2, 3, 3), {"stride": (2, 1)}),
}
_DEPTHWISE: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
    "3x3": ((2, 9, 7, 8), (1, 3, 3, 8), {"activation": "RELU6"}),
    "5x5_strided": ((1, 12, 9, 12), (1, 5, 5, 12), {"stride": (2, 2)}),
    "odd_channels": ((3, 7, 8, 5), (1, 2, 3, 5), {"stride": (1, 2), **_VALID}),
    "dilated": ((1, 9, 10, 4), (1, 3, 3, 4), {"dilation": (2, 4)}),
    "multiplier": ((2, 6, 5, 4), (1, 3, 3, 12), {}),
    "multiplier_one_channel": ((1, 11, 8, 1), (1, 4, 3, 8), {"stride": (2, 2)}),
}
_CONV_3D: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
    "strided": ((2, 5, 6, 7, 3), (3, 2, 3, 3, 8), {"stride": (2, 1, 3), "activation": "RELU"}),
    "dilated": ((1, 6, 7, 5, 4), (2, 3, 2, 4, 5), {"dilation": (3, 2, 1), **_VALID}),
}
# Here the output's size comes before the options.
_TRANSPOSED: dict[str, tuple[Shape, Shape, Shape, dict[str, Any]]] = {
    "conv_2x2": ((2, 4, 5, 8), (4, 2, 2, 8), (8, 10), {"stride": (2, 2), "activation": "RELU"}),
    "conv_odd_output": ((2, 4, 3, 3), (5, 3, 4, 3), (7, 8), {"stride": (2, 3)}),
    "conv_valid": ((1, 3, 4, 4), (3, 4, 3, 4), (9, 6), {"stride": (2, 1), **_VALID}),
    "conv_gaps": ((1, 3, 3, 5), (2, 1, 2, 5), (9, 9), {"stride": (3, 3)}),
    "conv_3d": ((2, 2, 3, 2, 3), (3, 2, 3, 4, 3), (4, 5, 2), {"stride": (2, 2, 1)}),
    "conv_3d_dilated": ((1, 2, 2, 3, 4), (2, 2, 2, 3, 4), (4, 3, 6), {"dilation": (2, 1, 3), **_VALID}),
}

for _op, _stem, _table in (
    ("CONV_2D", "conv", _CONV_2D),
    ("DEPTHWISE_CONV_2D", "depthwise", _DEPTHWISE),
    ("CONV_3D", "conv_3d", _CONV_3D),
):
    for _name, _row in _table.items():
        case(f"{_stem}_{_name}")(partial(_forward, _op, *_row))
for _name, _entry in _TRANSPOSED.items():
    case(f"transpose_{_name}")(partial(_transposed, *_entry))

case("conv_run_time")(partial(_forward, "CONV_2D", (2, 5, 6, 4), (6, 3, 2, 4), {}, kind="run_time"))
case("depthwise_run_time")(partial(_forward, "DEPTHWISE_CONV_2D", (2, 5, 6, 3), (1, 3, 2, 6), {}, kind="run_time"))
for _kind in ("run_time", "no_bias"):
    case(f"transpose_conv_{_kind}")(
        partial(_transposed, (1, 3, 4, 4), (4, 4, 4, 4), (6, 8), {"stride": (2, 2)}, kind=_kind)
    )
# LiteRT refuses the 2-D ones without a bias.
case("conv_3d_no_bias")(partial(_forward, "CONV_3D", (1, 3, 4, 3, 4), (1, 3, 3, 4, 4), {}, kind="no_bias"))


@case("mediapipe_transpose_conv")
def _(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(1, 5, 3, 4))
    same, valid = struct.pack("<3i", 1, 2, 2), struct.pack("<3i", 2, 3, 2)
    return [
        b.op(TRANSPOSE_BIAS, x, b.random(3, 4, 4, 4), b.random(3), custom_options=same),
        b.op(TRANSPOSE_BIAS, x, b.random(4, 3, 3, 4), b.random(4), custom_options=valid),
    ]
