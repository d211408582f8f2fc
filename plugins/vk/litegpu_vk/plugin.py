"""The hooks of the Vulkan backend."""

from __future__ import annotations

from functools import partial

from litegpu.plugin import Adapter, Backend, hookimpl


@hookimpl
def litegpu_backend() -> Backend:
    return Backend(
        name="vk",
        api_version=1,
        remedy="install the Vulkan loader and your GPU's Vulkan driver "
        "(Debian: libvulkan1 mesa-vulkan-drivers; macOS: MoltenVK), and `pip install vulkan`",
    )


@hookimpl
def litegpu_adapters() -> list[Adapter]:
    from .device import VulkanDevice
    from .physical import physical_devices

    return [Adapter(physical.info, partial(VulkanDevice, physical)) for physical in physical_devices()]
