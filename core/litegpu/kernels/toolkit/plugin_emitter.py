"""The `Emitter` that a plugin's kernel gets. To such a kernel every integer is an int."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ...descriptors import TensorDescriptor
from ...graph import Node, Shape, Tensor
from .registry import Build

if TYPE_CHECKING:
    from .context import Lowering

_NARROW = """
    ivec4 whole = args.src.Read(out_index);
    value_0 = whole.x;
    if (whole.y != whole.x >> 31) args.flag.Write({}, 0);
"""


class _Emitter:
    def __init__(self, ctx: Lowering) -> None:
        self._ctx = ctx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def read(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        ctx = self._ctx
        if tensor.dtype != np.int64 or not tensor.size:
            return ctx.read(tensor, shape)
        flag, code = ctx.error_flag(f"{tensor.name!r} has values beyond the 32 bits that a plugin's kernel takes")
        narrow = ctx.scratch(tensor.shape, np.int32)
        ctx.emit_per_element(
            "narrow", _NARROW.format(code), {"src": ctx.read(tensor), "flag": flag, "dst": ctx.write(narrow)}
        )
        return ctx.read(narrow, shape)

    def write(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        return (self._ctx.write_indices if tensor.dtype == np.int64 else self._ctx.write)(tensor, shape)


def through_emitter(build: Build) -> Build:
    def run(ctx: Lowering, node: Node) -> None:
        build(cast("Lowering", _Emitter(ctx)), node)

    return run
