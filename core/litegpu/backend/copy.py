"""Host copies to and from staging memory."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

# Below this, handing a piece to another thread costs more than it saves.
_PIECE = 2 << 20
_THREADS = min((os.cpu_count() or 1) // 2, 6)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS - 1, "litegpu-copy")


def copy_bytes(dst: np.ndarray, src: np.ndarray) -> None:
    """Copies as much as the shorter of two 1-D uint8 arrays holds. One core cannot fill the memory bus."""
    size = min(len(dst), len(src))
    pieces = min(size // _PIECE, _THREADS)
    if pieces < 2:
        dst[:size] = src[:size]
        return
    step = -(-size // pieces)
    parts = [slice(start, min(start + step, size)) for start in range(0, size, step)]
    pending = [_pool().submit(np.copyto, dst[part], src[part]) for part in parts[1:]]
    try:
        dst[parts[0]] = src[parts[0]]
    finally:
        for future in pending:
            future.result()
