"""What a check works with: a device, and short ways to run kernels and models on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from ...api.model import Model
from ...backend.interfaces import Buffer, BufferView, Dispatch, Job, Program, ProgramSource, Resource, Texture
from ...backend.shader import Binding, SharedArray
from ...codegen.kernel import Kernel
from ...codegen.selectors import grid, resolve
from ...codegen.slots import parse
from ...descriptors import (
    Access,
    DataType,
    GPUImage2DDescriptor,
    GPUObjectDescriptor,
    Layout,
    Storage,
    TensorDescriptor,
    View,
)
from ...device.opened import Context
from ...graph import Constant, Shape
from ...options import Options
from ..compare import require

ResourceT = TypeVar("ResourceT", bound=Resource)

# NaN as a float or a half, and -1 as an integer.
POISON = 0xFF
THREADS = 32


def raw(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def tensor(
    stored: np.ndarray,
    access: Access = Access.READ,
    layout: Layout | None = None,
    shape: Shape | None = None,
    compute_type: str | None = None,
) -> TensorDescriptor:
    """An argument whose storage starts as `stored`, seen whole or through `layout`."""
    storage = Storage("tensor", stored.size, DataType(stored.dtype.name), Constant.of(stored))
    view = View(storage, layout or Layout.dense(stored.size))
    compute_type = compute_type or storage.data_type.scalar
    return TensorDescriptor(view, shape or stored.shape, stored.dtype, compute_type, access)


def output(*shape: int, dtype: Any = np.float32) -> TensorDescriptor:
    """A poisoned tensor to write."""
    poison = np.full(math.prod(shape) * np.dtype(dtype).itemsize, POISON, np.uint8)
    return tensor(poison.view(dtype).reshape(shape), Access.WRITE)


def per_index(count: int, code: str, **args: Any) -> Kernel:
    """A kernel that runs `code` for each int `i` below `count`."""
    body = f"int i = GROUP_ID * {THREADS} + LOCAL_ID;\nif (i < {count}) {{\n{code}\n}}"
    return Kernel("check", parse(body), args, -(-count // THREADS), THREADS)


def per_group(groups: int, threads: int, code: str, shared: Sequence[SharedArray] = (), **args: Any) -> Kernel:
    return Kernel("check", parse(code), args, groups, threads, tuple(shared))


class Rig:
    """Everything made through it is released when the check ends."""

    def __init__(self, context: Context) -> None:
        self.context, self.device, self.info = context, context.device, context.info
        self.rng = np.random.default_rng(0)
        # A check may put a storage where it likes; the rest get poisoned buffers of their own.
        self.places: dict[Storage, BufferView] = {}
        # The operators that the check covers, and whether each stayed off the CPU.
        self.operators: dict[str, bool] = {}
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def own(self, resource: ResourceT) -> ResourceT:
        self._cleanup.callback(resource.release)
        return resource

    def random(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        if np.dtype(dtype).kind == "f":
            return self.rng.normal(size=shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def poisoned(self, size: int) -> Buffer:
        buffer = self.own(self.device.allocate(size))
        buffer.write(0, np.full(size, POISON, np.uint8))
        return buffer

    def place(self, data: np.ndarray) -> BufferView:
        """A view of `data` in the middle of a poisoned buffer, where a wrong offset shows."""
        margin, size = max(self.info.offset_alignment, 16), -(-data.nbytes // 16) * 16
        contents = np.full(size + 2 * margin, POISON, np.uint8)
        contents[margin : margin + data.nbytes] = raw(data)
        buffer = self.own(self.device.allocate(contents.size))
        buffer.write(0, contents)
        return buffer.view(margin, size)

    def place_of(self, argument: TensorDescriptor) -> BufferView:
        storage = argument.view.storage
        if storage not in self.places:
            assert storage.value is not None
            self.places[storage] = self.place(storage.value.array())
        return self.places[storage]

    def contents(self, buffer: Buffer) -> np.ndarray:
        everything = np.zeros(buffer.size, np.uint8)
        buffer.read(0, everything)
        return everything

    def result(self, argument: TensorDescriptor) -> np.ndarray:
        """All of a tensor's storage, which must be alone in its buffer, with the poison around it intact."""
        view, initial = self.place_of(argument), argument.view.storage.value
        assert initial is not None
        everything, inside = self.contents(view.buffer), slice(view.offset, view.offset + initial.nbytes)
        require((np.delete(everything, inside) == POISON).all(), "a kernel wrote outside the view it was given")
        return everything[inside].view(initial.dtype).reshape(initial.shape)

    def source(self, kernel: Kernel, max_work_groups: int | None = None) -> ProgramSource:
        shader, _ = resolve(kernel, max_work_groups or self.info.max_work_groups)
        return ProgramSource(shader, self.device.dialect.program(shader))

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        programs = [self.own(program) for program in self.device.compile(sources)]
        require(len(programs) == len(sources), f"{len(sources)} sources gave {len(programs)} programs")
        return programs

    def dispatch(
        self, kernel: Kernel, program: Program | None = None, barrier: bool = True, max_work_groups: int | None = None
    ) -> Dispatch:
        limit = max_work_groups or self.info.max_work_groups
        shader, descriptors = resolve(kernel, limit)
        program = program or self.compile([self.source(kernel, limit)])[0]
        bindings = tuple(map(self._bind, shader.bindings, descriptors))
        return Dispatch(program, bindings, grid(kernel.groups, limit), barrier)

    def _bind(self, binding: Binding, descriptor: GPUObjectDescriptor) -> BufferView | Texture:
        if isinstance(descriptor, TensorDescriptor):
            return self.place_of(descriptor)
        assert descriptor.data is not None
        if isinstance(binding.resource, GPUImage2DDescriptor):
            texels = descriptor.data if descriptor.data.ndim == 3 else descriptor.data.reshape(1, -1, 4)
            return self.own(self.device.create_texture(texels))
        return self.place(descriptor.data)

    def run(self, *work: Kernel | Dispatch) -> None:
        dispatches = tuple(each if isinstance(each, Dispatch) else self.dispatch(each) for each in work)
        self.own(self.device.record(Job((), dispatches, ()))).run([], [])

    def load(self, data: bytes, optimized: bool = True, **fields: Any) -> Model:
        # Without the disk cache, which would hide a compiler that fails.
        options = Options(device=self.context.entry.id, cache_dir=False, **fields)
        return self._cleanup.enter_context(Model(data, options, optimized))
