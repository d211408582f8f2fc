"""Finds plugins and their devices. A plugin that fails is set aside with its reason."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from ..errors import DeviceError
from . import hookspecs
from .info import GpuInfo
from .interfaces import Adapter, Backend

_BUNDLED = "bundled-"


@dataclass(eq=False)
class Plugin:
    name: str
    hooks: Any = None
    remedy: str = ""
    # Why it offers no device.
    problem: str = ""
    _devices: list[DeviceEntry] | None = None


@dataclass(frozen=True, eq=False)
class DeviceEntry:
    """A device as `litegpu.devices()` lists it."""

    id: str
    backend: str
    name: str
    kind: str
    info: GpuInfo = field(repr=False)
    _adapter: Adapter = field(repr=False)
    _plugin: Plugin = field(repr=False)
    _gl_context: Any = field(default=None, repr=False)


_lock = threading.RLock()
_installed: dict[str, Plugin] | None = None
_registered: dict[str, Plugin] = {}


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, DeviceError) else f"{type(error).__name__}: {error}"


def _adopt(implementation: object) -> Plugin:
    # A manager each, since a plugin's hooks apply to its own devices only.
    manager = pluggy.PluginManager("litegpu")
    manager.add_hookspecs(hookspecs)
    manager.register(implementation)
    backend = manager.hook.litegpu_backend()
    if not isinstance(backend, Backend):
        raise DeviceError("it has no litegpu_backend hook that returns a Backend")
    if backend.api_version != hookspecs.API_VERSION:
        problem = f"it is written for plugin API {backend.api_version}, and this is {hookspecs.API_VERSION}"
        return Plugin(backend.name, None, "install a release of it made for this litegpu", problem)
    return Plugin(backend.name, manager.hook, backend.remedy)


def _load_installed() -> dict[str, Plugin]:
    points = {point.name: point for point in metadata.entry_points(group="litegpu")}
    found: dict[str, Plugin] = {}
    # Bundled plugins come last, so that a separately installed one of the same name replaces them.
    for key in sorted(points, key=lambda key: (key.startswith(_BUNDLED), key)):
        name = key.removeprefix(_BUNDLED)
        if name in found:
            continue
        try:
            plugin = _adopt(points[key].load())
        except (Exception, SystemExit) as error:
            plugin = Plugin(name, None, "reinstall or remove it", f"it failed to load ({_describe(error)})")
        found.setdefault(plugin.name, plugin)
    return found


def plugins() -> dict[str, Plugin]:
    """Every known plugin by name, the disabled and the broken too."""
    global _installed
    with _lock:
        if _installed is None:
            _installed = _load_installed()
        found = {**_installed, **_registered}
    for name in os.environ.get("LITEGPU_DISABLE", "").replace(",", " ").split():
        if name in found:
            found[name] = Plugin(name, None, "take it out of LITEGPU_DISABLE", "it is disabled")
    return dict(sorted(found.items()))


def register_backend(implementation: object) -> str:
    """Adds a plugin in this process, in place of any of its name, and returns that name."""
    plugin = _adopt(implementation)
    with _lock:
        _registered[plugin.name] = plugin
    return plugin.name


def unregister_backend(name: str) -> None:
    with _lock:
        _registered.pop(name, None)


def devices_of(plugin: Plugin, gl_context: Any = None) -> list[DeviceEntry]:
    if plugin.hooks is None:
        return []
    implementations = plugin.hooks.litegpu_adapters.get_hookimpls()
    if not any("gl_context" in each.argnames for each in implementations):
        gl_context = None
    with _lock:
        if gl_context is not None:
            return _list(plugin, gl_context)
        if plugin._devices is None:
            plugin._devices = _list(plugin, None)
        return plugin._devices


def _list(plugin: Plugin, gl_context: Any) -> list[DeviceEntry]:
    try:
        adapters = plugin.hooks.litegpu_adapters(gl_context=gl_context) or []
        found = [
            DeviceEntry(f"{plugin.name}:{i}", plugin.name, a.info.name, a.info.kind, a.info, a, plugin, gl_context)
            for i, a in enumerate(adapters)
        ]
    except (Exception, SystemExit) as error:
        plugin.problem = _describe(error)
        return []
    plugin.problem = "" if found else "it found no device"
    return found
