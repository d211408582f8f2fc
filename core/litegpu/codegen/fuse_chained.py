"""Joins two products whose groups work on the same rows, which then pass through shared memory.

before:  product -> followers -> tensor -> 1x1 convolution, which copies rows of the tensor to shared memory
after:   one kernel; the tensor is stored only if something else reads it
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..backend.info import GpuInfo
from ..backend.shader import SharedArray
from ..descriptors import TensorDescriptor
from .fuse_inplace import MARKER, within_binding_limits
from .kernel import Kernel
from .tokens import prefix_arguments, replace_words
from .transformer import KernelGraph, SequenceTransformation, TransformStatus

_STAGING = re.compile(r"// staging\n.*// end of staging", re.DOTALL)
_RENAMED = {"a_tile": "handed"}


class FuseChainedProducts(SequenceTransformation):
    """At its markers the head has `handed_at`: the result's place in the tail's `a_tile`, or -1."""

    def __init__(self, info: GpuInfo) -> None:
        self._info = info

    def apply_to_nodes_sequence(self, sequence: Sequence[Kernel], graph: KernelGraph) -> TransformStatus:
        head, tail = sequence
        staged, result = tail.args.get("staged"), head.args.get("dst")
        if tail.head is not head or not isinstance(staged, TensorDescriptor):
            return TransformStatus.SKIPPED
        assert isinstance(result, TensorDescriptor) and (head.groups, head.threads) == (tail.groups, tail.threads)

        storage, name = staged.view.storage, {**head.held, result.view: "dst"}.get(staged.view)
        from_memory = tail.reads
        from_memory.remove(storage)
        touched = head.reads + head.writes
        clash = set(from_memory) & set(head.writes) or any(s.mutable and s in touched for s in tail.writes)
        if name is None or clash or storage.mutable:
            return TransformStatus.DECLINED

        code, args = head.code, dict(head.args)
        if graph.uses[storage] == 1:
            code = re.sub(rf"if \([^;{{}}]*\) args\.{name}\.Write4\([^;]*;", "", code)
            del args[name]
        args.update({f"next_{own}": arg for own, arg in tail.args.items() if own != "staged"})
        shared = _merged(head.shared, [replace(each, name=_RENAMED.get(each.name, each.name)) for each in tail.shared])
        fits = sum(array.nbytes for array in shared) <= self._info.shared_memory_bytes
        if not fits or not within_binding_limits(args, self._info):
            return TransformStatus.DECLINED

        code = MARKER.sub(
            lambda at: f"if (handed_at >= 0) handed[handed_at] = {at[1] if name == 'dst' else name};", code
        )
        rest = prefix_arguments(replace_words(_STAGING.sub("", tail.code), _RENAMED), "next_")
        head.code, head.args, head.shared = f"{{\n{code}\n}}\n{{\n{rest}\n}}", args, shared
        head.name, head.origins = f"{head.name}+{tail.name}", head.origins + tail.origins
        graph.uses[storage] -= 1
        return TransformStatus.APPLIED


def _merged(first: Sequence[SharedArray], second: Sequence[SharedArray]) -> tuple[SharedArray, ...]:
    """A barrier stands between the two products, so arrays of one name can be one."""
    return tuple({array.name: array for array in sorted([*first, *second], key=lambda each: each.length)}.values())
