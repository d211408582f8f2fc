"""Driver binaries and tuning results, on disk and in the blob that users carry around."""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs

from ..backend.discovery import DeviceEntry
from ..options import Options
from ..version import __version__

# An entry is this header, then its payload. The digest covers the key and the payload.
_ENTRY = struct.Struct("<8s32s32sQ")
_MAGIC = b"LGPUBIN1"
_SUFFIX = ".lgbin"
MAX_DISK_BYTES = 512 << 20


def _pack(key: bytes, payload: bytes) -> bytes:
    return _ENTRY.pack(_MAGIC, key, hashlib.sha256(key + payload).digest(), len(payload)) + payload


def _unpack(blob: bytes) -> dict[bytes, bytes]:
    """The entries up to the first damaged one."""
    entries, position = {}, 0
    while position + _ENTRY.size <= len(blob):
        magic, key, digest, size = _ENTRY.unpack_from(blob, position)
        position += _ENTRY.size + size
        payload = blob[position - size : position]
        if magic != _MAGIC or hashlib.sha256(key + payload).digest() != digest:
            break
        entries[key] = payload
    return entries


def cache_folder(options: Options) -> Path | None:
    if options.cache_dir is False:
        return None
    return Path(options.cache_dir or os.environ.get("LITEGPU_CACHE_DIR") or platformdirs.user_cache_dir("litegpu"))


class BinaryCache:
    """Bytes by name, for one device. Whatever is damaged, foreign or out of reach is simply absent."""

    def __init__(self, entry: DeviceEntry, options: Options) -> None:
        info = entry.info
        self._identity = repr((__version__, entry.backend, info.vendor, info.name, info.driver_version)).encode()
        self._folder = cache_folder(options)
        given = options.serialized_binary_cache
        self._given = _unpack(bytes(given)) if isinstance(given, bytes | bytearray | memoryview) else {}

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(self._identity + name.encode()).digest()

    def _path(self, key: bytes) -> Path:
        assert self._folder is not None
        return self._folder / (key.hex()[:40] + _SUFFIX)

    @property
    def persists(self) -> bool:
        return self._folder is not None

    def on_disk(self, name: str) -> bool:
        return self.persists and os.path.exists(self._path(self._key(name)))

    def get(self, name: str) -> bytes | None:
        key = self._key(name)
        if key in self._given or self._folder is None:
            return self._given.get(key)
        path, payload = self._path(key), None
        with contextlib.suppress(OSError):
            payload = _unpack(path.read_bytes()).get(key)
            if payload is None:
                path.unlink()
            else:
                os.utime(path)
        return payload

    def put(self, entries: Mapping[str, bytes]) -> None:
        if self._folder is None or not entries:
            return
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            for name, payload in entries.items():
                self._write(self._key(name), payload)
            self._trim(self._folder)

    def _write(self, key: bytes, payload: bytes) -> None:
        handle, temporary = tempfile.mkstemp(".part" + _SUFFIX, dir=self._folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_pack(key, payload))
            os.replace(temporary, self._path(key))
        except BaseException:
            os.unlink(temporary)
            raise

    @staticmethod
    def _trim(folder: Path) -> None:
        """Removes the entries that were used longest ago, down to the bound."""
        files = []
        for file in os.scandir(folder):
            # Another process may be trimming too.
            with contextlib.suppress(FileNotFoundError):
                if file.name.endswith(_SUFFIX):
                    files.append((file.stat().st_mtime, file.stat().st_size, file.path))
        excess = sum(size for _, size, _ in files) - MAX_DISK_BYTES
        for _, size, path in sorted(files) if excess > 0 else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            excess -= size
            if excess <= 0:
                break

    def serialize(self, entries: Iterable[tuple[str, bytes]]) -> bytes:
        return b"".join(_pack(self._key(name), payload) for name, payload in entries)
