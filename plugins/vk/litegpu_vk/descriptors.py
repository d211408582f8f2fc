"""Dispatches with their descriptor sets, ready to be written into command buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from litegpu.plugin import BufferView, Dispatch, Texture

from .api import NULL, fetch, ffi, new, vk
from .buffers import VulkanBuffer, VulkanTexture
from .commands import Commands
from .context import Handles
from .programs import VulkanProgram

_WRITE = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET


class BoundDispatch:
    def __init__(self, dispatch: Dispatch, descriptor_set: Any) -> None:
        self.barrier, self.flush = dispatch.barrier, dispatch.flush
        self._program = cast(VulkanProgram, dispatch.program)
        self._groups = dispatch.groups
        self._set = descriptor_set

    def write(self, commands: Commands) -> None:
        point, program = vk.VK_PIPELINE_BIND_POINT_COMPUTE, self._program
        vk.vkCmdBindPipeline(commands.handle, point, program.pipeline)
        vk.vkCmdBindDescriptorSets(commands.handle, point, program.layout, 0, 1, [self._set], 0, NULL)
        vk.vkCmdDispatch(commands.handle, *self._groups, 1)


def bind(handles: Handles, sampler: Any, dispatches: Sequence[Dispatch]) -> list[BoundDispatch]:
    """The sets come from one pool, which `handles` owns."""
    if not dispatches:
        return []
    device = handles.context.device
    programs = [cast(VulkanProgram, dispatch.program) for dispatch in dispatches]
    # A pool may not be empty, though a kernel may bind nothing.
    counts = Counter([vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER])
    counts.update(kind for program in programs for kind in program.descriptor_types)
    pool = handles.create(
        "DescriptorPool", maxSets=len(dispatches), poolSizeCount=len(counts), pPoolSizes=list(counts.items())
    )
    bound = []
    for dispatch, program in zip(dispatches, programs, strict=True):
        request = new(
            "DescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=1,
            pSetLayouts=[program.set_layout],
        )
        descriptor_set = fetch("DescriptorSet", vk.vkAllocateDescriptorSets, device, request)
        # One call for all bindings: building a struct for each alone would take longer than the driver does.
        targets = [_describe(target, sampler) for target in dispatch.bindings]
        writes = [
            {
                "sType": _WRITE,
                "dstSet": descriptor_set,
                "dstBinding": slot,
                "descriptorCount": 1,
                "descriptorType": kind,
                **target,
            }
            for slot, (kind, target) in enumerate(zip(program.descriptor_types, targets, strict=True))
        ]
        if writes:
            vk.vkUpdateDescriptorSets(device, len(writes), writes, 0, NULL)
        bound.append(BoundDispatch(dispatch, descriptor_set))
    return bound


def _describe(target: BufferView | Texture, sampler: Any) -> dict[str, Any]:
    if isinstance(target, BufferView):
        return {
            "pBufferInfo": ffi.new(
                "VkDescriptorBufferInfo*", (cast(VulkanBuffer, target.buffer).handle, target.offset, target.size)
            )
        }
    view = cast(VulkanTexture, target).view
    return {
        "pImageInfo": ffi.new("VkDescriptorImageInfo*", (sampler, view, vk.VK_IMAGE_LAYOUT_SHADER_READ_ONLY_OPTIMAL))
    }
