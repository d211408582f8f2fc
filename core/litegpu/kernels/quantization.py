"""Between stored values and real ones."""

from __future__ import annotations

import numpy as np

from ..codegen.functions import define_function
from ..codegen.selectors import literal
from ..graph import Node, Quantization, Shape, Tensor, constant
from ..ops.quantization import fake_quant_steps, spread
from .toolkit.context import Lowering
from .toolkit.expression import Operand, emit_expression, hidden, read_as
from .toolkit.registry import MOVABLE, kernel

_STORED = MOVABLE - {"bool", "int64", "uint32"}
_LARGEST_INT32_FLOAT = 2.0**31 - 128

# x / scale, rounded to a float and then to a whole number, though a GPU's division may be off. Near a half, x is
# compared with the scale times the least quotient that rounds to that half. Those differ in their low 32 bits alone.
define_function("""
    float steps_of(float x, float scale, float inverse) {
      int bits = floatBitsToInt(x) & 2147483647;
      float near = bits > 2139095040 ? 0.0f : min(intBitsToFloat(bits) * inverse, 4294967296.0f);
      float whole = floor(near);
      bool up = near - whole >= 0.5f;
      if (abs(near - whole - 0.5f) < near * 4e-7f && near < 262144.0f) {
        int under = floatBitsToInt(whole + 0.5f) - 1;
        int step_bits = floatBitsToInt(scale);
        uint least = uint((under & 8388607) * 2 + 16777217) * uint((step_bits & 8388607) + 8388608);
        int shift = (bits >> 23) - (step_bits >> 23) - (under >> 23) + 151;
        up = int((uint((bits & 8388607) + 8388608) << uint(shift & 31)) - least) >= 0;
      }
      whole += up ? 1.0f : 0.0f;
      return x < 0.0f ? -whole : whole;
    }""")


def _reciprocal(scale: np.ndarray) -> np.ndarray:
    """Kept finite, so that zero stays zero."""
    return (1 / np.maximum(scale.astype(np.float64), 1e-37)).astype(np.float32)


def _parameters(quant: Quantization, shape: Shape) -> list[np.ndarray]:
    """The scales and zero points. One value stands for all that are equal, and needs no buffer."""
    return [part.reshape(-1)[:1] if part.min() == part.max() else part for part in spread(quant, shape)]


@kernel("QUANTIZE", "DEQUANTIZE", types=_STORED)
def convert(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    if source.dtype.kind == "f" and (output.dtype == np.float32 or "unrounded" in node.attrs):
        return ctx.share(output, source)
    operands: list[Tensor | Operand] = [read_as(ctx, source, source.shape, "float")]

    def operand(values: np.ndarray) -> str:
        operands.append(constant(values))
        return f"{{{len(operands) - 1}}}"

    text = "{0}"
    if source.dtype.kind != "f" and source.quant is not None:
        scale, zero_point = _parameters(source.quant, source.shape)
        text = f"{hidden(f'{text} - {operand(zero_point)}')} * {operand(scale)}"
    if output.dtype == np.float16:
        text = f"round_to_float16({text})"
    elif output.dtype.kind != "f" and output.quant is not None:
        scale, zero_point = _parameters(output.quant, output.shape)
        limits = np.iinfo(output.dtype)
        low, high = literal(float(limits.min)), literal(min(float(limits.max), _LARGEST_INT32_FLOAT))
        steps = f"steps_of({text}, {operand(scale)}, {operand(_reciprocal(scale))})"
        text = f"clamp({steps} + {operand(zero_point)}, {low}, {high})"
    emit_expression(ctx, text, operands, output, result_type="float", name=node.op.lower())


@kernel("FAKE_QUANT")
def fake_quant(ctx: Lowering, node: Node) -> None:
    """Its result is a float, in which a step is an error, so ties go as in LiteRT."""
    scale, low, high = map(literal, fake_quant_steps(node))
    text = f"clamp(round_half_away({{0}} / {scale}), {low}, {high}) * {scale}"
    emit_expression(ctx, text, [node.input(0)], node.output, name="fake_quant")
