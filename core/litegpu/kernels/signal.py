"""The Fourier transform, as products with constant matrices, and the parts of complex numbers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..codegen.functions import define_function
from ..graph import Constant, Node, Tensor, constant, recipe
from ..ops.signal import fft_lengths
from .product import emit_product
from .product.dense import matmul_product
from .toolkit.context import Lowering
from .toolkit.expression import emit_expression
from .toolkit.registry import FLOAT, Unsupported, kernel
from .toolkit.viewing import part, transpose

_TYPES = FLOAT | {"complex64"}
_LONGEST = 4096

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


def _transform(ctx: Lowering, source: Tensor, samples: int, frequencies: int, length: int, of_pairs: bool) -> Tensor:
    shape = (1, samples * (1 + of_pairs), 2 * frequencies)
    waves = constant(Constant(fourier_waves, shape, np.float32, samples, frequencies, length, of_pairs))
    result = ctx.scratch((source.size // shape[1], shape[2]))
    # Half precision would drown quiet frequencies.
    emit_product(ctx, replace(matmul_product(ctx, "fourier", source, waves, None, result), exact=True))
    return result


@kernel("RFFT2D", types=_TYPES, limits=f"lengths up to {_LONGEST}")
def rfft2d(ctx: Lowering, node: Node) -> None:
    source, (height, width) = node.input(0), fft_lengths(node)
    if max(height, width) > _LONGEST:
        raise Unsupported(f"it is longer than {_LONGEST}")
    rows, columns, bins = min(source.shape[-2], height), min(source.shape[-1], width), width // 2 + 1
    source = part(ctx, source, source.shape, source.rank - 2, 0, rows)
    source = part(ctx, source, source.shape, source.rank - 1, 0, columns)
    result = _transform(ctx, source, columns, bins, width, of_pairs=False)
    if height > 1:
        batches = source.size // (rows * columns)
        result = transpose(ctx, result, (0, 2, 1, 3), (batches, rows, bins, 2))
        result = _transform(ctx, result, rows, height, height, of_pairs=True)
        result = transpose(ctx, result, (0, 2, 1, 3), (batches, bins, height, 2))
    ctx.views[node.output] = ctx.view(result)


@kernel("REAL", "IMAG", "COMPLEX_ABS", types=_TYPES)
def complex_part(ctx: Lowering, node: Node) -> None:
    pairs = ctx.alias(node.output, (node.output.size, 2), ctx.view(node.input(0)))
    real, imaginary = (ctx.alias(part(ctx, pairs, pairs.shape, 1, i, 1), node.output.shape) for i in range(2))
    if node.op == "COMPLEX_ABS":
        emit_expression(ctx, "magnitude({0}, {1})", [real, imaginary], node.output, name="complex_abs")
    else:
        ctx.views[node.output] = ctx.view(real if node.op == "REAL" else imaginary)
