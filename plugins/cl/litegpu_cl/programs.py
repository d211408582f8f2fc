"""Compiling kernels from source or from the driver's binaries."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import TypeVar

import pyopencl as cl

from litegpu.plugin import DeviceError, Program, ProgramSource

from .api import check, create, failure, handle, lib, query
from .dialect import KERNEL_NAME, rename_definitions, takes_offset
from .info import nvidia_capability, spill_query
from .nvidia import BUDGET

# No relaxed maths: it loses NaN and infinity. Some compilers print their warnings, hence -w.
OPTIONS = b"-cl-std=CL1.2 -w"

_Task = TypeVar("_Task")


class Module:
    """One of the driver's programs, which may hold several kernels."""

    def __init__(self, program: c_void_p) -> None:
        self.handle = program
        self.saved: bytes | None = None

    def binary(self) -> bytes | None:
        if self.saved is None:
            size, width = c_size_t(), c_size_t(ctypes.sizeof(c_size_t))
            if lib.clGetProgramInfo(self.handle, cl.program_info.BINARY_SIZES, width, byref(size), None):
                return None
            data = ctypes.create_string_buffer(size.value)
            target = c_void_p(ctypes.addressof(data))
            if lib.clGetProgramInfo(self.handle, cl.program_info.BINARIES, width, byref(target), None):
                return None
            self.saved = data.raw
        return self.saved or None


class ClProgram(Program):
    """One kernel of a module, which it keeps alive."""

    def __init__(self, module: Module, source: ProgramSource, from_binary: bool, device: cl.Device) -> None:
        self._module: Module | None = module
        self._name = (KERNEL_NAME + _suffix(source.text)).encode()
        self.threads, self.from_binary = source.shader.threads, from_binary
        self.takes_offsets = [takes_offset(binding) for binding in source.shader.bindings]
        # Some drivers build from any binary, and refuse only when asked for its kernel.
        kernel = self.create_kernel()

        def figure(name: int) -> int:
            return int.from_bytes(query(lib.clGetKernelWorkGroupInfo, kernel, handle(device), name), sys.byteorder)

        # NVIDIA's driver gives 256 for every kernel, though its size or its budget makes each fit.
        limit = 0 if nvidia_capability(device) else figure(cl.kernel_work_group_info.WORK_GROUP_SIZE)
        self.max_work_group_size = limit if limit < self.threads else 0
        self.spills = bool((name := spill_query(device)) and figure(name))
        lib.clReleaseKernel(kernel)
        check(lib.clRetainProgram(module.handle), "keep a kernel")

    def create_kernel(self) -> c_void_p:
        """A kernel object of the caller's own, to keep its arguments."""
        assert self._module is not None
        return create(lib.clCreateKernel, "create a kernel", self._module.handle, self._name)

    def binary(self) -> bytes | None:
        return self._module.binary() if self._module else None

    def release(self) -> None:
        module, self._module = self._module, None
        if module:
            lib.clReleaseProgram(module.handle)


class Compiler:
    # Starting a build costs NVIDIA's driver as much as a kernel does, and threads hardly help there. But each
    # kernel's binary is that of its whole module, so modules stay small.
    kernels_per_module = 8

    def __init__(self, context: cl.Context, software: bool) -> None:
        self.context, self.device = context, context.devices[0]
        self._threads = 1 if software else min(os.cpu_count() or 1, 8)
        self._options = OPTIONS + BUDGET if nvidia_capability(self.device) else OPTIONS

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        made: dict[int, Program] = {}
        by_binary = defaultdict(list)
        for position, source in enumerate(sources):
            if source.binary:
                by_binary[source.binary].append(position)

        def load(binary: bytes) -> None:
            with suppress(DeviceError), ExitStack() as cleanup:
                module = self.from_binary(binary, cleanup)
                for position in by_binary[binary]:
                    made[position] = ClProgram(module, sources[position], True, self.device)

        def build(positions: list[int]) -> None:
            texts = dict.fromkeys(sources[position].text for position in positions)
            joined = "\n".join(rename_definitions(text, _suffix(text)) for text in texts)
            with ExitStack() as cleanup:
                module = self.from_text(joined, cleanup)
                for position in positions:
                    made[position] = ClProgram(module, sources[position], False, self.device)

        try:
            self._each(load, by_binary)
            left = [position for position in range(len(sources)) if position not in made]
            modules = -(-len(left) // self.kernels_per_module)
            self._each(build, (left[first::modules] for first in range(modules)))
        except BaseException:
            for program in list(made.values()):
                program.release()
            raise
        return [made[position] for position in range(len(sources))]

    def _each(self, work: Callable[[_Task], None], tasks: Iterable[_Task]) -> None:
        tasks = list(tasks)
        if min(self._threads, len(tasks)) < 2:
            for task in tasks:
                work(task)
        else:
            with ThreadPoolExecutor(self._threads, "litegpu-cl") as pool:
                list(pool.map(work, tasks))

    def from_text(self, text: str, cleanup: ExitStack) -> Module:
        return self._build(self.wrap_text(text, cleanup))

    def from_binary(self, binary: bytes, cleanup: ExitStack) -> Module:
        return self._build(self.wrap_binary(binary, cleanup))

    def wrap_text(self, text: str, cleanup: ExitStack) -> Module:
        return self.create(lib.clCreateProgramWithSource, cleanup, 1, byref(c_char_p(text.encode())), None)

    def wrap_binary(self, binary: bytes, cleanup: ExitStack) -> Module:
        data = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        return self.create(lib.clCreateProgramWithBinary, cleanup, 1, byref(handle(self.device)), *data, None)

    def create(self, function: object, cleanup: ExitStack, *args: object) -> Module:
        """A module that lives until `cleanup` closes, and then while a `ClProgram` holds it."""
        program = create(function, "compile a kernel", handle(self.context), *args)
        cleanup.callback(lib.clReleaseProgram, program)
        return Module(program)

    def check_build(self, module: Module, status: int) -> None:
        if status:
            log = query(lib.clGetProgramBuildInfo, module.handle, handle(self.device), cl.program_build_info.LOG)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"{failure(status, 'compile a kernel')}\n{text}".strip())

    def _build(self, module: Module) -> Module:
        status = lib.clBuildProgram(module.handle, 1, byref(handle(self.device)), self._options, None, None)
        self.check_build(module, status)
        return module


def _suffix(text: str) -> str:
    """Sets a kernel's names apart from those of the others in its module."""
    return "_" + hashlib.sha256(text.encode()).hexdigest()[:16]
