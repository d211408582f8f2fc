"""The hooks of the Vulkan backend."""

from __future__ import annotations

from functools import partial

from litegpu.plugin import Adapter, Backend, hookimpl, require_glsl_compiler


@hookimpl
def litegpu_backend() -> Backend:
    return Backend(
        name="vk",
        api_version=1,
        remedy="install the Vulkan loader and your GPU's Vulkan driver "
        "(Debian: libvulkan1 mesa-vulkan-drivers; macOS: MoltenVK), `pip install vulkan`, and a GLSL compiler",
    )


@hookimpl
def litegpu_adapters() -> list[Adapter]:
    from .device import VulkanDevice
    from .physical import physical_devices

    found = physical_devices()
    if found:
        require_glsl_compiler()
    return [Adapter(physical.info, partial(VulkanDevice, physical)) for physical in found]
