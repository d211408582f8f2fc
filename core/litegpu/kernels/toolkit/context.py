"""What a kernel family is given to turn a node into kernels and views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.fuse_inplace import within_binding_limits
from ...codegen.kernel import Arguments, Kernel
from ...descriptors import (
    Access,
    BufferDescriptor,
    DataType,
    LinearStorageType,
    MemoryType,
    Storage,
    TensorDescriptor,
    TensorLinearDescriptor,
    View,
)
from ...descriptors.base import vector_of
from ...graph import Graph, Node, Shape, Tensor, constant
from ...ops import evaluate
from .registry import KERNELS, Build, Unsupported
from .template import ceil_div, fill, suffix

Variant = TypeVar("Variant")
# Given a problem's key and its variants, likeliest first, returns the position of the one to use.
Chooser = Callable[[str, Sequence[Any]], int]

HALF_MAX = float(np.finfo(np.float16).max)

_PER_ELEMENT = """
    int out_index = (GROUP_ID * {threads} + LOCAL_ID) * {lanes};
    if (out_index < {size}) {
      {type} value_0;
      // element
      {
        {body}
      }
      $inplace_update:value_0$
      // end of element
      args.dst.Write{suffix}(value_0, out_index);
    }
"""


@dataclass(eq=False)
class Batch:
    """Work for the device that needs no word from the host between its uploads and its downloads."""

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
    return "float" if dtype.kind in "fc" else "int"


def fits_int32(values: np.ndarray) -> bool:
    return values.itemsize < 8 or not values.size or bool(values.min() >= -(2**31) and values.max() < 2**31)


class Lowering:
    """Keeps where each tensor lies on the device, and collects the kernels of the current batch.

    A complex tensor is stored as floats, with one more axis of two.
    """

    def __init__(
        self,
        info: GpuInfo,
        half: bool = False,
        chooser: Chooser | None = None,
        own_kernels: Mapping[str, Build] | None = None,
        priority: str = "auto",
    ) -> None:
        self.info = info
        # Weights and activations may be halves.
        self.half = half and info.fp16_storage
        self.priority = priority
        self.batch = Batch()
        self.views: dict[Tensor, View] = {}
        # How often each tensor of the graph is read, counting graph outputs.
        self.uses: Counter[Tensor] = Counter()
        self.readers: dict[Tensor, list[Node]] = {}
        # What a family has settled, while lowering one node, for the node that makes this tensor.
        self.promises: dict[Tensor, Any] = {}
        self._made_by: dict[Storage, tuple[Kernel, Node | None]] = {}
        self._chooser = chooser
        self._own_kernels = own_kernels or {}
        self._node: Node | None = None
        self._choice: str | None = None

    def survey(self, graph: Graph) -> None:
        """Notes who reads what, before the graph's nodes are lowered."""
        self.uses.update([*graph.outputs, *(tensor for node in graph.nodes for tensor in node.present_inputs)])
        self.readers.update(graph.readers())

    def lower(self, node: Node) -> None:
        """Adds the node's kernels, or raises Unsupported and adds nothing. A family may lower parts with it."""
        if node.outputs and not any(tensor.size for tensor in node.outputs):
            return
        outermost = self._node is None
        self._node = self._node or node
        try:
            if outermost and node.op in self._own_kernels:
                try:
                    return self._attempt(self._own_kernels[node.op], node)
                except Unsupported:
                    pass
            self._attempt(self._builder(node), node)
        finally:
            if outermost:
                self._node = self._choice = None

    def _builder(self, node: Node) -> Build:
        if node.op not in KERNELS:
            raise Unsupported("it has no GPU kernel")
        definition, inputs = KERNELS[node.op], node.present_inputs
        for tensor in inputs + node.outputs:
            # Constant integers are mostly axes, sizes and the like.
            parameter = tensor.is_constant and tensor.dtype.kind == "i"
            if _type_name(tensor.dtype) not in definition.types and not parameter:
                raise Unsupported(f"its GPU kernel does not take {tensor.dtype.name}")
        if inputs and all(tensor.is_constant or not tensor.size for tensor in inputs) and node.outputs:
            return _fold
        if not definition.takes_empty and any(not t.size and not t.is_constant for t in inputs):
            raise Unsupported("an input is empty")
        return definition.build

    def _attempt(self, build: Build, node: Node) -> None:
        kernels, uploads = len(self.batch.kernels), len(self.batch.uploads)
        before = {tensor: self.views.get(tensor) for tensor in node.present_inputs + node.outputs}
        try:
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
            stored = DataType.FLOAT32 if tensor.dtype.kind in "fc" else DataType.INT32
            if tensor.data is None:
                if tensor.dtype.itemsize == 1:
                    stored = DataType.INT8 if tensor.dtype == np.int8 else DataType.UINT8
                storage = self.batch.uploads[tensor] = self._storage(tensor, stored)
            else:
                storage = self._storage(tensor, stored)
                storage.data = _stored_constant(tensor.data, stored)
            self.views[tensor] = View.whole(storage)
        return self.views[tensor]

    def allocate(self, tensor: Tensor) -> View:
        """Gives an output dense memory of its own."""
        storage = self._storage(tensor, DataType.FLOAT32 if tensor.dtype.kind in "fc" else DataType.INT32)
        storage.may_narrow = self.half and tensor.dtype == np.float32 and not tensor.needs_fp32
        self.views[tensor] = View.whole(storage)
        return self.views[tensor]

    def _storage(self, tensor: Tensor, stored: DataType) -> Storage:
        storage = Storage(tensor.name, tensor.size * (2 if tensor.dtype.kind == "c" else 1), stored)
        self._check_size(max(storage.nbytes, storage.size * 4))
        return storage

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self.info.max_buffer_bytes:
            raise Unsupported(f"a tensor of {nbytes} bytes is above the device's limit of {self.info.max_buffer_bytes}")

    def alias(self, source: Tensor, shape: Shape, view: View | None = None) -> Tensor:
        """A new tensor that is `source` reshaped, or that lies at `view` of its storage."""
        if view is None and source.data is not None:
            return source.like(shape=shape, data=source.data.reshape(shape), packed=None)
        tensor = source.like(shape=shape, data=None, packed=None)
        self.views[tensor] = view or self.view(source)
        return tensor

    def scratch(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        """A tensor to pass between one operator's kernels, in full precision."""
        return Tensor("scratch", shape, np.dtype(dtype), needs_fp32=True)

    def read(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """`tensor` as an argument, with coordinates in `shape`, any shape of as many elements."""
        return self._descriptor(tensor, self.view(tensor), shape, Access.READ)

    def write(self, tensor: Tensor, shape: Shape | None = None) -> TensorDescriptor:
        """As `read`. Several kernels may write one tensor, but each element only once."""
        return self._descriptor(tensor, self.views.get(tensor) or self.allocate(tensor), shape, Access.WRITE)

    def _descriptor(self, tensor: Tensor, view: View, shape: Shape | None, access: Access) -> TensorDescriptor:
        if shape is None:
            shape = (*tensor.shape, 2) if tensor.dtype.kind == "c" else tensor.shape
        return TensorDescriptor(view, shape, tensor.dtype, compute_type(tensor.dtype), access)

    def linear(self, values: ArrayLike) -> TensorLinearDescriptor:
        """Per-channel float constants."""
        descriptor, info = TensorLinearDescriptor(), self.info
        descriptor.upload_linear_data(values)
        self._check_size(descriptor.size * 16)
        # Where storage bindings are few, they are left for the tensors that fusion brings in.
        if info.max_storage_buffers <= 8:
            if info.max_textures and descriptor.size <= info.max_texture_size:
                descriptor.storage_type = LinearStorageType.TEXTURE_2D
            elif info.max_constant_buffers and descriptor.size * 16 <= info.max_constant_bytes:
                descriptor.memory_type = MemoryType.CONSTANT
        return descriptor

    def weight_values(self, tensor: Tensor) -> np.ndarray:
        """A constant's values, as the file's own halves if it has them: converting is slow."""
        assert tensor.data is not None
        halves = tensor.packed.data if tensor.packed is not None and self.info.fp16_storage else None
        return halves if halves is not None and halves.dtype == np.float16 else tensor.data

    def weights(self, values: np.ndarray) -> BufferDescriptor:
        """Packed float weights, read 4-wide. They are halves where that is allowed or loses nothing."""
        self._check_size(values.nbytes)
        if values.dtype == np.float32 and self.info.fp16_storage:
            # A glance at the low bits of the first few settles most cases.
            promising = self.half or not (values.reshape(-1)[:64].view(np.uint32) & 0x1FFF).any()
            if promising and max(values.max(), -values.min()) <= HALF_MAX:
                halves = values.astype(np.float16)
                if self.half or np.array_equal(halves, values):
                    values = halves
        return BufferDescriptor(np.ascontiguousarray(values))

    def error_flag(self, message: str) -> tuple[TensorDescriptor, int]:
        """A kernel that does `args.flag.Write(code, 0)` makes the call raise InputError(message)."""
        batch = self.batch
        batch.flag = batch.flag or Storage("error flag", 1, DataType.INT32)
        batch.errors.append(message)
        flag = TensorDescriptor(View.whole(batch.flag), (1,), np.dtype(np.int32), "int", Access.WRITE)
        return flag, len(batch.errors)

    def choose(self, key: str, variants: Sequence[Variant]) -> Variant:
        """One of `variants`, which come likeliest first. The node's kernels from here on are timed for `key`."""
        self.time_for(key)
        return variants[self._chooser(key, variants) if self._chooser else 0]

    def time_for(self, key: str) -> None:
        self._choice = key

    def emit(
        self,
        name: str,
        code: str,
        args: Arguments,
        groups: int,
        threads: int,
        shared: Sequence[SharedArray] = (),
        lanes: int = 1,
    ) -> Kernel:
        info = self.info
        assert threads <= info.max_work_group_size, f"{name} needs {threads} invocations"
        assert sum(array.nbytes for array in shared) <= info.shared_memory_bytes, f"{name} needs more shared memory"
        if groups > info.max_work_groups**2 or groups * threads >= 2**31:
            raise Unsupported("it needs more work groups than the device can dispatch")
        if not within_binding_limits(args, info):
            raise Unsupported("it needs more buffers than the device can bind at once")
        origins = self._node.origins if self._node else ()
        made = Kernel(name, code, args, groups, threads, tuple(shared), lanes, origins=origins, choice=self._choice)
        self.batch.kernels.append(made)
        self._made_by.update(dict.fromkeys(made.writes, (made, self._node)))
        return made

    def emit_per_element(self, name: str, body: str, args: Arguments, lanes: int = 1, reads: int = 1) -> Kernel:
        """A thread for each `lanes` elements of `args["dst"]`: `body` sets `value_0`, given `out_index`.

        `reads` is how many loads a thread makes, which decides whether a reader should do the work itself.
        """
        dst = args["dst"]
        assert isinstance(dst, TensorDescriptor) and dst.view.layout.size % lanes == 0
        size = dst.view.layout.size
        threads = self.threads_for(size // lanes)
        value_type = vector_of(dst.compute_type, lanes)
        code = fill(
            _PER_ELEMENT, threads=threads, lanes=lanes, size=size, type=value_type, body=body, suffix=suffix(lanes)
        )
        made = self.emit(name, code, args, ceil_div(size // lanes, threads), threads, lanes=lanes)
        made.element_reads = reads
        return made

    def private_producers(self, tensor: Tensor) -> list[Kernel]:
        """The per-element kernel, and the followers after it, that make `tensor` for just one reader."""
        chain: list[Kernel] = []
        view = self.view(tensor)
        while self.uses[tensor] == 1 and view.is_whole and view.storage in self._made_by:
            made, node = self._made_by[view.storage]
            if made.lanes != 4 or not made.element_reads or node is None or self.uses[node.output] != 1:
                break
            chain.insert(0, made)
            if made.inline is None:
                return chain
            # A follower joins the last of its operands' producers, if it matches that one element for element.
            sources = [t for t in node.present_inputs if t in self.views and self.views[t].storage in self._made_by]
            latest = max(sources, key=lambda t: self._made_by[self.views[t].storage][0].serial, default=None)
            if latest is None or latest.size != tensor.size or not self.views[latest].is_whole:
                return chain
            tensor, view = latest, self.views[latest]
        return []

    def threads_for(self, count: int) -> int:
        """A group size for `count` independent threads; small jobs spread over more of the device."""
        return min(256 if count >= 1 << 17 else 128 if count >= 1 << 14 else 64, self.info.max_work_group_size)

    def check_trips(self, trips: int) -> None:
        """Refuses a kernel whose threads would loop more often, in all, than the driver lets them."""
        if 0 < self.info.max_loop_trips < trips:
            raise Unsupported(f"a thread would loop {trips} times, above the driver's limit")


def _stored_constant(data: np.ndarray, stored: DataType) -> np.ndarray:
    if data.dtype.kind == "c":
        return np.ascontiguousarray(data).reshape(-1).view(np.float32)
    if data.dtype.kind in "iu" and not fits_int32(data):
        raise Unsupported("a constant does not fit 32 bits")
    return np.ascontiguousarray(data, stored.dtype)


def _fold(ctx: Lowering, node: Node) -> None:
    arrays = [None if t is None else np.zeros(t.shape, t.dtype) if t.data is None else t.data for t in node.inputs]
    for tensor, value in zip(node.outputs, evaluate(node, arrays), strict=True):
        ctx.views[tensor] = ctx.view(constant(value))
