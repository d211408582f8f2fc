"""Driver binaries and tuning results, on disk and in the blob that users carry around.

Both hold records: a payload and the keys that it answers to. OpenCL gives one binary for several kernels,
so on disk a record is one file with a link for each key.
"""

from __future__ import annotations

import hashlib
import os
import platform
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from ..backend.discovery import DeviceEntry
from ..options import Options
from ..version import __version__

MAX_DISK_BYTES = 512 << 20

# The magic, a digest of all that follows it, the number of keys and the payload's size. Keys and payload follow.
_HEADER = struct.Struct("<8s32sIQ")
_SIGNED_FROM = 40
_MAGIC = b"LGPUBIN2"
_KEY_BYTES = 32
_SUFFIX = ".lgbin"
# This file has a byte for each block of the records. Appending is atomic, so processes need no lock to count.
_TALLY = "blocks.lgtally"
_BLOCK = 4096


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


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def cache_folder(options: Options) -> Path | None:
    if options.cache_dir is False:
        return None
    chosen = options.cache_dir or os.environ.get("LITEGPU_CACHE_DIR") or platformdirs.user_cache_dir("litegpu")
    return Path(os.path.expanduser(chosen))


class _Folder:
    """Records by key. Other processes may add and remove files at any moment, and any step may be refused."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def file(self, key: bytes) -> Path:
        return self._path / (key.hex()[:40] + _SUFFIX)

    def read(self, key: bytes) -> dict[bytes, bytes]:
        """The whole record that holds `key`."""
        path, entries = self.file(key), {}
        with suppress(OSError, ValueError):
            entries = _unpack(path.read_bytes())
            if key in entries:
                # Trimming goes by this time.
                os.utime(path)
            else:
                path.unlink()
        return entries

    def write(self, records: Iterable[tuple[Sequence[bytes], bytes]]) -> None:
        with suppress(OSError, ValueError):
            self._path.mkdir(parents=True, exist_ok=True, mode=0o700)
            with open(self._path / _TALLY, "ab", buffering=0) as tally:
                counted = tally.tell() > 0
                for keys, payload in records:
                    record = _pack(keys, payload)
                    with suppress(OSError):
                        tally.write(bytes(_blocks(len(record)) * self._store(keys, record)))
                before = os.fstat(tally.fileno()).st_size
                if not counted or before * _BLOCK > MAX_DISK_BYTES:
                    left = self._trim()
                    meanwhile = max(os.fstat(tally.fileno()).st_size - before, 0)
                    tally.truncate(left + meanwhile)

    def _store(self, keys: Sequence[bytes], record: bytes) -> int:
        """Returns how many copies it took: one, unless the file system has no links."""
        first, copies = self.file(keys[0]), 1
        self._replace(first, lambda path: path.write_bytes(record))
        for key in keys[1:]:
            try:
                self._replace(self.file(key), lambda path: os.link(first, path))
            except OSError:
                self._replace(self.file(key), lambda path: path.write_bytes(record))
                copies += 1
        return copies

    def _replace(self, target: Path, make: Callable[[Path], object]) -> None:
        # What a killed process leaves behind has the suffix too, and so is trimmed in time.
        temporary = self._path / f"{os.urandom(12).hex()}.part{_SUFFIX}"
        try:
            make(temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)

    def _trim(self) -> int:
        """Removes the records that were used longest ago, and returns the blocks that are left."""
        names: dict[tuple[int, int, object], list[str]] = defaultdict(list)
        for file in os.scandir(self._path):
            with suppress(OSError):
                if file.name.endswith(_SUFFIX):
                    status = os.lstat(file.path)
                    names[status.st_mtime_ns, _blocks(status.st_size), status.st_ino or file.name].append(file.path)
        left = sum(blocks for _, blocks, _ in names)
        for record in sorted(names, key=lambda record: record[0]):
            # Well below the bound, so that the next scan is far off.
            if left * _BLOCK <= MAX_DISK_BYTES * 3 // 4:
                break
            for path in names[record]:
                with suppress(OSError):
                    os.unlink(path)
            left -= record[1]
        return left


class BinaryCache:
    """Bytes by name, for one device. Whatever is damaged, foreign or out of reach is simply absent."""

    def __init__(self, entry: DeviceEntry, options: Options) -> None:
        info = entry.info
        identity = (__version__, platform.machine(), entry.backend, info.vendor, info.name, info.driver_version)
        self._identity = repr(identity).encode()
        path, given = cache_folder(options), options.serialized_binary_cache
        self._folder = None if path is None else _Folder(path)
        self._given = _unpack(bytes(given)) if isinstance(given, bytes | bytearray | memoryview) else {}

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(self._identity + name.encode()).digest()

    @property
    def persists(self) -> bool:
        return self._folder is not None

    def on_disk(self, name: str) -> bool:
        return self._folder is not None and os.path.exists(self._folder.file(self._key(name)))

    def get(self, name: str) -> bytes | None:
        return self.get_all([name])[0]

    def get_all(self, names: Iterable[str]) -> list[bytes | None]:
        """Reads each record once."""
        found, keys = dict(self._given), [self._key(name) for name in names]
        for key in keys:
            if key not in found and self._folder is not None:
                for other, payload in self._folder.read(key).items():
                    # Another key may since have been given a better record.
                    if other == key or (other not in found and self._same_file(key, other)):
                        found[other] = payload
        return [found.get(key) for key in keys]

    def _same_file(self, key: bytes, other: bytes) -> bool:
        assert self._folder is not None
        with suppress(OSError):
            return self._folder.file(key).samefile(self._folder.file(other))
        return False

    def discard(self, name: str) -> None:
        """For what the driver has refused, so that a fresh binary takes its place."""
        key = self._key(name)
        self._given.pop(key, None)
        if self._folder is not None:
            with suppress(OSError, ValueError):
                self._folder.file(key).unlink()

    def put(self, entries: Mapping[str, bytes]) -> None:
        if self._folder is not None and entries:
            self._folder.write(self._records(entries.items()))

    def serialize(self, entries: Iterable[tuple[str, bytes]]) -> bytes:
        """Blobs may be joined end to end."""
        return b"".join(_pack(keys, payload) for keys, payload in self._records(entries))

    def _records(self, entries: Iterable[tuple[str, bytes]]) -> Iterator[tuple[list[bytes], bytes]]:
        keys: dict[bytes, list[bytes]] = defaultdict(list)
        for name, payload in entries:
            keys[payload].append(self._key(name))
        return ((each, payload) for payload, each in keys.items())
