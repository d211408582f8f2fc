"""Finds out which context is current on this thread, through EGL, GLX or WGL, and changes it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_void_p
from dataclasses import dataclass
from typing import Any

_EGL_DRAW, _EGL_READ = 0x3059, 0x305A


def _function(library: Any, name: str, result: Any, *args: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, args
    return function


@dataclass(frozen=True)
class Current:
    """A context, with the display and surfaces that it was current on."""

    system: WindowSystem
    context: int
    display: int | None
    draw: int | None = None
    read: int | None = None

    def is_current(self) -> bool:
        return self.system.context() == self.context

    def enter(self) -> bool:
        return self.system.make_current(self.display, self.draw, self.read, self.context)

    def leave(self) -> None:
        self.system.make_current(self.display, None, None, None)


class WindowSystem:
    # It refuses to make a context current while another thread has it.
    exclusive = True

    def __init__(
        self, library: Any, prefix: str, display: str = "GetCurrentDisplay", load: str = "GetProcAddress"
    ) -> None:
        self._library = library
        # Returns the handle of this thread's context, or None.
        self.context = _function(library, f"{prefix}GetCurrentContext", c_void_p)
        self._display = _function(library, prefix + display, c_void_p)
        self._load = _function(library, prefix + load, c_void_p, c_char_p)

    def describe(self, context: int) -> Current:
        return Current(self, context, self._display(), *self._surfaces())

    def _surfaces(self) -> list[int | None]:
        return []

    def make_current(self, *handles: int | None) -> bool:
        """Takes a display, the surfaces to draw and to read, and a context."""
        raise NotImplementedError

    def load(self, name: str) -> int | None:
        return self._load(name.encode())


class _Egl(WindowSystem):
    def __init__(self, library: Any) -> None:
        super().__init__(library, "egl")
        self._surface = _function(library, "eglGetCurrentSurface", c_void_p, c_int)
        self._make = _function(library, "eglMakeCurrent", c_int, *[c_void_p] * 4)

    def _surfaces(self) -> list[int | None]:
        return [self._surface(_EGL_DRAW), self._surface(_EGL_READ)]

    def make_current(self, *handles: int | None) -> bool:
        return bool(self._make(*handles))


class _Glx(WindowSystem):
    # Mesa lets two threads into one context, where they would corrupt its state.
    exclusive = False

    def __init__(self, library: Any) -> None:
        super().__init__(library, "glX", load="GetProcAddressARB")
        self._make = _function(library, "glXMakeContextCurrent", c_int, *[c_void_p] * 4)

    def _surfaces(self) -> list[int | None]:
        return [_function(self._library, f"glXGetCurrent{which}Drawable", c_void_p)() for which in ("", "Read")]

    def make_current(self, *handles: int | None) -> bool:
        with surviving_x_errors():
            return bool(self._make(*handles))


class _Wgl(WindowSystem):
    def __init__(self, library: Any) -> None:
        super().__init__(library, "wgl", display="GetCurrentDC")
        self._make = _function(library, "wglMakeCurrent", c_int, c_void_p, c_void_p)

    def make_current(self, *handles: int | None) -> bool:
        return bool(self._make(handles[0], handles[-1]))

    def load(self, name: str) -> int | None:
        # OpenGL 1.1's functions come from the library itself.
        return super().load(name) or ctypes.cast(getattr(self._library, name, 0), c_void_p).value


_libraries: dict[str, Any] = {}
_systems: dict[str, WindowSystem] = {}


def _loaded(name: str) -> Any:
    """The library if the process already uses it, else None."""
    if name not in _libraries:
        try:
            if sys.platform == "win32":
                _libraries[name] = ctypes.WinDLL(name)
            else:
                _libraries[name] = ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            return None
    return _libraries[name]


def find_current() -> Current | None:
    candidates: dict[str, Any] = {"libEGL.so.1": _Egl, "libGLX.so.0": _Glx, "libGL.so.1": _Glx}
    for name, kind in ({"opengl32.dll": _Wgl} if sys.platform == "win32" else candidates).items():
        if name not in _systems and (library := _loaded(name)):
            _systems[name] = kind(library)
        if name in _systems and (context := _systems[name].context()):
            return _systems[name].describe(context)
    return None


_IGNORE = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda display, event: 0)


@contextmanager
def surviving_x_errors() -> Iterator[None]:
    """Xlib ends the process when GLX refuses a context, unless a handler is set."""
    x11 = _loaded("libX11.so.6")
    set_handler = _function(x11, "XSetErrorHandler", c_void_p, c_void_p) if x11 else lambda handler: None
    previous = set_handler(_IGNORE)
    try:
        yield
    finally:
        set_handler(previous)


@contextmanager
def set_aside() -> Iterator[Current | None]:
    """Leaves the thread without a context, and afterwards puts back the one it had."""
    previous = find_current()
    try:
        if previous:
            previous.leave()
        yield previous
    finally:
        # EGL and GLX refuse to replace each other's context.
        if entered := find_current():
            entered.leave()
        if previous:
            previous.enter()
