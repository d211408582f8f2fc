"""Where a model's bytes come from."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from ..errors import InputError, ModelError
from ..graph import ModelDef
from . import read_model

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


class Source:
    """A file is read again when its bytes are wanted, rather than kept in memory beside the weights."""

    def __init__(self, source: ModelSource) -> None:
        self._data: bytes | None = None
        self._path: Path | None = None
        self._version: tuple[int, int] | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self._path = Path(source).absolute()
        else:
            raise InputError(f"a model is a path or the bytes of a .tflite file, not {type(source).__name__}")

    def read(self) -> bytes:
        if self._data is not None:
            return self._data
        assert self._path is not None
        try:
            with self._path.open("rb") as file:
                status = os.fstat(file.fileno())
                if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                    raise ModelError(f"cannot read {self._path}: it is a device, not a file")
                data = file.read()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}") from error
        version = status.st_size, status.st_mtime_ns
        if self._version not in (None, version):
            raise ModelError(f"{self._path} has changed since it was loaded; load it again")
        self._version = version
        # A pipe cannot be read twice.
        if not stat.S_ISREG(status.st_mode):
            self._data = data
        return data

    def forget(self) -> None:
        self._data = None

    def parse(self, data: bytes | None = None) -> ModelDef:
        """`data` is what `read` gave, if the caller has it already."""
        data = self.read() if data is None else data
        try:
            return read_model(data)
        except ModelError as error:
            if self._path is None:
                raise
            raise ModelError(f"{self._path}: {error}") from error
