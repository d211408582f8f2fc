"""What the tests of the OpenCL plugin build their jobs from."""

import numpy as np

from litegpu.plugin import (
    Access,
    Binding,
    DataType,
    Dispatch,
    GPUBufferDescriptor,
    Job,
    ProgramSource,
    Shader,
)


def buffer(name, dtype="float32", access=Access.READ, lanes=1, **fields):
    return Binding(name, GPUBufferDescriptor(DataType(dtype), access, lanes, **fields))


def shader(body, *bindings, threads=32, shared=(), functions=""):
    return Shader(bindings, shared, functions, body, threads)


def raw(array):
    return array.reshape(-1).view(np.uint8)


INCREMENT = shader(
    "int i = (GROUP_Y * 2 + GROUP_X) * 32 + LOCAL_ID; WRITE_BUFFER(dst, i, READ_BUFFER(src, i) + 1.0f);",
    buffer("src"),
    buffer("dst", access=Access.WRITE),
)


VALUES = np.arange(128, dtype=np.float32)


def source(device, code, binary=None):
    return ProgramSource(code, device.dialect.program(code), binary)


def chain(device, keep, program, steps=3):
    """A job that adds `steps` to VALUES, going to and fro between two parts of one buffer."""
    gap = max(device.info.offset_alignment, VALUES.nbytes)
    arena = keep(device.allocate(3 * gap))
    views = [arena.view(gap * (1 + step % 2), VALUES.nbytes) for step in range(steps + 1)]
    dispatches = [Dispatch(program, (views[i], views[i + 1]), (2, 2), True) for i in range(steps)]
    return Job((views[0],), tuple(dispatches), (views[-1],))


def run(recording, values=VALUES):
    out = np.full_like(values, np.nan)
    recording.run([raw(values)], [raw(out)])
    return out


def launch(device, keep, code, *arguments):
    """Runs one work group over arrays and textures. The last argument is the result, and is returned."""
    bindings = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            memory = keep(device.allocate(argument.nbytes))
            memory.write(0, argument)
            argument = memory.view(0, memory.size)
        bindings.append(argument)
    program = keep(device.compile([source(device, code)])[0])
    job = Job((), (Dispatch(program, tuple(bindings), (1, 1), False),), (bindings[-1],))
    keep(device.record(job)).run([], [raw(arguments[-1])])
    return arguments[-1]
