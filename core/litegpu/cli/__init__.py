"""The `litegpu` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code. Without `argv` the process is the command's own, and drivers are silenced for good."""
    try:
        from .app import execute

        return execute(argv)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
