"""Matrices of floats on the device: how each form is packed, and the code that reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor, DataType
from ...graph import Constant, Dequantized, recipe
from ...graph.values import dense, given
from ...tflite.packing import unpack_numbers
from .context import Lowering
from .template import ceil_div

HALF_MAX = float(np.finfo(np.float16).max)
# Pairing a matrix's rows takes two whole copies of it on the host.
_MOST_PAIRED = 1 << 22


def float_weights(ctx: Lowering, value: Constant, half: bool) -> Constant:
    """Halves where that is allowed or loses nothing, and else floats."""
    if isinstance(value, Dequantized) and value.scale is None and ctx.info.fp16_storage:
        return value.stored
    narrow = ctx.info.fp16_storage and (value.peak <= HALF_MAX if half else _exact_in_halves(value))
    return value.astype(np.float16) if narrow else value


def _exact_in_halves(value: Constant) -> bool:
    source = value if value.is_small else value.unarranged
    if source.dtype != np.float32 or not (source.is_small or source.function in (given, unpack_numbers)):
        return False
    array = source.array()
    # A glance at the low bits of the first few settles most cases.
    if (array.flat[:64].view(np.uint32) & 0x1FFF).any() or not source.peak <= HALF_MAX:
        return False
    return np.array_equal(array.astype(np.float16), array)


@recipe
def woven_halves(rows: np.ndarray) -> np.ndarray:
    """Each 32 rows by 32 of the depth as four left operands of `lanes_mad`, so that one load is one fragment."""
    batches, columns, depth = rows.shape
    # Rows are (lane / 4, fragment, half of it), and pairs of halves are (32s, lane % 4, step, half of that).
    order = np.arange(16 * depth).reshape(8, 2, 2, depth // 32, 4, 2, 2).transpose(3, 1, 5, 0, 4, 6, 2).ravel()
    pairs = dense(rows).view(np.uint32).reshape(-1, 16 * depth).take(order, axis=1)
    return pairs.view(np.float16).reshape(batches, columns // 32, depth // 32, 1024)


@recipe
def paired_rows(halves: np.ndarray) -> np.ndarray:
    """Four columns of a row, then the same of the next row."""
    batches, depth, columns = halves.shape
    fours = dense(halves).view(np.uint64).reshape(-1, 2, columns // 4)
    return np.stack([fours[:, 0], fours[:, 1]], axis=2).view(np.float16).reshape(batches, depth // 2, 2 * columns)


class Eights(NamedTuple):
    """How matrix units get B[g, 8 * k8 : 8 * k8 + 8, n]. Of bytes, they get sixteen at a time."""

    # A uvec4 of what is loaded, and eight packed halves from that, as `b`.
    fetch: str
    unpack: str
    args: Arguments
    # Neighbouring columns lie side by side in memory, rather than neighbouring eights of one.
    by_columns: bool = False
    # As `Size.unpacking`.
    unpacking: int = 0


class Matrix(ABC):
    """B[g, k, n]. The code given for `k` and `n` is a name, a call, or in parentheses."""

    args: Arguments
    # What each column's sums must be multiplied by, as an expression in `g` and `n`.
    column_scale: str | None = None
    # Its values are halves in memory.
    halves = False

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.batches, self.depth, self.columns = shape
        self.g = "g" if self.batches > 1 else "0"
        self.depth4, self.columns4 = ceil_div(self.depth, 4), ceil_div(self.columns, 4)

    @abstractmethod
    def across(self, k: str) -> str:
        """B[g, k, n : n + 4] for an `n` that is a multiple of 4. Past the last row it is finite."""

    def block(self) -> tuple[str, Arguments]:
        """Statements that set b0 to b3 to `across` for rows k to k + 3, from a multiple of 4; and their arguments."""
        return "\n".join(f"vec4 b{i} = {self.across(f'(k + {i})')};" for i in range(4)), self.args

    def eights(self) -> Eights | None:
        """None if matrix units cannot take these values."""
        return None

    def woven(self) -> Constant | None:
        """The halves as `woven_halves` lays them out, if this reader may have a form of its own."""
        return None

    def _block_of(self, column: str) -> str:
        """From `column`, which reads B[g, k : k + 4, {}]."""
        reads = [f"vec4 c{i} = {column.format(f'min(n + {i}, {self.columns - 1})')};" for i in range(4)]
        rows = [f"vec4 b{i} = vec4(c0.{lane}, c1.{lane}, c2.{lane}, c3.{lane});" for i, lane in enumerate("xyzw")]
        return "\n".join(reads + rows)


class Weights(Matrix):
    """A constant one."""

    def times_vector(self) -> tuple[int, str, Arguments]:
        """How many rows one step takes; statements that add to `sum` those from `k` times `left`, which holds their
        factors in fours; and their arguments."""
        block, args = self.block()
        return 4, f"{block}\nsum = sum + left[0].x * b0 + left[0].y * b1 + left[0].z * b2 + left[0].w * b3;", args

    @abstractmethod
    def along(self, k: str, n: str) -> tuple[str, Arguments]:
        """B[0, k : k + 4, n] in real values, for a `k` that is a multiple of 4; and its arguments."""


class FloatColumns(Weights):
    """Four neighbouring columns are one load. Of halves, a block loads two rows' at once."""

    def __init__(self, ctx: Lowering, value: Constant, half: bool) -> None:
        super().__init__(value.shape)
        self._ctx, self._value = ctx, value
        packed = float_weights(ctx, value, half).pad_to(1, 4, 4)
        ctx.check_size(packed.nbytes)
        self.halves = packed.dtype == np.float16
        # 1 if the rows lie in pairs.
        self._paired = int(self.halves and packed.size <= _MOST_PAIRED)
        if self._paired:
            packed = Constant(paired_rows, (self.batches, 2 * self.depth4, 8 * self.columns4), np.float16, packed)
        self._packed, self.args = packed, {"weights": BufferDescriptor(packed)}

    def _place(self, g: str, k: str, n: str) -> str:
        """That of a row, or of a pair of them."""
        return f"({g} * {self.depth4 * 4 >> self._paired} + ({k} >> {self._paired})) * {self.columns4} + ({n} >> 2)"

    def _four_rows(self, place: str) -> list[str]:
        """With constants added last, compilers spend one instruction on each address rather than three."""
        steps = (divmod(row, 1 + self._paired) for row in range(4))
        return [
            f"args.weights.Read(({place} + {far * self.columns4}) * {1 + self._paired} + {near})" for far, near in steps
        ]

    def across(self, k: str) -> str:
        place = self._place(self.g, k, "n")
        return f"args.weights.Read(({place}) * 2 + ({k} & 1))" if self._paired else f"args.weights.Read({place})"

    def block(self) -> tuple[str, Arguments]:
        rows = [f"vec4 b{i} = {read};" for i, read in enumerate(self._four_rows("b_place"))]
        weights = BufferDescriptor(self._packed, in_pairs=bool(self._paired))
        return "\n".join([f"int b_place = {self._place(self.g, 'k', 'n')};", *rows]), {"weights": weights}

    def along(self, k: str, n: str) -> tuple[str, Arguments]:
        lanes = (f"lane_of({read}, {n} & 3)" for read in self._four_rows(self._place("0", k, n)))
        return f"vec4({', '.join(lanes)})", self.args

    def eights(self) -> Eights | None:
        return HalfRows(self._ctx, self._value).eights() if self.halves else None

    def woven(self) -> Constant | None:
        rows = float_weights(self._ctx, self._value.transpose((0, 2, 1)), half=True).pad_to(1, 32, 32)
        batches, columns, depth = rows.shape
        fits = self.halves and rows.nbytes <= self._ctx.info.max_buffer_bytes
        return Constant(woven_halves, (batches, columns // 32, depth // 32, 1024), np.float16, rows) if fits else None


class HalfRows(Weights):
    """Eight halves along the depth are one load, as matrix units want them."""

    halves = True

    def __init__(self, ctx: Lowering, value: Constant) -> None:
        super().__init__(value.shape)
        self._rows = float_weights(ctx, value.transpose((0, 2, 1)), half=True).pad_to(1, 1, 8)
        self._depth8 = self._rows.shape[2] // 8
        self.args = {"weights": BufferDescriptor(self._rows)}

    def _read(self, k: str, n: str) -> str:
        return f"args.weights.Read(({self.g} * {self.columns} + {n}) * {2 * self._depth8} + ({k} >> 2))"

    def across(self, k: str) -> str:
        lanes = (f"lane_of({self._read(k, f'min(n + {i}, {self.columns - 1})')}, {k} & 3)" for i in range(4))
        return f"vec4({', '.join(lanes)})"

    def block(self) -> tuple[str, Arguments]:
        return self._block_of(self._read("k", "{}")), self.args

    def along(self, k: str, n: str) -> tuple[str, Arguments]:
        return self._read(k, n), self.args

    def eights(self) -> Eights:
        fetch = f"args.weights.Read(({self.g} * {self.columns} + n) * {self._depth8} + k8)"
        return Eights(fetch, "b", {"weights": BufferDescriptor(self._rows, read_as=DataType.UINT32)})
