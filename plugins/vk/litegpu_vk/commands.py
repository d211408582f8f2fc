"""Writing a command buffer."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from .api import NULL, check, fetch, new, vk
from .context import Batch, Handles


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

    def __init__(self, handles: Handles, queue: int = 0, waits: Any = None, signals: Any = None) -> None:
        """Each submission `waits` for one semaphore and `signals` another, if there are any."""
        self._context = context = handles.context
        self._pool = handles.create("CommandPool", queueFamilyIndex=context.physical.queues[queue][0])
        request = new("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        self.handle = fetch("CommandBuffer", vk.vkAllocateCommandBuffers, context.device, request)
        fields = {"commandBufferCount": 1, "pCommandBuffers": [self.handle]}
        if waits:
            fields |= {"waitSemaphoreCount": 1, "pWaitSemaphores": [waits], "pWaitDstStageMask": [TRANSFER.mask]}
        if signals:
            fields |= {"signalSemaphoreCount": 1, "pSignalSemaphores": [signals]}
        self.batch = Batch(queue, new("SubmitInfo", **fields))

    def begin(self) -> None:
        """Starts afresh, with a barrier against all earlier submissions to its queue."""
        check(vk.vkResetCommandPool(self._context.device, self._pool, 0), "record commands")
        check(vk.vkBeginCommandBuffer(self.handle, _BEGIN), "record commands")
        work = TRANSFER if self.batch.queue else ANY_WORK
        self.barrier(work, work)

    def barrier(self, before: Stage, after: Stage) -> None:
        memory = _memory_barrier(before, after)
        vk.vkCmdPipelineBarrier(self.handle, before.mask, after.mask, 0, 1, memory, 0, NULL, 0, NULL)

    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> None:
        vk.vkCmdCopyBuffer(self.handle, source, target, 1, [(source_offset, target_offset, size)])

    def finish(self) -> Batch:
        """The batch to submit, any number of times."""
        check(vk.vkEndCommandBuffer(self.handle), "record commands")
        return self.batch
