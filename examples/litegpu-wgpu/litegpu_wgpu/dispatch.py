"""Step 5: compile kernels, and run them.

The core hands over a whole job once: what to upload, the dispatches in order, and what to download.
`WgpuRecording.__init__` does all that can be done ahead; `submit` and `collect` run for every call of a model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import wgpu

from litegpu.plugin import BufferView, Dispatch, Job, Program, ProgramSource, Recording

from .buffers import WgpuBuffer, device_errors
from .dialect import to_spirv


class WgpuProgram(Program):
    """`binary()` is left out, since wgpu-py gives no access to pipeline caches: kernels compile on every load."""

    def __init__(self, device: wgpu.GPUDevice, source: ProgramSource) -> None:
        # `source.text` is what our dialect made of `source.shader`. It numbers the bindings from 0, in order.
        spirv = to_spirv(source.text)
        entries = [
            wgpu.BindGroupLayoutEntry(binding=slot, visibility="COMPUTE", buffer={"type": "storage"})
            for slot in range(len(source.shader.bindings))
        ]
        with device_errors():
            self.layout = device.create_bind_group_layout(entries=entries)
            self.pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[self.layout]),
                compute={"module": device.create_shader_module(code=spirv), "entry_point": "main"},
            )

    def release(self) -> None:
        # wgpu frees these with their last reference.
        vars(self).clear()


class WgpuRecording(Recording):
    """`profile()` is left out; without it, the core does not tune, and takes each kernel's likeliest variant."""

    def __init__(self, device: wgpu.GPUDevice, job: Job) -> None:
        self._device = device
        self._uploads, self._downloads = job.uploads, job.downloads
        with device_errors():
            self._steps = [self._prepare(dispatch) for dispatch in job.dispatches]
            # Results land in memory of this recording's own, so that another may already run while they are read.
            self._landing = [
                device.create_buffer(size=view.size, usage="MAP_READ | COPY_DST") for view in job.downloads
            ]

    def _prepare(self, dispatch: Dispatch) -> tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroup, tuple[int, int]]:
        program = cast(WgpuProgram, dispatch.program)
        # Our GpuInfo offers no textures, so every binding is a view.
        views = cast(Sequence[BufferView], dispatch.bindings)
        entries = [
            wgpu.BindGroupEntry(
                binding=slot, resource={"buffer": _handle(view), "offset": view.offset, "size": view.size}
            )
            for slot, view in enumerate(views)
        ]
        return program.pipeline, self._device.create_bind_group(layout=program.layout, entries=entries), dispatch.groups

    def submit(self, inputs: Sequence[np.ndarray]) -> None:
        with device_errors():
            for view, data in zip(self._uploads, inputs, strict=True):
                # An input may end inside a word, and wgpu copies only whole ones.
                view.buffer.write(view.offset, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data)
            self._device.queue.submit([self._encode()])

    def _encode(self) -> wgpu.GPUCommandBuffer:
        """A WebGPU command buffer runs only once, which is why `GpuInfo.replays_recording` is left off."""
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, groups in self._steps:
            # wgpu puts in barriers itself. Most other APIs need one here if `Dispatch.barrier` is set.
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(*groups)
        compute.end()
        for view, landing in zip(self._downloads, self._landing, strict=True):
            encoder.copy_buffer_to_buffer(_handle(view), view.offset, landing, 0, view.size)
        return encoder.finish()

    def collect(self, outputs: Sequence[np.ndarray]) -> None:
        # A job without downloads need not be waited for: wgpu keeps alive whatever unfinished work uses.
        with device_errors():
            for landing, out in zip(self._landing, outputs, strict=True):
                landing.map_sync("READ")
                try:
                    out[:] = np.frombuffer(landing.read_mapped(copy=False), np.uint8, out.size)
                finally:
                    landing.unmap()

    def release(self) -> None:
        self._steps.clear()
        with device_errors():
            while self._landing:
                self._landing.pop().destroy()


def _handle(view: BufferView) -> wgpu.GPUBuffer:
    return cast(WgpuBuffer, view.buffer).handle
