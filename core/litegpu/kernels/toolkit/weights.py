"""The one form that a constant matrix has on the device, which products, lookups, signatures and shapes share."""

from __future__ import annotations

from ...graph import Constant, Dequantized, Tensor
from .context import Lowering
from .integer_matrix import IntegerMatrix
from .matrices import FloatColumns, HalfRows, Weights

# A smaller matrix takes whichever form is quickest for each reader, since its size does not matter.
FEWEST_SHARED = 1 << 14
# A product's operand, weights, scales, zero points, bias and result.
_PACKED_BINDINGS = 6


def stays_packed(ctx: Lowering, value: Constant) -> bool:
    """`value` has the shape (batches, depth, columns)."""
    if not isinstance(value, Dequantized) or value.scale is None or value.bits > 8 or value.size < FEWEST_SHARED:
        return False
    by_column = all(table.shape[2] in (1, value.shape[2]) for table in (value.scale, value.zero) if table)
    return by_column and ctx.info.max_storage_buffers >= _PACKED_BINDINGS


def weights_of(ctx: Lowering, tensor: Tensor, half: bool) -> Weights:
    """For a constant of shape (batches, depth, columns). With `half`, floats may be rounded."""
    value = tensor.known
    if isinstance(value, Dequantized) and stays_packed(ctx, value):
        return IntegerMatrix(ctx, value)
    floats = FloatColumns(ctx, value, half)
    # Another reader, or another shape, may use matrix units, so this one takes their form too.
    shared = (tensor.reused or ctx.shapes_vary) and value.size >= FEWEST_SHARED
    return HalfRows(ctx, value) if shared and half and floats.halves and ctx.info.matrix_shape else floats
