"""A product's right operand of bytes. A row of it is four along the depth, in one int for each column."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor, DataType, View
from ...graph import Constant, Tensor, constant, recipe
from ...ops.quantization import zero_point
from ..toolkit.context import Lowering
from ..toolkit.matrices import Eights, Matrix
from ..toolkit.template import ceil_div
from .arithmetic import signed_bytes, signed_zero_point


class ByteMatrix(Matrix):
    def block(self) -> tuple[str, Arguments]:
        return f"ivec4 b0 = {self.across('(k >> 2)')};", self.args


class ByteWeights(ByteMatrix):
    def __init__(self, ctx: Lowering, tensor: Tensor) -> None:
        super().__init__(tensor.shape)
        signed = tensor.known if tensor.dtype == np.int8 else Constant(less_128, tensor.shape, np.int8, tensor.known)
        self._by_column = signed.transpose((0, 2, 1))
        words = self._by_column.pad_to(1, 4, 4)
        packed = Constant(by_depth_in_words, (self.batches, self.depth4, self.columns4 * 4), np.int32, words)
        ctx.check_size(self.batches * self.columns4 * 4 * ceil_div(self.depth, 16) * 16)
        self.args, self._symmetric = {"weights": BufferDescriptor(packed)}, not signed_zero_point(tensor)

    def across(self, k: str) -> str:
        return f"args.weights.Read(({self.g} * {self.depth4} + {k}) * {self.columns4} + n / 4)"

    def eights(self) -> Eights | None:
        if not self._symmetric:
            return None
        rows = self._by_column.pad_to(1, 1, 16)
        fetch = f"args.weights.Read(({self.g} * {self.columns} + n) * {rows.shape[2] // 16} + k8)"
        return Eights(fetch, "b", {"weights": BufferDescriptor(rows, read_as=DataType.UINT32)})


class ComputedBytes(ByteMatrix):
    def __init__(self, ctx: Lowering, tensor: Tensor) -> None:
        super().__init__(tensor.shape)
        self._tensor, source = tensor, ctx.read(tensor)
        layout = None if self.depth % 4 else source.view.layout.transposed(source.shape, (0, 2, 1))
        self._along_depth = layout is not None and layout.aligned(4)
        if layout and self._along_depth:
            shape = (self.batches, self.columns, self.depth)
            source = replace(source, view=View(source.view.storage, layout), shape=shape)
        self.args = {"weights": source}

    def across(self, k: str) -> str:
        words = []
        for column in range(4):
            n = f"min(n + {column}, {self.columns - 1})"
            reads = (f"args.weights.Read({self.g}, min({k} * 4 + {i}, {self.depth - 1}), {n})" for i in range(4))
            word = f"pack_bytes(ivec4({', '.join(reads)}))"
            if self._along_depth:
                word = f"args.weights.ReadBytes4({self.g}, {n}, {k} * 4)"
            words.append(signed_bytes(word, self._tensor))
        return f"ivec4({', '.join(words)})"


def with_constant_terms(bias: Tensor | None, b: Tensor, a_zero: int) -> Tensor | None:
    """The constant `bias`, plus what A's zero point adds to each column of each batch of B."""
    if not a_zero or not b.is_constant:
        return bias
    shape = (b.shape[0], b.shape[2])
    return constant(Constant(less_column_sums, shape, np.int32, bias and bias.known, b.known, a_zero, zero_point(b)))


@recipe
def less_128(unsigned: np.ndarray) -> np.ndarray:
    return (unsigned ^ 128).view(np.int8)


@recipe
def by_depth_in_words(by_column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.ascontiguousarray(by_column).view(np.int32).transpose(0, 2, 1))


@recipe
def less_column_sums(bias: np.ndarray | None, b: np.ndarray, a_zero: int, b_zero: int) -> np.ndarray:
    sums = b.sum(axis=1, dtype=np.int32) - np.int32(b.shape[1] * b_zero)
    return (0 if bias is None else bias.reshape(-1, b.shape[2])) - sums * np.int32(a_zero)
