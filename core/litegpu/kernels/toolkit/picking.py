"""Kernels in which each element of the output picks its value from a place that it works out."""

from __future__ import annotations

import numpy as np

from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...codegen.tokens import replace_words
from ...descriptors import LONG, TensorDescriptor
from ...descriptors.base import vector_of
from ...graph import Tensor
from .context import Lowering, lanes_for
from .expression import CHECK_INPUTS
from .long_math import long_literal


def number(value: np.generic) -> str:
    """A literal of the type that kernels hold `value` in."""
    if isinstance(value, np.int64):
        return long_literal(int(value))
    return literal(value.astype("float32" if value.dtype.kind == "f" else "int32"))


def scalar(ctx: Lowering, args: Arguments, name: str, tensor: Tensor, position: int = 0) -> str:
    """An expression for one element of `tensor`, which joins `args` unless that is a literal."""
    if tensor.data is not None:
        return number(tensor.data.reshape(-1)[position])
    args[name] = ctx.read(tensor)
    return f"args.{name}.Read({position})"


def index(ctx: Lowering, args: Arguments, name: str, tensor: Tensor, position: int = 0) -> str:
    """As `scalar`, but an int whatever the tensor's type."""
    value = scalar(ctx, args, name, tensor, position)
    return f"long_to_int({value})" if tensor.dtype == np.int64 else value


def zero(tensor: Tensor) -> str:
    return number(np.zeros(1, tensor.dtype)[0])


def complain(ctx: Lowering, args: Arguments, message: str) -> str:
    """A statement that makes the call raise InputError. The kernel goes on, so it must still stay in bounds."""
    args["flag"], code = ctx.error_flag(f"{message}; {CHECK_INPUTS}")
    return f"args.flag.Write({code}, 0);"


def emit_picked(ctx: Lowering, name: str, body: str, args: Arguments, in_fours: bool, reads: int = 1) -> None:
    """`body` sets `picked` to the element of `args["dst"]` whose row-major index is `at`.

    With `in_fours`, each aligned four elements come from an aligned four, and are picked at once. For that
    the body says `VALUE` for the type of `picked`, and `ReadValue` for the selector that reads one.
    """
    dst = args["dst"]
    assert isinstance(dst, TensorDescriptor)
    lanes = lanes_for(dst.logical_type, 4 if in_fours else dst.view.layout.size)
    if dst.compute_type == LONG:
        body, in_fours = body.replace("VALUE(", "("), False
    value_type = vector_of(dst.compute_type, 4 if in_fours else 1)
    body = replace_words(body, {"VALUE": value_type}).replace(".ReadValue(", ".Read4(" if in_fours else ".Read(")
    targets = ["value_0"] if in_fours or lanes == 1 else [f"value_0.{lane}" for lane in "xyzw"]
    blocks = [
        f"{{\nint at = out_index + {step};\n{value_type} picked;\n{body}\n{target} = picked;\n}}"
        for step, target in enumerate(targets)
    ]
    ctx.emit_per_element(name, "\n".join(blocks), args, lanes, reads * len(targets))
