"""Contexts without a window: through EGL, or on Windows through moderngl's own context maker."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache, partial
from typing import Any, Protocol

from litegpu.plugin import DeviceError

_NONE = 0x3038
_EXTENSIONS = 0x3055
_SURFACE_TYPE, _RENDERABLE_TYPE = 0x3033, 0x3040
_PLATFORM_DEVICE, _PLATFORM_SURFACELESS = 0x313F, 0x31DD
_MAJOR_VERSION, _MINOR_VERSION = 0x3098, 0x30FB
_LOSE_CONTEXT_ON_RESET = 0x31BF

# For each API: its EGL name, its config bit, the version, and the attribute that asks to be told of resets.
_APIS = {"desktop": (0x30A2, 0x8, (4, 3), 0x31BD), "es": (0x30A0, 0x40, (3, 1), 0x3138)}

_FUNCTIONS: dict[str, list[Any]] = {
    "eglBindAPI": [c_uint, c_uint],
    "eglChooseConfig": [c_uint, c_void_p, c_void_p, c_void_p, c_int, c_void_p],
    "eglCreateContext": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p],
    "eglDestroyContext": [c_uint, c_void_p, c_void_p],
    "eglGetDisplay": [c_void_p, c_void_p],
    "eglGetProcAddress": [c_void_p, c_char_p],
    "eglInitialize": [c_uint, c_void_p, c_void_p, c_void_p],
    "eglMakeCurrent": [c_uint, c_void_p, c_void_p, c_void_p, c_void_p],
    "eglQueryString": [c_char_p, c_void_p, c_int],
}


class Headless(Protocol):
    """A context that is current on the thread which made it, until `release`."""

    def load(self, name: str) -> int | None: ...

    def release(self) -> None: ...


def context_makers() -> list[Callable[[], Headless]]:
    """One for each device, in the driver's order."""
    if sys.platform == "win32":
        import glcontext

        return [partial(glcontext.default_backend(), mode="standalone", glversion=430)]
    choice = os.environ.get("LITEGPU_GL_API", "").lower()
    if choice and choice not in _APIS:
        raise DeviceError(f"LITEGPU_GL_API must be 'desktop' or 'es', not '{choice}'")
    return [partial(EglContext, display, [choice] if choice else list(_APIS)) for display in _displays()]


@contextmanager
def quiet_driver() -> Iterator[None]:
    """Mesa warns on stderr of each card that is not its own, unless told otherwise."""
    if "EGL_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["EGL_LOG_LEVEL"] = "fatal"
    try:
        yield
    finally:
        os.environ.pop("EGL_LOG_LEVEL", None)


@cache
def _egl() -> ctypes.CDLL:
    try:
        egl = ctypes.CDLL("libEGL.so.1")
    except OSError as error:
        raise DeviceError(f"the EGL library cannot be loaded ({error})") from None
    for name, (result, *args) in _FUNCTIONS.items():
        function = getattr(egl, name)
        function.restype, function.argtypes = result, args
    return egl


def _displays() -> list[int]:
    egl = _egl()
    extensions = (egl.eglQueryString(None, _EXTENSIONS) or b"").decode().split()

    def extension(name: bytes, *types: Any) -> Any:
        return ctypes.CFUNCTYPE(*types)(egl.eglGetProcAddress(name))

    displays = []
    if "EGL_EXT_platform_base" in extensions:
        get_display = extension(b"eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)
        if {"EGL_EXT_device_enumeration", "EGL_EXT_device_base"} & set(extensions):
            devices, count = (c_void_p * 64)(), c_int()
            extension(b"eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)(64, devices, byref(count))
            displays = [get_display(_PLATFORM_DEVICE, device, None) for device in devices[: count.value]]
        if not any(displays) and "EGL_MESA_platform_surfaceless" in extensions:
            displays = [get_display(_PLATFORM_SURFACELESS, None, None)]
    if not any(displays):
        displays = [egl.eglGetDisplay(None)]
    return [display for display in displays if display]


def _attributes(*values: int) -> ctypes.Array[c_int]:
    return (c_int * (len(values) + 1))(*values, _NONE)


class EglContext:
    """The first of `apis` that the display offers. The display is never terminated: others may share it."""

    def __init__(self, display: int, apis: list[str]) -> None:
        egl = _egl()
        self.display = display
        if not egl.eglInitialize(display, None, None):
            raise DeviceError(f"an EGL device failed to start (error {egl.eglGetError():#x})")
        self.handle = next(filter(None, map(self._create, apis)), None)
        if not self.handle:
            raise DeviceError("an EGL device offers neither OpenGL 4.3 nor OpenGL ES 3.1")
        if not egl.eglMakeCurrent(display, None, None, self.handle):
            error = egl.eglGetError()
            self.release()
            raise DeviceError(f"an EGL device cannot run without a window (error {error:#x})")

    def _create(self, api: str) -> int | None:
        egl = _egl()
        name, config_bit, (major, minor), on_reset = _APIS[api]
        if not egl.eglBindAPI(name):
            return None
        # If no config matches, it stays null, which EGL_KHR_no_config_context accepts.
        config, count = c_void_p(), c_int()
        wanted = _attributes(_SURFACE_TYPE, 0, _RENDERABLE_TYPE, config_bit)
        egl.eglChooseConfig(self.display, wanted, byref(config), 1, byref(count))
        version = (_MAJOR_VERSION, major, _MINOR_VERSION, minor)
        for attributes in (_attributes(*version, on_reset, _LOSE_CONTEXT_ON_RESET), _attributes(*version)):
            if handle := egl.eglCreateContext(self.display, config, None, attributes):
                return handle
        return None

    def load(self, name: str) -> int | None:
        return _egl().eglGetProcAddress(name.encode())

    def release(self) -> None:
        egl = _egl()
        egl.eglMakeCurrent(self.display, None, None, None)
        egl.eglDestroyContext(self.display, self.handle)
        egl.eglReleaseThread()
