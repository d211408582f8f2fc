"""The Hadamard rotation, as products with small matrices: a large one is their Kronecker product."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..graph import Constant, Node, constant, recipe
from ..ops.signal import HADAMARD, hadamard_rotated, hadamard_size
from .product import emit_product
from .product.dense import matmul_product
from .toolkit.context import Lowering
from .toolkit.registry import kernel
from .toolkit.template import ceil_div
from .toolkit.viewing import transpose

_MOST_BITS = 7


@recipe
def hadamard_matrix(size: int) -> np.ndarray:
    return hadamard_rotated(np.eye(size, dtype=np.float32), size)[None]


@kernel(HADAMARD, limits="the size is a power of two that divides the last axis")
def rotation(ctx: Lowering, node: Node) -> None:
    source, size = node.input(0), hadamard_size(node)
    bits = size.bit_length() - 1
    stages = ceil_div(bits, _MOST_BITS)
    for stage in range(stages):
        factor = 1 << (bits + stage) // stages
        matrix = constant(Constant(hadamard_matrix, (1, factor, factor), np.float32, factor))
        result = ctx.scratch(source.shape) if stages > 1 else node.output
        emit_product(ctx, replace(matmul_product(ctx, "hadamard", source, matrix, None, result), exact=True))
        # The axis that is done goes to the front, so that all are back in place at the end.
        source = transpose(ctx, result, (0, 2, 1), (result.size // size, size // factor, factor))
    ctx.share(node.output, source)
