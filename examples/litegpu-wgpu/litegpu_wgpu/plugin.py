"""Step 1: the hooks, which the entry point in pyproject.toml names.

litegpu imports this module for every user who has the plugin installed, so it loads no driver.
"""

from __future__ import annotations

from litegpu.plugin import Adapter, Backend, hookimpl


@hookimpl
def litegpu_backend() -> Backend:
    # The version is a literal: it says what this code was written for, not what is installed.
    return Backend(
        name="wgpu",
        api_version=1,
        remedy="`pip install wgpu`, and install a GPU driver with Metal, Direct3D 12 or Vulkan",
    )


@hookimpl
def litegpu_adapters() -> list[Adapter]:
    # If this raises, litegpu carries on without the plugin, and `litegpu devices` shows the error and the remedy.
    from .device import find_adapters

    return find_adapters()
