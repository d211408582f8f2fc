"""OpenGL's functions through ctypes.

moderngl has no fences, mapping, multi-bind or program binaries, and makes each new context its default.
"""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_int64, c_ssize_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any

from litegpu.plugin import DeviceError

from . import enums as GL

# The address of a function, given its full name; 0 or None if it is missing.
Loader = Callable[[str], int | None]
Step = Callable[[], object]

if sys.platform == "win32":
    _PROTOTYPE = _PROTOTYPE_HOLDING_GIL = ctypes.WINFUNCTYPE
else:
    _PROTOTYPE, _PROTOTYPE_HOLDING_GIL = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE

_TYPES: dict[str, Any] = {
    "-": None,
    "b": c_ubyte,
    "i": c_int,
    "u": c_uint,
    "z": c_ssize_t,
    "q": c_uint64,
    "p": c_void_p,
    "s": c_char_p,
}

# The result's type, then the arguments'.
_SIGNATURES = {
    "ActiveTexture": "- u",
    "AttachShader": "- uu",
    "BindBuffer": "- uu",
    "BindBufferBase": "- uuu",
    "BindBufferRange": "- uuuzz",
    "BindBuffersRange": "- uuippp",
    "BindSampler": "- uu",
    "BindTexture": "- uu",
    "BufferData": "- uzpu",
    "BufferStorage": "- uzpu",
    "BufferSubData": "- uzzp",
    "ClientWaitSync": "u puq",
    "CompileShader": "- u",
    "CopyBufferSubData": "- uuzzz",
    "CreateProgram": "u ",
    "CreateShader": "u u",
    "DeleteBuffers": "- ip",
    "DeleteProgram": "- u",
    "DeleteQueries": "- ip",
    "DeleteShader": "- u",
    "DeleteSync": "- p",
    "DeleteTextures": "- ip",
    "DetachShader": "- uu",
    "DispatchCompute": "- uuu",
    "FenceSync": "p uu",
    "Flush": "- ",
    "GenBuffers": "- ip",
    "GenQueries": "- ip",
    "GenTextures": "- ip",
    "GetBufferParameteri64v": "- uup",
    "GetError": "u ",
    "GetInteger64i_v": "- uup",
    "GetInteger64v": "- up",
    "GetIntegerv": "- up",
    "GetProgramBinary": "- uippp",
    "GetProgramInfoLog": "- uipp",
    "GetProgramiv": "- uup",
    "GetQueryObjectui64v": "- uup",
    "GetShaderInfoLog": "- uipp",
    "GetString": "s u",
    "GetStringi": "s uu",
    "GetUnsignedBytei_vEXT": "- uup",
    "IsBuffer": "b u",
    "IsProgram": "b u",
    "LinkProgram": "- u",
    "MapBufferRange": "p uzzu",
    "MaxShaderCompilerThreadsARB": "- u",
    "MaxShaderCompilerThreadsKHR": "- u",
    "MemoryBarrier": "- u",
    "PixelStorei": "- ui",
    "ProgramBinary": "- uupi",
    "ProgramParameteri": "- uui",
    "QueryCounter": "- uu",
    "ShaderSource": "- uipp",
    "TexParameteri": "- uui",
    "TexStorage2D": "- uiuii",
    "TexSubImage2D": "- uiiiiiuup",
    "UnmapBuffer": "b u",
    "UseProgram": "- u",
}

# OpenGL ES has these only through extensions.
_EXT_ON_ES = {"BufferStorage", "DeleteQueries", "GenQueries", "GetQueryObjectui64v", "QueryCounter"}

_SOFTWARE = re.compile(r"llvmpipe|softpipe|swrast|swiftshader|software|basic render", re.IGNORECASE)


class Api:
    """One context's functions, as attributes without the gl prefix. It must be current for every use."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._bare: dict[str, Any] = {}
        self._lost = False
        self.es = False

        self.version_text = self.string(GL.VERSION)
        self.renderer = self.string(GL.RENDERER)
        self.es = self.version_text.startswith("OpenGL ES")
        numbers = re.search(r"(\d+)\.(\d+)", self.version_text)
        self.version = (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)
        if self.version < ((3, 1) if self.es else (4, 3)):
            raise DeviceError(
                f"{self.renderer} offers '{self.version_text}', but compute shaders need OpenGL 4.3 or OpenGL ES 3.1"
            )
        self.software = bool(_SOFTWARE.search(self.renderer))
        # NVIDIA's own driver, not Mesa's for its cards.
        self.nvidia = "NVIDIA" in self.version_text
        self.extensions = {
            self.GetStringi(GL.EXTENSIONS, index).decode() for index in range(self.integer(GL.NUM_EXTENSIONS))
        }
        modern = not self.es and self.version >= (4, 4)
        self.multi_bind = modern or self.has("ARB_multi_bind")
        self.buffer_storage = modern or self.has("ARB_buffer_storage") or self.has("EXT_buffer_storage")
        self.timestamps = not self.es or self.has("EXT_disjoint_timer_query")

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        types = [_TYPES[letter] for letter in _SIGNATURES[name].replace(" ", "")]
        function = _PROTOTYPE(*types)(self._address(name))
        setattr(self, name, function)
        return function

    def _address(self, name: str) -> int:
        full_name = f"gl{name}EXT" if self.es and name in _EXT_ON_ES else f"gl{name}"
        address = self._loader(full_name)
        if not address:
            raise DeviceError(f"the OpenGL driver lacks {full_name}")
        return address

    def step(self, name: str, *args: Any) -> Step:
        """A call without a result, prepared so that repeating it converts nothing."""
        if sys.platform == "win32":
            return partial(getattr(self, name), *args)
        if name not in self._bare:
            # A GPU's driver only queues the call, and winning the GIL back can take milliseconds.
            prototype = _PROTOTYPE if self.software else _PROTOTYPE_HOLDING_GIL
            self._bare[name] = prototype(None)(self._address(name))
        letters = _SIGNATURES[name].split(" ")[1]
        prepared = [_TYPES[letter].from_param(arg) for letter, arg in zip(letters, args, strict=True)]
        return partial(self._bare[name], *prepared)

    def has(self, extension: str) -> bool:
        return f"GL_{extension}" in self.extensions

    def string(self, name: int) -> str:
        return (self.GetString(name) or b"").decode(errors="replace")

    def integer(self, name: int, index: int | None = None) -> int:
        value = c_int64()
        if index is None:
            self.GetInteger64v(name, byref(value))
        else:
            self.GetInteger64i_v(name, index, byref(value))
        return value.value

    def generate(self, function: Any) -> int:
        name = c_uint()
        function(1, byref(name))
        return name.value

    def delete(self, function: Any, name: int) -> None:
        function(1, byref(c_uint(name)))

    def take_errors(self) -> list[int]:
        errors: list[int] = []
        # A lost context reports its error for ever.
        while len(errors) < 8 and (error := self.GetError()):
            errors.append(error)
        self._lost = self._lost or GL.CONTEXT_LOST in errors
        return errors

    def check(self, doing: str) -> None:
        """Raises what went wrong since the last check."""
        errors = self.take_errors()
        if self._lost:
            raise DeviceError(f"{self.renderer} was lost or reset while {doing}; close its models and load them again")
        if GL.OUT_OF_MEMORY in errors:
            raise DeviceError(
                f"{self.renderer} ran out of memory while {doing}; close other models or use a smaller batch"
            )
        if errors:
            raise DeviceError(f"OpenGL error {errors[0]:#06x} on {self.renderer} while {doing}")
