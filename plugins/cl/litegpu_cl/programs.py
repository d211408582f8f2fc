"""Compiling kernels from source or from the driver's binaries."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p

import pyopencl as cl

from litegpu.plugin import DeviceError, Program, ProgramSource

from .api import create, failure, handle, lib, query
from .dialect import KERNEL_NAME

# No relaxed maths: it loses NaN and infinity. Some compilers print their warnings, hence -w.
OPTIONS = b"-cl-std=CL1.2 -w"


class ClProgram(Program):
    def __init__(self, program: c_void_p, threads: int, from_binary: bool) -> None:
        self.handle = program
        self.threads, self.from_binary = threads, from_binary

    def create_kernel(self) -> c_void_p:
        """A kernel object of the caller's own, to keep its arguments."""
        return create(lib.clCreateKernel, "create a kernel", self.handle, KERNEL_NAME.encode())

    def verified(self) -> ClProgram:
        """Some drivers build from any binary, and refuse only when asked for its kernel."""
        try:
            lib.clReleaseKernel(self.create_kernel())
        except BaseException:
            self.release()
            raise
        return self

    def binary(self) -> bytes | None:
        size, width = c_size_t(), c_size_t(ctypes.sizeof(c_size_t))
        if lib.clGetProgramInfo(self.handle, cl.program_info.BINARY_SIZES, width, byref(size), None):
            return None
        data = ctypes.create_string_buffer(size.value)
        target = c_void_p(ctypes.addressof(data))
        if lib.clGetProgramInfo(self.handle, cl.program_info.BINARIES, width, byref(target), None):
            return None
        return data.raw or None

    def release(self) -> None:
        program, self.handle = self.handle, c_void_p()
        if program:
            lib.clReleaseProgram(program)


class Compiler:
    def __init__(self, context: cl.Context, software: bool) -> None:
        self.context, self.device = context, context.devices[0]
        self._threads = 1 if software else min(os.cpu_count() or 1, 16)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        made: dict[int, Program] = {}

        def build(position: int) -> None:
            made[position] = self._make(sources[position])

        try:
            if min(self._threads, len(sources)) < 2:
                for position in range(len(sources)):
                    build(position)
            else:
                with ThreadPoolExecutor(self._threads, "litegpu-cl") as pool:
                    list(pool.map(build, range(len(sources))))
        except BaseException:
            for program in made.values():
                program.release()
            raise
        return [made[position] for position in range(len(sources))]

    def _make(self, source: ProgramSource) -> ClProgram:
        if source.binary:
            with suppress(DeviceError):
                return self.from_binary(source, source.binary)
        return self.from_text(source)

    def from_text(self, source: ProgramSource) -> ClProgram:
        return self._build(self.wrap_text(source, source.text))

    def from_binary(self, source: ProgramSource, binary: bytes) -> ClProgram:
        return self._build(self.wrap_binary(source, binary))

    def wrap_text(self, source: ProgramSource, text: str) -> ClProgram:
        args = handle(self.context), 1, byref(c_char_p(text.encode())), None
        program = create(lib.clCreateProgramWithSource, "compile a kernel", *args)
        return ClProgram(program, source.shader.threads, from_binary=False)

    def wrap_binary(self, source: ProgramSource, binary: bytes) -> ClProgram:
        data = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        args = handle(self.context), 1, byref(handle(self.device)), *data, None
        program = create(lib.clCreateProgramWithBinary, "load a kernel", *args)
        return ClProgram(program, source.shader.threads, from_binary=True)

    def check_build(self, program: ClProgram, status: int) -> None:
        if status:
            log = query(
                lib.clGetProgramBuildInfo, program.handle, handle(self.device), cl.program_build_info.LOG
            )
            text = log.rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"{failure(status, 'compile a kernel')}\n{text}".strip())

    def _build(self, program: ClProgram) -> ClProgram:
        try:
            status = lib.clBuildProgram(program.handle, 1, byref(handle(self.device)), OPTIONS, None, None)
            self.check_build(program, status)
        except BaseException:
            program.release()
            raise
        return program.verified()
