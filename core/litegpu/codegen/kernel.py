"""One dispatch, before its source is generated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..backend.info import GpuInfo
from ..backend.shader import SharedArray
from ..descriptors import Access, GPUObjectDescriptor, MemoryType, Storage, TensorDescriptor, View
from ..graph import Origin
from .slots import Body, Epilogue, Loop, StagedValue, Store, has_epilogue
from .tokens import replace_words

# Descriptors are used as `args.name.Selector(...)`, numbers as `args.name`.
Arguments = dict[str, GPUObjectDescriptor | int | float]

_STAGED, _NEXT = "staged_", "next_"


class Inline(Protocol):
    """Elementwise work that can be spliced into another kernel."""

    def held_operands(self, held: Mapping[View, str], value_type: str) -> list[View]:
        """The operands that it would take from `held` rather than from memory."""

    def write(self, lanes: int, held: Mapping[View, str], prefix: str) -> tuple[str, Arguments]:
        """Code that sets `value_0` for the `lanes` elements from `out_index`, and the arguments it adds.

        `held` names the variables that hold some tensors' values there. New names start with `prefix`.
        """


class Update(NamedTuple):
    """A follower in an epilogue. The value that it replaces stays in the variable `kept`."""

    kept: str
    type: str
    code: str


class Text(NamedTuple):
    """Code, and what precedes the names of its arguments in `Kernel.arguments`."""

    code: str
    scope: str


class Looped(NamedTuple):
    counter: str
    trips: int
    pieces: list[Text | Looped]


class RowStage(NamedTuple):
    """A kernel of one row as each group of its reader does it again: together, and then for any four elements."""

    together: Body
    element: Body
    shared: tuple[SharedArray, ...]


@dataclass(eq=False)
class Kernel:
    """`groups` work groups of `threads` invocations, each running `body`.

    To take elementwise followers, a kernel names its result `dst`, puts `$inplace_update:VAR$` before
    each write of `VAR` to it, and has there an int `out_index`: the row-major index of the first of
    VAR's `lanes` elements. It must not read `dst`.
    """

    name: str
    body: Body
    args: Arguments
    groups: int
    threads: int
    shared: tuple[SharedArray, ...] = ()
    lanes: int = 1
    # If the epilogue is also reached for elements that are not to be written: the bool that tells.
    write_if: str = ""
    # Set if the kernel is elementwise, and so may follow another.
    inline: Inline | None = None
    # If each thread makes its own `lanes` elements and needs no other: the code that sets `value_0`, and its loads.
    element: Body = ()
    element_reads: int = 0
    # If it makes a single row: its form for groups of so many threads.
    as_row_stage: Callable[[int], RowStage] | None = None
    # If a per-element kernel may make its `src` at `$staged_value$`: how often it would make each value.
    stage_repeats: int = 0
    # If it makes each value once there instead, and so can store it for others: how many fall to a thread.
    stage_turns: int = 0
    # Multiply-adds, where they far outnumber the values that it moves.
    multiplies: int = 0
    # If it runs only some of a kernel's groups: code that gives the number of the first.
    first_group: str = ""
    origins: tuple[Origin, ...] = ()
    # The key of the tuning choice that this kernel's time counts for.
    choice: str | None = None

    # What fusion has put in the slots. `held` has the earlier values of VAR, by the variable that still holds each.
    updates: list[Update] = field(default_factory=list)
    held: dict[View, str] = field(default_factory=dict)
    # The per-element kernel that makes the staged values.
    stage: Kernel | None = None
    # The kernel that goes on from the rows of the argument `handed`, which the epilogue puts in its input stage.
    tail: Kernel | None = None
    handed: str = ""
    # Makes an element of its input stage from four values, `{0}`.
    staged_as: str = "{0}"

    @property
    def takes_followers(self) -> bool:
        return has_epilogue(self.body)

    @property
    def arguments(self) -> Arguments:
        """Its own, and those of the kernels in its slots."""
        found = self.args
        for scope, inner in ((_STAGED, self.stage), (_NEXT, self.tail)):
            if inner is not None:
                found = {**found, **{scope + name: arg for name, arg in inner.arguments.items()}}
        return found

    def tensors(self, access: Access) -> list[TensorDescriptor]:
        allowed = (access, Access.READ_WRITE)
        return [arg for arg in self.arguments.values() if type(arg) is TensorDescriptor and arg.access in allowed]

    @property
    def reads(self) -> list[Storage]:
        return [arg.view.storage for arg in self.tensors(Access.READ)]

    @property
    def writes(self) -> list[Storage]:
        return [arg.view.storage for arg in self.tensors(Access.WRITE)]

    def compose(self) -> list[Text | Looped]:
        """The code, with its slots filled."""
        own = list(self._filled(self.body, ""))
        if self.stage and self.stage.as_row_stage:
            own[:0] = self.stage._filled(self.stage.body, _STAGED)
        if self.first_group:
            own.insert(0, Text(f"GROUP_ID += {self.first_group};\n", ""))
        if self.tail is None:
            return own
        return [Text("{\n", ""), *own, Text("\n}\n{\n", ""), *self.tail._filled(self.tail.body, _NEXT), Text("\n}", "")]

    def _filled(self, body: Body, scope: str) -> Iterator[Text | Looped]:
        for piece in body:
            if isinstance(piece, str):
                yield Text(piece, scope)
            elif isinstance(piece, Loop):
                yield Looped(piece.counter, piece.count, list(self._filled(piece.body, scope)))
            elif isinstance(piece, Epilogue):
                yield Text(self._epilogue(piece.variable), scope)
            elif isinstance(piece, StagedValue) and self.stage:
                yield from self.stage._filled(self.stage.element, scope + _STAGED)
            elif isinstance(piece, StagedValue):
                yield Text("value_0 = args.src.Read4(out_index);", scope)
            elif "dst" in self.args if isinstance(piece, Store) else self.stage or "src" in self.args:
                yield from self._filled(piece.body, scope)

    def _epilogue(self, variable: str) -> str:
        lines = []
        for kept, value_type, code in self.updates:
            lines.append(f"{value_type} {kept} = {variable};")
            if kept in self.args:
                guard = f"if ({self.write_if}) " if self.write_if else ""
                lines.append(f"{guard}args.{kept}.Write{'4' if self.lanes == 4 else ''}({kept}, out_index);")
            lines.append(f"{{\n{replace_words(code, {'value_0': variable})}\n}}")
        if self.tail:
            handed = variable if self.handed == "dst" else self.handed
            lines.append(f"if (handed_at >= 0) handed[handed_at] = {self.tail.staged_as.format(handed)};")
        return "\n".join(lines)


def in_turn(arrays: Iterable[SharedArray]) -> tuple[SharedArray, ...]:
    """For code that never uses two arrays of one name at once, so that the longest can serve as all."""
    return tuple({array.name: array for array in sorted(arrays, key=lambda each: each.length)}.values())


def within_binding_limits(args: Arguments, info: GpuInfo) -> bool:
    # No argument takes more than one binding.
    if len(args) <= min(info.max_storage_buffers, info.max_constant_buffers, info.max_textures):
        return True
    resources = [arg.get_gpu_resources() for arg in args.values() if isinstance(arg, GPUObjectDescriptor)]
    memories = [buffer.memory_type for each in resources for buffer in each.buffers.values()]
    return (
        memories.count(MemoryType.GLOBAL) <= info.max_storage_buffers
        and memories.count(MemoryType.CONSTANT) <= info.max_constant_buffers
        and sum(len(each.images2d) for each in resources) <= info.max_textures
    )
