"""Which device a model gets."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import DeviceError
from ..options import Options
from .discovery import DeviceEntry, Plugin, devices_of, plugins
from .info import DEVICE_KINDS


class Needs(NamedTuple):
    """What a model asks of a device, as far as can be told before planning."""

    # At least this much memory.
    memory_bytes: int = 0
    # Its largest tensor. An operator whose tensor fits no buffer runs on the CPU.
    buffer_bytes: int = 0


def _merits(entry: DeviceEntry) -> list[tuple[int, str]]:
    """What ranks a device, weightiest first: a score, of which more is better, and its description."""
    info = entry.info
    in_context = info.shares_gl_buffers and entry.gl_context is not None
    kind = "software driver" if info.kind == "software" else f"{info.kind} GPU"
    return [
        (in_context, "runs in the caller's GL context" if in_context else ""),
        (-DEVICE_KINDS.index(info.kind), kind),
        (info.replays_recording, "replays a recording in one call" if info.replays_recording else ""),
        (info.matrix_shape is not None, "matrix units" if info.matrix_shape else ""),
        (info.subgroup_size > 0, "subgroups" if info.subgroup_size else ""),
        (info.memory_bytes, f"{info.memory_bytes >> 20} MiB" if info.memory_bytes else ""),
        (info.compute_units, f"{info.compute_units} compute units" if info.compute_units else ""),
    ]


def rank(entry: DeviceEntry) -> tuple[Any, ...]:
    """Sorts the best first. Capabilities decide; the name and id only keep ties stable."""
    return (*(-score for score, _ in _merits(entry)), entry.info.name, entry.id)


def explain(entry: DeviceEntry) -> str:
    """Why a device ranks where it does: what counts for it, weightiest first."""
    return ", ".join(description for _, description in _merits(entry) if description)


def devices() -> list[DeviceEntry]:
    """Every usable device, best first."""
    return sorted((entry for plugin in plugins().values() for entry in devices_of(plugin)), key=rank)


def why_missing(plugin: Plugin) -> str:
    return f"{plugin.name}: {plugin.problem}" + (f" ({plugin.remedy})" if plugin.remedy else "")


def why_skipped(plugin: Plugin) -> list[str]:
    return [f"{plugin.name}: {reason}" for reason in plugin.skipped]


def named_choice(options: Options) -> tuple[str | None, str | None]:
    """The backend and the device id that the user asked for, in the options or else in the environment."""
    backend, device = options.backend, options.device
    if backend is None and device is None:
        backend, device = os.environ.get("LITEGPU_BACKEND") or None, os.environ.get("LITEGPU_DEVICE") or None
    elif device is None and os.environ.get("LITEGPU_DEVICE", "").partition(":")[0] == backend:
        device = os.environ["LITEGPU_DEVICE"]
    if device is not None:
        owner = str(device).partition(":")[0]
        if owner == device or not isinstance(device, str):
            raise DeviceError(f"{device!r} is no device id; ids look like 'vk:0', and `litegpu devices` lists them")
        if backend not in (None, owner):
            raise DeviceError(f"device {device!r} does not belong to backend {backend!r}; give only one of the two")
        backend = owner
    return backend, device


def candidates(options: Options, needs: Needs | None = None) -> tuple[list[DeviceEntry], list[str]]:
    """The devices worth trying, best first, and why the others are not. A named backend or device is all there is."""
    needs = needs or Needs()
    backend, device = named_choice(options)
    known = plugins()
    if backend is not None:
        if backend not in known:
            raise DeviceError(f"unknown backend {backend!r}; the installed ones are: {', '.join(known) or 'none'}")
        known = {backend: known[backend]}
    listed: list[DeviceEntry] = []
    reasons = []
    for plugin in known.values():
        entries = devices_of(plugin, options.gl_context)
        listed += entries
        if not entries:
            reasons.append(why_missing(plugin))
            continue
        if device is not None and device not in [entry.id for entry in entries]:
            reasons.append(f"there is no device {device!r}, only {', '.join(entry.id for entry in entries)}")
        reasons += why_skipped(plugin)

    found = []
    for entry in sorted((entry for entry in listed if device in (None, entry.id)), key=rank):
        memory = _memory_of(entry, listed)
        if 0 < memory < needs.memory_bytes:
            have, need = memory >> 20, needs.memory_bytes >> 20
            reasons.append(f"{entry.id}: it has {have} MiB of memory, and the model needs {need} MiB")
        else:
            found.append(entry)

    def fitness(entry: DeviceEntry) -> tuple[Any, ...]:
        # Without cpu_fallback, a device with too small buffers comes last: its refusal names the operator.
        cramped = entry.info.max_buffer_bytes < needs.buffer_bytes
        context_and_kind = rank(entry)[:2]
        return (cramped and not options.cpu_fallback, *context_and_kind, cramped)

    return sorted(found, key=fitness), reasons


def _memory_of(entry: DeviceEntry, listed: Sequence[DeviceEntry]) -> int:
    """An API that does not tell a card's memory gives it no more than the others see."""
    if entry.info.memory_bytes or not entry.info.uuid:
        return entry.info.memory_bytes
    return max(other.info.memory_bytes for other in listed if other.info.uuid == entry.info.uuid)


def usable_devices(options: Options) -> list[DeviceEntry]:
    """Best first. If the user has named a backend or a device, there is at least one."""
    found, reasons = candidates(options)
    if not found and named_choice(options) != (None, None):
        raise DeviceError(f"the chosen device cannot be used: {'; '.join(reasons)}")
    return found


def find_devices(backend: str) -> list[DeviceEntry]:
    """Those that a backend's name or a device id stands for."""
    return usable_devices(Options(device=backend) if ":" in backend else Options(backend=backend))
