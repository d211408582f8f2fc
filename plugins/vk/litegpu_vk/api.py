"""Vulkan's C API through the `vulkan` package's cffi declarations. Importing this opens the loader."""

from __future__ import annotations

import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

from litegpu.plugin import DeviceError

_LOADERS = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
    ],
}
_CAUSES = {
    "VK_ERROR_OUT_OF_HOST_MEMORY": "out of host memory",
    "VK_ERROR_OUT_OF_DEVICE_MEMORY": "out of device memory; close other models or use a smaller batch",
    "VK_ERROR_DEVICE_LOST": "the device was lost; close its models and load them again",
    "VK_ERROR_INCOMPATIBLE_DRIVER": "no Vulkan driver is installed",
}


class DeviceLost(DeviceError):
    """The device runs nothing any more, so all its objects may be destroyed."""


def _declarations() -> Any:
    """The package's `ffi` alone, whose place is private and so bounds the package's version.

    `import vulkan` fails unless the loader is on the default path, which Homebrew's is not. Its wrappers also take
    12 ms to import, and 0.2 s without cached bytecode.
    """
    package = importlib.util.find_spec("vulkan")
    spec = package and PathFinder.find_spec("vulkan._vulkancache", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise DeviceError("the Python package vulkan 1.3 is not installed")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def _open_loader() -> Any:
    names = _LOADERS.get(sys.platform, ["libvulkan.so.1"])
    for name in names:
        try:
            # cffi closes a library when Python exits, which would pull it from under the driver's threads.
            return ffi.dlopen(name, getattr(os, "RTLD_NODELETE", 0))
        except OSError:
            continue
    raise DeviceError(f"the Vulkan loader ({names[0]}) is not installed")


ffi = _declarations()
# The functions of Vulkan itself, and every enumerator.
vk = _open_loader()
NULL = ffi.NULL

_STRUCTURE_TYPES = {
    name.removeprefix("VK_STRUCTURE_TYPE").replace("_", ""): value
    for name, value in ffi.typeof("VkStructureType").relements.items()
}


@cache
def _layout(name: str) -> tuple[Any, dict[str, int], dict[str, Any]]:
    """The type of a pointer to a struct, its sType if it has one, and each pointer field as an array."""
    pointer = ffi.typeof(f"Vk{name}*")
    fields = {field: member.type for field, member in pointer.item.fields}
    tag = {"sType": _STRUCTURE_TYPES[name.upper()]} if "sType" in fields else {}
    arrays = {field: ffi.getctype(kind.item, "[]") for field, kind in fields.items() if kind.kind == "pointer"}
    return pointer, tag, arrays


def new(name: str, /, **fields: Any) -> Any:
    """A pointer to a zeroed `Vk<name>` with its sType set. A list given for a pointer becomes an array.

    C pointers own nothing, so the result keeps alive all that it was given.
    """
    pointer, tag, arrays = _layout(name)
    given = list(fields.values())
    for field, value in fields.items():
        if isinstance(value, list) and field in arrays:
            fields[field] = ffi.new(arrays[field], value)
    # The destructor only holds them. It runs no Python code, in which Ctrl-C would be raised and then dropped.
    return ffi.gc(ffi.new(pointer, {**tag, **fields}), partial(operator.is_, (given, fields)))


def chain(*structs: Any) -> Any:
    """Links structs by pNext, and returns the first. The caller keeps them alive."""
    head = NULL
    for struct in reversed(structs):
        struct.pNext, head = head, struct
    return head


def strings(names: list[str]) -> list[Any]:
    return [ffi.new("char[]", name.encode()) for name in names]


def text(characters: Any) -> str:
    return ffi.string(characters).decode(errors="replace")


def check(result: int, action: str) -> None:
    if result < 0:
        code = ffi.string(ffi.cast("VkResult", result))
        cause = f"{_CAUSES[code]} ({code})" if code in _CAUSES else code
        kind = DeviceLost if result == vk.VK_ERROR_DEVICE_LOST else DeviceError
        raise kind(f"Vulkan could not {action}: {cause}")


def fetch(kind: str, function: Callable[..., int | None], *args: Any) -> Any:
    """The `Vk<kind>` that `function` writes through its last parameter."""
    out = ffi.new(f"Vk{kind}*")
    check(function(*args, out) or 0, f"make a Vk{kind}")
    return out[0]


def fetch_all(kind: str, function: Callable[..., int | None], *args: Any) -> Any:
    """The array of `Vk<kind>` from a function that is called twice, first for the count."""
    count = ffi.new("uint32_t*")
    check(function(*args, count, NULL) or 0, f"list each Vk{kind}")
    tag = {"sType": _STRUCTURE_TYPES[kind.upper()]} if kind.upper() in _STRUCTURE_TYPES else None
    items = ffi.new(f"Vk{kind}[]", [tag] * count[0] if tag else count[0])
    check(function(*args, count, items) or 0, f"list each Vk{kind}")
    return items if count[0] == len(items) else ffi.new(f"Vk{kind}[]", list(items[0 : count[0]]))


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12
