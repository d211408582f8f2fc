"""A graph's inputs and outputs as a table, in which those that differ only in a number share a row."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from ..api.conversion import TensorSpec
from . import terminal

_FEWEST_GROUPED = 3
_NUMBER = re.compile(r"(\d{1,9})", re.ASCII)


def show_tensors(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    terminal.table(
        ["tensor", "name", "type", "shape", "quantisation"], _rows("input", inputs) + _rows("output", outputs)
    )


def _rows(role: str, specs: Sequence[TensorSpec]) -> list[list[object]]:
    alike = defaultdict(list)
    for position, spec in enumerate(specs):
        alike[tuple(_NUMBER.split(spec.key)[::2]), spec.dtype, spec.shape, spec.scale is None].append(position)
    groups = [each for group in alike.values() for each in ([group] if len(group) >= _FEWEST_GROUPED else zip(group))]
    rows: list[list[object]] = []
    for group in sorted(groups, key=min):
        members = [specs[position] for position in group]
        scales = {"" if s.scale is None else f"scale {s.scale:.6g}, zero point {s.zero_point}" for s in members}
        which = f"{role} {group[0]}" if len(group) == 1 else terminal.counted(len(group), role)
        quantization = scales.pop() if len(scales) == 1 else "a scale each"
        rows.append(
            [which, _pattern([s.key for s in members]), members[0].dtype.name, list(members[0].shape), quantization]
        )
    return rows


def _pattern(names: Sequence[str]) -> str:
    """As `kv_cache_k_{0..29}`."""
    parts = [set(column) for column in zip(*map(_NUMBER.split, names), strict=True)]
    return "".join(min(part) if len(part) == 1 else f"{{{min(part, key=int)}..{max(part, key=int)}}}" for part in parts)
