"""An open device, shared by all the models on it, with the programs compiled for it."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ..backend.discovery import DeviceEntry
from ..backend.interfaces import Program, ProgramSource, Resource
from ..codegen.dialect import Shader
from ..errors import DeviceError
from .cache import BinaryCache

ResourceT = TypeVar("ResourceT", bound=Resource)


class Context:
    def __init__(self, entry: DeviceEntry) -> None:
        self.entry = entry
        self.device = entry._adapter.open()
        self.info = self.device.info
        self.pid = os.getpid()
        # Programs that were compiled from source, and that were made from a binary.
        self.compiled = self.restored = 0
        self.alive: set[Resource] = set()
        self._programs: dict[str, Program] = {}
        self._users: Counter[str] = Counter()
        self._lock = threading.RLock()

    def track(self, resource: ResourceT) -> ResourceT:
        self.alive.add(resource)
        return resource

    def release(self, resource: Resource) -> None:
        self.alive.discard(resource)
        # A forked child must leave its parent's driver alone.
        if os.getpid() == self.pid:
            resource.release()

    def acquire_programs(self, shaders: Mapping[str, Shader], cache: BinaryCache) -> dict[str, Program]:
        """A program for each source text, to be handed back through `release_programs`."""
        with self._lock:
            missing = [text for text in shaders if text not in self._programs]
            sources = [ProgramSource(shaders[text], text, cache.get(text)) for text in missing]
            made = self.device.compile(sources) if sources else []
            for text, program in zip(missing, made, strict=True):
                self._programs[text] = self.track(program)
            restored = sum(program.from_binary for program in made)
            self.restored += restored
            self.compiled += len(made) - restored
            self._users.update(shaders.keys())
            return {text: self._programs[text] for text in shaders}

    def release_programs(self, texts: Iterable[str]) -> None:
        with self._lock:
            for text in texts:
                self._users[text] -= 1
                if not self._users[text]:
                    del self._users[text]
                    self.release(self._programs.pop(text))


_open: dict[object, Context] = {}
_lock = threading.Lock()


def open_context(entry: DeviceEntry) -> Context:
    """Devices stay open for the life of the process: starting one costs far more than keeping it."""
    key = entry if entry._gl_context is None else (entry._plugin, id(entry._gl_context))
    with _lock:
        if key not in _open:
            try:
                _open[key] = Context(entry)
            except DeviceError:
                raise
            except Exception as error:
                raise DeviceError(f"{type(error).__name__}: {error}") from error
        return _open[key]
