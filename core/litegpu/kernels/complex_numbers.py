"""Complex tensors, which are stored as pairs of floats."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..graph import Tensor
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.picking import emit_picked

_PRODUCT = """
    float straight = args.a.Read(at & -2) * args.b.Read(at);
    float crossed = args.a.Read(at | 1) * args.b.Read(at ^ 1);
    picked = (at & 1) == 0 ? straight - crossed : straight + crossed;
"""


def float_pairs(ctx: Lowering, tensor: Tensor) -> Tensor:
    """A complex input as floats, with one more axis of two."""
    pairs = ctx.scratch((*tensor.shape, 2))
    ctx.share(pairs, tensor)
    return pairs


def emit_complex_product(ctx: Lowering, a: Tensor, b: Tensor, output: Tensor) -> None:
    left, right = (ctx.read(broadcast(ctx, float_pairs(ctx, each), (*output.shape, 2))) for each in (a, b))
    args: Arguments = {"a": left, "b": right, "dst": ctx.write(output)}
    emit_picked(ctx, "complex_mul", _PRODUCT, args, in_fours=False, reads=4)
