"""Step 2: find the devices, say what each can do, and open one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from litegpu.plugin import Adapter, Buffer, Device, DeviceKind, GpuInfo, Job, Program, ProgramSource, Recording

from .buffers import WgpuBuffer, device_errors
from .dialect import WgpuDialect
from .dispatch import WgpuProgram, WgpuRecording

_KINDS: dict[str, DeviceKind] = {"DiscreteGPU": "discrete", "CPU": "software"}

# An opened device has WebGPU's modest defaults, unless it asks for what the adapter has.
_LIMITS = (
    "max-buffer-size",
    "max-compute-invocations-per-workgroup",
    "max-compute-workgroup-size-x",
    "max-compute-workgroup-storage-size",
    "max-compute-workgroups-per-dimension",
    "max-storage-buffer-binding-size",
    "max-storage-buffers-per-shader-stage",
    "min-storage-buffer-offset-alignment",
)


def find_adapters() -> list[Adapter]:
    # Probing OpenGL would displace the application's current GL context. If the application has
    # already started wgpu, the choice is no longer ours.
    with suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] != "OpenGL"]
    # The order gives the ids (wgpu:0, wgpu:1, ...), so it must not change between runs. litegpu does the ranking.
    found.sort(key=lambda each: (each.info["backend_type"], each.info["device"]))
    return [Adapter(describe(each), partial(WgpuDevice, each)) for each in found]


def describe(adapter: wgpu.GPUAdapter) -> GpuInfo:
    """The core picks kernels by this alone.

    What is left out is absent, and the core does without: with no textures or constant buffers, biases go
    in storage buffers; with no subgroups, sums go through shared memory; with no matrix units, through floats.
    """
    about, limits = adapter.info, adapter.limits
    return GpuInfo(
        name=f"{about['device']} ({about['backend_type']})",
        kind=_KINDS.get(about["adapter_type"], "integrated"),
        vendor=about["vendor"],
        driver_version=f"{about['description']}, wgpu {wgpu.__version__}",
        max_work_group_size=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        max_work_groups=limits["max-compute-workgroups-per-dimension"],
        shared_memory_bytes=limits["max-compute-workgroup-storage-size"],
        max_storage_buffers=limits["max-storage-buffers-per-shader-stage"],
        max_buffer_bytes=min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"]),
        offset_alignment=limits["min-storage-buffer-offset-alignment"],
        # Mesa's software driver silently ends long loops; told so, the core splits them.
        max_loop_trips=65535 if "llvmpipe" in about["device"] else 0,
    )


class WgpuDevice(Device):
    """The core opens it once, shares it among models, and releases all that it makes through it."""

    def __init__(self, adapter: wgpu.GPUAdapter) -> None:
        self.info = describe(adapter)
        self.dialect = WgpuDialect()
        with device_errors():
            self._device = adapter.request_device_sync(required_limits={key: adapter.limits[key] for key in _LIMITS})

    def allocate(self, size: int) -> Buffer:
        return WgpuBuffer(self._device, size)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        return [WgpuProgram(self._device, source) for source in sources]

    def record(self, job: Job) -> Recording:
        return WgpuRecording(self._device, job)

    def release(self) -> None:
        self._device.destroy()
