"""glslang as the Slang project wraps it. On Windows, the slangpy wheel is the one that brings a compiler."""

from __future__ import annotations

import ctypes
import importlib.util
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

_COMPUTE_STAGE = 6
_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)


class _Request(ctypes.Structure):
    """glslang_CompileRequest_1_1. Zeros ask for SPIR-V, neither optimised nor with debug information."""

    _fields_ = (
        ("size", c_size_t),
        ("path", c_char_p),
        ("begin", c_void_p),
        ("end", c_void_p),
        ("log", _Sink),
        ("log_data", c_void_p),
        ("output", _Sink),
        ("output_data", c_void_p),
        ("stage", c_int),
        ("action", c_uint),
        ("optimization", c_uint),
        ("debug_information", c_uint),
        ("target_name", c_char_p),
        ("spirv_version", c_int * 3),
    )


@cache
def load() -> Any:
    """The library's function, or None. The package itself, which is large, is never imported."""
    package = importlib.util.find_spec("slangpy")
    for folder in (package and package.submodule_search_locations) or ():
        for path in Path(folder).glob("*slang-glslang*"):
            with suppress(OSError, AttributeError):
                return ctypes.CDLL(str(path)).glslang_compile_1_1
    return None


def compile_compute(function: Any, source: str, spirv_minor: int) -> tuple[bytes, bytes]:
    """The SPIR-V, which is empty if the source is wrong, and the log."""
    text, spirv, log = ctypes.create_string_buffer(source.encode()), bytearray(), bytearray()
    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"kernel",
        begin=ctypes.addressof(text),
        end=ctypes.addressof(text) + len(text) - 1,
        log=_Sink(lambda data, size, _: log.extend(ctypes.string_at(data, size))),
        output=_Sink(lambda data, size, _: spirv.extend(ctypes.string_at(data, size))),
        stage=_COMPUTE_STAGE,
        spirv_version=(1, spirv_minor, 0),
    )
    failed = function(ctypes.byref(request))
    return b"" if failed else bytes(spirv), bytes(log)
