"""Writes results, and never over a file without being told to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import InputError


def check_targets(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuses before the work begins what would be refused at its end."""
    seen = set()
    for path in paths:
        if os.path.abspath(path) in seen:
            raise InputError(f"two results would both be written to {path}; give them different names")
        seen.add(os.path.abspath(path))
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} is already there; choose another name, or add --overwrite")
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        if not parent.is_dir():
            raise InputError(f"cannot write {path}: {parent} is a file, not a folder")


@contextmanager
def created(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """A new file that is not written to the end is removed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        with path.open("wb" if overwrite else "xb") as file:
            try:
                yield file
            except BaseException:
                if is_new:
                    file.close()
                    path.unlink()
                raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str, overwrite: bool) -> None:
    with created(path, overwrite) as file:
        file.write(text.encode())
