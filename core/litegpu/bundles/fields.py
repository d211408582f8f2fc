"""Reads a FlatBuffer's tables by field number, for schemas of which only a few fields matter."""

from __future__ import annotations

import struct
from typing import Any

# What reading a damaged buffer raises.
DAMAGE = (struct.error, IndexError, ValueError)


class Table:
    def __init__(self, data: bytes, start: int | None = None, allowance: list[int] | None = None) -> None:
        """Without `start`, the buffer's root."""
        self._data = data
        # Many offsets may lead to one object. This keeps the work linear in the buffer's size even so.
        self._allowance = allowance or [4 * len(data) + 4096]
        self._start = self._follow(0) if start is None else start

    def _unpack(self, codes: str, at: int) -> tuple[Any, ...]:
        if at < 0:
            raise IndexError("an offset points before the buffer")
        return struct.unpack_from(f"<{codes}", self._data, at)

    def _follow(self, at: int) -> int:
        return at + self._unpack("I", at)[0]

    def _place(self, field: int) -> int | None:
        vtable = self._start - self._unpack("i", self._start)[0]
        slot = 4 + 2 * field
        offset = self._unpack("H", vtable + slot)[0] if slot < self._unpack("H", vtable)[0] else 0
        return self._start + offset if offset else None

    def _items(self, field: int, size: int) -> tuple[int, int]:
        """Where a vector's items start, and how many it has."""
        at = self._place(field)
        if at is None:
            return 0, 0
        at = self._follow(at)
        (count,) = self._unpack("I", at)
        self._allowance[0] -= count * size
        if self._allowance[0] < 0 or at + 4 + count * size > len(self._data):
            raise ValueError("a vector is longer than the buffer")
        return at + 4, count

    def number(self, field: int, code: str) -> Any:
        """`code` is one of `struct`'s. An absent number is zero."""
        at = self._place(field)
        return 0 if at is None else self._unpack(code, at)[0]

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        at, count = self._items(field, struct.calcsize(code))
        return self._unpack(f"{count}{code}", at)

    def raw(self, field: int) -> bytes:
        at, count = self._items(field, 1)
        return self._data[at : at + count]

    def text(self, field: int) -> str:
        return self.raw(field).decode(errors="replace")

    def table(self, field: int) -> Table:
        """An absent table reads as an empty one."""
        at = self._place(field)
        return Table(_EMPTY) if at is None else Table(self._data, self._follow(at), self._allowance)

    def tables(self, field: int) -> list[Table]:
        at, count = self._items(field, 4)
        return [Table(self._data, self._follow(at + 4 * i), self._allowance) for i in range(count)]


_EMPTY = struct.pack("<IHHi", 8, 4, 4, 4)
