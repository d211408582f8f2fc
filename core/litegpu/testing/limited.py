"""A backend that is another one with smaller limits, and holds every dispatch to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..backend.choice import find_devices
from ..backend.discovery import register_backend
from ..backend.hookspecs import API_VERSION, hookimpl
from ..backend.info import GpuInfo
from ..backend.interfaces import (
    Adapter,
    Backend,
    Buffer,
    BufferView,
    Device,
    Dispatch,
    Job,
    Program,
    ProgramSource,
    Recording,
    Resource,
    Texture,
)
from ..backend.makers import family_fields
from ..backend.shader import Shader
from ..descriptors import GPUBufferDescriptor, MemoryType
from ..errors import InputError
from .compare import require

RASPBERRY_PI_5: Mapping[str, Any] = MappingProxyType(
    {
        "kind": "integrated",
        "compute_units": 0,
        **family_fields("Broadcom V3D", "integrated"),
        "max_work_group_size": 256,
        "max_work_groups": 65535,
        "shared_memory_bytes": 16384,
        "max_storage_buffers": 8,
        "max_buffer_bytes": 1 << 27,
        "offset_alignment": 256,
        "max_constant_bytes": 16384,
        "max_constant_buffers": 12,
        "max_texture_size": 4096,
        "max_textures": 16,
        "subgroup_size": 0,
        "matrix_shape": None,
        "matrix_lanes": False,
        "integer_matrix_shape": None,
    }
)

# The field that lets kernels use each of these words.
_NEEDED_FOR = {"shuffle_xor": "subgroup_size", "MATRIX_C": "matrix_shape", "lanes_mad": "matrix_lanes"}
_NEEDED_FOR |= {"dot_bytes": "integer_dot", "INT_MATRIX_C": "integer_matrix_shape"}
# A device has these or not; they cannot be made up.
_FEATURES = {"fp16_storage", "shares_gl_buffers", "shares_cuda_memory", *_NEEDED_FOR.values()}


def clamp_info(info: GpuInfo, fields: Mapping[str, Any]) -> GpuInfo:
    """`info` with `fields`, except where they would promise more than the device has."""
    changes = dict(fields)
    for field, value in fields.items():
        if field not in vars(info):
            raise InputError(f"GpuInfo has no field {field!r}; it has: {', '.join(vars(info))}")
        own = getattr(info, field)
        if field in ("max_loop_trips", "max_submission_work"):
            changes[field] = min(value, own) if value and own else value or own
        elif field == "offset_alignment":
            changes[field] = max(value, own)
        elif field.startswith("max_") or field == "shared_memory_bytes":
            changes[field] = min(value, own)
        elif field in _FEATURES and value:
            changes[field] = own
    return replace(info, **changes)


def _at_most(used: int, limit: int, what: str) -> None:
    # Not a DeviceError, which callers may take for the driver's refusal and work around.
    require(used <= limit, f"{what}: {used} is above the limit of {limit}")


class LimitedDevice(Device):
    """Passes on to `inner` whatever is within `info`."""

    def __init__(self, inner: Device, info: GpuInfo) -> None:
        self.inner, self.info, self.dialect = inner, info, inner.dialect
        self._shaders: WeakKeyDictionary[Program, Shader] = WeakKeyDictionary()

    def allocate(self, size: int) -> Buffer:
        _at_most(size, self.info.max_buffer_bytes, "bytes in a buffer")
        return self.inner.allocate(size)

    def allocate_shared(self, size: int) -> Buffer:
        _at_most(size, self.info.max_buffer_bytes, "bytes in a buffer")
        return self.inner.allocate_shared(size) if self.info.shares_cuda_memory else self.allocate(size)

    def pin(self, memory: np.ndarray) -> Resource:
        return self.inner.pin(memory)

    def create_texture(self, texels: np.ndarray) -> Texture:
        _at_most(max(texels.shape[:2]), self.info.max_texture_size, "texels along a texture")
        return self.inner.create_texture(texels)

    def compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        programs = self.inner.compile(sources)
        self._shaders.update(zip(programs, (source.shader for source in sources), strict=True))
        return programs

    def record(self, job: Job) -> Recording:
        for dispatch in job.dispatches:
            self._check_shader(self._shaders[dispatch.program])
            self._check_dispatch(dispatch, self._shaders[dispatch.program])
        return self.inner.record(job)

    def _check_shader(self, shader: Shader) -> None:
        info = self.info
        memories = [getattr(binding.resource, "memory_type", None) for binding in shader.bindings]
        _at_most(shader.threads, info.max_work_group_size, "invocations in a work group")
        _at_most(sum(array.nbytes for array in shader.shared), info.shared_memory_bytes, "bytes of shared memory")
        _at_most(memories.count(MemoryType.GLOBAL), info.max_storage_buffers, "storage buffers")
        _at_most(memories.count(MemoryType.CONSTANT), info.max_constant_buffers, "constant buffers")
        _at_most(memories.count(None), info.max_textures, "textures")
        for word, field in _NEEDED_FOR.items():
            require(word not in shader.words or getattr(info, field), f"a kernel uses {word} without GpuInfo.{field}")

    def _check_dispatch(self, dispatch: Dispatch, shader: Shader) -> None:
        info = self.info
        _at_most(max(dispatch.groups), info.max_work_groups, "work groups along an axis")
        for view, binding in zip(dispatch.bindings, shader.bindings, strict=True):
            if not isinstance(view, BufferView) or not isinstance(binding.resource, GPUBufferDescriptor):
                continue
            if view.offset % info.offset_alignment:
                raise AssertionError(f"{binding.name} starts at {view.offset}, no multiple of {info.offset_alignment}")
            if binding.resource.memory_type is MemoryType.CONSTANT:
                _at_most(view.size, info.max_constant_bytes, "bytes in a constant buffer")

    def release(self) -> None:
        self.inner.release()


class WrapperPlugin:
    """Offers a backend's devices under another name, clamped to `fields` and each opened through `wrap`."""

    def __init__(
        self, backend: str, name: str, fields: Mapping[str, Any], wrap: Callable[[Device, GpuInfo], Device]
    ) -> None:
        self._name = name
        entries = find_devices(backend)
        self._hooks = entries[0].plugin.hooks

        def start(adapter: Adapter) -> Device:
            inner = adapter.open()
            return wrap(inner, clamp_info(inner.info, fields))

        self._adapters = [Adapter(clamp_info(each.info, fields), partial(start, each.adapter)) for each in entries]

    @hookimpl
    def litegpu_backend(self) -> Backend:
        return Backend(self._name, API_VERSION)

    @hookimpl
    def litegpu_adapters(self) -> list[Adapter]:
        return self._adapters

    @hookimpl
    def litegpu_passes(self, info: GpuInfo) -> Any:
        return self._hooks.litegpu_passes(info=info)

    @hookimpl
    def litegpu_kernels(self, info: GpuInfo) -> Any:
        return self._hooks.litegpu_kernels(info=info)


def register_limited(backend: str, name: str, /, **info_fields: Any) -> str:
    """Registers the backend `name`: `backend` (a name or a device id) with these fields of GpuInfo.

    Limits only tighten and features only go; descriptions such as `kind` are taken as given. Work beyond
    the limits raises AssertionError. Returns `name`, which `litegpu.plugin.unregister_backend` removes.
    """
    return register_backend(WrapperPlugin(backend, name, info_fields, LimitedDevice))
