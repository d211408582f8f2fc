"""The Vulkan instance, and what each physical device can do."""

from __future__ import annotations

import os
import threading
from functools import cache
from typing import Any

from litegpu.plugin import DeviceError, GpuInfo, skip_device

from .api import NULL, chain, check, fetch, fetch_all, ffi, new, strings, text, version, vk

_VENDORS = {
    0x1002: "AMD",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x14E4: "Broadcom",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}
_PORTABILITY = "VK_KHR_portability_enumeration"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_MATRIX = "VK_KHR_cooperative_matrix"
_INTEGER_DOT = "VK_KHR_shader_integer_dot_product"
_STATISTICS = "VK_KHR_pipeline_executable_properties"
# The high byte of their PCI ids.
_ARC_A_SERIES = 0x56
# Some drivers report 2**32 - 1 or so for "no limit".
_MANY_BINDINGS = 32

_listing = threading.Lock()


def physical_devices() -> list[PhysicalDevice]:
    """The usable devices, in the loader's order. Raises only if there is none, and says why."""
    with _listing:
        instance = _instance()
    devices, failures = [], []
    for handle in fetch_all("PhysicalDevice", vk.vkEnumeratePhysicalDevices, instance):
        try:
            devices.append(PhysicalDevice(instance, handle))
        except Exception as error:  # One driver's nonsense must not hide the other devices.
            failures.append(str(error))
    if failures and not devices:
        raise DeviceError("; ".join(failures))
    for failure in failures:
        skip_device(failure)
    return devices


def _create_instance(extensions: list[str]) -> Any:
    info = new(
        "InstanceCreateInfo",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=new("ApplicationInfo", pEngineName=strings(["litegpu"])[0], apiVersion=version(1, 3)),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=strings(extensions),
    )
    instance = ffi.new("VkInstance*")
    result = vk.vkCreateInstance(info, NULL, instance)
    if extensions and result == vk.VK_ERROR_EXTENSION_NOT_PRESENT:
        return _create_instance([])
    check(result, "start")
    return instance[0]


@cache
def _instance() -> Any:
    """One for the life of the process."""
    if not hasattr(vk, "vkEnumerateInstanceVersion"):
        raise DeviceError("the Vulkan loader is older than 1.1")
    # MoltenVK is listed only on request. Asking first what is on offer would load each driver twice.
    return _create_instance([_PORTABILITY])


def _transfer_queues(families: Any) -> list[tuple[int, int]]:
    """Up to one for each direction, of a family that does nothing else and so has engines of its own."""
    for index, family in enumerate(families):
        if family.queueFlags & ~vk.VK_QUEUE_SPARSE_BINDING_BIT == vk.VK_QUEUE_TRANSFER_BIT:
            return [(index, number) for number in range(min(family.queueCount, 2))]
    return []


def _squarest(shapes: list[tuple[int, int, int]]) -> tuple[int, int, int] | None:
    return min(shapes, key=lambda shape: sum(abs(size - 16) for size in shape), default=None)


class PhysicalDevice:
    """A device's `info`, and the extensions and features that must be enabled to make it true."""

    def __init__(self, instance: Any, handle: Any) -> None:
        self._instance, self.handle = instance, handle
        self._properties = fetch("PhysicalDeviceProperties", vk.vkGetPhysicalDeviceProperties, handle)
        self._name = text(self._properties.deviceName)
        self._vendor = _VENDORS.get(self._properties.vendorID, f"{self._properties.vendorID:#x}")
        if self._properties.apiVersion < version(1, 1):
            raise DeviceError(f"the driver of {self._name} is older than Vulkan 1.1")
        offered = fetch_all("ExtensionProperties", vk.vkEnumerateDeviceExtensionProperties, handle, NULL)
        self._offered = {text(extension.extensionName) for extension in offered}
        self.memory = fetch("PhysicalDeviceMemoryProperties", vk.vkGetPhysicalDeviceMemoryProperties, handle)
        families = fetch_all("QueueFamilyProperties", vk.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        family, self.timestamp_bits = self._choose_queue(families)
        self.tick_seconds = self._properties.limits.timestampPeriod * 1e-9

        self.extensions = sorted(self._offered & {"VK_KHR_portability_subset"})
        # The members to turn on, by the name of their struct.
        self.features: dict[str, dict[str, int]] = {}
        # Pipelines must ask for the subgroup size, as the device has several.
        self.subgroups_vary = False
        self.info = self._describe().with_family()
        # The family and the index of each queue: first that of the kernels, then any that only transfer.
        self.queues = [(family, 0), *(_transfer_queues(families) if self.info.kind == "discrete" else ())]
        # Of the caller's memory, if the device can write to that. An integrated GPU's own is the host's anyway.
        pins = self.info.kind != "integrated" and self._enable("VK_EXT_external_memory_host", {})
        self.host_alignment = pins and self._query("ExternalMemoryHostPropertiesEXT").minImportedHostPointerAlignment
        # NVIDIA's driver checks the bounds of every access unless it is told not to, at two instructions each.
        self.unchecked = self._is_nvidias_own() and self._enable(
            "VK_EXT_pipeline_robustness", {"PipelineRobustnessFeaturesEXT": ["pipelineRobustness"]}
        )
        # The cost model is fitted to NVIDIA's own driver, whose variants are taken as they are ranked.
        self.reports_spills = (
            self._vendor != "NVIDIA"
            and self.info.kind != "software"
            and self._enable(_STATISTICS, {"PipelineExecutablePropertiesFeaturesKHR": ["pipelineExecutableInfo"]})
        )

    def _query(self, name: str) -> Any:
        """The struct `VkPhysicalDevice<name>`, of features or of properties."""
        struct = new(f"PhysicalDevice{name}")
        kind = "Features2" if "Features" in name else "Properties2"
        head = new(f"PhysicalDevice{kind}")
        getattr(vk, f"vkGetPhysicalDevice{kind}")(self.handle, chain(head, struct))
        return struct

    def _enable(self, extension: str, features: dict[str, list[str]]) -> bool:
        """Notes an extension and its features for enabling, if the device has them all."""
        if extension not in self._offered:
            return False
        for name, members in features.items():
            supported = self._query(name)
            if not all(getattr(supported, member) for member in members):
                return False
        if extension not in self.extensions:
            self.extensions.append(extension)
        for name, members in features.items():
            self.features.setdefault(name, {}).update(dict.fromkeys(members, 1))
        return True

    def _choose_queue(self, families: Any) -> tuple[int, int]:
        # On NVIDIA's cards, a submission to a queue that only computes takes 40 µs longer.
        for wanted in (vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_GRAPHICS_BIT, vk.VK_QUEUE_COMPUTE_BIT):
            for index, family in enumerate(families):
                if family.queueFlags & wanted == wanted:
                    return index, family.timestampValidBits
        raise DeviceError(f"{self._name} has no compute queue")

    def _describe(self) -> GpuInfo:
        properties, limits = self._properties, self._properties.limits
        software = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        heaps = list(self.memory.memoryHeaps[0 : self.memory.memoryHeapCount])
        own_heaps = [heap for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        largest_allocation = self._query("Maintenance3Properties").maxMemoryAllocationSize
        subgroup_size, threads = self._subgroups(
            min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        )
        identity = self._query("IDProperties")
        for_halves, for_bytes = (self._matrix_shapes(integers) if subgroup_size else [] for integers in (False, True))
        return GpuInfo(
            name=self._name,
            kind="software" if software else "discrete" if discrete else "integrated",
            driver_version=self._driver_version(),
            vendor=self._vendor,
            uuid="" if software or not any(identity.deviceUUID) else bytes(identity.deviceUUID).hex(),
            memory_bytes=max((heap.size for heap in own_heaps or heaps), default=0),
            compute_units=(os.cpu_count() or 0) if software else self._compute_units(),
            max_work_group_size=threads,
            max_work_groups=min(*limits.maxComputeWorkGroupCount[0:2], 2**31 - 1),
            shared_memory_bytes=limits.maxComputeSharedMemorySize,
            max_storage_buffers=min(limits.maxPerStageDescriptorStorageBuffers, _MANY_BINDINGS),
            max_buffer_bytes=min(limits.maxStorageBufferRange, largest_allocation, 2**31 - 1) // 256 * 256,
            offset_alignment=max(limits.minStorageBufferOffsetAlignment, limits.minUniformBufferOffsetAlignment, 16),
            max_constant_bytes=min(limits.maxUniformBufferRange, 1 << 16),
            max_constant_buffers=min(limits.maxPerStageDescriptorUniformBuffers, _MANY_BINDINGS),
            max_texture_size=limits.maxImageDimension2D,
            max_textures=min(
                limits.maxPerStageDescriptorSampledImages,
                limits.maxPerStageDescriptorSamplers,
                _MANY_BINDINGS,
            ),
            max_loop_trips=65535 if software and self._vendor == "Mesa" else 0,
            subgroup_size=subgroup_size,
            matrix_shape=_squarest(for_halves),
            matrix_lanes=self._is_nvidias_own() and (16, 8, 16) in for_halves,
            integer_dot=self._has_integer_dot(),
            integer_matrix_shape=_squarest(for_bytes),
            shares_cuda_memory=self._vendor == "NVIDIA" and self._enable("VK_KHR_external_memory_fd", {}),
            replays_recording=True,
            **self._unit_sizes(),
        )

    def _driver_version(self) -> str:
        label = str(self._properties.driverVersion)
        if "VK_KHR_driver_properties" in self._offered or self._properties.apiVersion >= version(1, 2):
            driver = self._query("DriverProperties")
            label = f"{text(driver.driverName)} {text(driver.driverInfo) or label}"
        # The driver changes this whenever its compiled pipelines stop being valid.
        return f"{label} [{bytes(self._properties.pipelineCacheUUID).hex()}]"

    def _compute_units(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._offered:
            return self._query("ShaderSMBuiltinsPropertiesNV").shaderSMCount
        if "VK_AMD_shader_core_properties2" in self._offered:
            return self._query("ShaderCoreProperties2AMD").activeComputeUnitCount
        if "VK_AMD_shader_core_properties" in self._offered:
            core = self._query("ShaderCorePropertiesAMD")
            return core.shaderEngineCount * core.shaderArraysPerEngineCount * core.computeUnitsPerShaderArray
        if "VK_ARM_shader_core_builtins" in self._offered:
            return self._query("ShaderCoreBuiltinsPropertiesARM").shaderCoreCount
        return 0

    def _unit_sizes(self) -> dict[str, Any]:
        if "VK_AMD_shader_core_properties" not in self._offered:
            return {}
        core = self._query("ShaderCorePropertiesAMD")
        lanes = core.simdPerComputeUnit * core.wavefrontSize
        return {
            "thread_registers": core.maxVgprAllocation,
            "unit_registers": lanes * core.vgprsPerSimd,
            "unit_threads": lanes * core.wavefrontsPerSimd,
        }

    def _subgroups(self, threads: int) -> tuple[int, int]:
        """The subgroup size that pipelines can be held to, or 0, and the largest work group then."""
        subgroup = self._query("SubgroupProperties")
        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        shuffles = subgroup.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        if not (shuffles and subgroup.supportedStages & compute and _SIZE_CONTROL in self._offered):
            return 0, threads
        control = self._query("SubgroupSizeControlProperties")
        self.subgroups_vary = control.minSubgroupSize != control.maxSubgroupSize
        if self.subgroups_vary and not control.requiredSubgroupSizeStages & compute:
            return 0, threads
        features = {"SubgroupSizeControlFeatures": ["subgroupSizeControl", "computeFullSubgroups"]}
        if not self._enable(_SIZE_CONTROL, features):
            return 0, threads
        # Intel's subgroups share one thread's registers, so each invocation of a wider one has fewer.
        size = min(max(8 if self._vendor == "Intel" else 32, control.minSubgroupSize), control.maxSubgroupSize)
        if self.subgroups_vary:
            threads = min(threads, size * control.maxComputeWorkgroupSubgroups)
        return size, threads

    def _emulates_matrices(self) -> bool:
        """Some drivers offer cooperative matrices on every chip, and plain kernels beat their emulation."""
        if self._vendor == "Intel":
            # Matrix units came with Arc's cards, and to integrated GPUs with Xe2, which has no subgroups of 8.
            xe2 = self._query("SubgroupSizeControlProperties").minSubgroupSize >= 16
            return not (xe2 or self._properties.deviceID >> 8 == _ARC_A_SERIES)
        if self._vendor == "AMD":
            # They came with RDNA 3, as did the instruction for these dot products.
            dots = self._query("ShaderIntegerDotProductProperties")
            return not dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        return False

    def _has_integer_dot(self) -> bool:
        return bool(
            _INTEGER_DOT in self._offered
            and self._query("ShaderIntegerDotProductProperties").integerDotProduct4x8BitPackedSignedAccelerated
            and self._enable(_INTEGER_DOT, {"ShaderIntegerDotProductFeatures": ["shaderIntegerDotProduct"]})
        )

    def _is_nvidias_own(self) -> bool:
        """Not Mesa's driver for the same cards."""
        return self._vendor == "NVIDIA" and self._driver_version().startswith("NVIDIA")

    def _matrix_shapes(self, integers: bool) -> list[tuple[int, int, int]]:
        if _MATRIX not in self._offered or self._properties.apiVersion < version(1, 2) or self._emulates_matrices():
            return []
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        function = ffi.cast(f"PFN_{name}", vk.vkGetInstanceProcAddr(self._instance, name.encode()))
        if not function:
            return []
        values, sums, in_a_vector = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR, 8
        if integers:
            values, sums, in_a_vector = vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR, 16
        units = fetch_all("CooperativeMatrixPropertiesKHR", function, self.handle)
        shapes = [
            (unit.MSize, unit.NSize, unit.KSize)
            for unit in units
            if (unit.AType, unit.BType, unit.CType, unit.ResultType) == (values, values, sums, sums)
            and unit.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not unit.saturatingAccumulation
            # Rows must be whole elements of the tiles.
            and unit.KSize % in_a_vector == unit.NSize % 4 == 0
        ]
        features = {
            "CooperativeMatrixFeaturesKHR": ["cooperativeMatrix"],
            "ShaderFloat16Int8Features": ["shaderInt8" if integers else "shaderFloat16"],
            "VulkanMemoryModelFeatures": ["vulkanMemoryModel"],
        }
        return shapes if shapes and self._enable(_MATRIX, features) else []
