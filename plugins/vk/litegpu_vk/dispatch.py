"""A job as command buffers, recorded once and submitted for each call."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from litegpu.plugin import BufferView, DeviceError, Job, Recording, copy_bytes

from .api import check, ffi, vk
from .buffers import HOST_MEMORY, Courier, Staging, VulkanBuffer, upload_memory
from .commands import ANY_WORK, COMPUTE, HOST, TRANSFER, Commands
from .context import Fence, Handles
from .descriptors import BoundDispatch, bind


class _Transfers:
    """A job's uploads or its downloads: in the views' own memory, or side by side in one staging buffer."""

    def __init__(self, handles: Handles, views: Sequence[BufferView], upwards: bool, in_place: bool) -> None:
        *starts, size = accumulate((-(-view.size // 256) * 256 for view in views), initial=0)
        buffers = [cast(VulkanBuffer, view.buffer) for view in views]
        # The host's side of each view, and the arguments of its copy.
        self.arrays: list[np.ndarray] = []
        self.copies: list[tuple[Any, int, Any, int, int]] = []
        if not views or (in_place and all(each.host_writes if upwards else each.host_reads for each in buffers)):
            self.arrays = [
                buffer.bytes[view.offset :][: view.size] for view, buffer in zip(views, buffers, strict=True)
            ]
            return
        staging = Staging(handles, size, upload_memory(handles.context, size) if upwards else HOST_MEMORY)
        for view, buffer, start in zip(views, buffers, starts, strict=True):
            near, far = (staging.handle, start), (buffer.handle, view.offset)
            self.arrays.append(staging.bytes[start : start + view.size])
            self.copies.append((*near, *far, view.size) if upwards else (*far, *near, view.size))


class _Route:
    """A job's commands, with the memory that its data takes to and from the host."""

    def __init__(self, handles: Handles, job: Job, parts: Sequence[Sequence[BoundDispatch]], in_place: bool) -> None:
        self.uploads = _Transfers(handles, job.uploads, True, in_place)
        self.downloads = _Transfers(handles, job.downloads, False, in_place)
        self.batches = [self._record(Commands(handles), part, part is parts[0], part is parts[-1]) for part in parts]

    def _record(self, commands: Commands, dispatches: Sequence[BoundDispatch], first: bool, last: bool) -> Any:
        commands.begin()
        if first and self.uploads.copies:
            for copy in self.uploads.copies:
                commands.copy(*copy)
            commands.barrier(TRANSFER, ANY_WORK)
        for index, dispatch in enumerate(dispatches):
            if dispatch.barrier and index:
                commands.barrier(COMPUTE, COMPUTE)
            dispatch.write(commands)
        if last and self.downloads.copies:
            commands.barrier(COMPUTE, TRANSFER)
            for copy in self.downloads.copies:
                commands.copy(*copy)
            commands.barrier(TRANSFER, HOST)
        elif last and self.downloads.arrays:
            commands.barrier(ANY_WORK, HOST)
        return commands.finish()


class VulkanRecording(Recording):
    """Where memory is shared, `run` copies straight to and from the views. Only jobs left in flight need staging."""

    def __init__(self, courier: Courier, sampler: Any, job: Job) -> None:
        self._courier, self._job = courier, job
        self._handles = handles = Handles(courier.context)
        self._shared = courier.context.physical.info.kind == "integrated" and bool(job.uploads or job.downloads)
        # By whether they work in place; None after the release.
        self._routes: dict[bool, _Route] | None = {}
        with handles.released_on_error():
            self._parts: list[list[BoundDispatch]] = [[]]
            for dispatch in bind(handles, sampler, job.dispatches):
                if dispatch.flush and self._parts[-1]:
                    self._parts.append([])
                self._parts[-1].append(dispatch)
            self._fence = Fence(handles)
            self._route(self._shared)

    def _route(self, in_place: bool) -> _Route:
        if self._routes is None:
            raise DeviceError("the recording has been released")
        if in_place not in self._routes:
            self._routes[in_place] = _Route(self._handles, self._job, self._parts, in_place)
        return self._routes[in_place]

    def submit(self, inputs: Sequence[np.ndarray], in_place: bool = False) -> None:
        route = self._route(in_place)
        self._fence.prepare()
        for place, data in zip(route.uploads.arrays, inputs, strict=True):
            copy_bytes(place, data)
        self._fence.submit(route.batches)

    def collect(self, outputs: Sequence[np.ndarray], in_place: bool = False) -> None:
        self._fence.wait()
        for out, place in zip(outputs, self._route(in_place).downloads.arrays, strict=True):
            copy_bytes(out, place)

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        with self._courier.context.alone() if self._shared else nullcontext():
            self.submit(inputs, self._shared)
            self.collect(outputs, self._shared)

    def profile(self) -> list[float]:
        if not self._courier.context.physical.timestamp_bits:
            return super().profile()
        return [seconds for part in self._parts for seconds in self._time(part)]

    def _time(self, dispatches: Sequence[BoundDispatch]) -> list[float]:
        context = self._courier.context
        physical = context.physical
        count = len(dispatches) + 1
        ticks = ffi.new("uint64_t[]", count)
        with Handles(context) as handles:
            pool = handles.create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
            with self._courier.run() as commands:
                done = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
                vk.vkCmdResetQueryPool(commands.handle, pool, 0, count)
                vk.vkCmdWriteTimestamp(commands.handle, done, pool, 0)
                for index, dispatch in enumerate(dispatches, 1):
                    dispatch.write(commands)
                    vk.vkCmdWriteTimestamp(commands.handle, done, pool, index)
                    commands.barrier(COMPUTE, COMPUTE)
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            result = vk.vkGetQueryPoolResults(context.device, pool, 0, count, 8 * count, ticks, 8, flags)
            check(result, "read timestamps")
        wrap = 1 << physical.timestamp_bits
        return [(end - start) % wrap * physical.tick_seconds for start, end in pairwise(ticks)]

    def release(self) -> None:
        self._routes = None
        if self._fence.settle():
            self._handles.release()
