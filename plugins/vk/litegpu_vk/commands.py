"""Writing a command buffer."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from .api import NULL, check, fetch, new, vk
from .context import Handles


class Stage(NamedTuple):
    """One side of a barrier."""

    mask: int
    reads: int
    writes: int


TRANSFER = Stage(vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_ACCESS_TRANSFER_READ_BIT, vk.VK_ACCESS_TRANSFER_WRITE_BIT)
COMPUTE = Stage(
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_UNIFORM_READ_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
)
ANY_WORK = Stage(*(a | b for a, b in zip(TRANSFER, COMPUTE, strict=True)))
HOST = Stage(vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT, 0)
_BEGIN = new("CommandBufferBeginInfo")


@cache
def _memory_barrier(before: Stage, after: Stage) -> Any:
    return new("MemoryBarrier", srcAccessMask=before.writes, dstAccessMask=after.reads | after.writes)


class Commands:
    """A command buffer. It has a pool to itself, so writing it involves no other thread."""

    def __init__(self, handles: Handles) -> None:
        self._context = context = handles.context
        self._pool = handles.create("CommandPool", queueFamilyIndex=context.physical.queue_family)
        request = new("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        self.handle = fetch("CommandBuffer", vk.vkAllocateCommandBuffers, context.device, request)
        self._batch = new("SubmitInfo", commandBufferCount=1, pCommandBuffers=[self.handle])

    def begin(self) -> None:
        """Starts afresh, with a barrier against all earlier submissions."""
        check(vk.vkResetCommandPool(self._context.device, self._pool, 0), "record commands")
        check(vk.vkBeginCommandBuffer(self.handle, _BEGIN), "record commands")
        self.barrier(ANY_WORK, ANY_WORK)

    def barrier(self, before: Stage, after: Stage) -> None:
        memory = _memory_barrier(before, after)
        vk.vkCmdPipelineBarrier(self.handle, before.mask, after.mask, 0, 1, memory, 0, NULL, 0, NULL)

    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> None:
        vk.vkCmdCopyBuffer(self.handle, source, target, 1, [(source_offset, target_offset, size)])

    def finish(self) -> Any:
        """The batch to submit, any number of times."""
        check(vk.vkEndCommandBuffer(self.handle), "record commands")
        return self._batch
