"""What the tests of the OpenGL plugin build their jobs from."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from support.child import python

from litegpu.codegen.kernel import Kernel
from litegpu.codegen.selectors import resolve
from litegpu.codegen.slots import parse
from litegpu.descriptors import (
    Access,
    DataType,
    LinearStorageType,
    MemoryType,
    Storage,
    TensorDescriptor,
    TensorLinearDescriptor,
    View,
)
from litegpu.plugin import DeviceError, Dispatch, Job, ProgramSource
from litegpu_gl.plugin import litegpu_adapters

moderngl = pytest.importorskip("moderngl")


COUNT = 64


NBYTES = COUNT * 4


X = np.arange(COUNT, dtype=np.float32)


def open_device(gl_context=None):
    try:
        return litegpu_adapters(gl_context)[0].open()
    except (DeviceError, IndexError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no gl device: {error}")


def tensor(access, data_type=DataType.FLOAT32):
    view = View.whole(Storage("t", COUNT, data_type))
    return TensorDescriptor(view, (COUNT,), np.dtype(np.float32), "float", access)


def source(device, expression, threads=COUNT // 4, out=DataType.FLOAT32, **args):
    """A kernel that writes `expression` of the vec4 `x`."""
    code = f"int i = LOCAL_ID; vec4 x = args.src.Read4(i * 4); vec4 y = {expression}; args.dst.Write4(y, i * 4);"
    args = {"src": tensor(Access.READ), **args, "dst": tensor(Access.WRITE, out)}
    shader, _ = resolve(Kernel("test", parse(code), args, 1, threads), 65535)
    return ProgramSource(shader, device.dialect.program(shader))


def raw(array):
    return array.reshape(-1).view(np.uint8)


class Bench:
    """A device, and whatever a test made on it."""

    def __init__(self, device):
        self.device, self.gl, self.stack = device, device.context.gl, ExitStack()

    def keep(self, resource):
        self.stack.callback(resource.release)
        return resource

    def view(self, data=None):
        size = NBYTES if data is None else data.nbytes
        offset = self.device.info.offset_alignment
        buffer = self.keep(self.device.allocate(offset + size))
        if data is not None:
            buffer.write(offset, data)
        return buffer.view(offset, size)

    def program(self, *args, **kwargs):
        return self.keep(self.device.compile([source(self.device, *args, **kwargs)])[0])

    def record(self, uploads, launches, downloads):
        dispatches = tuple(Dispatch(program, views, (1, 1), True) for program, *views in launches)
        return self.keep(self.device.record(Job(tuple(uploads), dispatches, tuple(downloads))))

    def chain(self, length=1, program=None):
        """A recording that adds 1 so many times."""
        program, views = program or self.program("x + 1.0f"), [self.view(), self.view()]
        launches = [(program, views[i % 2], views[1 - i % 2]) for i in range(length)]
        return self.record([views[0]], launches, [views[length % 2]])

    def with_constants(self, element_type=DataType.FLOAT32):
        """A recording that adds 15 X, from two textures, a uniform block and a storage buffer."""
        kinds = {
            "a": (LinearStorageType.TEXTURE_2D, MemoryType.GLOBAL),
            "b": (LinearStorageType.BUFFER, MemoryType.CONSTANT),
            "c": (LinearStorageType.TEXTURE_2D, MemoryType.GLOBAL),
            "d": (LinearStorageType.BUFFER, MemoryType.GLOBAL),
        }
        args, bound = {}, []
        for power, (name, (storage, memory)) in enumerate(kinds.items()):
            args[name] = linear = TensorLinearDescriptor(storage, element_type, memory)
            linear.upload_linear_data(X * 2**power)
            if storage is LinearStorageType.BUFFER:
                bound.append(self.view(linear.data))
            else:
                bound.append(self.keep(self.device.create_texture(linear.data[None])))
        program = self.program("x + " + " + ".join(f"args.{name}.Read(i)" for name in args), **args)
        src, dst = self.view(), self.view()
        return self.record([src], [(program, src, *bound, dst)], [dst])

    def live_names(self):
        def count():
            return [sum(map(test, range(1, 500))) for test in (self.gl.IsBuffer, self.gl.IsProgram)]

        return self.device.context.call(count)


def run(recording, x=X, dtype=np.float32):
    out = np.full(COUNT, np.nan, dtype)
    recording.run([raw(x)], [raw(out)])
    return out


def on_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def run_script(body, *launcher):
    script = f"from support.gl_bench import *\nfrom litegpu_gl.current import find_current\n{textwrap.dedent(body)}"
    result = python("-c", script, through=launcher)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")
