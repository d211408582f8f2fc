"""Keeps a call that fails from changing the inputs that it updates in place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..backend.info import GpuInfo
from ..codegen.kernel import Kernel, within_binding_limits
from ..descriptors import Access, Storage, TensorDescriptor, View
from ..graph import Tensor
from ..kernels.toolkit.context import Draft


def make_conditional(kernel: Kernel, flag: Storage, on_failure: bool) -> None:
    """The kernel does nothing, unless the call has failed so far; or unless it has not."""
    kernel.args = {**kernel.args, "outcome": _reading(flag)}
    kernel.body = (f"if (args.outcome.Read(0) {'!=' if on_failure else '=='} 0) {{\n", *kernel.body, "\n}")


def _reading(flag: Storage) -> TensorDescriptor:
    return TensorDescriptor(View.whole(flag), (1,), np.dtype(np.int32), "int", Access.READ)


def guard_updates(draft: Draft, info: GpuInfo) -> list[Tensor]:
    """Puts the checks first, and skips an update after one that fails. Returns the inputs that this keeps safe."""
    updated, flag = {storage: tensor for tensor, storage in draft.uploads.items() if storage.mutable}, draft.flag
    if flag is None or not updated:
        return []
    checks = _leading_to(flag, draft.kernels)
    draft.kernels.sort(key=lambda kernel: kernel not in checks)
    unsafe: set[Storage] = set()
    for kernel in draft.kernels:
        if written := updated.keys() & kernel.writes:
            # Some compilers refuse a barrier under a condition that comes from memory.
            plain = not (kernel in checks or kernel.shared or kernel.tail)
            if plain and within_binding_limits({**kernel.arguments, "outcome": _reading(flag)}, info):
                make_conditional(kernel, flag, on_failure=False)
            else:
                unsafe |= written
    return [tensor for storage, tensor in updated.items() if storage not in unsafe]


def _leading_to(flag: Storage, kernels: Sequence[Kernel]) -> set[Kernel]:
    """Those that write it, and all that must come before them."""
    found, read, written = set(), set[Storage](), {flag}
    for kernel in reversed(kernels):
        if any(each in read or each in written for each in kernel.writes) or (written - {flag}) & set(kernel.reads):
            found.add(kernel)
            read.update(kernel.reads)
            written.update(kernel.writes)
    return found
