"""A job as one command buffer, recorded once and submitted for each call."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from litegpu.plugin import BufferView, DeviceError, Job, Recording, copy_bytes

from .api import check, ffi, vk
from .buffers import HOST_MEMORY, Courier, Staging, VulkanBuffer, upload_memory
from .commands import ANY_WORK, COMPUTE, HOST, TRANSFER, Commands
from .context import Fence, Handles
from .descriptors import bind


class _Transfers:
    """A job's uploads or its downloads, side by side in one staging buffer."""

    def __init__(self, handles: Handles, views: Sequence[BufferView], upwards: bool) -> None:
        *starts, size = accumulate((-(-view.size // 256) * 256 for view in views), initial=0)
        # The host's side of each view, and the arguments of its copy.
        self.arrays: list[np.ndarray] = []
        self._copies: list[tuple[Any, int, Any, int, int]] = []
        if not views:
            return
        staging = Staging(handles, size, upload_memory(handles.context, size) if upwards else HOST_MEMORY)
        for view, start in zip(views, starts, strict=True):
            near, far = (staging.handle, start), (cast(VulkanBuffer, view.buffer).handle, view.offset)
            self.arrays.append(staging.bytes[start : start + view.size])
            self._copies.append((*near, *far, view.size) if upwards else (*far, *near, view.size))

    def write(self, commands: Commands) -> None:
        for copy in self._copies:
            commands.copy(*copy)


class VulkanRecording(Recording):
    def __init__(self, courier: Courier, sampler: Any, job: Job) -> None:
        self._courier = courier
        self._handles = handles = Handles(courier.context)
        with handles.released_on_error():
            self._uploads = _Transfers(handles, job.uploads, upwards=True)
            self._downloads = _Transfers(handles, job.downloads, upwards=False)
            self._dispatches = bind(handles, sampler, job.dispatches)
            self._fence = Fence(handles)
            self._batch = self._record(Commands(handles))

    def _record(self, commands: Commands) -> Any:
        commands.begin()
        if self._uploads.arrays:
            self._uploads.write(commands)
            commands.barrier(TRANSFER, ANY_WORK)
        for index, dispatch in enumerate(self._dispatches):
            if dispatch.barrier and index:
                commands.barrier(COMPUTE, COMPUTE)
            dispatch.write(commands)
        if self._downloads.arrays:
            commands.barrier(COMPUTE, TRANSFER)
            self._downloads.write(commands)
            commands.barrier(TRANSFER, HOST)
        return commands.finish()

    def submit(self, inputs: Sequence[np.ndarray]) -> None:
        if self._batch is None:
            raise DeviceError("the recording has been released")
        self._fence.prepare()
        for staging, data in zip(self._uploads.arrays, inputs, strict=True):
            copy_bytes(staging, data)
        self._fence.submit(self._batch)

    def collect(self, outputs: Sequence[np.ndarray]) -> None:
        self._fence.wait()
        for out, staging in zip(outputs, self._downloads.arrays, strict=True):
            copy_bytes(out, staging)

    def profile(self) -> list[float]:
        context = self._courier.context
        physical = context.physical
        if not physical.timestamp_bits:
            return super().profile()
        count = len(self._dispatches) + 1
        ticks = ffi.new("uint64_t[]", count)
        with Handles(context) as handles:
            pool = handles.create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
            with self._courier.run() as commands:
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
        if self._fence.settle():
            self._handles.release()
