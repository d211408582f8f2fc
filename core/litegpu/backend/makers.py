"""What is known of each maker's GPUs, and that no API tells."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple


class Family(NamedTuple):
    """All but the first are the fields of `GpuInfo` of the same name."""

    # Found in the vendor or the name of a device.
    pattern: str
    thread_registers: int
    unit_registers: int
    unit_threads: int
    unit_shared_bytes: int
    hoists_loads: bool = False


# The sizes are those of each family's smaller members.
_FAMILIES = (
    Family(r"\bAMD\b|Advanced Micro|Radeon", 256, 65536, 2048, 65536),
    # Of a subslice. A hardware thread's 128 registers serve 8 invocations, or 16 that need half as many.
    Family(r"Intel", 128, 114688, 1792, 65536),
    Family(r"Broadcom|V3D", 64, 8192, 256, 16384),
    Family(r"Turnip|freedreno|\bFD\d{3}", 192, 49152, 2048, 32768, hoists_loads=True),
    Family(r"Qualcomm|Adreno", 192, 49152, 2048, 32768),
    Family(r"Mali|Immortalis", 64, 32768, 1024, 32768),
    Family(r"Apple", 128, 53248, 1024, 32768),
)
_SMALL_BOARDS = re.compile(r"Broadcom|V3D")

# A quarter of the time to a reset, at the speed of the slowest of each kind: 2 s on Windows, and 0.5 s on a Pi.
_SUBMISSION_WORK = {"discrete": 1 << 37, "integrated": 1 << 34, "board": 1 << 29}


def family_fields(label: str, kind: str) -> dict[str, int]:
    """Fields of `GpuInfo` for the device whose vendor and name are in `label`."""
    if kind == "software":
        return {}
    fields = {}
    for family in _FAMILIES:
        if re.search(family.pattern, label, re.IGNORECASE):
            fields = dict(zip(family._fields[1:], family[1:], strict=True))
            break
    if _is_watched(label):
        fields["max_submission_work"] = _SUBMISSION_WORK["board" if _SMALL_BOARDS.search(label) else kind]
    return fields


def _is_watched(label: str) -> bool:
    """Every system resets a GPU that stays busy, except NVIDIA's Linux driver while it drives no display."""
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.platform != "linux" or "NVIDIA" not in label or bool(display)
