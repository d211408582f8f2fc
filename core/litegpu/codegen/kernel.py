"""One dispatch, before its source is generated."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ..backend.shader import SharedArray
from ..descriptors import Access, GPUObjectDescriptor, Storage, TensorDescriptor, View
from ..graph import Origin

# Descriptors are used as `args.name.Selector(...)`, numbers as `args.name`.
Arguments = dict[str, GPUObjectDescriptor | int | float]


class Inline(Protocol):
    """Elementwise work that can be spliced into another kernel."""

    def held_operands(self, held: Mapping[View, str], value_type: str) -> list[View]:
        """The operands that it would take from `held` rather than from memory."""

    def write(self, lanes: int, held: Mapping[View, str], prefix: str) -> tuple[str, Arguments]:
        """Code that sets `value_0` for the `lanes` elements from `out_index`, and the arguments it adds.

        `held` names the variables that hold some tensors' values there. New names start with `prefix`.
        """


@dataclass(eq=False)
class Kernel:
    """`groups` work groups of `threads` invocations, each running `code`.

    To take elementwise followers, a kernel names its result `dst`, puts `$inplace_update:VAR$` before
    each write of `VAR` to it, and has there an int `out_index`: the row-major index of the first of
    VAR's `lanes` elements. It must not read `dst`.
    """

    name: str
    code: str
    args: Arguments
    groups: int
    threads: int
    shared: tuple[SharedArray, ...] = ()
    lanes: int = 1
    # If the markers are also reached for elements that are not to be written: the bool that tells.
    write_if: str = ""
    # Set if the kernel is elementwise, and so may follow another.
    inline: Inline | None = None
    # Loads a thread makes, if each thread makes its own `lanes` elements and needs no other thread.
    element_reads: int = 0
    # The kernel whose groups make the very rows that this one's groups stage.
    head: Kernel | None = None
    origins: tuple[Origin, ...] = ()
    # The key of the tuning choice that this kernel's time counts for.
    choice: str | None = None
    # Earlier values of VAR, by the variable that still holds each at the markers.
    held: dict[View, str] = field(default_factory=dict)
    # Later kernels have larger ones.
    serial: int = field(default_factory=itertools.count().__next__)

    def tensors(self, access: Access) -> list[TensorDescriptor]:
        allowed = (access, Access.READ_WRITE)
        return [arg for arg in self.args.values() if type(arg) is TensorDescriptor and arg.access in allowed]

    @property
    def reads(self) -> list[Storage]:
        return [arg.view.storage for arg in self.tensors(Access.READ)]

    @property
    def writes(self) -> list[Storage]:
        return [arg.view.storage for arg in self.tensors(Access.WRITE)]
