"""Softmax and its logarithm."""

from __future__ import annotations

from ..codegen.selectors import literal
from ..graph import Node
from .toolkit.context import Lowering
from .toolkit.parallel_fold import LARGEST, SUM
from .toolkit.registry import kernel
from .toolkit.rows import Statistic, emit_rows


@kernel("SOFTMAX", "LOG_SOFTMAX")
def softmax(ctx: Lowering, node: Node) -> None:
    source = node.input(0)
    if node.op == "SOFTMAX":
        weight = f"exp(({{0}} - {{1}}) * {literal(float(node.attrs['beta']))})"
        total, result = Statistic(SUM, weight, "1.0f / {0}"), f"{weight} * {{2}}"
    else:
        total, result = Statistic(SUM, "exp({0} - {1})", "log({0})"), "{0} - {1} - {2}"
    emit_rows(ctx, node.op.lower(), source, [source.rank - 1], [Statistic(LARGEST), total], result, node.output)
