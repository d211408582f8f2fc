"""A product's right operand where it is no constant, and so lies in whatever layout it was left in."""

from __future__ import annotations

from dataclasses import replace

from ...codegen.kernel import Arguments
from ...descriptors import View
from ...graph import Tensor
from ...graph.sizes import divides
from ..toolkit.context import Lowering
from ..toolkit.matrices import Matrix


class Computed(Matrix):
    def __init__(self, ctx: Lowering, tensor: Tensor, name: str = "weights", zeroed: bool = True) -> None:
        """Unless it is `zeroed`, the rows past the last repeat that, which spares each read a branch."""
        super().__init__(tensor.shape)
        self._source, self._name, self._zeroed = ctx.read(tensor), name, zeroed
        self.args = {name: self._source}

    def across(self, k: str) -> str:
        ragged = not divides(4, self.depth)
        inside = f"min({k}, {self.depth - 1})" if ragged else k
        row = f"args.{self._name}.Read4({self.g}, {inside}, n)"
        if not divides(4, self.columns):
            lanes = [f"args.{self._name}.Read({self.g}, {inside}, min(n + {i}, {self.columns - 1}))" for i in range(4)]
            row = f"vec4({', '.join(lanes)})"
        return f"({k} < {self.depth} ? {row} : vec4(0.0f))" if ragged and self._zeroed else row

    def block(self) -> tuple[str, Arguments]:
        """Where it lies with k innermost, four wide reads along k replace sixteen narrow ones."""
        view = self._source.view
        layout = view.layout.transposed(self._source.shape, (0, 2, 1))
        if layout is None or not divides(4, self.depth) or not layout.aligned(4):
            return super().block()
        rows = replace(self._source, view=View(view.storage, layout), shape=(self.batches, self.columns, self.depth))
        return self._block_of(f"args.{self._name}.Read4({self.g}, {{}}, k)"), {self._name: rows}
