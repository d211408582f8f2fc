"""Where a model's bytes come from."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

from ..errors import InputError, ModelError
from ..graph import ModelDef
from ..tflite import read_model

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


class Source:
    """A file is read again when its bytes are wanted, rather than kept in memory beside the weights."""

    def __init__(self, source: ModelSource) -> None:
        self._data: bytes | None = None
        self._path: Path | None = None
        self._checksum: int | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self._path = Path(source).absolute()
        else:
            raise InputError(f"a model is a path or the bytes of a .tflite file, not {type(source).__name__}")

    def read(self) -> bytes:
        if self._path is None:
            assert self._data is not None
            return self._data
        try:
            data = self._path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}") from error
        checksum = zlib.crc32(data)
        if self._checksum not in (None, checksum):
            raise ModelError(f"{self._path} has changed since it was loaded; load it again")
        self._checksum = checksum
        return data

    def parse(self) -> ModelDef:
        data = self.read()
        try:
            return read_model(data)
        except ModelError as error:
            if self._path is None:
                raise
            raise ModelError(f"{self._path}: {error}") from error
