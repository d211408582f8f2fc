"""The hooks of the OpenCL backend."""

from __future__ import annotations

from litegpu.plugin import Adapter, Backend, hookimpl


@hookimpl
def litegpu_backend() -> Backend:
    return Backend(
        name="cl",
        api_version=1,
        remedy="install your GPU's OpenCL driver, or `pip install 'pyopencl[pocl]'` to run on the CPU",
    )


@hookimpl
def litegpu_adapters() -> list[Adapter]:
    from .device import find_adapters

    return find_adapters()
