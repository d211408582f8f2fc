"""Finds plugins and their devices. A plugin that fails is set aside with its reason."""

from __future__ import annotations

import os
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from numbers import Integral
from typing import Any

import pluggy

from ..errors import DeviceError, Error, InputError
from . import hookspecs
from .info import DEVICE_KINDS, GpuInfo
from .interfaces import Adapter, Backend
from .process import new_lock, starting_drivers

_BUNDLED = "bundled-"


@dataclass(eq=False)
class Plugin:
    name: str
    hooks: Any = None
    remedy: str = ""
    # Why it offers no device.
    problem: str = ""
    _devices: list[DeviceEntry] | None = None
    # It is no backend, and its passes and kernels are for every device.
    extends: bool = False
    # Why it has left out devices that it met.
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class DeviceEntry:
    """A device as `litegpu.devices()` lists it."""

    id: str
    backend: str
    name: str
    kind: str
    info: GpuInfo = field(repr=False)
    adapter: Adapter = field(repr=False)
    plugin: Plugin = field(repr=False)
    gl_context: Any = field(default=None, repr=False)


_lock = new_lock()
_registered: dict[str, Plugin] = {}
_skipped: ContextVar[list[str]] = ContextVar("skipped")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _identify(implementation: object) -> Backend | None:
    """Asks a plugin who it is, before holding it to hook signatures that may not be its version's.

    None if it has only passes or kernels.
    """
    manager = pluggy.PluginManager("litegpu")
    manager.register(implementation)
    if (names := set(vars(manager.hook))) and names <= {"litegpu_passes", "litegpu_kernels"}:
        return None
    hook = getattr(manager.hook, "litegpu_backend", None)
    found = [each.function(*[None] * len(each.argnames)) for each in (hook.get_hookimpls() if hook else ())]
    if not found or not isinstance(found[0], Backend):
        raise InputError(
            "it has no litegpu_backend hook, marked with @hookimpl, that returns a Backend, nor only passes or kernels"
        )
    if not isinstance(found[0].name, str) or not re.fullmatch(r"[\w.-]+", found[0].name):
        raise InputError(f"its name, {found[0].name!r}, must be made of letters, digits, '_', '.' and '-'")
    return found[0]


def _adopt(implementation: object, name: str) -> Plugin:
    """A backend has a name of its own."""
    backend = _identify(implementation)
    if backend is not None and backend.api_version != hookspecs.API_VERSION:
        problem = f"it is written for plugin API {backend.api_version}, and this is {hookspecs.API_VERSION}"
        return Plugin(backend.name, None, "install a release of it made for this litegpu", problem)
    # A manager each, since a backend's hooks apply to its own devices only.
    manager = pluggy.PluginManager("litegpu")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(implementation)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise InputError(f"a hook does not match the plugin API: {' '.join(str(error).split())}") from error
    return Plugin(backend.name, manager.hook, backend.remedy) if backend else Plugin(name, manager.hook, extends=True)


@cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    points = {point.name: point for point in metadata.entry_points(group="litegpu")}
    # A separately installed plugin replaces the bundled one of its name.
    replaced = {_BUNDLED + key for key in points}
    keys = sorted(points.keys() - replaced, key=lambda key: (key.startswith(_BUNDLED), key))
    return {key.removeprefix(_BUNDLED): points[key] for key in keys}


@cache
def _load(name: str) -> Plugin:
    try:
        return _adopt(_entry_points()[name].load(), name)
    except (Exception, SystemExit) as error:
        return Plugin(name, None, "reinstall or remove it", f"it failed to load ({_describe(error)})")


def plugins() -> dict[str, Plugin]:
    """Every known backend by name, and every plugin that is disabled or broken."""
    return {name: plugin for name, plugin in _all_plugins().items() if not plugin.extends}


def extensions() -> list[Plugin]:
    """The plugins that have only passes or kernels, in the order of their names."""
    return [plugin for plugin in _all_plugins().values() if plugin.extends]


def _all_plugins() -> dict[str, Plugin]:
    disabled = set(os.environ.get("LITEGPU_DISABLE", "").replace(",", " ").split())
    found: dict[str, Plugin] = {}
    with _lock:
        for name in _entry_points():
            # A disabled plugin is not even imported, in case that is what goes wrong.
            plugin = Plugin(name) if name in disabled else _load(name)
            found.setdefault(plugin.name, plugin)
        found.update(_registered)
    for name in disabled & found.keys():
        found[name] = Plugin(name, None, "take it out of LITEGPU_DISABLE", "it is disabled")
    return dict(sorted(found.items()))


def register_backend(implementation: object) -> str:
    """Adds a module or object with hooks to this process, in place of any plugin of its name, and returns that name."""
    try:
        plugin = _adopt(implementation, getattr(implementation, "__name__", type(implementation).__name__))
    except InputError as error:
        raise InputError(f"{implementation!r} is no litegpu plugin: {error}") from error
    with _lock:
        _registered[plugin.name] = plugin
    return plugin.name


def unregister_backend(name: str) -> None:
    """Undoes `register_backend`. Models that are already loaded keep their device."""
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


def skip_device(reason: str) -> None:
    """For `litegpu_adapters`, when it leaves out a device or a driver. A user who misses the GPU is told the reason."""
    if reason not in (reasons := _skipped.get([])):
        reasons.append(reason)


def _check_info(info: GpuInfo) -> None:
    """What cannot be ranked would stop every other plugin's devices from being listed."""
    if info.kind not in DEVICE_KINDS:
        raise DeviceError(f"it lists a device of kind {info.kind!r}, which is none of {', '.join(DEVICE_KINDS)}")
    for name, default in vars(GpuInfo(name="", kind="software", driver_version="")).items():
        wanted = str if isinstance(default, str) else Integral
        if default is not None and not isinstance(getattr(info, name), wanted):
            raise DeviceError(f"it lists a device whose GpuInfo.{name} is {getattr(info, name)!r}")


def _list(plugin: Plugin, gl_context: Any) -> list[DeviceEntry]:
    found: list[DeviceEntry] = []
    with starting_drivers(found):
        found += _ask(plugin, gl_context)
    return found


def _ask(plugin: Plugin, gl_context: Any) -> list[DeviceEntry]:
    plugin.skipped = []
    asking = _skipped.set(plugin.skipped)
    try:
        adapters = plugin.hooks.litegpu_adapters(gl_context=gl_context) or []
        found = [
            DeviceEntry(f"{plugin.name}:{i}", plugin.name, a.info.name, a.info.kind, a.info, a, plugin, gl_context)
            for i, a in enumerate(adapters)
        ]
        for entry in found:
            _check_info(entry.info)
    except (Exception, SystemExit) as error:
        plugin.problem = _describe(error)
        return []
    finally:
        _skipped.reset(asking)
    plugin.problem = "" if found else "; ".join(plugin.skipped) or "it found no device"
    return found
