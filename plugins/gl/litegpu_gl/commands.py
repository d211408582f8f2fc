"""Turns dispatches into the fewest GL calls."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_ssize_t, c_uint

from litegpu.plugin import BufferView, Dispatch

from . import enums as GL
from .api import Api, Step
from .buffers import GlTexture, buffer_of
from .programs import GlProgram

# A buffer's name, an offset and a size.
_Range = tuple[int, int, int]


class Encoder:
    """Remembers what earlier dispatches bound, and so leaves out calls that would change nothing."""

    def __init__(self, gl: Api) -> None:
        self._gl = gl
        self._program = 0
        self._ranges: dict[int, list[_Range]] = {GL.SHADER_STORAGE_BUFFER: [], GL.UNIFORM_BUFFER: []}
        self._textures: dict[int, int] = {}

    @property
    def bindings_used(self) -> tuple[int, int, int]:
        """How many storage buffers, uniform buffers and texture units the calls so far change."""
        storage, uniform = self._ranges.values()
        return len(storage), len(uniform), len(self._textures)

    def encode(self, dispatch: Dispatch) -> list[Step]:
        """The dispatch's calls, without its barrier."""
        gl, program = self._gl, dispatch.program
        assert isinstance(program, GlProgram)
        steps = []
        if program.name != self._program:
            self._program = program.name
            steps.append(gl.step("UseProgram", program.name))

        ranges: dict[int, list[_Range]] = {target: [] for target in self._ranges}
        textures = []
        for target, bound in zip(program.targets, dispatch.bindings, strict=True):
            if isinstance(bound, BufferView):
                ranges[target].append((buffer_of(bound).name, bound.offset, bound.size))
            else:
                assert isinstance(bound, GlTexture)
                textures.append(bound.name)
        for target, wanted in ranges.items():
            steps += self._bind_ranges(target, wanted)
        for unit, name in enumerate(textures):
            if self._textures.get(unit) != name:
                self._textures[unit] = name
                steps.append(gl.step("ActiveTexture", GL.TEXTURE0 + unit))
                steps.append(gl.step("BindTexture", GL.TEXTURE_2D, name))
        return [*steps, gl.step("DispatchCompute", *dispatch.groups, 1)]

    def _bind_ranges(self, target: int, wanted: list[_Range]) -> list[Step]:
        gl, bound = self._gl, self._ranges[target]
        changed = [index for index, new in enumerate(wanted) if index >= len(bound) or bound[index] != new]
        bound[: len(wanted)] = wanted
        if len(changed) < 2 or not gl.multi_bind:
            return [gl.step("BindBufferRange", target, index, *wanted[index]) for index in changed]
        names, offsets, sizes = zip(*wanted[changed[0] : changed[-1] + 1], strict=True)
        count = len(names)
        arrays = (c_uint * count)(*names), (c_ssize_t * count)(*offsets), (c_ssize_t * count)(*sizes)
        return [gl.step("BindBuffersRange", target, changed[0], count, *arrays)]


def barrier_bits(dispatches: Sequence[Dispatch]) -> int:
    """What orders one of these dispatches after another."""
    for dispatch in dispatches:
        assert isinstance(dispatch.program, GlProgram)
        if GL.UNIFORM_BUFFER in dispatch.program.targets:
            return GL.SHADER_STORAGE_BARRIER_BIT | GL.UNIFORM_BARRIER_BIT
    return GL.SHADER_STORAGE_BARRIER_BIT
