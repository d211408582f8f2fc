"""A batch of matrix products, with its operands given as code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ...graph import Tensor
from ...graph.sizes import in_fours
from ..toolkit.template import ceil_div
from .arithmetic import FLOATS, Arithmetic


class Written(NamedTuple):
    """A variant's kernel, with the arguments of its right operand."""

    code: str
    args: Arguments
    groups: int
    threads: int
    shared: list[SharedArray]


class Spread(NamedTuple):
    """Of a row: sqrt(gain * its mean square + epsilon), after it has lost its mean if `centred`."""

    centred: bool
    gain: float
    epsilon: float


@dataclass
class Product:
    """output[g, m, n] = bias + sum over k of A[g, m, k] * B[g, k, n]."""

    name: str
    batches: int
    rows: int
    depth: int
    columns: int
    # Statements that set `vec4 a` to A[g, m, k : k + 4], zero past `depth`. `k` is a multiple of 4.
    load_a: str
    # The same for an `a` that starts as zero, without using what is loaded, so that nothing waits for it.
    fetch_a: str
    # As `fetch_a` for `uvec4 a`, eight halves from a multiple of 8, if that is quicker than two of the above.
    fetch_a8: str | None
    args: Arguments
    # Of shape (batches or 1, depth, columns).
    b: Tensor
    bias: Tensor | None
    output: Tensor
    # Statements that declare `int row_index`, the output index of (g, m, 0), and `bool row_exists`.
    place_row: str
    # The bias of column 0.
    first_channel: str = "0"
    # A is the plain matrix `src`, which could be staged.
    plain: bool = False
    # Index arithmetic and loads for each `load_a`, in units of a plain read.
    gather: int = 1
    # A must not be rounded to halves.
    needs_fp32: bool = False
    # Nor must B.
    exact: bool = False
    # Each row's sums are divided by this of A's row. Only `Lanes` can.
    spread: Spread | None = None
    # For bytes, it says what stands for `vec4`, for zero and for eight halves above.
    arithmetic: Arithmetic = FLOATS

    @property
    def depth4(self) -> int:
        return ceil_div(self.depth, 4)

    @property
    def columns4(self) -> int:
        return ceil_div(self.columns, 4)

    @property
    def lanes(self) -> int:
        return 4 if in_fours(self.columns, self.output.size) else 1
