"""Float matrix products."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...graph import Shape, Tensor
from ..builder import GraphBuilder
from .registry import case


def _dense(shape: Shape, weights: Shape, biased: bool, options: dict[str, Any], b: GraphBuilder) -> Tensor:
    x, matrix = b.input(b.random(*shape)), b.random(*weights)
    return b.op("FULLY_CONNECTED", x, matrix, b.random(weights[0]) if biased else None, **options)


case("fully_connected")(partial(_dense, (5, 16), (12, 16), True, {"fused_activation_function": "RELU"}))
case("fully_connected_flattens")(partial(_dense, (2, 3, 7, 2), (5, 21), True, {}))
case("fully_connected_keeps_axes")(partial(_dense, (2, 3, 11, 36), (70, 36), False, {"keep_num_dims": True}))
case("fully_connected_one_long_row")(partial(_dense, (1, 1030), (7, 1030), True, {}))


@case("fully_connected_run_time_weights")
def _(b: GraphBuilder) -> Tensor:
    return b.op("FULLY_CONNECTED", *(b.input(b.random(*shape)) for shape in ((3, 8), (6, 8), (6,))))


def _batch_matmul(left: Shape, right: Shape, adjoint: str, constant: str, b: GraphBuilder) -> Tensor:
    sides = {"x": b.random(*left), "y": b.random(*right)}
    operands = [value if side == constant else b.input(value) for side, value in sides.items()]
    return b.op("BATCH_MATMUL", *operands, adj_x="x" in adjoint, adj_y="y" in adjoint)


# The operands' shapes, those that are adjoint, and the one that is constant.
_BATCH_MATMULS: dict[str, tuple[Shape, Shape, str, str]] = {
    "plain": ((2, 3, 9, 8), (2, 3, 8, 12), "", ""),
    "adjoint_left": ((3, 7, 5), (3, 7, 6), "x", ""),
    "adjoint_right": ((2, 35, 20), (2, 33, 20), "y", ""),
    "adjoint_both": ((2, 4, 8), (3, 4), "xy", ""),
    "broadcast": ((2, 1, 3, 4, 5), (3, 1, 5, 2), "", ""),
    "constant_right": ((2, 5, 12), (12, 8), "", "y"),
    "constant_right_batched": ((2, 1, 6), (2, 7, 6), "y", "y"),
    "constant_left": ((6, 8), (3, 8, 5), "", "x"),
}
for _name, _row in _BATCH_MATMULS.items():
    case(f"batch_matmul_{_name}")(partial(_batch_matmul, *_row))
