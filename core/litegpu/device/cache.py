"""Plans, driver binaries and tuning results, on disk and in the blob that users carry around.

A blob is a row of records, each a payload and the keys that it answers to.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import platformdirs

from ..options import Options
from .database import Database

# The magic, a digest of all that follows it, the number of keys and the payload's size. Keys and payload follow.
_HEADER = struct.Struct("<8s32sIQ")
_SIGNED_FROM = 40
_MAGIC = b"LGPUBIN2"
_KEY_BYTES = 32


def _pack(keys: Sequence[bytes], payload: bytes) -> bytes:
    signed = _HEADER.pack(b"", b"", len(keys), len(payload))[_SIGNED_FROM:] + b"".join(keys) + payload
    return _MAGIC + hashlib.sha256(signed).digest() + signed


def _unpack(blob: bytes) -> dict[bytes, bytes]:
    """The payloads by key, up to the first damaged record."""
    entries: dict[bytes, bytes] = {}
    start, view = 0, memoryview(blob)
    while start + _HEADER.size <= len(blob):
        magic, digest, count, size = _HEADER.unpack_from(blob, start)
        keys = range(start + _HEADER.size, start + _HEADER.size + count * _KEY_BYTES, _KEY_BYTES)
        end = keys.stop + size
        if magic != _MAGIC or end > len(blob) or hashlib.sha256(view[start + _SIGNED_FROM : end]).digest() != digest:
            break
        entries.update(dict.fromkeys((blob[at : at + _KEY_BYTES] for at in keys), blob[keys.stop : end]))
        start = end
    return entries


def cache_folder(options: Options) -> Path | None:
    if options.cache_dir is False:
        return None
    chosen = options.cache_dir or os.environ.get("LITEGPU_CACHE_DIR") or platformdirs.user_cache_dir("litegpu")
    return Path(os.path.expanduser(chosen))


class Cache:
    """Bytes by name, for one model. Whatever is damaged, foreign or out of reach is simply absent."""

    def __init__(self, options: Options) -> None:
        folder, given = cache_folder(options), options.serialized_binary_cache
        self._database = None if folder is None else Database(folder)
        self._given = _unpack(bytes(given)) if isinstance(given, bytes | bytearray | memoryview) else {}
        self._seen_on_disk: set[bytes] = set()
        self.persists = folder is not None
        # The programs that neither it nor the device had.
        self.compiled = 0

    def get(self, name: str) -> bytes | None:
        return self.get_all([name])[0]

    def get_all(self, names: Iterable[str]) -> list[bytes | None]:
        keys = list(map(_key, names))
        found = self._from_disk([key for key in keys if key not in self._given])
        return [self._given.get(key, found.get(key)) for key in keys]

    def _from_disk(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found = self._database.read(keys) if self._database and keys else {}
        self._seen_on_disk.update(found)
        return found

    def not_on_disk(self, names: Iterable[str]) -> list[str]:
        """Those that are worth a `put`."""
        if self._database is None:
            return []
        keys = {name: key for name in names if (key := _key(name)) not in self._seen_on_disk}
        found = self._from_disk(list(keys.values()))
        return [name for name, key in keys.items() if key not in found]

    def put(self, entries: Mapping[str, bytes]) -> None:
        """What the blob has under these names counts no longer."""
        by_key = {_key(name): payload for name, payload in entries.items()}
        for key in by_key:
            self._given.pop(key, None)
        if self._database is not None and by_key:
            self._database.write(by_key)


def _key(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()


def serialize(entries: Iterable[tuple[str, bytes]]) -> bytes:
    """Blobs may be joined end to end."""
    keys: dict[bytes, list[bytes]] = defaultdict(list)
    for name, payload in entries:
        keys[payload].append(_key(name))
    return b"".join(_pack(each, payload) for payload, each in keys.items())
