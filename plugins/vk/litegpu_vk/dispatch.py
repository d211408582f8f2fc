"""A job as one command buffer, recorded once and submitted for each call."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from litegpu.plugin import BufferView, DeviceError, Job, Recording, copy_bytes

from .api import check, ffi, vk
from .buffers import Staging, VulkanBuffer
from .commands import ANY_WORK, COMPUTE, HOST, TRANSFER, Commands, run_once
from .context import Context, Handles
from .descriptors import bind


class _Transfers:
    """A job's uploads or its downloads, side by side in one staging buffer."""

    def __init__(self, handles: Handles, views: Sequence[BufferView]) -> None:
        *starts, size = accumulate((-(-view.size // 256) * 256 for view in views), initial=0)
        self._places = list(zip(views, starts, strict=True))
        if views:
            self._staging = Staging(handles, size)
        self.arrays = [self._staging.bytes[start : start + view.size] for view, start in self._places]

    def upload(self, commands: Commands) -> None:
        for view, start in self._places:
            commands.copy(
                self._staging.handle, start, cast(VulkanBuffer, view.buffer).handle, view.offset, view.size
            )

    def download(self, commands: Commands) -> None:
        for view, start in self._places:
            commands.copy(
                cast(VulkanBuffer, view.buffer).handle, view.offset, self._staging.handle, start, view.size
            )


class VulkanRecording(Recording):
    def __init__(self, context: Context, sampler: Any, job: Job) -> None:
        self._context = context
        self._handles = handles = Handles(context)
        # The device may be using the command buffer and the staging.
        self._in_flight = False
        with handles.released_on_error():
            self._uploads = _Transfers(handles, job.uploads)
            self._downloads = _Transfers(handles, job.downloads)
            self._dispatches = bind(handles, sampler, job.dispatches)
            self._fence = handles.create("Fence")
            self._batch = self._record(Commands(handles))

    def _record(self, commands: Commands) -> Any:
        commands.barrier(ANY_WORK, ANY_WORK)
        if self._uploads.arrays:
            self._uploads.upload(commands)
            commands.barrier(TRANSFER, ANY_WORK)
        for index, dispatch in enumerate(self._dispatches):
            if dispatch.barrier and index:
                commands.barrier(COMPUTE, COMPUTE)
            dispatch.write(commands)
        if self._downloads.arrays:
            commands.barrier(COMPUTE, TRANSFER)
            self._downloads.download(commands)
            commands.barrier(TRANSFER, HOST)
        return commands.finish()

    def submit(self, inputs: Sequence[np.ndarray]) -> None:
        context = self._context
        if self._batch is None:
            raise DeviceError("the recording has been released")
        if self._in_flight:
            # Not by the fence: an interrupted call may never have handed it over.
            context.drain()
        check(vk.vkResetFences(context.device, 1, [self._fence]), "reset a fence")
        for staging, data in zip(self._uploads.arrays, inputs, strict=True):
            copy_bytes(staging, data)
        self._in_flight = True
        context.submit(self._batch, self._fence)

    def collect(self, outputs: Sequence[np.ndarray]) -> None:
        if self._in_flight:
            self._context.wait(self._fence)
            self._in_flight = False
        for out, staging in zip(outputs, self._downloads.arrays, strict=True):
            copy_bytes(out, staging)

    def profile(self) -> list[float]:
        context, physical = self._context, self._context.physical
        if not physical.timestamp_bits:
            return super().profile()
        count = len(self._dispatches) + 1
        ticks = ffi.new("uint64_t[]", count)
        with Handles(context) as handles:
            pool = handles.create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
            with run_once(context) as commands:
                done = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
                vk.vkCmdResetQueryPool(commands.handle, pool, 0, count)
                vk.vkCmdWriteTimestamp(commands.handle, done, pool, 0)
                for index, dispatch in enumerate(self._dispatches, 1):
                    dispatch.write(commands)
                    vk.vkCmdWriteTimestamp(commands.handle, done, pool, index)
                    commands.barrier(COMPUTE, COMPUTE)
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            result = vk.vkGetQueryPoolResults(context.device, pool, 0, count, 8 * count, ticks, 8, flags)
            check(result, "read timestamps")
        wrap = 1 << physical.timestamp_bits
        return [(end - start) % wrap * physical.tick_seconds for start, end in pairwise(ticks)]

    def release(self) -> None:
        self._batch = None
        self._uploads.arrays, self._downloads.arrays = [], []
        if not self._in_flight or self._context.is_at_rest():
            self._in_flight = False
            self._handles.release()
