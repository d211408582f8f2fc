"""Raw calls into the OpenCL loader that pyopencl has loaded.

pyopencl makes an event for every launch, and generates and caches Python code for every kernel object.
So launches, kernels and programs go through here, and pyopencl keeps the rest.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import pyopencl as cl

from litegpu.plugin import DeviceError

# A driver call with its arguments bound; it returns a status.
Call = Callable[[], int]


def _open_loader() -> Any:
    """Several may be installed, and pyopencl's objects must go to the one that made them."""
    if sys.platform != "win32":
        # A lookup through a module also searches the libraries that it uses.
        return ctypes.CDLL(cl._cl.__file__)
    # The wheel brings its own, under a name with a hash. Any other build uses the system's.
    own = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl*.dll")
    return ctypes.WinDLL(str(next(own, "OpenCL")))


lib = _open_loader()

# No argtypes are set, since checking them costs more than the call. Sizes and pointers must be wrapped.
for _name in ("clCreateKernel", "clCreateProgramWithSource", "clCreateProgramWithBinary", "clLinkProgram"):
    getattr(lib, _name).restype = c_void_p
lib.clGetExtensionFunctionAddressForPlatform.restype = c_void_p

# pyopencl's destructors call the driver, which crashes once it is being unloaded and in a forked child. So its
# objects wait here for their release, in a table that even the interpreter's exit leaves alone.
_HELD: dict[int, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_HELD))


def hold(wrapper: Any) -> Any:
    _HELD[id(wrapper)] = wrapper
    return wrapper


def let_go(*wrappers: Any) -> None:
    for wrapper in wrappers:
        _HELD.pop(id(wrapper), None)


_OUT_OF_MEMORY = "out of memory; close other models or use a smaller batch"
_CAUSES: dict[int, str] = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: _OUT_OF_MEMORY,
    cl.status_code.OUT_OF_HOST_MEMORY: _OUT_OF_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE: _OUT_OF_MEMORY,
    cl.status_code.OUT_OF_RESOURCES: "the device is out of memory or was lost",
    cl.status_code.DEVICE_NOT_AVAILABLE: "the device is busy or was lost",
    cl.status_code.INVALID_COMMAND_QUEUE: "the device was lost; close its models and load them again",
}


def failure(status: int, action: str) -> DeviceError:
    codes: Any = cl.status_code
    name = codes.to_string(status, "status %d")
    return DeviceError(f"OpenCL could not {action}: {_CAUSES.get(status, 'the driver refused')} ({name})")


def check(status: int, action: str) -> None:
    if status:
        raise failure(status, action)


@contextmanager
def translated(action: str) -> Iterator[None]:
    """Turns pyopencl's errors into ours."""
    try:
        yield
    except cl.Error as error:
        raise failure(error.code, action) from None


def handle(wrapper: Any) -> c_void_p:
    """The driver's name for a pyopencl object, valid while that lives."""
    return c_void_p(wrapper.int_ptr)


def create(function: Any, action: str, *args: Any) -> c_void_p:
    """Calls a constructor whose last parameter receives the status."""
    status = c_int()
    made = function(*args, byref(status))
    check(status.value, action)
    return c_void_p(made)


def query(function: Any, *args: Any) -> bytes:
    """The answer of a clGet...Info function; empty if the driver has none."""
    size = c_size_t()
    if function(*args, c_size_t(0), None, byref(size)):
        return b""
    answer = ctypes.create_string_buffer(size.value)
    return b"" if function(*args, size, answer, None) else answer.raw
