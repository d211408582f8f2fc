"""Compute pipelines, from GLSL or from an earlier binary."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from litegpu.plugin import (
    Binding,
    DeviceError,
    GPUImage2DDescriptor,
    MemoryType,
    Program,
    ProgramSource,
    Shader,
    compile_glsl,
)

from .api import NULL, check, ffi, new, strings, vk
from .context import Context, Handles
from .dialect import uses_subgroups
from .statistics import spills, statistics

# A binary is this header (a checksum, and the SPIR-V's size), the SPIR-V, and the pipeline cache's data.
_HEADER = struct.Struct("<II")
_MAX_THREADS = 16
_NO_CHECKS = vk.VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT
_UNCHECKED = new("PipelineRobustnessCreateInfoEXT", storageBuffers=_NO_CHECKS, uniformBuffers=_NO_CHECKS)


def _checksum(text: str, spirv: bytes, cached: bytes) -> int:
    return zlib.crc32(b"%d %b%b%b" % (len(spirv), text.encode(), spirv, cached))


def _unpack(source: ProgramSource) -> tuple[bytes, bytes] | None:
    """Drivers do not check SPIR-V, so only what was made from this very text gets through."""
    if source.binary is None or len(source.binary) < _HEADER.size:
        return None
    checksum, size = _HEADER.unpack_from(source.binary)
    payload = source.binary[_HEADER.size :]
    spirv, cached = payload[:size], payload[size:]
    return (spirv, cached) if checksum == _checksum(source.text, spirv, cached) else None


def _descriptor_type(binding: Binding) -> int:
    if isinstance(binding.resource, GPUImage2DDescriptor):
        return vk.VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER
    if binding.resource.memory_type is MemoryType.CONSTANT:
        return vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
    return vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


class VulkanProgram(Program):
    def __init__(self, context: Context, source: ProgramSource) -> None:
        self.descriptor_types = [_descriptor_type(binding) for binding in source.shader.bindings]
        self._handles = Handles(context)
        if stored := _unpack(source):
            with suppress(DeviceError):
                self._build(source, *stored)
                self.from_binary = True
        if not self.from_binary:
            self._build(source, compile_glsl(source.text), b"")

    def _build(self, source: ProgramSource, spirv: bytes, cached: bytes) -> None:
        handles, context = self._handles, self._handles.context
        with handles.released_on_error(), Handles(context) as temporary:
            self._create_layouts()
            code = ffi.from_buffer("uint32_t[]", spirv)
            module = temporary.create("ShaderModule", codeSize=len(spirv), pCode=code)
            # A cache for each pipeline, so that its data holds this one alone.
            cache = temporary.create("PipelineCache", initialDataSize=len(cached), pInitialData=ffi.from_buffer(cached))
            stage = _stage(context, source.shader, module)
            reports = context.physical.reports_spills
            flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR if reports else 0
            checks = _UNCHECKED if context.physical.unchecked else NULL
            info = new("ComputePipelineCreateInfo", pNext=checks, flags=flags, stage=stage[0], layout=self.layout)
            pipeline = ffi.new("VkPipeline*")
            check(
                vk.vkCreateComputePipelines(context.device, cache, 1, info, NULL, pipeline),
                "compile a kernel",
            )
            self.pipeline = handles.adopt(vk.vkDestroyPipeline, pipeline[0])
            self.spills = reports and spills(statistics(context, self.pipeline))
            cached = cached or _cache_data(context, cache)
        self._binary = _HEADER.pack(_checksum(source.text, spirv, cached), len(spirv)) + spirv + cached

    def _create_layouts(self) -> None:
        slots = [(slot, kind, 1, vk.VK_SHADER_STAGE_COMPUTE_BIT) for slot, kind in enumerate(self.descriptor_types)]
        self.set_layout = self._handles.create("DescriptorSetLayout", bindingCount=len(slots), pBindings=slots)
        self.layout = self._handles.create("PipelineLayout", setLayoutCount=1, pSetLayouts=[self.set_layout])

    def binary(self) -> bytes:
        return self._binary

    def release(self) -> None:
        self._handles.release()


def _stage(context: Context, shader: Shader, module: Any) -> Any:
    size = context.physical.info.subgroup_size
    subgroups: dict[str, Any] = {}
    if size and uses_subgroups(shader):
        if shader.threads % size == 0:
            subgroups["flags"] = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        if context.physical.subgroups_vary:
            subgroups["pNext"] = new("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=size)
    return new(
        "PipelineShaderStageCreateInfo",
        stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
        module=module,
        pName=strings(["main"])[0],
        **subgroups,
    )


def _cache_data(context: Context, cache: Any) -> bytes:
    size = ffi.new("size_t*")
    check(vk.vkGetPipelineCacheData(context.device, cache, size, NULL), "read a pipeline cache")
    data = ffi.new("char[]", size[0])
    check(vk.vkGetPipelineCacheData(context.device, cache, size, data), "read a pipeline cache")
    return ffi.unpack(data, size[0])


def compile_all(context: Context, sources: Sequence[ProgramSource]) -> list[Program]:
    """glslang and the driver both work without the GIL, so threads compile side by side."""
    made: dict[int, Program] = {}

    def make(index: int) -> None:
        made[index] = VulkanProgram(context, sources[index])

    # Binaries load several times quicker on one thread than on many.
    texts = [index for index, source in enumerate(sources) if source.binary is None]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "litegpu-vk")
    try:
        pending = {index: pool.submit(make, index) for index in texts[1:]}
        for index in range(len(sources)):
            if index not in pending:
                make(index)
        for future in pending.values():
            future.result()
    except BaseException:
        pool.shutdown(cancel_futures=True)
        for program in made.values():
            program.release()
        raise
    pool.shutdown()
    return [made[index] for index in range(len(sources))]
