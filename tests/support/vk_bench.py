"""Drives the Vulkan plugin through the plugin interface alone."""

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

RNG = np.random.default_rng(0)
INDEX = "int i = GROUP_X * 64 + LOCAL_ID;"


def buffer(name, access=Access.READ, data_type=DataType.FLOAT32, lanes=1):
    return Binding(name, GPUBufferDescriptor(data_type, access, lanes))


def shader(body, *bindings, shared=(), threads=64):
    return Shader(bindings, shared, "", body, threads)


def adding(amount):
    body = f"{INDEX} WRITE_BUFFER(y, i, READ_BUFFER(x, i) + {amount}.0f);"
    return shader(body, buffer("x"), buffer("y", Access.WRITE))


def raw(array):
    return array.reshape(-1).view(np.uint8)


class Bench:
    """Makes objects on a device, and releases them after the test."""

    def __init__(self, device, cleanup):
        self.device, self.cleanup = device, cleanup

    def keep(self, resource):
        self.cleanup.callback(resource.release)
        return resource

    def view(self, size):
        """Not at the buffer's start, so that offsets count."""
        offset = self.device.info.offset_alignment
        return self.keep(self.device.allocate(offset + size)).view(offset, size)

    def filled(self, array):
        view = self.view(array.nbytes)
        view.buffer.write(view.offset, array)
        return view

    def source(self, shader):
        return ProgramSource(shader, self.device.dialect.program(shader))

    def program(self, shader):
        return self.keep(self.device.compile([self.source(shader)])[0])

    def evaluate(self, program, inputs, out):
        result = self.view(out.nbytes)
        job = Job((), (Dispatch(program, (*inputs, result), (1, 1), False),), (result,))
        self.keep(self.device.record(job)).run([], [raw(out)])
        return out

    def chain(self, steps, length=256):
        """A job that adds 1 to `length` floats, `steps` times."""
        program, views = self.program(adding(1)), [self.view(4 * length), self.view(4 * length)]
        dispatches = [
            Dispatch(program, (views[step % 2], views[1 - step % 2]), (length // 64, 1), True) for step in range(steps)
        ]
        return Job((views[0],), tuple(dispatches), (views[steps % 2],))


def assert_adds(recording, amount, length=256):
    x, y = np.random.default_rng().integers(1000, size=(2, length)).astype(np.float32)
    recording.run([raw(x)], [raw(y)])
    np.testing.assert_array_equal(y, x + amount)


def physical_of(adapter):
    return adapter.open.args[0]
