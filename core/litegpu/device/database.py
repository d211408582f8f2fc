"""Bytes by key, in a SQLite file that any number of processes share. Any step may fail, and then finds nothing."""

from __future__ import annotations

import hashlib
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

MAX_DISK_BYTES = 512 << 20
FILE_NAME = "litegpu-2.sqlite"

# OpenCL gives one binary for several kernels, so keys may share a payload.
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS payloads (digest BLOB PRIMARY KEY, data BLOB);
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, digest BLOB, used REAL) WITHOUT ROWID;
"""
_BY_LAST_USE = """
    SELECT digest, length(data) FROM payloads
    LEFT JOIN (SELECT digest, max(used) AS used FROM entries GROUP BY digest) USING (digest) ORDER BY used DESC
"""
_PATIENCE_SECONDS = 10
# Old versions of SQLite take no more.
_MOST_PARAMETERS = 999
# A use is noted only this long after the last, so that most loads write nothing.
_NOTE_AFTER_SECONDS = 3600


class Database:
    """Each use opens the file anew, so threads and forks share no connection, and users may delete it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / FILE_NAME

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, _PATIENCE_SECONDS, isolation_level="IMMEDIATE")) as connection:
            try:
                # Checksums catch what a power cut leaves half written.
                connection.execute("PRAGMA synchronous = OFF")
                with connection:
                    yield connection
            except sqlite3.DatabaseError as error:
                # Its subclasses stand for what is no damage, such as a locked or read-only file.
                if type(error) is not sqlite3.DatabaseError:
                    raise
                connection.close()
                self._path.unlink()
                raise

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        with suppress(sqlite3.Error, OSError, ValueError):
            if not self._path.exists():
                return found
            with self._connected() as connection:
                connection.execute("BEGIN")
                entries = _rows(connection, "SELECT key, digest, used FROM entries WHERE key", list(keys))
                digests = list({digest for _, digest, _ in entries})
                stored = _rows(connection, "SELECT digest, data FROM payloads WHERE digest", digests)
                connection.commit()
                payloads = {digest: data for digest, data in stored if _is_whole(data, digest)}
                found = {key: payloads[digest] for key, digest, _ in entries if digest in payloads}
                now = time.time()
                fresh = {
                    key for key, _, used in entries if isinstance(used, float) and now - used < _NOTE_AFTER_SECONDS
                }
                if stale := [(now, key) for key in found.keys() - fresh]:
                    connection.executemany("UPDATE entries SET used = ? WHERE key = ?", stale)
        return found

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        digests = {payload: hashlib.sha256(payload).digest() for payload in entries.values()}
        with suppress(sqlite3.Error, OSError, ValueError):
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not self._path.exists():
                self._remove_format_1()
            with self._connected() as connection:
                connection.executescript(_SCHEMA)
                connection.executemany("REPLACE INTO payloads (data, digest) VALUES (?, ?)", digests.items())
                rows = [(key, digests[payload], time.time()) for key, payload in entries.items()]
                connection.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
                _trim(connection)

    def _remove_format_1(self) -> None:
        """It was a file for each entry, and nothing would trim those any more."""
        for path in [*self._folder.glob("*.lgbin"), self._folder / "blocks.lgtally"]:
            with suppress(OSError):
                path.unlink()


def _rows(connection: sqlite3.Connection, query: str, among: Sequence[bytes]) -> list[Any]:
    """`query` ends with a column's name. Few statements, since each gives up the GIL several times."""
    batches = [among[start : start + _MOST_PARAMETERS] for start in range(0, len(among), _MOST_PARAMETERS)]
    return [row for batch in batches for row in connection.execute(f"{query} IN ({','.join('?' * len(batch))})", batch)]


def _is_whole(data: object, digest: bytes) -> bool:
    return isinstance(data, bytes) and hashlib.sha256(data).digest() == digest


def _trim(connection: sqlite3.Connection) -> None:
    """Removes what was used longest ago, to well below the bound, so that the next time is far off."""
    (size,) = connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
    if size <= MAX_DISK_BYTES:
        return
    room = MAX_DISK_BYTES * 3 // 4
    gone = [(digest,) for digest, length in connection.execute(_BY_LAST_USE) if (room := room - (length or 0)) < 0]
    connection.executemany("DELETE FROM payloads WHERE digest = ?", gone)
    connection.execute("DELETE FROM entries WHERE digest NOT IN (SELECT digest FROM payloads)")
