"""What a kernel family is given to turn a node into kernels and views."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments, Kernel, within_binding_limits
from ...codegen.selectors import drop_unused_arguments
from ...codegen.slots import Body, Epilogue, Store, parse
from ...descriptors import (
    Access,
    DataType,
    LinearStorageType,
    MemoryType,
    Storage,
    TensorDescriptor,
    TensorLinearDescriptor,
    View,
)
from ...descriptors.base import vector_of
from ...errors import UnsupportedError
from ...graph import Constant, Node, Shape, Tensor, recipe
from ...graph.sizes import at_most, in_fours, is_tracing, larger, typical, varies
from ...ops import OPS
from .plugin_emitter import through_emitter
from .registry import CPU_ONLY, KERNELS, Build, Unsupported
from .template import ceil_div, fill, suffix

Variant = TypeVar("Variant")

_EACH = """
    int {index} = (GROUP_ID * {threads} + LOCAL_ID) * {lanes};
    if ({index} < {size}) {
"""


@dataclass(eq=False)
class Draft:
    """A batch in the making: work that needs no word from the host between its uploads and its downloads."""

    uploads: dict[Tensor, Storage] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    downloads: dict[Tensor, Storage] = field(default_factory=dict)
    # Kernels set `flag` to one more than the position of their complaint in `errors`.
    flag: Storage | None = None
    errors: list[str] = field(default_factory=list)


@cache
def _type_name(dtype: np.dtype) -> str:
    """NumPy works it out anew each time, slowly."""
    return dtype.name


def compute_type(dtype: np.dtype) -> str:
    return stored_type(dtype).scalar


def stored_type(dtype: np.dtype) -> DataType:
    """How the results of kernels lie in memory, unless they become halves."""
    return DataType.FLOAT32 if dtype.kind in "fc" else DataType.INT64 if dtype == np.int64 else DataType.INT32


def lanes_for(dtype: np.dtype, count: int) -> int:
    """How many of `count` values a thread moves at once."""
    return 4 if dtype != np.int64 and in_fours(count, count) else 1


@dataclass(eq=False)
class Lowering:
    """Keeps where each tensor lies on the device, and collects the kernels of the current batch.

    A complex tensor is stored as floats, with one more axis of two.
    """

    info: GpuInfo
    # Weights and activations may be halves.
    half: bool = False
    # The graph is compiled for other shapes too.
    shapes_vary: bool = False
    # These are as in `Settings`.
    priority: str = "auto"
    _own_kernels: Mapping[str, Sequence[Build]] = field(default_factory=dict)
    _choices: Mapping[str, str] = field(default_factory=dict)
    _trial: int = 0
    _registers: Mapping[str, int] = field(default_factory=dict)
    # Two products may run as one kernel.
    chains: bool = True
    batch: Draft = field(default_factory=Draft)
    views: dict[Tensor, View] = field(default_factory=dict)
    # The names of each problem's variants, by its key.
    offered: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether an input of the current node lies in memory that nothing needs after it.
    is_spent: Callable[[Tensor], bool] | None = None
    # The graph's float inputs that come as halves.
    half_inputs: set[Tensor] = field(default_factory=set)
    _node: Node | None = None

    @property
    def exact(self) -> bool:
        """Whether the operator at hand must round neither its operands nor its weights to halves."""
        return self._node is not None and "exact" in self._node.attrs

    def lower(self, node: Node) -> None:
        """Adds the node's kernels, or raises Unsupported and adds nothing. A family may lower parts with it."""
        if node.outputs and not any(tensor.size for tensor in node.outputs):
            return
        outermost = self._node is None
        self._node = self._node or node
        try:
            for build in self._own_kernels.get(node.op, ()) if outermost else ():
                if is_tracing():
                    raise UnsupportedError(f"a plugin's own kernel for {node.op} needs known shapes")
                try:
                    return self._attempt(through_emitter(build), node)
                except Unsupported:
                    pass
            self._attempt(self._builder(node), node)
        finally:
            if outermost:
                self._node = None

    def _builder(self, node: Node) -> Build:
        if node.op not in KERNELS or (node.op in OPS and OPS[node.op].registered):
            raise Unsupported(CPU_ONLY.get(node.op, "it has no GPU kernel"))
        definition, inputs = KERNELS[node.op], node.present_inputs
        if any(tensor.dtype.kind == "O" for tensor in inputs + node.outputs):
            raise Unsupported("a GPU holds no strings")
        for tensor in inputs + node.outputs:
            # Constant integers are mostly axes, sizes and the like.
            parameter = tensor.is_constant and tensor.dtype.kind == "i"
            if _type_name(tensor.dtype) not in definition.types and not parameter:
                raise Unsupported(f"its GPU kernel does not take {tensor.dtype.name}")
        if not definition.takes_empty and any(not t.size and not t.is_constant for t in inputs):
            raise Unsupported("an input is empty")
        return definition.build

    def _attempt(self, build: Build, node: Node) -> None:
        kernels, uploads = len(self.batch.kernels), len(self.batch.uploads)
        before = {tensor: self.views.get(tensor) for tensor in node.present_inputs + node.outputs}
        try:
            # A view, such as a broadcast, may stand for more than the device can hold.
            for tensor in node.outputs:
                self.check_holds(tensor)
            build(self, node)
        except Unsupported:
            del self.batch.kernels[kernels:]
            while len(self.batch.uploads) > uploads:
                self.batch.uploads.popitem()
            for tensor, view in before.items():
                self.views.pop(tensor, None)
                if view is not None:
                    self.views[tensor] = view
            raise

    def view(self, tensor: Tensor) -> View:
        """Where an input lies. A constant, or a value that the host has, is sent to the device."""
        if tensor not in self.views:
            stored = _byte_type(tensor) if tensor.dtype.itemsize == 1 else stored_type(tensor.dtype)
            if tensor.value is None:
                if tensor in self.half_inputs:
                    stored = DataType.FLOAT16
                storage = self.batch.uploads[tensor] = self._storage(tensor, stored)
            else:
                storage = self._storage(tensor, stored)
                storage.value = _stored_constant(tensor.value, stored)
            self.views[tensor] = View.whole(storage)
        return self.views[tensor]

    def allocate(self, tensor: Tensor) -> View:
        """Gives an output dense memory of its own."""
        storage = self._storage(tensor, stored_type(tensor.dtype))
        storage.may_narrow = self.half and tensor.dtype == np.float32 and not tensor.needs_fp32
        if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 1:
            storage.may_narrow, storage.narrow_type = True, _byte_type(tensor)
        self.views[tensor] = View.whole(storage)
        return self.views[tensor]

    def take_over(self, source: Tensor, output: Tensor) -> bool:
        """Lets `output` lie where `source` does, and start with its values, if those are needed no longer."""
        node, view = self._node, self.view(source)
        if not (node and self.is_spent and source in node.inputs and output in node.outputs and self.is_spent(source)):
            return False
        readers = [
            tensor
            for tensor in node.present_inputs
            if not tensor.is_constant and self.view(tensor).storage is view.storage
        ]
        writable = view.storage.data_type.dtype.itemsize >= 4 or source in self.half_inputs
        if len(readers) > 1 or not view.is_whole or not writable or self.is_narrowed(source):
            return False
        view.storage.mutable, self.views[output] = True, view
        return True

    def is_narrowed(self, tensor: Tensor) -> bool:
        """Whether it is an int64 that still lies as the narrower integers that it was cast from."""
        return tensor.dtype == np.int64 and self.view(tensor).storage.data_type is not DataType.INT64

    def _storage(self, tensor: Tensor, stored: DataType) -> Storage:
        # Given bytes stay bytes, and whatever widens them is checked in its turn.
        if stored.dtype.itemsize == 1:
            self.check_size(ceil_div(tensor.size, 16) * 16)
        else:
            self.check_holds(tensor)
        return Storage(tensor.name, _stored_count(tensor), stored)

    def check_holds(self, tensor: Tensor) -> None:
        """Once this has passed, the tensor can be stored and copied."""
        count = _stored_count(tensor)
        self.check_size(larger(ceil_div(count * stored_type(tensor.dtype).dtype.itemsize, 16), 1) * 16)
        lanes = 1 if varies(count % 4) else lanes_for(tensor.dtype, count)
        self.check_groups(ceil_div(count // lanes, self.threads_for(count // 4)), 1)

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.info.max_buffer_bytes:
            raise Unsupported(f"a tensor of {nbytes} bytes is above the device's limit of {self.info.max_buffer_bytes}")

    def check_groups(self, groups: int, threads: int) -> None:
        if groups > self.info.max_work_groups**2 or groups * threads >= 2**31:
            raise Unsupported("it needs more work groups than the device can dispatch")

    def alias(self, source: Tensor, shape: Shape, view: View | None = None) -> Tensor:
        """A new tensor that is `source` reshaped, or that lies at `view` of its storage."""
        if view is None and source.value is not None:
            return source.like(shape=shape, value=source.value.reshape(shape))
        tensor = source.like(shape=shape, value=None)
        self.views[tensor] = view or self.view(source)
        return tensor

    def share(self, output: Tensor, source: Tensor) -> None:
        """`output` is the elements of `source`, where they lie."""
        self.views[output] = self.view(source)

    def scratch(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        """A tensor to pass between one operator's kernels, in full precision."""
        return Tensor("scratch", shape, np.dtype(dtype), needs_fp32=True)

    def read(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """`tensor` as an argument, with coordinates in `shape`, any shape of as many elements."""
        return self._descriptor(tensor, self.view(tensor), shape, Access.READ)

    def read_indices(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """As `read`, but int64 comes as ints."""
        return replace(self.read(tensor, shape), compute_type="int")

    def write(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """As `read`. Several kernels may write one tensor, but each element only once."""
        return self._descriptor(tensor, self.views.get(tensor) or self.allocate(tensor), shape, Access.WRITE)

    def write_indices(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """As `write`, but it takes ints for int64."""
        return replace(self.write(tensor, shape), compute_type="int")

    def _descriptor(self, tensor: Tensor, view: View, shape: Shape | None, access: Access) -> TensorDescriptor:
        if shape is None:
            shape = (*tensor.shape, 2) if tensor.dtype.kind == "c" else tensor.shape
        return TensorDescriptor(view, shape, tensor.dtype, compute_type(tensor.dtype), access)

    def linear(self, values: ArrayLike | Constant) -> TensorLinearDescriptor:
        """Per-channel float constants."""
        descriptor, info = TensorLinearDescriptor(), self.info
        descriptor.upload_linear_data(values)
        self.check_size(descriptor.size * 16)
        # Where storage bindings are few, they are left for the tensors that fusion brings in.
        if info.max_storage_buffers <= 8:
            if info.max_textures and descriptor.size <= info.max_texture_size:
                descriptor.storage_type = LinearStorageType.TEXTURE_2D
            elif info.max_constant_buffers and descriptor.size * 16 <= info.max_constant_bytes:
                descriptor.memory_type = MemoryType.CONSTANT
        return descriptor

    def error_flag(self, message: str) -> tuple[TensorDescriptor, int]:
        """A kernel that does `args.flag.Write(code, 0)` makes the call raise InputError(message)."""
        self.batch.errors.append(message)
        return self.flag(), len(self.batch.errors)

    def flag(self) -> TensorDescriptor:
        self.batch.flag = self.batch.flag or Storage("error flag", 1, DataType.INT32)
        return TensorDescriptor(View.whole(self.batch.flag), (1,), np.dtype(np.int32), "int", Access.WRITE)

    def info_for(self, *keys: str) -> GpuInfo:
        """The device as the variants of these problems are to be ranked for it."""
        budgets = [self._registers[key] for key in keys if key in self._registers]
        return replace(self.info, thread_registers=min(budgets)) if budgets else self.info

    def choose(self, key: str, variants: Sequence[Variant]) -> Variant:
        """One of `variants`, which come likeliest first: that which tuning has found or is trying."""
        names = self.offered[key] = tuple(map(repr, variants))
        chosen = self._choices.get(key)
        return variants[names.index(chosen) if chosen in names else min(self._trial, len(names) - 1)]

    def emit(
        self,
        name: str,
        code: str | Body,
        args: Arguments,
        groups: int,
        threads: int,
        shared: Sequence[SharedArray] = (),
        lanes: int = 1,
    ) -> Kernel:
        info = self.info
        assert threads <= info.max_work_group_size, f"{name} needs {threads} invocations"
        assert sum(array.nbytes for array in shared) <= info.shared_memory_bytes, f"{name} needs more shared memory"
        self.check_groups(groups, threads)
        made = Kernel(name, parse(code) if isinstance(code, str) else code, args, groups, threads, tuple(shared), lanes)
        drop_unused_arguments(made)
        return self.add(made)

    def add(self, kernel: Kernel) -> Kernel:
        if not within_binding_limits(kernel.args, self.info):
            raise Unsupported("it needs more buffers than the device can bind at once")
        kernel.origins = self._node.origins if self._node else ()
        self.batch.kernels.append(kernel)
        return kernel

    def emit_each(self, name: str, index: str, size: int, code: str | Body, args: Arguments, lanes: int = 1) -> Kernel:
        """A thread runs `code` for each multiple of `lanes` below `size`, which it has as the int `index`."""
        threads, body = self.threads_for(size // lanes), parse(code) if isinstance(code, str) else code
        start = fill(_EACH, index=index, threads=threads, lanes=lanes, size=size)
        return self.emit(name, (start, *body, "}"), args, ceil_div(size // lanes, threads), threads, lanes=lanes)

    def emit_per_element(
        self, name: str, body: str, args: Arguments, lanes: int = 1, reads: int = 1, alone: str = ""
    ) -> Kernel:
        """A thread for each `lanes` elements of `args["dst"]`: `body` sets `value_0`, given `out_index`.

        `reads` is how many loads a thread makes, which decides whether a reader should do the work itself.
        If none does, and there is a body for running `alone`, that is used.
        """
        dst = args["dst"]
        assert isinstance(dst, TensorDescriptor) and dst.view.layout.size % lanes == 0
        store = Store((f"\nargs.dst.Write{suffix(lanes)}(value_0, out_index);\n",))
        element = (*parse(f"{{\n{body}\n}}\n"), Epilogue("value_0"), store)
        own = (*parse(f"{{\n{alone}\n}}\n"), *element[-2:]) if alone else element
        declared = f"{vector_of(dst.compute_type, lanes)} value_0;\n"
        made = self.emit_each(name, "out_index", dst.view.layout.size, (declared, *own), args, lanes)
        made.element, made.element_reads = element, at_most(reads)
        return made

    def threads_for(self, count: int) -> int:
        """A group size for `count` independent threads; small jobs spread over more of the device."""
        count = typical(count)
        return min(256 if count >= 1 << 17 else 128 if count >= 1 << 14 else 64, self.info.max_work_group_size)

    def check_trips(self, trips: int) -> None:
        """Refuses a kernel whose threads would loop more often, in all, than the driver lets them."""
        if 0 < self.info.max_loop_trips < trips:
            raise Unsupported(f"a thread would loop {trips} times, above the driver's limit")


def _byte_type(tensor: Tensor) -> DataType:
    return DataType.INT8 if tensor.dtype == np.int8 else DataType.UINT8


def _stored_count(tensor: Tensor) -> int:
    return tensor.size * (2 if tensor.dtype.kind == "c" else 1)


def _stored_constant(value: Constant, stored: DataType) -> Constant:
    if value.dtype.kind == "c":
        return Constant(as_pairs, (2 * value.size,), np.float32, value)
    return value.astype(stored.dtype)


@recipe
def as_pairs(numbers: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(numbers).reshape(-1).view(np.float32)
