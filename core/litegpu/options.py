"""What a caller may choose about how a model runs."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import InputError

PRIORITIES = ("auto", "max_precision", "min_latency", "min_memory_usage")


@dataclass(frozen=True)
class Options:
    """See docs/api.md for each field."""

    backend: str | None = None
    device: str | None = None
    precision_loss_allowed: bool = False
    inference_priority: str = "auto"
    cpu_fallback: bool = True
    cache_dir: str | os.PathLike[str] | Literal[False] | None = None
    serialized_binary_cache: bytes | None = field(default=None, repr=False)
    gl_context: Any = None

    def __post_init__(self) -> None:
        if self.inference_priority not in PRIORITIES:
            raise InputError(
                f"unknown inference_priority {self.inference_priority!r}; use one of {', '.join(PRIORITIES)}"
            )
        if not (self.cache_dir is None or self.cache_dir is False or isinstance(self.cache_dir, str | os.PathLike)):
            raise InputError(
                f"cache_dir must be a folder's path, None for the usual one, or False; not {self.cache_dir!r}"
            )
