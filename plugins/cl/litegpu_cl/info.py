"""What an OpenCL device can do."""

from __future__ import annotations

import pyopencl as cl

from litegpu.plugin import GpuInfo

from .api import handle, lib, query

_DEVICE_UUID_KHR = 0x106A
_KERNEL_SPILL_MEM_SIZE_INTEL = 0x4109
_AMD = 0x1002
# Kernels index with 32-bit ints.
_LARGEST_BUFFER = 2**31 - 4096


def is_usable(device: cl.Device) -> bool:
    """It compiles OpenCL C 1.2, and stores numbers as NumPy does."""
    if not (device.available and device.compiler_available and device.endian_little):
        return False
    return device.opencl_c_version.split()[2] not in ("1.0", "1.1")


def nvidia_capability(device: cl.Device) -> int:
    """The major compute capability under NVIDIA's own driver, whose compiler takes PTX; else 0."""
    if "cl_nv_device_attribute_query" not in device.extensions or "NVIDIA" not in device.platform.vendor:
        return 0
    return device.compute_capability_major_nv


def spill_query(device: cl.Device) -> int:
    """The figure of a kernel that counts its spilled bytes, or 0. Most drivers' private memory includes registers."""
    if not device.type & cl.device_type.GPU:
        return 0
    if "cl_intel_required_subgroup_size" in device.extensions:
        return _KERNEL_SPILL_MEM_SIZE_INTEL
    return cl.kernel_work_group_info.PRIVATE_MEM_SIZE if device.vendor_id == _AMD else 0


def describe(device: cl.Device) -> GpuInfo:
    capability = nvidia_capability(device)
    has_uuid = "cl_khr_device_uuid" in device.extensions
    images = bool(device.image_support)
    max_textures = min(device.max_read_image_args, 8) if images else 0
    max_constant_buffers = min(device.max_constant_args, 8)
    arguments = device.max_parameter_size // (device.address_bits // 8)
    software = device.type & cl.device_type.CPU
    return GpuInfo(
        name=device.name.strip(),
        kind="software" if software else "integrated" if device.host_unified_memory else "discrete",
        driver_version=f"{device.driver_version} ({device.platform.version.strip()})",
        vendor=device.vendor.strip(),
        uuid=query(lib.clGetDeviceInfo, handle(device), _DEVICE_UUID_KHR).hex() if has_uuid else "",
        memory_bytes=device.global_mem_size,
        compute_units=device.max_compute_units,
        max_work_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0], 1024),
        shared_memory_bytes=device.local_mem_size,
        max_storage_buffers=min(arguments - max_textures - max_constant_buffers, 32),
        max_buffer_bytes=min(device.max_mem_alloc_size, _LARGEST_BUFFER),
        offset_alignment=max(device.mem_base_addr_align // 8, 16),
        # Some drivers hold all of a kernel's constant arguments in one bank of the size they report.
        max_constant_bytes=device.max_constant_buffer_size // max(max_constant_buffers, 1) // 16 * 16,
        max_constant_buffers=max_constant_buffers,
        max_texture_size=device.image2d_max_width if images else 0,
        max_textures=max_textures,
        subgroup_size=32 if capability >= 5 else 0,
        matrix_shape=(16, 16, 16) if capability >= 8 else None,
        matrix_lanes=capability >= 8,
        integer_dot=capability >= 7,
        integer_matrix_shape=(16, 16, 32) if capability >= 8 else None,
    ).with_family()
