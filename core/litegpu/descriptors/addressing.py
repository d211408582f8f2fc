"""Where the elements of a tensor lie in its storage."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..graph import Shape
from ..graph.sizes import is_one, is_same

# (size, stride), both in elements.
Run = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """Maps an element's row-major index to its place: the index is split into digits by `runs`.

    A layout knows no shape, so a reshape never changes it, and two layouts that place every element
    alike are equal.
    """

    runs: tuple[Run, ...]
    offset: int = 0

    def __hash__(self) -> int:
        # Hashing a run-time size would bake it.
        return len(self.runs)

    @staticmethod
    def of(runs: Iterable[Run], offset: int = 0) -> Layout:
        merged: list[Run] = []
        for size, stride in runs:
            if is_one(size):
                continue
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            merged.append((size, stride))
        return Layout(tuple(merged), offset)

    @staticmethod
    def dense(size: int) -> Layout:
        return Layout.of([(size, 1)])

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.runs)

    @property
    def inner(self) -> Run:
        return self.runs[-1] if self.runs else (1, 1)

    @property
    def contiguous(self) -> bool:
        return len(self.runs) <= 1 and self.inner[1] == 1

    def whole_runs(self, lanes: int) -> bool:
        """No aligned group of `lanes` elements straddles two innermost runs."""
        return len(self.runs) <= 1 or self.inner[0] % lanes == 0

    def aligned(self, lanes: int) -> bool:
        """Every aligned group of `lanes` elements is one aligned vector of the storage."""
        starts = [self.offset, *(stride for _, stride in self.runs[:-1])]
        return self.inner[1] == 1 and self.whole_runs(lanes) and all(start % lanes == 0 for start in starts)

    def by_axis(self, shape: Shape) -> list[list[Run]] | None:
        """The runs that make up each axis of `shape`; None if an axis would end inside a run unevenly."""
        left = list(self.runs)
        axes: list[list[Run]] = []
        for wanted in reversed(shape):
            axis: list[Run] = []
            while left and wanted and not is_one(wanted):
                size, stride = left.pop()
                if size % wanted == 0 and not is_one(size // wanted):
                    left.append((size // wanted, stride * wanted))
                    axis.insert(0, (wanted, stride))
                    break
                if wanted % size:
                    return None
                axis.insert(0, (size, stride))
                wanted //= size
            axes.insert(0, axis)
        return axes

    def transposed(self, shape: Shape, order: Sequence[int]) -> Layout | None:
        axes = self.by_axis(shape)
        return None if axes is None else Layout.of([run for axis in order for run in axes[axis]], self.offset)

    def broadcast(self, shape: Shape, target: Shape) -> Layout | None:
        if is_same(math.prod(shape), math.prod(target)):
            return self
        shape = (1,) * (len(target) - len(shape)) + shape
        axes = self.by_axis(shape)
        if axes is None:
            return None
        runs = [
            axis if not is_one(have) and have == want else [(want, 0)]
            for axis, have, want in zip(axes, shape, target, strict=True)
        ]
        return Layout.of([run for axis in runs for run in axis], self.offset)

    def sliced(self, shape: Shape, starts: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> Layout | None:
        axes = self.by_axis(shape)
        if axes is None:
            return None
        runs, offset = [], self.offset
        for axis, size, start, count, step in zip(axes, shape, starts, counts, steps, strict=True):
            if count == size and step == 1:
                runs += axis
            elif len(axis) > 1:
                return None
            elif axis:
                offset += start * axis[0][1]
                runs.append((count, step * axis[0][1]))
        return Layout.of(runs, offset)

    def address(self, shape: Shape, coordinates: Sequence[str]) -> str:
        """Kernel language for an element's place, given its row-major index or one coordinate an axis."""
        axes = self.by_axis(shape) if len(coordinates) > 1 else None
        if axes is None:
            axes, coordinates = [list(self.runs)], [flat_index(shape, coordinates)]
        terms = [term for axis, index in zip(axes, coordinates, strict=True) for term in _terms(axis, index)]
        if self.offset or not terms:
            terms.append(str(self.offset))
        # NVIDIA's OpenGL read zeros at `i * -1 + 19`, as if it checked bounds before adding the constant.
        backwards = any(stride < 0 for _, stride in self.runs)
        return f"max({' + '.join(terms)}, 0)" if backwards else " + ".join(terms)


def flat_index(shape: Shape, coordinates: Sequence[str]) -> str:
    if len(coordinates) == 1:
        return coordinates[0]
    return " + ".join(f"({index}) * {math.prod(shape[axis + 1 :])}" for axis, index in enumerate(coordinates))


def digit(index: str, below: int, size: int | None) -> str:
    """index / below % size, for an index that is not negative. Unsigned division takes fewer instructions."""
    if is_one(below) and size is None:
        return f"({index})"
    return f"int(uint({index})" + ("" if is_one(below) else f" / {below}u") + (f" % {size}u" if size else "") + ")"


def _terms(runs: Sequence[Run], index: str) -> list[str]:
    terms = []
    for position, (size, stride) in enumerate(runs):
        value = digit(index, math.prod(size for size, _ in runs[position + 1 :]), size if position else None)
        if stride:
            terms.append(value if is_one(stride) else f"{value} * {stride}")
    return terms
