"""Run-time sizes: numbers that stand for whatever a call brings.

A `Size` goes wherever an int does. While a graph is compiled for one call's shapes, arithmetic on sizes is written
down as formulas, and whatever Python learns of one, by a branch, a hash or a conversion, as a guard. So the plan is
right for all shapes that meet its guards, whatever the code did. In kernel text a size prints as a mark, which
becomes a read of the dispatch's table of sizes.

Each guard may cost another plan, and each branch on a size another program. The functions at the end avoid both.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import Any

import numpy as np

# A function, and the rows that are its operands. Or "number", "rank" or "axis" and their numbers; or "is", a row and
# the value that it must have.
Formula = tuple[str, int, int]
Shapes = Sequence[Sequence[int]]

# A letter that no kernel uses, so that a mark is a word.
_LETTER = "\u01c2"
MARK = re.compile(rf"{_LETTER}(\d+){_LETTER}")

# Sizes up to the first limit share their variants, and so do those up to each further one. Where several axes of
# an input vary, the limits are closer.
_FIRST_BATCHES, _FIRST_LIMIT, _SPREAD = 8, 16, 8
_BY_CHANCE = 512
_WORTH_FOURS = 1 << 15


def _float_ratio(a: int, b: int) -> int:
    return int((np.float32(a) / np.float32(b or 1)).view(np.int32))


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "and", "or", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq")
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, f"__{name}__") for name in _ARITHMETIC + _COMPARISONS},
    "max": max,
    "float_ratio": _float_ratio,
}


def evaluate(formulas: Sequence[Formula], shapes: Shapes) -> list[int] | None:
    """Each row's value for these input shapes; None if a guard fails."""
    values: list[int] = []
    for name, a, b in formulas:
        if name == "is":
            if values[a] != b:
                return None
            values.append(b)
        elif name == "number":
            values.append(a)
        elif name in ("rank", "axis"):
            values.append(len(shapes[a]) if name == "rank" else shapes[a][b])
        else:
            values.append(_FUNCTIONS[name](values[a], values[b]))
    return values


class Size:
    """Row `row` of a plan's formulas. Outside the compiling that made it, it is only that name."""

    __slots__ = ("row", "samples", "trace")

    def __init__(self, row: int, trace: Trace | None = None, samples: tuple[int, ...] = ()) -> None:
        self.row, self.trace = row, trace
        # Its value now, for typical sizes, for the largest ones, and for odd ones far away.
        self.samples = samples

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code which tells ints from other things takes the same way."""
        return int

    def _open(self) -> Trace:
        assert self.trace is not None and self.trace is _current.get(), "a run-time size has outlived its compiling"
        return self.trace

    def __index__(self) -> int:
        return self._open().pin(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """As an int, which leaves the other operand its type. As an array it would widen that."""
        return getattr(ufunc, method)(*(int(each) if type(each) is Size else each for each in operands), **options)

    def __hash__(self) -> int:
        return hash(int(self))

    def __eq__(self, other: object) -> bool:
        # A cache may still hold a size of another compiling.
        if self is other or self.trace is not _current.get() or (type(other) is Size and other.trace is not self.trace):
            return self is other
        return bool(_combine("eq", self, other)) if isinstance(other, int | float | np.number) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return f"{_LETTER}{self.row}{_LETTER}"

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __neg__(self) -> int:
        return _combine("sub", 0, self)

    def __abs__(self) -> int:
        return larger(_combine("sub", 0, self), self)  # type: ignore[arg-type]

    def __divmod__(self, other: int) -> tuple[int, int]:
        return _combine("floordiv", self, other), _combine("mod", self, other)

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return _combine("floordiv", other, self), _combine("mod", other, self)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def bit_length(self) -> int:
        """Only the result is guarded."""
        return next(bits for bits in range(64) if abs(self) < 1 << bits)


def _combine(name: str, a: Any, b: Any) -> Any:
    trace = (a if type(a) is Size else b)._open()
    if isinstance(a, int | np.integer) and isinstance(b, int | np.integer):
        return trace.combine(name, a, b)
    return _FUNCTIONS[name](*(int(each) if type(each) is Size else each for each in (a, b)))


for _name in _ARITHMETIC + _COMPARISONS[:-1]:
    setattr(Size, f"__{_name}__", lambda a, b, name=_name: _combine(name, a, b))
for _name in _ARITHMETIC:
    setattr(Size, f"__r{_name}__", lambda a, b, name=_name: _combine(name, b, a))


class Trace:
    """The formulas and guards of one compiling. It knows no algebra: what agrees in all samples is taken, under a
    guard, to be the same. So `n * 64 % 4` is the int 0, and `n * 64 // 64` is `n` itself."""

    def __init__(self) -> None:
        self.rows: dict[Formula, int] = {}
        self.sizes: dict[int, Size] = {}
        self._by_samples: dict[tuple[int, ...], Size] = {}
        self._results: dict[Formula, Any] = {}

    def _row(self, *formula: Any) -> int:
        return self.rows.setdefault(formula, len(self.rows))

    def pin(self, size: Size) -> int:
        self._row("is", size.row, size.samples[0])
        return size.samples[0]

    def inputs(self, shapes: Shapes, groups: Shapes) -> tuple[tuple[int, ...], ...]:
        """`groups` has a number for each axis. Axes of one number are one size, and those of 0 are fixed."""
        made = []
        for position, (shape, own) in enumerate(zip(shapes, groups, strict=True)):
            self._row("is", self._row("rank", position, 0), len(shape))
            rows = (self._row("axis", position, axis) for axis in range(len(shape)))
            made.append(tuple(map(self._axis, rows, shape, own, repeat(groups))))
        return tuple(made)

    def _axis(self, row: int, now: int, group: int, groups: Shapes) -> int:
        if not group:
            return self._made(row, (now,))
        holders = [each for each in groups if group in each]
        step = max(round(_SPREAD ** (1 / min(sum(map(bool, each)) for each in holders))), 2)
        below, limit = 0, _FIRST_BATCHES if holders[0][0] == group else _FIRST_LIMIT
        while limit < now:
            below, limit = limit, limit * step
        size = self._made(row, (now, round(limit / step**0.5), limit, 8 * limit + 10007 + 1010 * group))
        # These leave the bucket's guards.
        self.combine("gt", size, below)
        self.combine("le", size, limit)
        return size

    def combine(self, name: str, a: Any, b: Any) -> Any:
        first, second = (each.row if type(each) is Size else self._row("number", int(each), 0) for each in (a, b))
        formula = name, first, second
        if formula not in self._results:
            left, right = (each.samples if type(each) is Size else (int(each),) * 4 for each in (a, b))
            function, divides = _FUNCTIONS[name], name in ("floordiv", "mod")
            now = function(left[0], right[0])
            if name in _COMPARISONS:
                samples: tuple[int, ...] = (now,)
            else:
                if divides and type(b) is Size:
                    self.combine("eq", b, 0)
                pairs = zip(left[1:], right[1:], strict=True)
                samples = (now, *(now if divides and not y else function(x, y) for x, y in pairs))
            self._results[formula] = self._made(self._row(*formula), samples)
        return self._results[formula]

    def _made(self, row: int, samples: tuple[int, ...]) -> Any:
        if len(set(samples)) == 1:
            self._row("is", row, samples[0])
            return samples[0]
        size = Size(row, self, samples)
        # Remainders and the like agree by chance.
        size = self._by_samples.setdefault(samples, size) if abs(samples[-1]) > _BY_CHANCE else size
        self.sizes[size.row] = size
        if size.row != row:
            self._row("is", self._row("eq", row, size.row), True)
        return size


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing() -> Iterator[Trace]:
    token = _current.set(trace := Trace())
    try:
        yield trace
    finally:
        _current.reset(token)


def is_tracing() -> bool:
    return _current.get() is not None


def marked(mark: re.Match[str]) -> int:
    """The size that a match of MARK, or of a pattern that starts with it, stands for."""
    trace = _current.get()
    assert trace is not None, "a run-time size has outlived its compiling"
    return trace.sizes[int(mark[1])]  # type: ignore[return-value]


def baked(text: str) -> str:
    """With numbers in place of its marks, where only a constant will do."""
    return MARK.sub(lambda mark: f"({n})" if (n := int(marked(mark))) < 0 else str(n), text)


def _samples(size: Any) -> tuple[int, ...]:
    return size.samples if type(size) is Size else (size,) * 4


def varies(*sizes: int) -> bool:
    return Size in map(type, sizes)


def is_one(size: int) -> bool:
    """In every call."""
    return type(size) is not Size and size == 1


def is_same(a: int, b: int) -> bool:
    """In every call."""
    return type(difference := a - b) is not Size and difference == 0


def divides(step: int, size: int) -> bool:
    """In every call."""
    return type(rest := size % step) is not Size and rest == 0


def in_fours(size: int, elements: int) -> bool:
    """Whether to take `size` values four at a time, in a tensor of so many `elements`.

    Where that suits only some calls, it needs a second program, which a small tensor does not repay.
    """
    return divides(4, size) or (typical(elements) >= _WORTH_FOURS and size % 4 == 0)


def larger(a: int, b: int) -> int:
    """`max`, without a branch."""
    return _combine("max", a, b) if varies(a, b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return -larger(-a, -b)


def float_ratio(a: int, b: int) -> int:
    """The bits of float32(a) / float32(b), rounded as no GPU promises to."""
    return _combine("float_ratio", a, b) if varies(a, b) else _float_ratio(a, b)


def typical(size: int) -> int:
    """For a choice that is right for any size: one value for all sizes of its bucket."""
    return max(_samples(size)[1], 1) if varies(size) else size


def current(size: int) -> int:
    """For a choice that is right for any size: its value in the call at hand."""
    return _samples(size)[0]


def at_most(size: int) -> int:
    """A bound that holds in every call of the plan."""
    bound = _samples(size)[2]
    return bound if size <= bound else int(size)
