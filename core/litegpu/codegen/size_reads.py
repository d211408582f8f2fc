"""Turns the marks of run-time sizes in a kernel's text into reads of a table, which is one more argument."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..backend.info import GpuInfo
from ..backend.shader import SharedArray
from ..descriptors import DataType, GPUBufferDescriptor, GPUObjectDescriptor, GPUResources
from ..descriptors.base import SelectorError
from ..graph.sizes import MARK, at_most, baked, is_tracing, marked
from .kernel import Arguments, within_binding_limits

# The table's name among a kernel's arguments.
SIZES = "run_time_sizes"
# Only a constant will do for an array's length, and in the middle of a word or a number.
_DECLARATION = re.compile(r"\b(?:float|u?int|bool|[iu]?vec4|MATRIX_\w)\s+\w+\[[^\]]*\]")
_WORD = re.compile(r"[\w.]+")
_SIZE = re.compile(rf"{MARK.pattern}(u?)")
_UNROLLED = re.compile(rf"\bUNROLL\s+(?=for\s*\([^{{\n]*{MARK.pattern})")


def leaves_room(args: Arguments, info: GpuInfo) -> bool:
    """Whether they are within the binding limits, and the table too in a plan with run-time sizes."""
    return within_binding_limits({**args, SIZES: SizeTable()} if is_tracing() else args, info)


def roomy(shared: Sequence[SharedArray], info: GpuInfo) -> tuple[SharedArray, ...]:
    """Arrays of constant lengths: long enough for all sizes of the plan if that fits, or else for just these."""
    longest = tuple(replace(array, length=at_most(array.length)) for array in shared)
    fits = sum(array.nbytes for array in longest) <= info.shared_memory_bytes
    return longest if fits else tuple(replace(array, length=int(array.length)) for array in shared)


class SizeTable(GPUObjectDescriptor):
    """The sizes that one dispatch reads, numbered as they come in its text, so that like kernels share a program."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._slots: dict[str, int] = {}

    def get_gpu_resources(self) -> GPUResources:
        return GPUResources(buffers={"buffer": GPUBufferDescriptor(DataType.INT32, self.access, 4)})

    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str:
        raise SelectorError(f"SizeTable has no selector {selector}")

    def read_in(self, code: str) -> str:
        if not MARK.search(code):
            return code
        code = _UNROLLED.sub("", _DECLARATION.sub(lambda found: baked(found[0]), code))
        return _WORD.sub(lambda word: self._read(word[0]) if MARK.search(word[0]) else word[0], code)

    def _read(self, word: str) -> str:
        mark = _SIZE.fullmatch(word)
        if mark is None:
            return baked(word)
        slot = self._slots.setdefault(mark[1], len(self.sizes))
        if slot == len(self.sizes):
            self.sizes.append(marked(mark))
        name = f"SIZES_{slot // 4}.{'xyzw'[slot % 4]}"
        return f"uint({name})" if mark[2] else name

    def declarations(self, name: str) -> str:
        """`name` is the argument's."""
        fours = range(-(-len(self.sizes) // 4))
        return "".join(f"ivec4 SIZES_{four} = READ_BUFFER({name}_buffer, {four});\n" for four in fours)
