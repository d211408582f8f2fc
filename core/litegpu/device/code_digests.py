"""Digests of source code. A cached plan is good only for the code that made it, whatever its version number says."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from ..version import __version__

_CORE = Path(__file__).parents[1]
# Everything between a file and its plan.
_LAYERS = ("graph", "tflite", "ops", "descriptors", "backend", "passes", "codegen", "kernels", "compiler", "api")


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


# Taken as the code is imported, since it may be upgraded while the process runs.
CORE_DIGEST = __version__ + _digest(file for layer in _LAYERS for file in (_CORE / layer).rglob("*.py"))


def digest_of_object(instance: object) -> str | None:
    """Of its attributes, and of the packages that its classes come from. None if it has no source."""
    files: set[Path] = set()
    for kind in type(instance).__mro__:
        module = sys.modules.get(kind.__module__)
        if (package := kind.__module__.partition(".")[0]) == "litegpu" or package in sys.stdlib_module_names:
            continue
        path = Path(getattr(module, "__file__", None) or "")
        if not path.is_file() or "<locals>" in kind.__qualname__:
            return None
        files.update(path.parent.rglob("*.py") if getattr(module, "__package__", "") else [path])
    return f"{type(instance).__qualname__}{getattr(instance, '__dict__', '')}{_digest(files)}"
