"""The Fourier transform, as products with constant matrices, and the parts of complex numbers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..codegen.functions import define_function
from ..graph import Constant, Node, Tensor, constant, recipe
from ..ops.signal import fft_lengths
from .complex_numbers import emit_complex_product, float_pairs
from .pad import emit_pad
from .product import emit_product
from .product.dense import matmul_product
from .toolkit.context import Lowering
from .toolkit.expression import emit_expression
from .toolkit.registry import FLOAT, kernel
from .toolkit.template import ceil_div
from .toolkit.viewing import part, transpose

_TYPES = FLOAT | {"complex64"}
# Its matrix grows with the square of the length.
_LONGEST_PRODUCT = 2048

# The squares alone could overflow.
define_function("""
    float magnitude(float a, float b) {
      float large = max(abs(a), abs(b));
      float ratio = min(abs(a), abs(b)) / large;
      return large > 0.0f ? large * sqrt(1.0f + ratio * ratio) : large;
    }""")


@recipe
def fourier_waves(samples: int, frequencies: int, length: int, of_pairs: bool) -> np.ndarray:
    """As pairs of floats. With `of_pairs`, a row for what a sample's real part adds, and one for its imaginary part."""
    turns = np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64)
    waves = turns[np.outer(np.arange(samples), np.arange(frequencies)) % length]
    if of_pairs:
        waves = np.stack([waves, waves * np.complex64(1j)], axis=1).reshape(2 * samples, frequencies)
    return waves.view(np.float32)[None]


@recipe
def fourier_twiddles(rows: int, columns: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / (rows * columns)).astype(np.complex64)


def _in_two_steps(ctx: Lowering, source: Tensor, samples: int, frequencies: int, length: int, of_pairs: bool) -> Tensor:
    """With the samples in rows: transforms the columns, turns each result by its place, and transforms the rows."""
    width, parts = 1 << length.bit_length() // 2, 1 + of_pairs
    height, rows, batches = length // width, ceil_div(samples, width), source.size // (samples * parts)
    grid = ctx.scratch((batches, rows * width, parts))
    emit_pad(ctx, ctx.alias(source, (batches, samples, parts)), ((0, 0), (0, -samples % width), (0, 0)), grid)
    columns = transpose(ctx, grid, (0, 2, 1, 3), (batches, rows, width, parts))

    halfway, turned = (ctx.scratch((batches, width, height), np.complex64) for _ in range(2))
    ctx.share(halfway, _transform(ctx, columns, rows, height, height, of_pairs))
    twiddles = constant(Constant(fourier_twiddles, (width, height), np.complex64, width, height))
    emit_complex_product(ctx, halfway, twiddles, turned)

    needed = ceil_div(frequencies, height)
    result = _transform(ctx, transpose(ctx, float_pairs(ctx, turned), (0, 2, 1, 3)), width, needed, width, True)
    in_order = transpose(ctx, result, (0, 2, 1, 3), (batches, height, needed, 2))
    return part(ctx, in_order, (batches, needed * height, 2), 1, 0, frequencies)


def _transform(ctx: Lowering, source: Tensor, samples: int, frequencies: int, length: int, of_pairs: bool) -> Tensor:
    if length > _LONGEST_PRODUCT:
        return _in_two_steps(ctx, source, samples, frequencies, length, of_pairs)
    shape = (1, samples * (1 + of_pairs), 2 * frequencies)
    waves = constant(Constant(fourier_waves, shape, np.float32, samples, frequencies, length, of_pairs))
    result = ctx.scratch((source.size // shape[1], shape[2]))
    # Half precision would drown quiet frequencies.
    emit_product(ctx, replace(matmul_product(ctx, "fourier", source, waves, None, result), exact=True))
    return result


@kernel("RFFT2D", types=_TYPES)
def rfft2d(ctx: Lowering, node: Node) -> None:
    source, (height, width) = node.input(0), fft_lengths(node)
    rows, columns, bins = min(source.shape[-2], height), min(source.shape[-1], width), width // 2 + 1
    source = part(ctx, source, source.shape, source.rank - 2, 0, rows)
    source = part(ctx, source, source.shape, source.rank - 1, 0, columns)
    result = _transform(ctx, source, columns, bins, width, of_pairs=False)
    if height > 1:
        batches = source.size // (rows * columns)
        result = transpose(ctx, result, (0, 2, 1, 3), (batches, rows, bins, 2))
        result = _transform(ctx, result, rows, height, height, of_pairs=True)
        result = transpose(ctx, result, (0, 2, 1, 3), (batches, bins, height, 2))
    ctx.share(node.output, result)


@kernel("REAL", "IMAG", "COMPLEX_ABS", types=_TYPES)
def complex_part(ctx: Lowering, node: Node) -> None:
    pairs = ctx.alias(node.output, (node.output.size, 2), ctx.view(node.input(0)))
    real, imaginary = (ctx.alias(part(ctx, pairs, pairs.shape, 1, i, 1), node.output.shape) for i in range(2))
    if node.op == "COMPLEX_ABS":
        emit_expression(ctx, "magnitude({0}, {1})", [real, imaginary], node.output, name="complex_abs")
    else:
        ctx.share(node.output, real if node.op == "REAL" else imaginary)
