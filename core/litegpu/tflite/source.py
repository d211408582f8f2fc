"""Where a model's bytes come from."""

from __future__ import annotations

import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path

import numpy as np

from ..bundles.sections import MAIN, Section, model_named, read_sections
from ..errors import InputError, ModelError
from ..graph import ModelDef
from ..parallel import in_parallel
from .reader import read_model

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview

# Threads read and hash a file in pieces of this size, which is that of a huge page.
_PIECE_BYTES = 2 << 20


@dataclass(frozen=True)
class Snapshot:
    """A file's bytes as they were at one time. Whatever becomes of the file, constants can be read from this."""

    data: memoryview
    digest: str
    path: Path | None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            if self.path is None:
                raise
            raise ModelError(f"{self.path}: {error}") from error

    def parse(self) -> ModelDef:
        with self.named_in_errors():
            return read_model(self.data)

    def part(self, sections: list[Section] | None, name: str) -> Snapshot:
        """One model of a bundle, or the whole of a file that has no sections."""
        if sections is None:
            return self
        return Snapshot(model_named(sections, name), f"{self.digest}/{name}", self.path)


class Source:
    """A file is read again when its bytes are wanted, rather than kept in memory beside the weights."""

    def __init__(self, source: ModelSource | Snapshot) -> None:
        self._given = source if isinstance(source, Snapshot) else None
        self._data: bytes | None = None
        self._path: Path | None = None
        self._digest: str | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self._path = Path(source).absolute()
        elif self._given is None:
            raise InputError(f"a model is a path or the bytes of a .tflite file, not {type(source).__name__}")

    def snapshot(self) -> Snapshot:
        """Of a language model's bundle, its main model."""
        file = self.whole_file()
        with file.named_in_errors():
            return file.part(read_sections(file.data), MAIN)

    def whole_file(self) -> Snapshot:
        if self._given is not None:
            return self._given
        found = self._from_path() if self._data is None else None
        if found is None:
            data = memoryview(self._data or b"")
            found = Snapshot(data, _digest(data, lambda piece, start: None), self._path)
        if self._digest not in (None, found.digest):
            raise ModelError(f"{self._path} has changed since it was loaded; load it again")
        self._digest = found.digest
        return found

    def _from_path(self) -> Snapshot | None:
        """None if it has been read into `_data`: a pipe cannot be read twice."""
        assert self._path is not None
        try:
            with FileIO(self._path) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                    raise ModelError(f"cannot read {self._path}: it is a device, not a file")
                if not stat.S_ISREG(status.st_mode):
                    self._data = file.readall()
                    return None
                data = _room(status.st_size)
                digest = _digest(data, _reader(file))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}") from error
        return Snapshot(data.toreadonly(), digest, self._path)

    def read(self) -> bytes:
        data = self.snapshot().data
        return self._data if self._data is not None and len(self._data) == len(data) else bytes(data)

    def parse(self) -> ModelDef:
        return self.snapshot().parse()

    def forget(self) -> None:
        self._data = self._given = None


def _room(size: int) -> memoryview:
    """It starts with a huge page, so that no two threads wait for the same one to be cleared."""
    whole = np.empty(size + _PIECE_BYTES * (size > _PIECE_BYTES), np.uint8)
    start = min(-whole.ctypes.data % _PIECE_BYTES, len(whole) - size)
    return whole[start : start + size].data


def _reader(file: FileIO) -> Callable[[memoryview, int], None]:
    turn = threading.Lock()

    def read_some(piece: memoryview, start: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(file.fileno(), [piece], start)
        with turn:
            file.seek(start)
            return file.readinto(piece)

    def fill(piece: memoryview, start: int) -> None:
        done = 0
        while done < len(piece):
            if not (count := read_some(piece[done:], start + done)):
                raise OSError("it was cut short while it was being read")
            done += count

    return fill


def _digest(data: memoryview, fill: Callable[[memoryview, int], None]) -> str:
    """`fill` is given each piece, and where that starts, before it is hashed."""
    starts = range(0, len(data), _PIECE_BYTES)
    digests = dict.fromkeys(starts, b"")

    def take(start: int) -> None:
        piece = data[start : start + _PIECE_BYTES]
        fill(piece, start)
        digests[start] = hashlib.sha256(piece).digest()

    in_parallel(partial(take, start) for start in starts)
    return hashlib.sha256(b"".join(digests.values())).hexdigest()
