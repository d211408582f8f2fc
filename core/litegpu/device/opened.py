"""An open device, shared by all the models on it, with the programs compiled for it."""

from __future__ import annotations

import ctypes
import os
import platform
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..backend.discovery import DeviceEntry, extensions
from ..backend.interfaces import Buffer, Device, Job, Program, ProgramSource, Resource
from ..backend.process import check_not_forked, new_lock, run_when_safe
from ..backend.shader import Shader
from ..errors import DeviceError, Error, UnsupportedError
from ..graph import Graph
from ..kernels.toolkit.registry import Build
from ..version import __version__
from .cache import Cache
from .code_digests import digest_of_object
from .lane_check import lanes_multiply
from .leases import Pool

ResourceT = TypeVar("ResourceT", bound=Resource)


def out_of_memory(error: MemoryError) -> DeviceError:
    detail = f" ({error})" if str(error) else ""
    return DeviceError(f"out of memory{detail}; close other models or use a smaller batch")


class CompileError(DeviceError):
    """The device cannot build a model's kernels, though another might."""


class Context:
    """The device is released when the last reference to this goes."""

    def __init__(self, entry: DeviceEntry) -> None:
        self.entry = entry
        self.device = entry.adapter.open()
        self.info = self.device.info
        self.pid = os.getpid()
        # As reports name it.
        self.listed: DeviceEntry | None = entry
        info = entry.info
        # Starts the name of all that is cached for it.
        self.identity = repr(
            (__version__, platform.machine(), entry.backend, info.vendor, info.name, info.driver_version)
        )
        # Programs that were compiled from source, and that were made from a binary.
        self.compiled = self.restored = 0
        self.alive: set[Resource] = set()
        self.pool = Pool()
        self._programs: dict[str, Program] = {}
        self._users: Counter[str] = Counter()
        # Never held during a compile, so that other models can load and close meanwhile.
        self._lock = new_lock()
        # Something has failed since the device was last seen to work.
        self._suspect = False
        weakref.finalize(self, _retire, self.device, self.pid).atexit = False

    @property
    def forked(self) -> bool:
        return self.pid != os.getpid()

    @cached_property
    def dialect_digest(self) -> str | None:
        return digest_of_object(self.device.dialect)

    @cached_property
    def lanes_multiply(self) -> bool:
        with self.guard():
            return lanes_multiply(self.device)

    def _hooks(self) -> list[Any]:
        return [plugin.hooks for plugin in (self.entry.plugin, *extensions())]

    def own_passes(self) -> Sequence[Callable[[Graph], Graph]]:
        return tuple(each for hooks in self._hooks() for each in hooks.litegpu_passes(info=self.info) or ())

    def own_kernels(self) -> Mapping[str, Sequence[Build]]:
        """For each operator, those to try in turn."""
        found: dict[str, list[Build]] = {}
        for hooks in self._hooks():
            for op, build in (hooks.litegpu_kernels(info=self.info) or {}).items():
                found.setdefault(op, []).append(build)
        return found

    def failure(self, error: Exception) -> BaseException:
        """What to raise for an exception out of the plugin."""
        # Ctrl-C in the middle of one of Python's waits for a thread may come out as a misused lock.
        if type(error) is RuntimeError and " lock" in str(error) and isinstance(error.__context__, KeyboardInterrupt):
            return error.__context__
        self._suspect = self._suspect or not isinstance(error, UnsupportedError)
        # An assertion marks a bug, which nobody should take for the driver's refusal and work around.
        if isinstance(error, Error | AssertionError):
            return error
        if isinstance(error, MemoryError):
            translated = out_of_memory(error)
        else:
            translated = DeviceError(f"{self.entry.id} ({self.info.name}) failed: {type(error).__name__}: {error}")
        translated.__cause__ = error
        return translated

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Goes around calls into the plugin."""
        try:
            yield
        except Exception as error:
            raise self.failure(error)  # noqa: B904

    def is_lost(self) -> bool:
        """APIs report a loss in many ways, so after any failure a word is sent there and back."""
        if self._suspect:
            with suppress(Exception):
                self._suspect = not _echoes(self.device)
        return self._suspect

    def track(self, resource: ResourceT) -> ResourceT:
        self.alive.add(resource)
        return resource

    def release(self, resource: Resource, after_work: bool = False) -> None:
        # A forked child must leave its parent's driver alone, even through a binding's destructors.
        if not self.forked:
            self.alive.discard(resource)
            if after_work and isinstance(resource, Buffer):
                with suppress(Exception), self.guard():
                    resource.read(0, np.empty(4, np.uint8))
            # One refusal must not keep the rest from being freed.
            with suppress(Exception), self.guard():
                resource.release()

    def acquire_programs(self, shaders: Mapping[str, Shader], cache: Cache) -> dict[str, Program]:
        """A program for each source text, to be handed back through `release_programs`."""
        with self._lock:
            self._users.update(shaders.keys())
            missing = [text for text in shaders if text not in self._programs]
        try:
            binaries = zip(missing, cache.get_all(self.identity + text for text in missing), strict=True)
            sources = [ProgramSource(shaders[text], text, binary) for text, binary in binaries]
            made = self._compile(sources) if sources else []
            with self._lock:
                for text, program in zip(missing, made, strict=True):
                    # Another thread may have compiled the same text meanwhile.
                    if self._programs.setdefault(text, self.track(program)) is not program:
                        self.release(program)
                restored = sum(program.from_binary for program in made)
                self.restored += restored
                self.compiled += len(made) - restored
                cache.compiled += len(made) - restored
                programs = {text: self._programs[text] for text in shaders}
            # A fresh binary takes the place of one that the driver has refused.
            fresh = {text for text, program in zip(missing, made, strict=True) if not program.from_binary}
            absent = set(cache.not_on_disk(self.identity + text for text in programs if text not in fresh))
            if cache.persists:
                cache.put(
                    self.binaries({t: p for t, p in programs.items() if t in fresh or self.identity + t in absent})
                )
            return programs
        except BaseException:
            self.release_programs(shaders)
            raise

    def _compile(self, sources: Sequence[ProgramSource]) -> list[Program]:
        try:
            with self.guard():
                return self.device.compile(sources)
        except DeviceError as error:
            raise CompileError(str(error)) from error.__cause__ or error

    def binaries(self, programs: Mapping[str, Program]) -> dict[str, bytes]:
        """By their names in a cache."""
        with self.guard():
            return {self.identity + text: binary for text, program in programs.items() if (binary := program.binary())}

    def release_programs(self, texts: Iterable[str]) -> None:
        with self._lock:
            for text in texts:
                self._users[text] -= 1
                if not self._users[text]:
                    del self._users[text]
                    if text in self._programs:
                        self.release(self._programs.pop(text))


def _echoes(device: Device) -> bool:
    sent, received = np.arange(1, 5, dtype=np.uint8), np.zeros(4, np.uint8)
    buffer = device.allocate(16)
    try:
        recording = device.record(Job((buffer.view(0, 4),), (), (buffer.view(0, 4),)))
        try:
            recording.run([sent], [received])
        finally:
            recording.release()
    finally:
        buffer.release()
    return np.array_equal(sent, received)


def _retire(device: Device, pid: int) -> None:
    def release() -> None:
        with suppress(Exception), _opening:
            device.release()

    if os.getpid() == pid:
        run_when_safe(release)


_open: weakref.WeakValueDictionary[object, Context] = weakref.WeakValueDictionary()
# Starting a device costs far more than keeping it. One inside a caller's GL context goes with its last user.
_kept: dict[object, Context] = {}
_all: weakref.WeakSet[Context] = weakref.WeakSet()
_opening = new_lock()


def open_context(entry: DeviceEntry) -> Context:
    """The device's one context, or a new one if that was lost. Hold on to it for as long as the device is used."""
    check_not_forked()
    key = entry if entry.gl_context is None else (entry.plugin, id(entry.gl_context))
    with _opening:
        context = _open.get(key)
        if context is not None and not context.is_lost():
            return context
        try:
            context = _open[key] = Context(entry)
        except DeviceError:
            raise
        except Exception as error:
            raise DeviceError(f"{type(error).__name__}: {error}") from error
        _all.add(context)
        if entry.gl_context is None:
            _kept[key] = context
        return context


def _disown_after_fork() -> None:
    """Keeps the parent's driver objects for ever, since their destructors would call the driver."""
    for context in _all:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
