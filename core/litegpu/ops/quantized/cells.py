"""Integer recurrent layers: int8 inputs and outputs, with gates and memory in 16 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from ...graph import Node, Quantization, Shape, Tensor
from ...tflite.attributes import default_attrs
from ..quantization import zero_point
from ..recurrent import is_time_major, lstm_gates
from ..registry import require
from .fixed_point import SHORT, Factor, halved, inverse_root, nearest_power
from .layers import without_zero_point
from .rules import is_quantized, rule, scale, step
from .terms import (
    INT,
    Value,
    applied,
    clipped,
    folded,
    high_product,
    lookup,
    narrowed,
    products,
    quotient,
    reshaped,
    shape_of,
    stored,
    where,
    widened,
)

_BYTE = np.dtype(np.int8)
INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(4)


def _short(x: Value) -> Value:
    return clipped(x, -32768, 32767)


def dense(source: Tensor, x: Value, matrix: Tensor, weights: Value, bias: Value | None = None) -> Value:
    """The sums of a dense layer, for an x with the type and the zero point of `source`."""
    units, depth = matrix.shape
    rows = math.prod(shape_of(x)) // depth
    matrix = matrix if matrix.dtype == np.uint8 else without_zero_point(matrix)
    inputs = [source.like(shape=(rows, depth), data=None), matrix]
    node = Node("FULLY_CONNECTED", [*inputs], [Tensor("sums", (rows, units), INT)], default_attrs("FULLY_CONNECTED"))
    return products(node, x, weights, bias)


@cache
def _sigmoid_table(name: str, whole: int) -> np.ndarray:
    return getattr(SHORT, name)(np.arange(-32768, 32768, dtype=INT), whole)


def sigmoid(name: str, x: Value, whole: int = 3) -> Value:
    """The "logistic" or the "tanh" of 16 bits, of which `whole` are before the point."""
    return lookup(_sigmoid_table(name, whole), x + 32768)


class Lstm:
    """The steps of an LSTM, for one gate or one cell. A caller gives them their sums and their weights."""

    def __init__(self, node: Node) -> None:
        self.gates, self._node = lstm_gates(node.inputs), node
        # Without weights of its own, the input gate is one minus the forget gate.
        self.present = [number for number, gate in enumerate(self.gates) if gate.weights]
        *between, self.hidden = node.attrs["intermediates"]
        self._steps = [scale(tensor) if self.gates[3].norm else np.float32(2**-12) for tensor in between]
        self._cell_bits = nearest_power(scale(node.input(19)))[0]

    def from_input(self, gate: int, sums: Value) -> Value:
        factor = scale(self.gates[gate].weights) * scale(self._node.input(0)) / self._steps[gate]
        return _short(Factor.of(factor).times(sums))

    def with_state(self, gate: int, total: Value, sums: Value, cell: Value, peephole: Value | None) -> Value:
        own, unit = self.gates[gate], self._steps[gate]
        total = _short(total + Factor.of(scale(own.recurrent) * scale(self._node.input(18)) / unit).times(sums))
        if peephole is None:
            return total
        factor = np.float32(2.0**self._cell_bits * step(own.peephole) / float(unit))
        return _short(total + Factor.of(factor).times(peephole * cell))

    def moments(self, gate: int, total: Value, squares: Sequence[Value]) -> tuple[Value, Factor]:
        """The mean in 1024ths, and one over the deviation. `squares` sums their high and their low 15 bits."""
        cells = self.gates[gate].weights.shape[0]
        whole = quotient(total, cells)
        mean = whole * 1024 + quotient((total - whole * cells) * 1024, cells)
        spread = ((widened(squares[0]) << 15) + squares[1]) * (2**20 // cells) - widened(mean) * mean
        variance, least = narrowed(spread >> 20), max(1, int(np.float32(10000) * scale(self.gates[gate].norm)))
        return mean, inverse_root(where(variance < 1, least, variance))

    def normalised(self, gate: int, x: Value, mean: Value, spread: Factor, weight: Value, bias: Value) -> Value:
        total = spread.times(1024 * x - mean) * weight + bias
        return _short(Factor.of(scale(self.gates[gate].norm)).shifted(12).times(halved(total, 10)))

    def next_cell(self, cell: Value, gates: dict[int, Value]) -> Value:
        kept = sigmoid("logistic", gates[FORGET_GATE])
        admitted = sigmoid("logistic", gates[INPUT_GATE]) if INPUT_GATE in gates else 32767 - kept
        fresh = halved(admitted * sigmoid("tanh", gates[CELL_GATE]), 30 + self._cell_bits)
        return self._clipped(_short(halved(kept * cell, 15) + fresh), "cell_clip", self._node.input(19))

    def emitted(self, cell: Value, gate: Value) -> Value:
        """Before a projection, LiteRT gives these bytes the opposite of their zero point."""
        product = sigmoid("logistic", gate) * sigmoid("tanh", cell, 15 + self._cell_bits)
        steps = Factor.of(np.float32(2**-30 / step(self.hidden))).times(product)
        return clipped(steps + zero_point(self.unprojected), -128, 127)

    @property
    def unprojected(self) -> Tensor:
        zero = zero_point(self.hidden) * (-1 if self._node.optional(16) else 1)
        return self.hidden.like(dtype=_BYTE, quant=Quantization(np.ones(1), np.array([zero])))

    def projected(self, sums: Value) -> Value:
        node = self._node
        factor = Factor.of(scale(node.input(16)) * scale(self.hidden) / scale(node.input(18)))
        return self._clipped(
            clipped(factor.times(sums) + zero_point(node.input(18)), -128, 127), "proj_clip", node.output
        )

    def _clipped(self, x: Value, option: str, tensor: Tensor) -> Value:
        most = int(min(float(np.float32(self._node.attrs[option]) / scale(tensor)), np.iinfo(tensor.dtype).max))
        return clipped(x, -most, most) if most > 0 else x


def _lstm_suits(node: Node) -> bool:
    between, gates = node.attrs.get("intermediates", ()), lstm_gates(node.inputs)
    bytes_ = [node.input(0), node.optional(18), node.output, *filter(None, node.inputs[1:9] + node.inputs[16:17])]
    shorts = [node.optional(19), *filter(None, node.inputs[9:12] + node.inputs[20:])]
    if not (all(is_quantized(t, "int8") for t in bytes_) and all(is_quantized(t, "int16") for t in shorts)):
        return False
    if len(between) != 5 or not all(t.quant and scale(t) > 0 for t in between[0 if gates[3].norm else 4 :]):
        return False
    exponent, is_power = nearest_power(scale(node.input(19)))
    return is_power and -15 <= exponent <= -9 and not node.attrs.get("diagonal_recurrent_tensors")


@rule("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", suits=_lstm_suits)
def _lstm(node: Node, *values: Value) -> list[Value]:
    lstm, own, source = Lstm(node), lstm_gates(values), node.input(0)
    size, axis = node.output.shape[-1], 0 if is_time_major(node) or source.rank == 2 else 1
    batch = node.input(18).size // size
    cells, duration = node.input(19).size // batch, node.output.size // (batch * size)
    shape = (batch, duration, cells) if axis else (duration, batch, cells)
    inputs = {gate: reshaped(input_share(lstm, gate, source, values), *shape) for gate in lstm.present}
    h, c, outputs = reshaped(values[18], batch, size), reshaped(values[19], batch, cells), []

    def gate_at(moment: int, gate: int) -> Value:
        begin, counts = ([0, moment, 0], [-1, 1, -1]) if axis else ([moment, 0, 0], [1, -1, -1])
        total = reshaped(applied("SLICE", inputs[gate], begin, counts), batch, cells)
        sums = dense(node.input(18), h, lstm.gates[gate].recurrent, own[gate].recurrent)
        total = stored(lstm.with_state(gate, total, sums, c, own[gate].peephole))
        if own[gate].norm is None:
            return total
        squares = [folded("sum", part, (1,)) for part in square_parts(total)]
        mean, spread = lstm.moments(gate, folded("sum", total, (1,)), squares)
        spread = Factor(stored(spread.mantissa), stored(spread.exponent))
        return lstm.normalised(gate, total, stored(mean), spread, own[gate].norm, own[gate].bias)

    for moment in range(duration):
        c = stored(lstm.next_cell(c, {gate: gate_at(moment, gate) for gate in lstm.present[:-1]}))
        h = stored(lstm.emitted(c, gate_at(moment, OUTPUT_GATE)), _BYTE)
        if node.optional(16):
            h = stored(lstm.projected(dense(lstm.unprojected, h, node.input(16), values[16], values[17])), _BYTE)
        outputs.append(h)
    return [applied("PACK", *outputs, axis=axis, values_count=duration), h, c]


def square_parts(x: Value) -> list[Value]:
    return [(x * x) >> 15, (x * x) & 32767]


def input_share(lstm: Lstm, gate: int, source: Tensor, values: Sequence[Value]) -> Value:
    """What the input adds to a gate at every step. With a layer norm, the bias comes after that."""
    own = lstm_gates(values)[gate]
    sums = dense(source, values[0], lstm.gates[gate].weights, own.weights, own.bias if own.norm is None else None)
    return lstm.from_input(gate, sums)


def is_integer_cell(node: Node) -> bool:
    """Whether LSTM's basic kernel has the one set of types that LiteRT takes it in."""
    (x, h, weights, bias, c), (new_h, new_c, *_) = node.present_inputs, node.outputs
    types = all(is_quantized(t, "uint8") for t in (x, h, weights, new_h)) and is_quantized(bias, "int32")
    return types and all(is_quantized(t, "int16") and nearest_power(scale(t)) == (-11, True) for t in (c, new_c))


def _infer_cell(node: Node) -> list[Shape]:
    x, h, weights, bias, c = node.present_inputs
    *batch, cells = h.shape
    require(x.shape[:-1] == h.shape[:-1] and c.shape == h.shape, "its input and its states do not fit together")
    fits = weights.shape == (4 * cells, x.shape[-1] + cells) and bias.size == 4 * cells
    require(fits, "it needs weights and a bias for four gates")
    return [h.shape, c.shape, (*batch, weights.shape[1]), (*batch, 4 * cells)]


@rule("LSTM_CELL", suits=is_integer_cell, infer=_infer_cell)
def _cell(node: Node, x: Value, h: Value, weights: Value, bias: Value, c: Value) -> list[Value]:
    """Only passes make this operator. Whatever their scales, x and h are fractions around 128."""
    (units, depth), rows = node.input(2).shape, math.prod(node.input(1).shape[:-1])
    joined = applied("CONCATENATION", x, h, axis=-1)
    source = Tensor("joined", (rows, depth), node.input(0).dtype, Quantization(np.ones(1), np.array([128])))
    mantissa, exponent = map(int, Factor.of(4096 * step(node.input(3))))
    sums = high_product(dense(source, joined, node.input(2), weights, bias) << max(exponent, 0), mantissa)
    # LiteRT leaves this product to its matrix library, whose halves go up.
    sums = _short(((sums >> (-exponent - 1)) + 1) >> 1 if exponent < 0 else sums)
    admit, fresh, forget, emit = (applied("SLICE", sums, [0, i * units // 4], [-1, units // 4]) for i in range(4))
    admitted = halved(SHORT.times(sigmoid("logistic", admit), sigmoid("tanh", fresh)), 4)
    c = stored(_short(admitted + SHORT.times(sigmoid("logistic", forget), reshaped(c, rows, units // 4))))
    h = halved(SHORT.times(sigmoid("logistic", emit), sigmoid("tanh", SHORT.doubled(c, 1))), 8)
    return [clipped(h, -128, 127) + 128, c, joined, sums]


def _svdf_suits(node: Node) -> bool:
    bytes_, shorts = (node.input(0), node.input(1), node.output), (node.input(2), node.optional(4))
    return all(is_quantized(t, "int8") for t in bytes_) and all(is_quantized(t, "int16") for t in shorts)


@rule("SVDF", suits=_svdf_suits)
def _svdf(node: Node, x: Value, features: Value, over_time: Value, bias: Value | None, state: Value) -> list[Value]:
    """As in LiteRT, the activation is ignored."""
    source, matrix, times, memory = (node.input(position) for position in (0, 1, 2, 4))
    (batch, units), (filters, length) = node.output.shape, times.shape
    newest = _short(Factor.of(step(source) * step(matrix) / step(memory)).times(dense(source, x, matrix, features)))
    history = reshaped(newest, batch, filters, 1)
    if length > 1:
        older = applied("SLICE", reshaped(state, batch, filters, length), [0, 0, 1], [-1, -1, -1])
        history = applied("CONCATENATION", older, history, axis=2)
    total = folded("sum", reshaped(history * over_time, batch, units, filters // units * length), (2,))
    total = total if bias is None else total + reshaped(bias, units, 1)
    steps = Factor.of(step(memory) * step(times) / step(node.output)).times(total)
    return [clipped(steps + zero_point(node.output), -128, 127), history]
