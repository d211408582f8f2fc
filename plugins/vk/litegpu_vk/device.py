"""An open Vulkan device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litegpu.plugin import Buffer, Device, Job, Program, ProgramSource, Recording, Resource, Texture

from .buffers import Courier, VulkanBuffer, VulkanTexture
from .context import Context, Handles
from .cuda import SharedBuffer
from .dialect import VulkanDialect
from .dispatch import VulkanRecording
from .physical import PhysicalDevice
from .pinning import PinnedMemory
from .programs import compile_all


class VulkanDevice(Device):
    def __init__(self, physical: PhysicalDevice) -> None:
        self.info = physical.info
        self.dialect = VulkanDialect(physical.info)
        self._context = Context(physical)
        try:
            self._courier = Courier(self._context)
            # Kernels fetch texels by index, so any sampler serves.
            self._sampler = Handles(self._context).create("Sampler")
        except BaseException:
            self._context.close()
            raise

    def allocate(self, size: int) -> Buffer:
        return VulkanBuffer(self._courier, size)

    def allocate_shared(self, size: int) -> Buffer:
        return SharedBuffer(self._courier, size) if self.info.shares_cuda_memory else self.allocate(size)

    def allocate_constants(self, size: int) -> Buffer:
        return VulkanBuffer(self._courier, size, constant=True)

    def pin(self, memory: np.ndarray) -> Resource:
        return PinnedMemory(self._context, memory)

    def create_texture(self, texels: np.ndarray) -> Texture:
        return VulkanTexture(self._courier, texels)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        return compile_all(self._context, sources)

    def record(self, job: Job) -> Recording:
        return VulkanRecording(self._courier, self._sampler, job)

    def release(self) -> None:
        self._context.close()
