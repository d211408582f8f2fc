"""Compiles compute programs, or loads them from the driver's binaries."""

from __future__ import annotations

from collections.abc import Sequence

from litegpu.plugin import DeviceError, Program, ProgramSource

from .context import Context, Holder
from .dialect import target_of
from .raw_programs import Linked, binary_of


class GlProgram(Holder, Program):
    def __init__(self, context: Context, source: ProgramSource) -> None:
        self.context, self._source = context, source
        self.targets = [target_of(binding) for binding in source.shader.bindings]

    def start(self) -> None:
        gl = self.context.gl
        if self._source.binary:
            self.held = Linked(gl)
            self.from_binary = self.held.load(self._source.binary)
        if not self.from_binary:
            self.delete()
            self.held = Linked(gl).start(self._source.text) if gl.compiles_in_parallel else None

    def finish(self) -> None:
        gl = self.context.gl
        try:
            if not self.from_binary:
                self.held = self.held.finish() if self.held else self.context.mgl.compute_shader(self._source.text)
        except Exception as error:
            raise DeviceError(f"{gl.renderer} could not compile a kernel:\n{str(error).strip()}") from None
        finally:
            gl.check("compiling a kernel")

    def binary(self) -> bytes | None:
        return self.context.call(binary_of, self.context.gl, self.held.glo)

    def delete(self) -> None:
        # A program that is in use outlives its deletion. A borrowed context is left with the caller's own.
        if not self.context.borrowed:
            self.context.gl.UseProgram(0)
        super().delete()


def compile_programs(context: Context, sources: Sequence[ProgramSource]) -> list[Program]:
    """One call for each program, so that other models run and Ctrl-C is heard in between."""
    programs = [GlProgram(context, source) for source in sources]
    try:
        for step in (GlProgram.start, GlProgram.finish):
            for program in programs:
                context.call(step, program)
    except BaseException:
        for program in programs:
            program.release()
        raise
    return list(programs)
