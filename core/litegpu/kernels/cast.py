"""Changes of type: CAST keeps values, BITCAST keeps bits."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..codegen.selectors import literal
from ..descriptors import LONG
from ..graph import Node, Tensor, constant
from .complex_numbers import float_pairs
from .integers import wrapped
from .pad import emit_pad
from .toolkit.context import Lowering
from .toolkit.expression import emit_expression, read_as
from .toolkit.picking import emit_picked
from .toolkit.registry import MOVABLE, Unsupported, kernel
from .toolkit.template import fill
from .toolkit.viewing import part

_TO_INT32 = "{0} < 2147483648.0f ? int(max({0}, -2147483648.0f)) : 2147483647"
_TO_UINT32 = "{0} < 4294967296.0f ? int(uint(max({0}, 0.0f))) : -1"


def _from_float(ctx: Lowering, source: Tensor, output: Tensor) -> None:
    """Towards zero, saturating. As in LiteRT, NaN becomes the largest integer."""
    target, result_type = output.dtype, "float"
    if target.kind == "f":
        text = "round_to_float16({0})"
    elif target.kind == "b":
        text = "(floatBitsToInt({0}) & 2147483647) != 0 ? 1.0f : 0.0f"
    elif target.itemsize < 4:
        low, high = literal(float(np.iinfo(target).min)), literal(float(np.iinfo(target).max))
        text = f"{{0}} < {high} ? trunc(max({{0}}, {low})) : {high}"
    elif target == np.int64:
        text, result_type = "long_from_float({0})", LONG
    else:
        text, result_type = _TO_UINT32 if target == np.uint32 else _TO_INT32, "int"
    emit_expression(ctx, text, [source], output, result_type=result_type, name="cast")


def _from_integer(ctx: Lowering, source: Tensor, output: Tensor) -> None:
    unsigned, target = source.dtype == np.uint32, output.dtype
    if target.kind == "f":
        text = "float(uint({0}))" if unsigned else "{0}"
        text = f"round_to_float16({text})" if target == np.float16 else text
        operand = source if unsigned else read_as(ctx, source, source.shape, "float")
        emit_expression(ctx, text, [operand], output, name="cast")
    elif source.dtype == np.int64:
        text = "({0}.x | {0}.y) != 0 ? 1 : 0" if target.kind == "b" else wrapped("{0}.x", target)
        emit_expression(ctx, f"long_of({text})", [source], output, result_type=LONG, name="cast")
    elif target == np.int64:
        emit_expression(ctx, "ivec4({0}, 0, 0, 0)", [source], output, name="cast")
    else:
        text = "{0} != 0 ? 1 : 0" if target.kind == "b" else wrapped("{0}", target)
        emit_expression(ctx, text, [source], output, name="cast")


def _convert(ctx: Lowering, source: Tensor, output: Tensor) -> None:
    same_kind = (source.dtype.kind == "f") == (output.dtype.kind == "f")
    if same_kind and np.can_cast(source.dtype, output.dtype) and source.dtype != np.uint32:
        ctx.share(output, source)
    elif source.dtype.kind == "f":
        _from_float(ctx, source, output)
    else:
        _from_integer(ctx, source, output)


@kernel("CAST", types=MOVABLE | {"complex64"})
def cast(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    if source.dtype == output.dtype:
        ctx.share(output, source)
    elif source.dtype.kind == "c":
        pairs = float_pairs(ctx, source)
        _convert(ctx, ctx.alias(part(ctx, pairs, pairs.shape, source.rank, 0, 1), source.shape), output)
    elif output.dtype.kind == "c":
        real, pairs = ctx.scratch((output.size, 1)), ctx.scratch((output.size, 2))
        _convert(ctx, ctx.alias(source, real.shape), real)
        emit_pad(ctx, real, ((0, 0), (0, 1)), pairs, constant(np.zeros((), np.float32)))
        ctx.share(output, pairs)
    else:
        _convert(ctx, source, output)


def _bits(read: str, old: int, new: int, at: str) -> str:
    """An int that starts with value `at` of `new` bits, where `read` gives value `{0}` of `old` bits."""
    if new > old:
        pieces = [f"({fill(read, f'{at} * {new // old} + {i}')} & {2**old - 1})" for i in range(new // old)]
        return " | ".join(f"({piece} << {i * old})" for i, piece in enumerate(pieces))
    return f"{fill(read, f'{at} / {old // new}')} >> ({at} % {old // new} * {new})"


@kernel("BITCAST", types=MOVABLE - {"bool", "float16"})
def bitcast(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    if source.dtype.name not in MOVABLE:
        raise Unsupported(f"its GPU kernel does not take {source.dtype.name}")
    if source.dtype == output.dtype:
        return ctx.share(output, source)
    # Halves would lose the very bits that are asked for.
    ctx.view(source).storage.may_narrow = False
    args: Arguments = {"src": ctx.read(source), "dst": ctx.write(output)}
    ctx.view(output).storage.may_narrow = False
    old, new = 8 * source.dtype.itemsize, 8 * output.dtype.itemsize
    read = "floatBitsToInt(args.src.Read({0}))" if source.dtype.kind == "f" else "args.src.Read({0})"
    if old == 64:
        read = "(({0}) % 2 == 0 ? args.src.Read(({0}) / 2).x : args.src.Read(({0}) / 2).y)"
    if new == 64:
        value = f"ivec4({_bits(read, old, 32, '(at * 2)')}, {_bits(read, old, 32, '(at * 2 + 1)')}, 0, 0)"
    else:
        bits = _bits(read, min(old, 32), new, "at")
        value = f"intBitsToFloat({bits})" if output.dtype.kind == "f" else wrapped(bits, output.dtype)
    emit_picked(ctx, "bitcast", f"picked = {value};", args, in_fours=False, reads=max(new // old, 1))
