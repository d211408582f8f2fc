"""Puts a plan on a device: memory, constants, programs and recordings."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from ..backend.interfaces import Buffer, BufferView, Dispatch, Job, Program, Recording, Resource, Texture
from ..backend.shader import Shader
from ..codegen.kernel import Kernel
from ..codegen.selectors import grid, resolve
from ..compiler.partition import batches_in
from ..compiler.plan import Plan
from ..compiler.schedule import barriers
from ..descriptors import GPUImage2DDescriptor, GPUObjectDescriptor, Storage, TensorDescriptor
from ..device.cache import BinaryCache
from ..device.opened import Context, ResourceT
from ..device.shared_buffer import SharedBufferData, SharedView
from ..kernels.toolkit.context import Batch
from .replay import DispatchInfo, Replay
from .variables import Variables


class Holdings:
    """What one executable keeps alive on the device."""

    def __init__(self, context: Context, constants: SharedBufferData) -> None:
        self.context = context
        self.constants = constants
        self.programs: dict[str, Program] = {}
        self.arena: list[Buffer] = []
        # Name, buffer, offset, size, and first and last step, of each storage in the arena.
        self.memory_map: list[tuple[str, int, int, int, int, int]] = []
        # Submissions that nobody has collected yet, with their number of downloads.
        self.unfinished: dict[Recording, int] = {}
        self._resources: list[Resource] = []

    def own(self, resource: ResourceT) -> ResourceT:
        self._resources.append(self.context.track(resource))
        return resource

    def record(self, job: Job) -> Recording:
        with self.context.guard():
            return self.own(self.context.device.record(job))

    def disown(self, resource: Resource) -> None:
        if resource in self._resources:
            self._resources.remove(resource)
            if isinstance(resource, Recording) and resource in self.unfinished:
                with contextlib.suppress(Exception), self.context.guard():
                    resource.collect([np.empty(0, np.uint8)] * self.unfinished.pop(resource))
            self.context.release(resource)

    def release(self) -> None:
        while self._resources:
            self.disown(self._resources[-1])
        programs, self.programs = self.programs, {}
        self.context.release_programs(programs)
        self.constants.leave(self)


class Loader:
    def __init__(self, holdings: Holdings, variables: Variables, external: Mapping[Storage, BufferView]) -> None:
        self._holdings = holdings
        self._variables = variables
        self._device = holdings.context.device
        self._places = dict(external)
        self._constants: dict[Storage | GPUObjectDescriptor, SharedView] = {}
        self._textures: dict[GPUObjectDescriptor, Texture] = {}

    def load(self, plan: Plan, cache: BinaryCache) -> dict[Batch, Replay]:
        """Empties the plan's batches of their kernels, so that no host copy of a weight stays behind."""
        holdings, info = self._holdings, self._holdings.context.info
        batches = list(batches_in(plan.steps))
        resolved = {k: resolve(k, info.max_work_groups) for batch in batches for k in batch.kernels}
        with holdings.context.guard():
            texts = {shader: self._device.dialect.program(shader) for shader in {s: 0 for s, _ in resolved.values()}}

        self._place_arena(plan)
        for batch in batches:
            for storage in batch.downloads.values():
                self._note(storage)
            for kernel in batch.kernels:
                self._gather(kernel, *resolved[kernel])
        holdings.constants.create_buffers()
        self._places.update({key: at.bind() for key, at in self._constants.items() if isinstance(key, Storage)})

        holdings.programs = holdings.context.acquire_programs({text: s for s, text in texts.items()}, cache)
        replays = {}
        for batch in batches:
            replays[batch] = self._record(batch, resolved, texts)
            batch.kernels = []
        if cache.persists:
            with holdings.context.guard():
                binaries = {text: p.binary() for text, p in holdings.programs.items() if not cache.on_disk(text)}
            cache.put({text: binary for text, binary in binaries.items() if binary})
        return replays

    def _place_arena(self, plan: Plan) -> None:
        holdings = self._holdings
        with holdings.context.guard():
            holdings.arena = [holdings.own(self._device.allocate(size)) for size in plan.memory.buffer_sizes]
        for (storage, usage), (buffer, offset) in zip(plan.usages.items(), plan.memory.places, strict=True):
            self._places[storage] = holdings.arena[buffer].view(offset, usage.size)
            holdings.memory_map.append((storage.name, buffer, offset, *usage))

    def _note(self, storage: Storage) -> None:
        if storage.data is not None and storage not in self._constants:
            self._constants[storage] = self._holdings.constants.add(storage.data, self._holdings)
        elif self._variables.holds(storage):
            self._places[storage] = self._variables.place(storage)

    def _gather(self, kernel: Kernel, shader: Shader, descriptors: list[GPUObjectDescriptor]) -> None:
        for storage in kernel.reads + kernel.writes:
            self._note(storage)
        for binding, descriptor in zip(shader.bindings, descriptors, strict=True):
            if descriptor.data is None:
                continue
            if isinstance(binding.resource, GPUImage2DDescriptor):
                with self._holdings.context.guard():
                    texture = self._device.create_texture(descriptor.data.reshape(1, -1, 4))
                self._textures[descriptor] = self._holdings.own(texture)
            else:
                self._constants[descriptor] = self._holdings.constants.add(descriptor.data, self._holdings)
            descriptor.release()

    def _bind(self, descriptor: GPUObjectDescriptor) -> BufferView | Texture:
        if isinstance(descriptor, TensorDescriptor):
            return self._places[descriptor.view.storage]
        return self._textures.get(descriptor) or self._constants[descriptor].bind()

    def _transfer(self, storage: Storage) -> BufferView:
        place = self._places[storage]
        return place.buffer.view(place.offset, -(-storage.size * storage.data_type.dtype.itemsize // 4) * 4)

    def _record(
        self,
        batch: Batch,
        resolved: Mapping[Kernel, tuple[Shader, list[GPUObjectDescriptor]]],
        texts: Mapping[Shader, str],
    ) -> Replay:
        dispatches, infos = [], []
        for kernel, barrier in zip(batch.kernels, barriers(batch.kernels, self._places), strict=True):
            shader, descriptors = resolved[kernel]
            text, bindings = texts[shader], tuple(map(self._bind, descriptors))
            groups = grid(kernel.groups, self._holdings.context.info.max_work_groups)
            dispatches.append(Dispatch(self._holdings.programs[text], bindings, groups, barrier))
            nbytes = sum(view.size for view in bindings if isinstance(view, BufferView))
            origins = tuple(sorted(set(kernel.origins)))
            infos.append(
                DispatchInfo(kernel.name, origins, text, kernel.groups, kernel.threads, nbytes, barrier, kernel.choice)
            )
        flag = [batch.flag] if batch.flag else []
        uploads = tuple(self._transfer(storage) for storage in [*batch.uploads.values(), *flag] if storage.size)
        downloads = tuple(self._transfer(storage) for storage in [*batch.downloads.values(), *flag])
        job = Job(uploads, tuple(dispatches), downloads)
        return Replay(self._holdings.context, batch, job, self._holdings.record(job), infos)
