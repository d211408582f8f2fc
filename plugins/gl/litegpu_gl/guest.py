"""Runs inside the caller's context, and leaves its state as it was."""

from __future__ import annotations

import atexit
import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from litegpu.plugin import DeviceError

from . import enums as GL
from .api import Api, Step
from .context import Context
from .current import Current, find_current, set_aside, surviving_x_errors

T = TypeVar("T")

_NOT_CURRENT = (
    "gl_context is not current on this thread and cannot be made so; call from the thread where it is current"
)

_STORAGE_QUERIES = GL.SHADER_STORAGE_BUFFER_BINDING, GL.SHADER_STORAGE_BUFFER_START, GL.SHADER_STORAGE_BUFFER_SIZE
_UNIFORM_QUERIES = GL.UNIFORM_BUFFER_BINDING, GL.UNIFORM_BUFFER_START, GL.UNIFORM_BUFFER_SIZE
# Those that moderngl and we bind buffers to, each with its query.
_TARGETS = [(GL.COPY_READ_BUFFER,) * 2, (GL.COPY_WRITE_BUFFER,) * 2, (GL.ARRAY_BUFFER, GL.ARRAY_BUFFER_BINDING)]

# At exit, a window's display may be closed before our objects are finalized.
_exiting = threading.Event()
atexit.register(_exiting.set)


class GuestContext(Context):
    borrowed = True

    def __init__(self, wrapper: Any) -> None:
        if not hasattr(wrapper, "mglo") or not hasattr(wrapper, "version_code"):
            raise DeviceError(f"gl_context must be a moderngl.Context, not {type(wrapper).__name__}")
        self._wrapper = wrapper
        self._lock = threading.RLock()
        # They belong to the caller's context, so that what another thread leaves is freed by any later model.
        self._disposals: deque[Callable[[], object]] = vars(wrapper).setdefault("_litegpu_disposals", deque())
        self._require_alive()
        # A twin, since in the caller's `gc_mode` our objects could be deleted on any thread, or after the context.
        self.mgl = copy.copy(wrapper)
        self.mgl.gc_mode, self.mgl.extra = None, vars(wrapper).setdefault("_litegpu_queries", [])
        self._native = self._identify()
        self._in_context(lambda: self._attach(Api(self._native.system.load)))

    def _alive(self) -> bool:
        # A released context's handle may since have been given to another.
        return type(self._wrapper.mglo).__name__ != "InvalidObject"

    def _require_alive(self) -> None:
        if not self._alive():
            raise DeviceError("gl_context has been released; close its models before releasing it")

    def _identify(self) -> Current:
        """moderngl does not tell its context's handle, so enter it and look."""
        maker, native = self._wrapper.mglo._context, find_current()
        if type(maker).__module__ == "x11" and (native is None or native.system.exclusive):
            # A GLX context that is not this thread's may be another's, and entering it could crash.
            native = None
        elif hasattr(maker, "standalone"):
            with set_aside(), surviving_x_errors():
                self._wrapper.__enter__()
                native = find_current()
        # Any other came from a loader, and stands for whatever is current.
        if native is None:
            raise DeviceError(_NOT_CURRENT)
        return native

    def _in_context(self, function: Callable[[], T]) -> T:
        if self._native.is_current():
            return function()
        with set_aside():
            if not (self._native.system.exclusive and self._native.enter()):
                raise DeviceError(_NOT_CURRENT)
            return function()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        def run() -> T:
            self._require_alive()
            return self._in_context(partial(self._run, function, args))

        if self._is_inside():
            raise DeviceError("gl_context is in use further up this thread, as by the code that a signal interrupted")
        for result in self._alone(run, self.patience):
            return result
        raise DeviceError(f"another thread has been using gl_context for {self.patience:g} s")

    def _is_inside(self) -> bool:
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _alone(self, function: Callable[[], T], patience: float) -> list[T]:
        """The result, or none if another thread keeps the lock. `with` has no patience, and Ctrl-C may come
        between any two other steps; so the lock says who holds it, and is let go twice."""
        try:
            try:
                return [function()] if self._lock.acquire(timeout=patience) else []
            finally:
                self._let_go()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        if self._is_inside():
            self._lock.release()

    def _run(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        gl = self.gl
        # Errors that the caller left unread would be taken for ours.
        gl.take_errors()
        self._drain()
        saved = [(target, gl.integer(query)) for target, query in _TARGETS]
        try:
            return function(*args)
        finally:
            for target, name in saved:
                gl.BindBuffer(target, name)

    def _drain(self) -> None:
        while self._disposals:
            self._disposals.popleft()()

    def dispose(self, function: Callable[[], object]) -> None:
        if _exiting.is_set() or not self._alive():
            return
        self._disposals.append(function)
        if self._native.is_current() and not self._is_inside():
            self._alone(self._drain, 0)

    def close(self) -> None:
        self.dispose(lambda: None)


@contextmanager
def bindings_kept(gl: Api, storage: int, uniform: int, textures: int) -> Iterator[None]:
    """Restores the program, and the first so many bindings of each kind. Samplers are unbound meanwhile."""
    program = gl.integer(GL.CURRENT_PROGRAM)
    undo = [
        *_buffer_bindings(gl, GL.SHADER_STORAGE_BUFFER, storage),
        *_buffer_bindings(gl, GL.UNIFORM_BUFFER, uniform),
        *_take_texture_units(gl, range(textures)),
    ]
    try:
        yield
    finally:
        for step in undo:
            step()
        # A program that was deleted while in use has gone by now.
        gl.UseProgram(program if gl.IsProgram(program) else 0)


def _buffer_bindings(gl: Api, target: int, count: int) -> Iterator[Step]:
    binding, start, size = _UNIFORM_QUERIES if target == GL.UNIFORM_BUFFER else _STORAGE_QUERIES
    for index in range(count):
        name = gl.integer(binding, index)
        if not name or not gl.IsBuffer(name):
            yield partial(gl.BindBufferBase, target, index, 0)
        elif length := gl.integer(size, index):
            yield partial(gl.BindBufferRange, target, index, name, gl.integer(start, index), length)
        else:
            yield partial(gl.BindBufferBase, target, index, name)
    if count:
        yield partial(gl.BindBuffer, target, gl.integer(binding))


def _take_texture_units(gl: Api, units: Sequence[int]) -> Iterator[Step]:
    if not units:
        return
    active = gl.integer(GL.ACTIVE_TEXTURE)
    for unit in units:
        gl.ActiveTexture(GL.TEXTURE0 + unit)
        yield partial(gl.ActiveTexture, GL.TEXTURE0 + unit)
        yield partial(gl.BindTexture, GL.TEXTURE_2D, gl.integer(GL.TEXTURE_BINDING_2D))
        yield partial(gl.BindSampler, unit, gl.integer(GL.SAMPLER_BINDING))
        gl.BindSampler(unit, 0)
    yield partial(gl.ActiveTexture, active)


@contextmanager
def plain_unpacking(gl: Api, unit: int) -> Iterator[None]:
    """For a texture upload from dense host memory, through a texture unit."""
    zeroed = [GL.UNPACK_ROW_LENGTH, GL.UNPACK_SKIP_ROWS, GL.UNPACK_SKIP_PIXELS] + [GL.UNPACK_SWAP_BYTES] * (not gl.es)
    undo: list[Step] = [partial(gl.PixelStorei, each, gl.integer(each)) for each in (*zeroed, *GL.PIXEL_ALIGNMENTS)]
    undo.append(partial(gl.BindBuffer, GL.PIXEL_UNPACK_BUFFER, gl.integer(GL.PIXEL_UNPACK_BUFFER_BINDING)))
    undo += _take_texture_units(gl, [unit])
    try:
        for setting in zeroed:
            gl.PixelStorei(setting, 0)
        gl.BindBuffer(GL.PIXEL_UNPACK_BUFFER, 0)
        yield
    finally:
        for step in undo:
            step()
