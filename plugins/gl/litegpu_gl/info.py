"""What a context's device can do."""

from __future__ import annotations

import ctypes
import os
import re
from typing import Literal

from litegpu.plugin import GpuInfo

from . import enums as GL
from .api import Api

# OpenGL has no query for the kind of a device, so its name must tell.
_DISCRETE = re.compile(r"nvidia|geforce|quadro|\bNV[0-9A-F]{2,3}\b|radeon|firepro|instinct|\bArc\b.* [AB]\d", re.I)
_INTEGRATED = re.compile(r"tegra|radeon(\(tm\))? (\w+ ){0,3}graphics|radeon(\(tm\))? \d{3}M\b|vangogh", re.I)
# Mesa calls any Radeon that it has no name for "Graphics", but adds the chip. These are the cards' chips.
_RADEON_CARD = re.compile(r"\b(navi\d\d|polaris\d\d|vega[12]\d|vegam|gfx(103[0-24]|110[0-2]|120\d))\b", re.I)


def kind_of(renderer: str) -> Literal["discrete", "integrated"]:
    if _RADEON_CARD.search(renderer):
        return "discrete"
    return "discrete" if _DISCRETE.search(renderer) and not _INTEGRATED.search(renderer) else "integrated"


def describe(gl: Api, shares_gl_buffers: bool) -> GpuInfo:
    limit = gl.integer
    # Some drivers report the block size as a negative 32-bit number.
    block_size = limit(GL.MAX_SHADER_STORAGE_BLOCK_SIZE)
    info = GpuInfo(
        name=re.sub(r"/(PCIe?|SSE2).*", "", gl.renderer),
        kind="software" if gl.software else kind_of(gl.renderer),
        driver_version=gl.version_text,
        vendor=gl.string(GL.VENDOR),
        uuid=_uuid(gl),
        memory_bytes=_memory(gl),
        compute_units=_compute_units(gl),
        max_work_group_size=min(limit(GL.MAX_COMPUTE_WORK_GROUP_INVOCATIONS), limit(GL.MAX_COMPUTE_WORK_GROUP_SIZE, 0)),
        max_work_groups=min(limit(GL.MAX_COMPUTE_WORK_GROUP_COUNT, axis) for axis in (0, 1)),
        shared_memory_bytes=limit(GL.MAX_COMPUTE_SHARED_MEMORY_SIZE),
        max_storage_buffers=min(
            limit(GL.MAX_COMPUTE_SHADER_STORAGE_BLOCKS),
            limit(GL.MAX_SHADER_STORAGE_BUFFER_BINDINGS),
            limit(GL.MAX_COMBINED_SHADER_OUTPUT_RESOURCES),
        ),
        max_buffer_bytes=min(block_size if block_size > 0 else 2**31, 2**31 - 1) // 256 * 256,
        offset_alignment=max(
            limit(GL.SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT), limit(GL.UNIFORM_BUFFER_OFFSET_ALIGNMENT), 16
        ),
        max_constant_bytes=min(limit(GL.MAX_UNIFORM_BLOCK_SIZE), 1 << 16),
        max_constant_buffers=limit(GL.MAX_COMPUTE_UNIFORM_BLOCKS),
        max_texture_size=limit(GL.MAX_TEXTURE_SIZE),
        max_textures=limit(GL.MAX_COMPUTE_TEXTURE_IMAGE_UNITS),
        max_loop_trips=65535 if gl.software and "Mesa" in gl.version_text else 0,
        subgroup_size=_subgroup_size(gl),
        shares_gl_buffers=shares_gl_buffers,
    )
    gl.check("reading its limits")
    return info.with_family()


def _uuid(gl: Api) -> str:
    uuid = ctypes.create_string_buffer(16)
    if gl.has("EXT_memory_object") or gl.has("EXT_semaphore"):
        gl.GetUnsignedBytei_vEXT(GL.DEVICE_UUID_EXT, 0, uuid)
    return uuid.raw.hex() if any(uuid.raw) else ""


def _memory(gl: Api) -> int:
    # An integrated GPU reports only the small part of the host's memory that is set aside for it.
    if gl.has("NVX_gpu_memory_info") and not gl.software and kind_of(gl.renderer) == "discrete":
        return gl.integer(GL.GPU_MEMORY_INFO_DEDICATED_VIDMEM_NVX) * 1024
    return 0


def _compute_units(gl: Api) -> int:
    if gl.software:
        return os.cpu_count() or 0
    return gl.integer(GL.SM_COUNT_NV) if gl.has("NV_shader_thread_group") else 0


def _subgroup_size(gl: Api) -> int:
    """Only NVIDIA's warps are fixed: other drivers pick a width for each shader."""
    if not (gl.has("KHR_shader_subgroup") and gl.has("NV_shader_thread_group")):
        return 0
    shuffles = gl.integer(GL.SUBGROUP_SUPPORTED_FEATURES_KHR) & GL.SUBGROUP_FEATURE_SHUFFLE_BIT_KHR
    return gl.integer(GL.SUBGROUP_SIZE_KHR) if shuffles else 0
