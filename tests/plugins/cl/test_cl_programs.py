"""Compiling OpenCL kernels, and loading their binaries."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from support.cl_bench import INCREMENT, VALUES, chain, run, shader, source

from litegpu.plugin import (
    DeviceError,
)


def test_binaries_are_used_and_refused_ones_fall_back_to_source(device, keep, increment):
    cached = source(device, INCREMENT, increment.binary())
    programs = [keep(p) for p in device.compile([cached, source(device, INCREMENT, b"no binary" * 9)])]
    assert [program.from_binary for program in programs] == [True, False]
    for program in programs:
        np.testing.assert_array_equal(run(keep(device.record(chain(device, keep, program)))), VALUES + 3)


def test_a_kernel_tells_its_own_limit_and_spills(device, keep, increment, monkeypatch):
    import pyopencl as cl

    from litegpu_cl import programs

    assert not increment.max_work_group_size and not increment.spills
    figures = {cl.kernel_work_group_info.WORK_GROUP_SIZE: 16, cl.kernel_work_group_info.PRIVATE_MEM_SIZE: 64}
    monkeypatch.setattr(programs, "query", lambda *args: figures[args[-1]].to_bytes(8, sys.byteorder))
    monkeypatch.setattr(programs, "spill_query", lambda device: cl.kernel_work_group_info.PRIVATE_MEM_SIZE)
    monkeypatch.setattr(programs, "nvidia_capability", lambda device: 0)
    program = keep(device.compile([source(device, INCREMENT)])[0])
    assert program.max_work_group_size == 16 and program.spills


def test_kernels_share_modules_and_their_binaries(device, keep, monkeypatch):
    from litegpu_cl.programs import Compiler

    # What a GPU gets, whatever the device.
    compiler = Compiler(device._queue.context, software=False)
    compiler.kernels_per_module = 2
    monkeypatch.setattr(device, "_compiler", compiler)
    body = INCREMENT.body.replace("1.0f", "step()")
    steps = [1, 2, 3, 2]
    codes = [replace(INCREMENT, body=body, functions=f"float step() {{ return {n}.0f; }}") for n in steps]
    first = [keep(program) for program in device.compile([source(device, code) for code in codes])]
    binaries = [program.binary() for program in first]
    assert len(set(binaries)) == 2
    # The last is given the binary of a module that lacks it.
    sources = [source(device, *pair) for pair in zip(codes, [*binaries[:3], binaries[0]], strict=True)]
    second = [keep(program) for program in device.compile(sources)]
    assert [program.from_binary for program in second] == [True, True, True, False]
    second[0].release()
    for program, step in zip(second[1:], steps[1:], strict=True):
        recording = keep(device.record(chain(device, keep, program, 1)))
        np.testing.assert_array_equal(run(recording), VALUES + step)


def test_a_failed_compile_gives_the_log_and_releases_its_batch(device, monkeypatch):
    from litegpu_cl.api import lib

    made, released = [], []

    def spy(function):
        return lambda *args: made.append(function(*args)) or made[-1]

    for name in ("clCreateProgramWithSource", "clLinkProgram"):
        monkeypatch.setattr(lib, name, spy(getattr(lib, name)))
    retain, release = lib.clRetainProgram, lib.clReleaseProgram
    monkeypatch.setattr(lib, "clRetainProgram", lambda p: made.append(p.value) or retain(p))
    monkeypatch.setattr(lib, "clReleaseProgram", lambda p: released.append(p.value) or release(p))
    with pytest.raises(DeviceError, match="no_such_name"):
        device.compile([source(device, INCREMENT), source(device, shader("no_such_name = 1;"))])
    assert made and sorted(made) == sorted(released)
