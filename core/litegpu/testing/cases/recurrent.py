"""Recurrent layers. Their state shows only over several calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...graph import Shape, Tensor
from ..builder import GraphBuilder
from .registry import case


def lstm_weights(
    b: GraphBuilder,
    depth: int,
    cells: int,
    features: str,
    store: Callable[[np.ndarray], Tensor] | None = None,
) -> list[Any]:
    """Inputs 1 to 17. `features` may name cifg, peephole and projection; `store` makes a constant."""
    size = _output_size(cells, features)

    def weights(*extents: int) -> Tensor:
        return (store or b.constant)(b.random(*extents) / 2)

    return [
        *_gates(lambda: weights(cells, depth), features),
        *_gates(lambda: weights(cells, size), features),
        *_gates(lambda: weights(cells) if "peephole" in features else None, features)[:3],
        *_gates(lambda: b.random(cells), features),
        *([weights(size, cells), b.random(size) / 4] if "projection" in features else [None, None]),
    ]


def lstm_states(b: GraphBuilder, batch: int, cells: int, features: str) -> list[Tensor]:
    return [b.variable((batch, size), np.float32) for size in (_output_size(cells, features), cells)]


def _output_size(cells: int, features: str) -> int:
    return cells - 2 if "projection" in features else cells


def _gates(make: Callable[[], Any], features: str) -> list[Any]:
    return [None if "cifg" in features else make(), make(), make(), make()]


def _lstm(shape: Shape, cells: int, features: str, options: dict[str, Any], b: GraphBuilder) -> Tensor:
    return b.op(
        "LSTM" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM",
        b.input(b.random(*shape)),
        *lstm_weights(b, shape[-1], cells, features),
        *lstm_states(b, shape[1 if options.get("time_major") else 0], cells, features),
        *_gates(lambda: b.random(cells) if "norm" in features else None, features),
        **{"fused_activation_function": "TANH", **options},
    )


_CLIPS = {"cell_clip": 0.8, "proj_clip": 0.6}

# The input's shape, the cells, the features and the options.
_LSTMS: dict[str, tuple[Shape, int, str, dict[str, Any]]] = {
    "sequence": ((2, 6, 5), 8, "", {}),
    "time_major_cifg_peephole": ((5, 3, 4), 7, "cifg peephole", {"time_major": True, **_CLIPS}),
    "projection_norm": ((2, 4, 3), 9, "peephole projection norm", _CLIPS),
    "wide_relu6": ((1, 3, 6), 70, "", {"fused_activation_function": "RELU6"}),
    "one_step": ((3, 5), 6, "peephole projection", {}),
    "one_step_cifg_norm": ((2, 4), 8, "cifg norm", {"cell_clip": 0.3}),
}
for _name, _row in _LSTMS.items():
    case(f"lstm_{_name}")(partial(_lstm, *_row))


@case("lstm_basic")
def _(b: GraphBuilder) -> list[Tensor]:
    x, h, c = (b.input(b.random(2, size)) for size in (3, 5, 5))
    shapes: list[Shape] = [(2, 5), (2, 5), (2, 8), (2, 20)]
    options: dict[str, Any] = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    return b.op("LSTM", x, h, b.random(20, 8), b.random(20), c, shape=shapes, **options)[:2]


@case("lstm_bidirectional")
def _(b: GraphBuilder) -> Tensor:
    # Time-major, as LiteRT misplaces the state of a batch-major batch whose outputs are merged.
    return b.op(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        b.input(b.random(6, 2, 5)),
        *(operand for _ in range(2) for operand in lstm_weights(b, 5, 8, "")),
        *(state for _ in range(2) for state in lstm_states(b, 2, 8, "")),
        *[None] * 9,
        shape=(6, 2, 16),
        fused_activation_function="TANH",
        time_major=True,
        merge_outputs=True,
    )


def _rnn(shape: Shape, options: dict[str, Any], b: GraphBuilder) -> Tensor:
    op = "RNN" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_RNN"
    state = b.variable((shape[1] if options.get("time_major") else shape[0], 6), np.float32)
    weights = [b.random(6, shape[-1]) / 2, b.random(6, 6) / 2, b.random(6)]
    return b.op(op, b.input(b.random(*shape)), *weights, state, **options)


case("rnn_one_step")(partial(_rnn, (3, 5), {"fused_activation_function": "RELU"}))
case("rnn_sequence")(partial(_rnn, (2, 4, 5), {"fused_activation_function": "TANH"}))
case("rnn_time_major")(partial(_rnn, (4, 3, 8), {"time_major": True}))


@case("rnn_bidirectional_two_inputs")
def _(b: GraphBuilder) -> list[Tensor]:
    def side() -> list[Any]:
        return [b.random(6, 5) / 2, b.random(6, 6) / 2, b.random(6), b.variable((3, 6), np.float32)]

    # Of one depth, as LiteRT steps through both by that of the first.
    x, extra = b.input(b.random(3, 4, 5)), b.input(b.random(3, 4, 5))
    inputs = [x, *side(), *side(), extra, b.random(6, 5), b.random(6, 5)]
    return b.op("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, shape=[(3, 4, 6)] * 2)


@case("svdf")
def _(b: GraphBuilder) -> Tensor:
    x, state = b.input(b.random(2, 5)), b.variable((2, 18), np.float32)
    weights = [b.random(6, 5), b.random(6, 3), b.random(3)]
    return b.op("SVDF", x, *weights, state, rank=2, fused_activation_function="RELU")
