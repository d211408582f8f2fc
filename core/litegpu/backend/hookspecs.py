"""The hooks of a litegpu plugin.

A plugin is a module or object, named by an entry point in the group `litegpu`, whose functions carry
`@hookimpl`. Importing it must not load a driver. Hooks find devices and shape graphs; none is called
while a model runs. A backend's hooks apply to its own devices only. A plugin may instead have only
`litegpu_passes` or `litegpu_kernels`, which then apply to every device.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from ..graph import Graph, Node
    from .emitter import Emitter
    from .info import GpuInfo
    from .interfaces import Adapter, Backend

API_VERSION = 1

hookspec = pluggy.HookspecMarker("litegpu")
hookimpl = pluggy.HookimplMarker("litegpu")


@hookspec(firstresult=True)
def litegpu_backend() -> Backend:
    """Required of a backend, which it names. One with another API version is skipped, whatever its other hooks."""
    raise NotImplementedError


@hookspec(firstresult=True)
def litegpu_adapters(gl_context: Any) -> Sequence[Adapter]:
    """Required of a backend. Lists the devices in a stable order, which gives their ids.

    `gl_context` is the caller's `moderngl.Context` or None. A plugin that can run inside it lists just
    that device, with `shares_gl_buffers` set; any other leaves the parameter out. If this raises, the
    plugin is skipped and `litegpu devices` shows the message.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def litegpu_passes(info: GpuInfo) -> Sequence[Callable[[Graph], Graph]]:
    """Optional. Graph passes to run, on graphs with known shapes, before the core's optimisations.

    A pass returns a new graph with the same inputs, and outputs of the same number, shapes and types.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def litegpu_kernels(info: GpuInfo) -> Mapping[str, Callable[[Emitter, Node], None]]:
    """Optional. The plugin's own kernels, by operator name.

    Each is tried before the core's, and declines a node by raising `Unsupported`.
    """
    raise NotImplementedError
