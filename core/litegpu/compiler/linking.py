"""Turns kernels into launches: shaders, and regions in place of descriptors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..backend.info import GpuInfo
from ..backend.shader import Binding, Shader
from ..codegen.kernel import Kernel
from ..codegen.selectors import resolve
from ..codegen.size_reads import SizeTable
from ..descriptors import (
    BufferDescriptor,
    GPUImage2DDescriptor,
    GPUObjectDescriptor,
    Storage,
    TensorDescriptor,
    TensorLinearDescriptor,
)
from ..graph import Constant, Tensor
from ..graph.sizes import current, is_tracing, larger
from ..kernels.toolkit.context import Draft
from .plan import Batch, Launch, Region, Transfer, Weight
from .schedule import barriers
from .submissions import submissions

_KNOWN = (BufferDescriptor, TensorDescriptor, TensorLinearDescriptor)


def _form(argument: Any) -> Hashable:
    """All of a descriptor but its contents and their place."""
    fields: dict[str, Any] = {**vars(argument), "value": None}
    if view := fields.get("view"):
        fields["view"] = view.layout, view.storage.data_type
    return type(argument).__name__, *fields.values()


class Linker:
    """`places` has every storage that is no constant. Equal shaders and equal weights are listed once."""

    def __init__(self, info: GpuInfo, places: Mapping[Storage, Region]) -> None:
        self.shaders: dict[Shader, int] = {}
        self.weights: list[Weight] = []
        self._info, self._places = info, places
        self._numbers: dict[str, int] = {}
        self._alike: dict[Hashable, Shader] = {}
        self.sizes: list[int] = []
        self._tables: dict[str, Region] = {}
        # What is apart now is apart at all sizes.
        self._places_now = {s: r._replace(offset=current(r.offset), size=current(r.size)) for s, r in places.items()}

    def fill(self, batch: Batch, draft: Draft, kernels: Sequence[Kernel]) -> None:
        batch.uploads = [self._transfer(tensor, storage) for tensor, storage in draft.uploads.items() if tensor.size]
        waits = barriers(kernels, self._places_now)
        for parts, barrier in zip(submissions(kernels, self._info), waits, strict=True):
            batch.launches += [self._launch(part, barrier and not at, flush) for at, (part, flush) in enumerate(parts)]
        batch.downloads = [self._transfer(tensor, storage) for tensor, storage in draft.downloads.items()]
        batch.flag = self._places[draft.flag]._replace(size=4) if draft.flag else None

    def _launch(self, kernel: Kernel, barrier: bool, flush: bool) -> Launch:
        shader, descriptors = self._resolved(kernel)
        bindings = tuple(map(self._bind, shader.bindings, descriptors))
        number, origins = self.shaders.setdefault(shader, len(self.shaders)), tuple(sorted(set(kernel.origins)))
        return Launch(number, bindings, kernel.groups, barrier, kernel.name, origins, kernel.choice, flush)

    def _resolved(self, kernel: Kernel) -> tuple[Shader, list[GPUObjectDescriptor]]:
        """Like layers differ only in where their arguments lie, so their text is worked out once."""
        arguments = kernel.arguments
        if is_tracing() or not all(type(each) in _KNOWN for each in arguments.values()):
            return resolve(kernel, self._info.max_work_groups, self._info)
        forms = tuple((name, _form(each)) for name, each in arguments.items())
        key = (repr(kernel.compose()), forms, kernel.groups, kernel.threads, kernel.shared)
        if key not in self._alike:
            self._alike[key] = resolve(kernel, self._info.max_work_groups, self._info)[0]
        shader = self._alike[key]
        return shader, [arguments[binding.name.rpartition("_")[0]] for binding in shader.bindings]  # type: ignore[misc]

    def _weight(self, value: Constant) -> Region:
        number = self._numbers.setdefault(value.key, len(self.weights))
        if number == len(self.weights):
            self.weights.append(Weight(value.key, value))
        return Region("weight", number, 0, larger(-(-value.nbytes // 16), 1) * 16)

    def _table(self, sizes: list[int]) -> Region:
        key = repr(sizes)
        if key not in self._tables:
            self._tables[key] = Region("sizes", 0, 4 * len(self.sizes), 4 * (len(sizes) + -len(sizes) % 4))
            self.sizes += sizes + [0] * (-len(sizes) % max(self._info.offset_alignment // 4, 4))
        return self._tables[key]

    def _place(self, storage: Storage) -> Region:
        return self._weight(storage.value) if storage.value else self._places[storage]

    def _bind(self, binding: Binding, descriptor: GPUObjectDescriptor) -> Region:
        if isinstance(descriptor, TensorDescriptor):
            return self._place(descriptor.view.storage)
        if isinstance(descriptor, SizeTable):
            return self._table(descriptor.sizes)
        assert descriptor.value is not None
        region = self._weight(descriptor.value)
        return region._replace(space="texture") if isinstance(binding.resource, GPUImage2DDescriptor) else region

    def _transfer(self, tensor: Tensor, storage: Storage) -> Transfer:
        stored = storage.data_type.dtype
        wire = tensor.dtype if tensor.dtype.itemsize == stored.itemsize or tensor.dtype.kind == "c" else stored
        region = self._place(storage)._replace(size=-(-storage.size * stored.itemsize // 4) * 4)
        return Transfer(tensor, region, wire, storage.mutable)
