"""Turns dispatches into the fewest GL calls."""

from __future__ import annotations

from ctypes import c_ssize_t, c_uint
from functools import partial
from typing import Any, cast

from litegpu.plugin import BufferView, Dispatch, Program

from . import enums as GL
from .api import Api, Step
from .buffers import GlTexture
from .context import Holder
from .programs import GlProgram

# One of moderngl's buffers, an offset and a size.
_Range = tuple[Any, int, int]


class Encoder:
    """Remembers what earlier dispatches bound, and so leaves out calls that would change nothing."""

    def __init__(self, gl: Api) -> None:
        self._gl = gl
        self._program: Program | None = None
        self._ranges: dict[int, list[_Range]] = {GL.SHADER_STORAGE_BUFFER: [], GL.UNIFORM_BUFFER: []}
        self._textures: dict[int, GlTexture] = {}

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
        if program is not self._program:
            self._program = program
            steps.append(gl.step("UseProgram", program.held.glo))

        ranges: dict[int, list[_Range]] = {target: [] for target in self._ranges}
        textures = []
        for target, bound in zip(program.targets, dispatch.bindings, strict=True):
            if isinstance(bound, BufferView):
                ranges[target].append((cast(Holder, bound.buffer).held, bound.offset, bound.size))
            else:
                assert isinstance(bound, GlTexture)
                textures.append(bound)
        for target, wanted in ranges.items():
            steps += self._bind_ranges(target, wanted)
        for unit, texture in enumerate(textures):
            if self._textures.get(unit) is not texture:
                self._textures[unit] = texture
                steps.append(partial(texture.held.use, unit))
        return [*steps, gl.step("DispatchCompute", *dispatch.groups, 1)]

    def _bind_ranges(self, target: int, wanted: list[_Range]) -> list[Step]:
        gl, bound = self._gl, self._ranges[target]
        changed = [index for index, new in enumerate(wanted) if index >= len(bound) or bound[index] != new]
        bound[: len(wanted)] = wanted
        if not changed or not gl.multi_bind:
            bind = "bind_to_uniform_block" if target == GL.UNIFORM_BUFFER else "bind_to_storage_buffer"
            return [partial(getattr(wanted[index][0], bind), index, *wanted[index][1:]) for index in changed]
        buffers, offsets, sizes = zip(*wanted[changed[0] : changed[-1] + 1], strict=True)
        count, names = len(buffers), [buffer.glo for buffer in buffers]
        arrays = (c_uint * count)(*names), (c_ssize_t * count)(*offsets), (c_ssize_t * count)(*sizes)
        return [gl.step("BindBuffersRange", target, changed[0], count, *arrays)]
