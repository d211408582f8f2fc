"""Keeps what drivers and LiteRT print out of the command's output."""

from __future__ import annotations

import os
import sys


def silence_native_output() -> None:
    """Points descriptors 1 and 2 at the null device, and Python's streams at where those led.

    It is never undone, since native libraries also print when the process ends.
    """
    null = os.open(os.devnull, os.O_WRONLY)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        stream.flush()
        copy = os.fdopen(os.dup(descriptor), "w", buffering=1, encoding=stream.encoding, errors="backslashreplace")
        setattr(sys, name, copy)
        os.dup2(null, descriptor)
    os.close(null)
