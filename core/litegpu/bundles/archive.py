"""Zip archives: a `.task` bundle, or the files that metadata tools append to a model."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping

from ..errors import ModelError, UnsupportedError

# An archive may unpack to this much more than its own size.
MAX_GROWTH_BYTES = 2**28
MAX_FILES = 1000


def is_archive(data: bytes | memoryview) -> bool:
    """MediaPipe pads the start of a bundle, so that the models in it are aligned."""
    return any(magic in bytes(data[:8]) for magic in (b"PK\x03\x04", b"PK\x05\x06"))


class _Reader(io.RawIOBase):
    """As BytesIO, which would copy all of a model to read the few files at its end."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._at = memoryview(data), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        piece = self._data[self._at :][: None if size is None or size < 0 else size]
        self._at += len(piece)
        return bytes(piece)


class Archive(Mapping[str, bytes]):
    """Files by name, each unpacked when it is asked for."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        try:
            self._zip = zipfile.ZipFile(_Reader(data))
        except Exception as error:  # zipfile raises errors of many kinds.
            raise ModelError(f"the zip archive is damaged or cut short ({error}); download it again") from error
        self._entries = {entry.filename: entry for entry in self._zip.infolist() if not entry.filename.endswith("/")}
        if len(self._entries) > MAX_FILES:
            raise UnsupportedError(f"the archive has {len(self):,} files, above litegpu's limit of {MAX_FILES:,}")
        size = sum(entry.file_size for entry in self._entries.values())
        if size > len(data) + MAX_GROWTH_BYTES:
            raise UnsupportedError(
                f"the archive unpacks to {size:,} bytes, above litegpu's limit of "
                f"{MAX_GROWTH_BYTES >> 20} MiB more than its own size"
            )

    def __getitem__(self, name: str) -> bytes:
        entry = self._entries[name]
        # Only these two can be unpacked with a bound on the memory that it takes.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(f"{name!r} is packed in an unusual way; zip it again, stored or deflated")
        try:
            with self._zip.open(entry) as file:
                return file.read(entry.file_size + 1)
        except Exception as error:
            raise ModelError(f"cannot unpack {name!r} ({error}); download the file again") from error

    def view(self, name: str) -> memoryview:
        """A stored file is not copied."""
        entry = self._entries[name]
        # A file follows its header, which ends with the lengths of two fields and then those fields.
        lengths = self._data[entry.header_offset + 26 : entry.header_offset + 30]
        if entry.compress_type == zipfile.ZIP_STORED and len(lengths) == 4:
            stored = self._data[entry.header_offset + 30 + sum(struct.unpack("<2H", lengths)) :][: entry.file_size]
            if zlib.crc32(stored) == entry.CRC:
                return stored
        return memoryview(self[name])

    def size(self, name: str) -> int:
        return self._entries[name].file_size

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
