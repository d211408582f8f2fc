"""The hooks. Drivers are loaded only when devices are listed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from litegpu.plugin import Adapter, Backend, hookimpl


@hookimpl
def litegpu_backend() -> Backend:
    return Backend(
        "gl",
        api_version=1,
        remedy="install a GPU driver with OpenGL 4.3 or OpenGL ES 3.1 (on Debian or Ubuntu: "
        "apt install libegl1 libegl-mesa0 libgl1-mesa-dri)",
    )


@hookimpl
def litegpu_adapters(gl_context: Any) -> Sequence[Adapter]:
    from .device import guest_adapter, own_adapters

    return own_adapters() if gl_context is None else [guest_adapter(gl_context)]
