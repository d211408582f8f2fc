"""The real values of a stored constant. Rearranging them rearranges the stored form, so a kernel can still read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from .values import Constant, Shape, converted, recipe


class Dequantized(Constant):
    """scale * (stored - zero), in float32. Halves have no scale, and symmetric integers no zero.

    `scale` and `zero` have the rank of `stored`. Along each axis, each of their entries serves an equal stretch of it.
    """

    def __init__(self, stored: Constant, scale: Constant | None, zero: Constant | None, bits: int) -> None:
        super().__init__(dequantized, stored.shape, np.float32, stored, scale, zero)
        self.stored, self.scale, self.zero = stored, scale, zero
        # What the file gives each value.
        self.bits = bits

    @property
    def unarranged(self) -> Constant:
        return self.stored.unarranged

    @cached_property
    def peak(self) -> float:
        if self.is_small:
            return float(np.abs(self.array()).max(initial=0))
        return float(np.finfo(np.float16).max) if self.scale is None else 2**self.bits * self.scale.peak

    def _with_tables(self, stored: Constant, change: Callable[[Constant], Constant]) -> Dequantized:
        return Dequantized(stored, self.scale and change(self.scale), self.zero and change(self.zero), self.bits)

    def transpose(self, order: Sequence[int]) -> Constant:
        return self._with_tables(self.stored.transpose(order), lambda table: table.transpose(order))

    def reshape(self, shape: Sequence[int]) -> Constant:
        tables = {t: _regrouped(t.shape, self.shape, tuple(shape)) for t in (self.scale, self.zero) if t}
        if None in tables.values():
            return super().reshape(shape)
        return self._with_tables(self.stored.reshape(shape), lambda table: table.reshape(tables[table] or ()))

    def pad(self, widths: Sequence[tuple[int, int]]) -> Constant:
        changed = [axis for axis, pair in enumerate(widths) if any(pair)]
        if changed and (self.zero or (self.scale and any(self.scale.shape[axis] > 1 for axis in changed))):
            return super().pad(widths)
        return Dequantized(self.stored.pad(widths), self.scale, self.zero, self.bits)

    def join(self, others: Sequence[Constant], axis: int) -> Constant:
        parts = [each for each in (self, *others) if isinstance(each, Dequantized)]
        forms = {(p.stored.dtype, p.bits, _across(p.scale, axis), _across(p.zero, axis)) for p in parts}
        tables = [(table, part.shape[axis]) for part in parts for table in (part.scale, part.zero) if table]
        if len(parts) <= len(others) or len(forms) > 1 or any(t.shape[axis] not in (1, n) for t, n in tables):
            return super().join(others, axis)

        def whole(pieces: Sequence[Constant | None]) -> Constant | None:
            full = [
                piece.broadcast((*piece.shape[:axis], part.shape[axis], *piece.shape[axis + 1 :]))
                for piece, part in zip(pieces, parts, strict=True)
                if piece
            ]
            return full[0].join(full[1:], axis) if full else None

        stored = self.stored.join([part.stored for part in parts[1:]], axis)
        return Dequantized(stored, whole([p.scale for p in parts]), whole([p.zero for p in parts]), self.bits)


def _across(table: Constant | None, axis: int) -> object:
    return table and (table.dtype, table.shape[:axis], table.shape[axis + 1 :])


def _regrouped(table: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape of a table once its tensor is reshaped; None if the stretches that it serves would be uneven."""
    # Each run of varying axes is known by the elements before it, and by the number of its entries.
    runs: dict[int, int] = {}
    for axis, count in enumerate(table):
        if count > 1:
            before = math.prod(old[:axis])
            start = next((first for first, entries in runs.items() if first * entries == before), before)
            runs[start] = runs.get(start, 1) * count
    shape = []
    for axis, size in enumerate(new):
        before = math.prod(new[:axis])
        count = runs.pop(before, 1)
        if count > size > 0 and count % size == 0:
            runs[before * size], count = count // size, size
        if size % count:
            return None
        shape.append(count)
    return None if runs else tuple(shape)


@recipe
def dequantized(stored: np.ndarray, scale: np.ndarray | None, zero: np.ndarray | None) -> np.ndarray:
    real = converted(stored, np.dtype(np.float32))
    for table, operation in ((zero, np.subtract), (scale, np.multiply)):
        if table is not None:
            pairs = list(zip(table.shape, real.shape, strict=True))
            stretches = real.reshape([n for count, size in pairs for n in (count, size // count)])
            entries = table.astype(np.float32).reshape([n for count, _ in pairs for n in (count, 1)])
            operation(stretches, entries, out=stretches)
    return real
