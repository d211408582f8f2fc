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

from .api import check, create, failure, handle, lib, query
from .dialect import KERNEL_NAME

# No relaxed maths: it loses NaN and infinity. Some compilers print their warnings, hence -w.
_OPTIONS = b"-cl-std=CL1.2 -w"


class ClProgram(Program):
    def __init__(self, program: c_void_p, threads: int, from_binary: bool) -> None:
        self._handle: c_void_p | None = program
        self.threads, self.from_binary = threads, from_binary

    def create_kernel(self) -> c_void_p:
        """A kernel object of the caller's own, to keep its arguments."""
        return create(lib.clCreateKernel, "create a kernel", self._handle, KERNEL_NAME.encode())

    def binary(self) -> bytes | None:
        size, width = c_size_t(), c_size_t(ctypes.sizeof(c_size_t))
        if lib.clGetProgramInfo(self._handle, cl.program_info.BINARY_SIZES, width, byref(size), None):
            return None
        data = ctypes.create_string_buffer(size.value)
        target = c_void_p(ctypes.addressof(data))
        if lib.clGetProgramInfo(self._handle, cl.program_info.BINARIES, width, byref(target), None):
            return None
        return data.raw or None

    def release(self) -> None:
        program, self._handle = self._handle, None
        if program:
            lib.clReleaseProgram(program)


class Compiler:
    def __init__(self, context: cl.Context, software: bool) -> None:
        self._context, self._device = context, context.devices[0]
        self._threads = 1 if software else min(os.cpu_count() or 1, 16)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        made: dict[int, Program] = {}

        def build(position: int) -> None:
            made[position] = self._load(sources[position]) or self._compile(sources[position])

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

    def _load(self, source: ProgramSource) -> ClProgram | None:
        if source.binary:
            with suppress(DeviceError):
                binary = byref(c_size_t(len(source.binary))), byref(c_char_p(source.binary))
                args = handle(self._context), 1, byref(handle(self._device)), *binary, None
                program = create(lib.clCreateProgramWithBinary, "load a kernel", *args)
                return self._build(program, source, from_binary=True)
        return None

    def _compile(self, source: ProgramSource) -> ClProgram:
        args = handle(self._context), 1, byref(c_char_p(source.text.encode())), None
        program = create(lib.clCreateProgramWithSource, "compile a kernel", *args)
        return self._build(program, source, from_binary=False)

    def _build(self, raw: c_void_p, source: ProgramSource, from_binary: bool) -> ClProgram:
        program, device = ClProgram(raw, source.shader.threads, from_binary), handle(self._device)
        try:
            if status := lib.clBuildProgram(raw, 1, byref(device), _OPTIONS, None, None):
                log = query(lib.clGetProgramBuildInfo, raw, device, cl.program_build_info.LOG)
                text = log.rstrip(b"\0").decode(errors="replace")
                raise DeviceError(f"{failure(status, 'compile a kernel')}\n{text}".strip())
            # Some drivers accept any binary, and refuse only when asked for its kernel.
            check(lib.clReleaseKernel(program.create_kernel()), "compile a kernel")
        except BaseException:
            program.release()
            raise
        return program
