"""Recurrent layers. Once lowered, each returns its new state after its own outputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..graph import Node, Shape, Tensor
from .control import as_declared, steered
from .elementwise import activated
from .matmul import add_bias, require_real
from .registry import op, require

_ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH")
# The inputs that each operator of a file updates in place.
STATE_INPUTS = {
    "LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "RNN": (4,),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
    "SVDF": (4,),
}


class Bidirectional(NamedTuple):
    """The positions of a two-way layer's inputs; the pairs are for forwards and backwards."""

    one_way: str
    # What the one-way layer takes after its input.
    operands: tuple[Sequence[int], Sequence[int]]
    extra_input: int
    extra_weights: tuple[Sequence[int], Sequence[int]]


BIDIRECTIONAL = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": Bidirectional(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        ([*range(1, 18), 35, 36], [*range(18, 35), 37, 38]),
        39,
        (range(40, 44), range(44, 48)),
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Bidirectional(
        "UNIDIRECTIONAL_SEQUENCE_RNN", (range(1, 5), range(5, 9)), 9, ([10], [11])
    ),
}


def is_basic_lstm(node: Node) -> bool:
    """Whether it is the early LSTM cell that has all its weights in one matrix."""
    return node.op == "LSTM" and node.attrs.get("kernel_type") == "BASIC"


class Gate(NamedTuple):
    """The operands of one gate of an LSTM, as tensors or arrays; None where omitted."""

    weights: Any
    recurrent: Any
    peephole: Any
    bias: Any
    norm: Any


def lstm_gates(operands: Sequence[Any]) -> list[Gate]:
    """The input, forget, cell and output gates among an LSTM's inputs."""
    padded = [*operands, *[None] * (24 - len(operands))]
    peepholes = [padded[9], padded[10], None, padded[11]]
    return [Gate(padded[1 + g], padded[5 + g], peepholes[g], padded[12 + g], padded[20 + g]) for g in range(4)]


def is_time_major(node: Node) -> bool:
    """Whether an input of rank 3 is [time, batch, depth]. One of rank 2 is a single step."""
    return bool(node.attrs.get("time_major", True))


def _batch(node: Node) -> int:
    """Checks what all recurrent layers share."""
    x = node.input(0)
    require_real(*node.inputs, *node.outputs)
    require(node.attrs["fused_activation_function"] in _ACTIVATIONS, "its activation is unknown")
    require(x.rank in (2, 3), "the input must have rank 2 or 3")
    return x.shape[1] if x.rank == 3 and is_time_major(node) else x.shape[0]


def _with_states(node: Node, shape: Shape) -> list[Shape]:
    states = [node.input(position).shape for position in STATE_INPUTS[node.op]]
    return [shape, *states] if len(node.outputs) > 1 else [shape]


def _expect(tensor: Tensor | None, shape: Shape, what: str, there: bool = True) -> None:
    if there:
        require(tensor is not None and tensor.shape == shape, f"{what} must have the shape {list(shape)}")
    else:
        require(tensor is None, f"{what} must be omitted")


def _expect_state(tensor: Tensor | None, batch: int, size: int) -> None:
    fits = tensor is not None and tensor.size == batch * size
    require(fits, f"its state must hold {size} values for each of a batch of {batch}")


def _infer_lstm(node: Node) -> list[Shape]:
    batch, x = _batch(node), node.input(0)
    gates = lstm_gates(node.inputs)
    last = gates[3]
    require(last.weights and last.weights.rank == 2 and last.recurrent, "it lacks its output gate's weights")
    projection, projection_bias = node.optional(16), node.optional(17)
    cells = last.weights.shape[0]
    size = projection.shape[0] if projection and projection.rank else cells
    diagonal = node.attrs.get("diagonal_recurrent_tensors", False)
    require(not diagonal or size == cells, "diagonal weights need as many outputs as cells")
    for name, gate in zip(("input", "forget", "cell", "output"), gates, strict=True):
        # Without weights of its own, the input gate is one minus the forget gate.
        if name == "input" and gate.weights is None:
            require(gate.recurrent is None and gate.bias is None, "its input gate is only partly there")
            continue
        _expect(gate.weights, (cells, x.shape[-1]), f"the {name} gate's weights")
        _expect(gate.recurrent, (cells,) if diagonal else (cells, size), f"the {name} gate's recurrent weights")
        _expect(gate.bias, (cells,), f"the {name} gate's bias")
        _expect(gate.peephole, (cells,), f"the {name} gate's peephole", bool(last.peephole) and name != "cell")
        _expect(gate.norm, (cells,), f"the {name} gate's layer norm", bool(last.norm))
    _expect(projection, (size, cells), "the projection", bool(projection))
    _expect(projection_bias, (size,), "the projection's bias", bool(projection and projection_bias))
    require(min(node.attrs["cell_clip"], node.attrs["proj_clip"]) >= 0, "its clips must not be negative")
    _expect_state(node.optional(18), batch, size)
    _expect_state(node.optional(19), batch, cells)
    return _with_states(node, (*x.shape[:-1], size))


def _steps(node: Node, x: np.ndarray) -> np.ndarray:
    """A view of `x` as [time, batch, depth]."""
    if x.ndim == 2:
        return x[None]
    return x if is_time_major(node) else x.swapaxes(0, 1)


def _results(node: Node, output: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
    return [output, *(state.reshape(t.shape) for state, t in zip(states, node.outputs[1:], strict=False))]


def _clip(x: np.ndarray, limit: float) -> np.ndarray:
    return np.clip(x, -limit, limit) if limit > 0 else x


def _gate(gate: Gate, x: np.ndarray, h: np.ndarray, c: np.ndarray) -> np.ndarray:
    total = x @ gate.weights.T + (h * gate.recurrent if gate.recurrent.ndim == 1 else h @ gate.recurrent.T)
    if gate.peephole is not None:
        total += c * gate.peephole
    if gate.norm is not None:
        total -= total.mean(axis=1, keepdims=True)
        total *= gate.norm / np.sqrt(np.square(total).mean(axis=1, keepdims=True) + np.float32(1e-8))
    return total + gate.bias


@op("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", infer=_infer_lstm, inputs=(1, 24))
def _lstm(node: Node, *arrays: Any) -> list[np.ndarray]:
    activate = partial(activated, node.attrs["fused_activation_function"])
    admit, forget, cell, emit = lstm_gates(arrays)
    projection, projection_bias = arrays[16:18]
    output = np.empty(node.output.shape, np.float32)
    steps = _steps(node, arrays[0])
    h = arrays[18].reshape(steps.shape[1], output.shape[-1])
    c = arrays[19].reshape(steps.shape[1], emit.weights.shape[0])
    for x, y in zip(steps, _steps(node, output), strict=True):
        kept = activated("LOGISTIC", _gate(forget, x, h, c))
        admitted = 1 - kept if admit.weights is None else activated("LOGISTIC", _gate(admit, x, h, c))
        c = _clip(kept * c + admitted * activate(_gate(cell, x, h, c)), node.attrs["cell_clip"])
        h = activated("LOGISTIC", _gate(emit, x, h, c)) * activate(c)
        if projection is not None:
            h = h @ projection.T + (0 if projection_bias is None else projection_bias)
            h = _clip(h, node.attrs["proj_clip"])
        y[...] = h
    return _results(node, output, h, c)


def _infer_rnn(node: Node) -> list[Shape]:
    batch, x, units = _batch(node), node.input(0), node.input(3).size
    _expect(node.input(1), (units, x.shape[-1]), "the weights")
    _expect(node.input(2), (units, units), "the recurrent weights")
    _expect(node.input(3), (units,), "the bias")
    _expect_state(node.input(4), batch, units)
    return _with_states(node, (*x.shape[:-1], units))


@op("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", infer=_infer_rnn, inputs=5)
def _rnn(
    node: Node, x: np.ndarray, weights: np.ndarray, recurrent: np.ndarray, bias: np.ndarray, h: np.ndarray
) -> list[np.ndarray]:
    activate = partial(activated, node.attrs["fused_activation_function"])
    output = np.empty(node.output.shape, np.float32)
    steps = _steps(node, x)
    h = h.reshape(steps.shape[1], bias.size)
    for step, y in zip(steps, _steps(node, output), strict=True):
        y[...] = h = activate(step @ weights.T + h @ recurrent.T + bias)
    return _results(node, output, h)


def _infer_svdf(node: Node) -> list[Shape]:
    batch, x, over_time, rank = _batch(node), node.input(0), node.input(2), node.attrs["rank"]
    require(x.rank == over_time.rank == 2, "the input and the time weights must have rank 2")
    filters, memory = over_time.shape
    require(rank > 0 and memory > 0 and filters % rank == 0, "its rank must divide its filters")
    _expect(node.input(1), (filters, x.shape[1]), "the feature weights")
    _expect(node.optional(3), (filters // rank,), "the bias", bool(node.optional(3)))
    _expect_state(node.optional(4), batch, filters * memory)
    return _with_states(node, (batch, filters // rank))


@op("SVDF", infer=_infer_svdf, inputs=(3, 5))
def _svdf(
    node: Node, x: np.ndarray, features: np.ndarray, over_time: np.ndarray, bias: Any, state: np.ndarray
) -> list[np.ndarray]:
    """Each filter remembers its last few responses, oldest first, and weighs them."""
    history = state.reshape(x.shape[0], *over_time.shape)
    history = np.concatenate([history[..., 1:], (x @ features.T)[..., None]], axis=2)
    total = (history * over_time).sum(axis=2).reshape(*node.output.shape, node.attrs["rank"]).sum(axis=2)
    return _results(node, activated(node.attrs["fused_activation_function"], add_bias(total, bias)), history)


# `lower` turns each into two one-way layers.
op("BIDIRECTIONAL_SEQUENCE_LSTM", infer=as_declared, inputs=(1, 48))(steered)
op("BIDIRECTIONAL_SEQUENCE_RNN", infer=as_declared, inputs=(9, 12))(steered)
