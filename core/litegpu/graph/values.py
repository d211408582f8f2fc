"""Constants as recipes. A value is made from the file's bytes when it is wanted, and only a small one is kept."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .sizes import is_tracing, varies
from .walking import parts_first

Shape = tuple[int, ...]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# The only functions that a stored plan can name.
RECIPES: dict[str, Callable[..., Any]] = {}
# For some of them, what makes `result[index]` alone, given `index` and then the recipe's arguments.
PARTS: dict[Callable[..., Any], Callable[..., np.ndarray]] = {}
_SMALL_BYTES = 1 << 16
_FEW_CALLS = 12
# A cache line of each column fits the nearest cache. With few rows, a strip is wider, to be worth a call.
_STRIP_COLUMNS, _STRIP_ELEMENTS = 512, 1 << 15
# They say where something stands in a file, and have no bearing on a value.
_LABELS = ("name", "index", "origins")


def recipe(function: FunctionT) -> FunctionT:
    """Lets a pure function make constants. It gets arrays in place of the constants among its arguments."""
    assert function.__name__ not in RECIPES, "a recipe needs a name of its own"
    RECIPES[function.__name__] = function
    return function


class Constant:
    """What `function` makes of `args`, which are other constants and plain data."""

    def __init__(self, function: Callable[..., Any], shape: Sequence[int], dtype: DTypeLike, *args: Any) -> None:
        self.function, self.args = function, args
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.is_small = self.nbytes <= _SMALL_BYTES
        self.parents = [arg for arg in args if isinstance(arg, Constant)]
        # Roughly the operations that making it takes, beyond one pass over its elements.
        self.work = 0
        # The calls that a plain recursion would make, up to a bound.
        self._calls = 1
        for parent in self.parents:
            self.work, self._calls = max(self.work, parent.work), min(self._calls + parent._calls, _FEW_CALLS)
        self._array = args[0] if function is given and args[0].flags.aligned else None
        self._key: str | None = None

    @staticmethod
    def of(value: Any) -> Constant:
        """An array is referred to, and not copied."""
        if isinstance(value, Constant):
            return value
        array = np.asarray(value)
        return Constant(given, array.shape, array.dtype, array)

    def lineage(self, known: Callable[[Constant], bool]) -> Iterator[Constant]:
        """This and all that it is made from, parents first, short of those that are `known`."""
        return parts_first([self], lambda constant: constant.parents[::-1], known)

    def array(self) -> np.ndarray:
        """It may be a view of the file, so it is never written to."""
        if self._array is not None:
            return self._array
        with np.errstate(all="ignore"):
            return self._by_recursion() if self._calls < _FEW_CALLS else self._in_order()

    def _make(self, parent_array: Callable[[Constant], Any]) -> np.ndarray:
        array = self.function(*[parent_array(arg) if isinstance(arg, Constant) else arg for arg in self.args])
        if self.is_small:
            self._array = array
        return array

    def _by_recursion(self) -> np.ndarray:
        return self._make(Constant._by_recursion) if self._array is None else self._array

    def _in_order(self) -> np.ndarray:
        """Makes each step once, and drops it after its last reader."""
        steps = list(self.lineage(lambda constant: constant is not self and constant._array is not None))
        readers = Counter(parent for step in steps for parent in step.parents)
        made: dict[Constant, np.ndarray] = {}
        for step in steps:
            made[step] = step._make(lambda parent: made.get(parent, parent._array))
            for parent in step.parents:
                readers[parent] -= 1
                if not readers[parent]:
                    made.pop(parent, None)
        return made[self]

    @property
    def key(self) -> str:
        """Equal for constants that are made alike from equal bytes, wherever those lie, and whatever the shape."""
        for step in self.lineage(lambda constant: constant._key is not None):
            if step.function is reshaped:
                step._key = step.args[0].key
                continue
            text = digest_of(step.args[0]) if step.function is given else _spelt((step.function.__name__, step.args))
            step._key = hashlib.sha256(text.encode()).hexdigest()[:32]
        assert self._key is not None
        return self._key

    @property
    def varies(self) -> bool:
        """It depends on a run-time size. Then it is made for each size, and looking at it now would bake that."""
        steps = self.lineage(lambda constant: False) if is_tracing() else ()
        return any(varies(step.size, *step.args) for step in steps)

    @property
    def unarranged(self) -> Constant:
        """The same elements, before any reshape or transposition."""
        constant = self
        while constant.function in (reshaped, transposed):
            constant = constant.args[0]
        return constant

    @cached_property
    def peak(self) -> float:
        """No element is larger in size. NaN if there is one."""
        if self.unarranged is not self:
            return self.unarranged.peak
        array = self.array()
        return max(float(array.max()), -float(array.min())) if self.size else 0.0

    def reshape(self, shape: Sequence[int]) -> Constant:
        places = [place for place, size in enumerate(shape) if size != 1]
        if self.function is transposed and [shape[place] for place in places] == [n for n in self.shape if n != 1]:
            # Axes of one come and go beneath a transposition, so that a later one can undo it.
            source, moved = self.args[0], [axis for axis in self.args[1] if self.args[0].shape[axis] != 1]
            order, inner = list(range(len(shape))), list(shape)
            for place, axis in zip(places, moved, strict=True):
                order[place] = places[sorted(moved).index(axis)]
                inner[order[place]] = source.shape[axis]
            return source.reshape(inner).transpose(order)
        source = self.args[0] if self.function is reshaped else self
        return source if source.shape == tuple(shape) else Constant(reshaped, shape, self.dtype, source, tuple(shape))

    def transpose(self, order: Sequence[int]) -> Constant:
        if self.function is transposed:
            return self.args[0].transpose([self.args[1][axis] for axis in order])
        shape, moved = [self.shape[axis] for axis in order], [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        return Constant(transposed, shape, self.dtype, self, tuple(order))

    def astype(self, dtype: DTypeLike) -> Constant:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else Constant(converted, self.shape, dtype, self, dtype)

    def broadcast(self, shape: Shape) -> Constant:
        return self if shape == self.shape else Constant(stretched, shape, self.dtype, self, shape)

    def part(self, axis: int, start: int, count: int) -> Constant:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return Constant(sliced, shape, self.dtype, self, axis, start, count)

    def pad(self, widths: Sequence[tuple[int, int]]) -> Constant:
        shape = tuple(size + sum(pair) for size, pair in zip(self.shape, widths, strict=True))
        return self if shape == self.shape else Constant(padded, shape, self.dtype, self, tuple(widths))

    def pad_to(self, *multiples: int) -> Constant:
        """With zeros after each axis, up to a multiple."""
        return self.pad([(0, -size % multiple) for size, multiple in zip(self.shape, multiples, strict=True)])

    def join(self, others: Sequence[Constant], axis: int) -> Constant:
        """The concatenation of this and `others`."""
        length = sum(each.shape[axis] for each in (self, *others))
        return Constant(joined, (*self.shape[:axis], length, *self.shape[axis + 1 :]), self.dtype, axis, self, *others)

    def arithmetic(self, name: str, other: Constant) -> Constant:
        """`name` is a key of `_ARITHMETIC`."""
        return Constant(combined, np.broadcast_shapes(self.shape, other.shape), self.dtype, name, self, other)


class LazyArray:
    """A dataclass field that takes an array or a Constant, keeps it as `value`, and gives the array."""

    def __get__(self, owner: Any, kind: type | None = None) -> np.ndarray | None:
        return None if owner is None or owner.value is None else owner.value.array()

    def __set__(self, owner: Any, data: np.ndarray | Constant | None) -> None:
        owner.value = None if data is None else Constant.of(data)


def digest_of(array: np.ndarray) -> str:
    raw = repr(array.tolist()).encode() if array.dtype == object else dense(array).reshape(-1).view(np.uint8).data
    return f"{array.dtype.str}{hashlib.sha256(raw).hexdigest()}"


def _spelt(value: Any) -> str:
    if isinstance(value, Constant):
        return f"{value.shape}{value.key}"
    if isinstance(value, np.ndarray):
        return f"{value.shape}{digest_of(value)}"
    if isinstance(value, tuple | list | dict):
        return f"({','.join(map(_spelt, value.items() if isinstance(value, dict) else value))})"
    if is_dataclass(value):
        return _spelt([getattr(value, field.name) for field in fields(value) if field.name not in _LABELS])
    return repr(value)


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """A large transposition goes in strips that stay in the cache, which is several times quicker."""
    if source.nbytes <= _SMALL_BYTES or source.strides[-1] <= source.itemsize:
        target[...] = source
        return
    width = max(_STRIP_COLUMNS, _STRIP_ELEMENTS * source.shape[-1] // source.size)
    for start in range(0, source.shape[-1], width):
        strip = source[..., start : start + width]
        target[..., start : start + width] = strip if strip.strides[-1] % 512 else _staggered(strip)


def _staggered(strip: np.ndarray) -> np.ndarray:
    """A copy with its columns an odd number of cache lines apart. At a power of two, they would evict each other."""
    length, line = strip.size // strip.shape[-1], 64 // strip.itemsize
    room = np.empty((strip.shape[-1], (-(-length // line) | 1) * line), strip.dtype)[:, :length].T.reshape(strip.shape)
    room[...] = strip
    return room


def dense(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else converted(array, array.dtype)


@recipe
def given(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements="A")


@recipe
def listed(shape: Shape, dtype: np.dtype, *sizes: int) -> np.ndarray:
    """A few integers, of which some may be run-time sizes."""
    return np.array([int(size) for size in sizes], np.int64).astype(dtype).reshape(shape)


def listed_sizes(value: Constant | None) -> tuple[int, ...]:
    """Those of a constant that `listed` makes; none for any other."""
    while value is not None and value.function is reshaped:
        value = value.args[0]
    return value.args[2:] if value is not None and value.function is listed else ()


@recipe
def reshaped(array: np.ndarray, shape: Shape) -> np.ndarray:
    return array.reshape(shape)


@recipe
def transposed(array: np.ndarray, order: Shape) -> np.ndarray:
    return array.transpose(order)


@recipe
def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = np.empty(array.shape, dtype)
    copy_into(result, array)
    return result


# Whoever takes a part converts it while copying.
PARTS[converted] = lambda index, array, dtype: array[index]


@recipe
def stretched(array: np.ndarray, shape: Shape) -> np.ndarray:
    return np.broadcast_to(array, shape)


@recipe
def sliced(array: np.ndarray, axis: int, start: int, count: int) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, start + count),)]


@recipe
def padded(array: np.ndarray, widths: Sequence[tuple[int, int]]) -> np.ndarray:
    pairs = list(zip(array.shape, widths, strict=True))
    result = np.zeros([size + sum(pair) for size, pair in pairs], array.dtype)
    copy_into(result[tuple(slice(before, before + size) for size, (before, _) in pairs)], array)
    return result


@recipe
def joined(axis: int, *arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays, axis, dtype=arrays[0].dtype)


_ARITHMETIC = {"+": np.add, "*": np.multiply, "/": np.divide}


@recipe
def combined(name: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(_ARITHMETIC[name](first, second), first.dtype)
