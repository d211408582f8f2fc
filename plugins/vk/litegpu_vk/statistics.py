"""What a driver tells of a compiled pipeline."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .api import fetch_all, ffi, new, text, vk
from .context import Context

# Drivers name their figures freely. AMD's scalar registers spill only into vector ones, which costs little.
_IN_MEMORY = re.compile(r"spill(?!ed SGPR)|scratch|\b(STP|LDP)\b", re.IGNORECASE)
_FIELDS = ("b32", "i64", "u64", "f64")


def statistics(context: Context, pipeline: Any) -> dict[str, float]:
    """Empty if the driver has none, as it may for a pipeline that came from a cache."""

    def ask(kind: str, name: str, subject: Any) -> Any:
        function = ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(context.device, name.encode()))
        return fetch_all(kind, function, context.device, subject)

    whole, first = (new(kind, pipeline=pipeline) for kind in ("PipelineInfoKHR", "PipelineExecutableInfoKHR"))
    if not len(ask("PipelineExecutablePropertiesKHR", "vkGetPipelineExecutablePropertiesKHR", whole)):
        return {}
    figures = ask("PipelineExecutableStatisticKHR", "vkGetPipelineExecutableStatisticsKHR", first)
    return {text(figure.name): getattr(figure.value, _FIELDS[figure.format]) for figure in figures}


def spills(figures: Mapping[str, float]) -> bool:
    return any(value > 0 for name, value in figures.items() if _IN_MEMORY.search(name))
