"""An integer LSTM's steps as one loop: a work group takes each sequence, and keeps its state in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor
from ...graph import Constant, Node, Tensor
from ...ops.quantization import zero_point
from ...ops.quantized.cells import OUTPUT_GATE, Lstm, input_share, square_parts
from ...ops.quantized.rules import INTEGER, plain
from ...ops.quantized.terms import INT, Term, Value, applied
from ...ops.recurrent import is_time_major, lstm_gates
from ..product.byte_operand import by_depth_in_words
from ..toolkit.context import Lowering
from ..toolkit.registry import NUMBERS, kernel
from ..toolkit.teams import largest_group
from ..toolkit.template import ceil_div, fill, power_of_two_above, steps_to
from ..toolkit.viewing import part
from .evaluation import Evaluation, integer_operator, values_of
from .formula import Writer

# One work group would take longer over more weights than a dispatch for each step does.
_MOST_WEIGHTS = 1 << 20

_WALK = """
    int sequence = GROUP_ID;
    {load}
    BARRIER;
    for (int turn = 0; turn < args.steps; turn++) {
      int moment = args.first_step.Read(0) + turn;
      int row = {row};
      {stages}
      BARRIER;
    }
    {save}
"""

_LOAD = "{array}[out_index] = args.src.Read(sequence, {start} + out_index);"
_SAVE = "args.state.Write({array}[out_index], sequence, {start} + out_index);"

_EACH = """
    for (int out_index = LOCAL_ID; out_index < {count}; out_index += {threads}) {
      {body}
    }
"""

# Four rows of a matrix times a vector in shared memory, which is filled up to whole words.
_SUMS = """
    ivec4 sums = ivec4(0);
    for (int k = 0; k < {words}; k++) {
      int word = pack_bytes(ivec4({vector}[k * 4], {vector}[k * 4 + 1], {vector}[k * 4 + 2], {vector}[k * 4 + 3]));
      sums = {dot}(word, args.{matrix}.Read(k * {count} + {place}), sums);
    }
"""

_MOMENTS = """
    ivec4 {name} = ivec4(0);
    for (int k = 0; k < {cells}; k++) {
      {body}
    }
"""


class _Walk:
    def __init__(self, ctx: Lowering, node: Node, values: Sequence[Value]) -> None:
        self.lstm, self._node, self._own, self._values = Lstm(node), node, lstm_gates(values), values
        self.cells, self.size = self.lstm.gates[OUTPUT_GATE].recurrent.shape
        self.threads = min(max(power_of_two_above(self.cells), 32), largest_group(ctx.info))
        lengths = {"hidden": self.size, "memory": self.cells, "gates": 4 * self.cells, "emitted": self.cells}
        self.shared = [SharedArray("int", name, ceil_div(length, 4) * 4) for name, length in lengths.items()]
        self.args: Arguments = {}
        self._dot = "dot_bytes4" if ctx.info.integer_dot else "dot_unpacked4"
        self._writer = Writer((self.cells,), 1, "")

    @property
    def trips(self) -> int:
        """A bound on how often a thread loops in one step."""
        widest = max(self.cells, self.size)
        norms = 0 if self._own[OUTPUT_GATE].norm is None else 4 * self.cells
        return norms + ceil_div(widest, self.threads) * (widest + 16)

    def _named(self, code: str) -> Term:
        term = Term("input", (), ())
        self._writer.names[term] = [code]
        return term

    def _statements(self, template: str, *values: Value) -> str:
        """Those that work the values out, and then the template, in which they are `{0}`, `{1}`..."""
        codes = [self._writer.write(value)[0] for value in values]
        lines, self._writer.lines = self._writer.lines, []
        return "\n".join([*lines, fill(template, *codes)])

    def each(self, count: int, body: str) -> str:
        return fill(_EACH, count=count, threads=self.threads, body=body)

    def _sums(self, name: str, rows: Constant, vector: str, place: str) -> str:
        """Declares `sums` for the four `rows` from 4 * `place`, whose zero point is still to be taken off."""
        count, words = ceil_div(rows.shape[0], 4), ceil_div(rows.shape[1], 4)
        padded = rows.reshape((1, *rows.shape)).pad_to(1, 4, 4)
        self.args[name] = BufferDescriptor(Constant(by_depth_in_words, (1, words, 4 * count), np.int32, padded))
        return fill(_SUMS, words=words, vector=vector, dot=self._dot, matrix=name, count=count, place=place)

    def _raw(self, gate: int) -> str:
        return f"gates[{gate * self.cells} + out_index]"

    def _with_state(self, gate: int, sums: str, cell: Value) -> Value:
        present, matrix = self.lstm.present, self.lstm.gates[gate].recurrent
        share = f"args.shares.Read(row, out_index, {present.index(gate)})"
        centred = self._named(sums) - _offsets(matrix, self._node.input(18))
        return self.lstm.with_state(gate, self._named(share), centred, cell, self._own[gate].peephole)

    def _normalising(self, gates: Sequence[int]) -> tuple[str, Callable[[int], Value]]:
        """Statements that every thread runs, and what then gives each of these gates' values for a cell."""
        if self._own[OUTPUT_GATE].norm is None:
            return "", lambda gate: self._named(self._raw(gate))
        code, moments = [], {}
        for gate in gates:
            name, x = f"moments{gate}", self._named(f"gates[{gate * self.cells} + k]")
            body = self._statements(f"{name} += ivec4({{0}}, {{1}}, {{2}}, 0);", x, *square_parts(x))
            total, *squares = (self._named(f"{name}.{lane}") for lane in "xyz")
            mean, spread = moments[gate] = self.lstm.moments(gate, total, squares)
            code += [fill(_MOMENTS, name=name, cells=self.cells, body=body), self._statements("", mean, *spread)]

        def normalised(gate: int) -> Value:
            own = self._own[gate]
            return self.lstm.normalised(gate, self._named(self._raw(gate)), *moments[gate], own.norm, own.bias)

        return "\n".join(code), normalised

    def stages(self) -> str:
        lstm, cells, early = self.lstm, self.cells, self.lstm.present[:-1]
        matrices = [(gate.recurrent or lstm.gates[OUTPUT_GATE].recurrent).known for gate in lstm.gates]
        first, *others = (matrix.reshape((cells, 1, self.size)) for matrix in matrices)
        body = self._sums("recurrent", first.join(others, 1).reshape((4 * cells, self.size)), "hidden", "out_index")
        for gate in early:
            total = self._with_state(gate, f"sums.{'xyzw'[gate]}", self._named("memory[out_index]"))
            body += self._statements(f"{self._raw(gate)} = {{0}};", total)
        stages = [self.each(cells, f"{body}\n{self._raw(OUTPUT_GATE)} = sums.w;")]

        # The output gate peeps at the new cell.
        moments, value = self._normalising(early)
        cell = lstm.next_cell(self._named("memory[out_index]"), {gate: value(gate) for gate in early})
        last = self._with_state(OUTPUT_GATE, self._raw(OUTPUT_GATE), cell)
        body = self._statements(f"memory[out_index] = {{0}};\n{self._raw(OUTPUT_GATE)} = {{1}};", cell, last)
        stages.append(moments + self.each(cells, body))

        moments, value = self._normalising([OUTPUT_GATE])
        emitted = lstm.emitted(self._named("memory[out_index]"), value(OUTPUT_GATE))
        publish = "hidden[out_index] = {0};\nargs.dst.Write({0}, row, out_index);"
        projection = self._node.optional(16)
        body = self._statements("emitted[out_index] = {0};" if projection else publish, emitted)
        stages.append(moments + self.each(cells, body))
        if projection:
            self._writer.shape, bias = (self.size,), self._values[17]
            body = self._sums("projection", projection.known, "emitted", "out_index / 4")
            start = (0 if bias is None else bias) - _offsets(projection, lstm.unprojected)
            body += self._statements(publish, lstm.projected(self._named("int_lane_of(sums, out_index & 3)") + start))
            stages.append(self.each(self.size, body))
        self.args |= self._writer.arguments
        return "\nBARRIER;\n".join(stages)


def _offsets(matrix: Tensor, source: Tensor) -> np.ndarray:
    return matrix.known.array().sum(axis=1, dtype=INT) * INT.type(zero_point(source))


@kernel(INTEGER + "LSTM", INTEGER + "UNIDIRECTIONAL_SEQUENCE_LSTM", types=NUMBERS)
def integer_lstm(ctx: Lowering, layer: Node) -> None:
    with np.errstate(all="ignore"):
        _emit(ctx, layer)


def _emit(ctx: Lowering, layer: Node) -> None:
    """What one loop cannot take runs as the rule's steps, each in kernels of its own."""
    node, info = plain(layer), ctx.info
    values = values_of(node)
    walk = _Walk(ctx, node, values)
    cells, size, present = walk.cells, walk.size, walk.lstm.present
    rows, batch = node.output.size // size, node.input(18).size // size
    duration = rows // batch
    stride = info.max_loop_trips // (2 * walk.trips) if info.max_loop_trips else duration
    weights = [tensor for tensor in node.inputs[1:18] + node.inputs[20:] if tensor]
    fits = sum(array.nbytes for array in walk.shared) <= info.shared_memory_bytes and stride > 0
    if not (fits and 4 * cells * size <= _MOST_WEIGHTS and all(tensor.is_constant for tensor in weights)):
        return integer_operator(ctx, layer)

    shares = ctx.scratch((rows, cells, len(present)), INT)
    by_gate = [input_share(walk.lstm, gate, node.input(0), values) for gate in present]
    Evaluation(ctx, "recurrent_inputs").emit([applied("PACK", *by_gate, axis=2, values_count=len(present))], [shares])
    # The state's two parts lie in one tensor, which saves bindings.
    state = ctx.scratch((batch, size + cells), INT)
    before = [applied("RESHAPE", values[place], (batch, width)) for place, width in ((18, size), (19, cells))]
    Evaluation(ctx, "recurrent_state").emit([applied("CONCATENATION", *before, axis=1)], [state])
    parts = (("hidden", size, 0), ("memory", cells, size))
    code = fill(
        _WALK,
        load="".join(walk.each(width, fill(_LOAD, array=name, start=start)) for name, width, start in parts),
        save="".join(walk.each(width, fill(_SAVE, array=name, start=start)) for name, width, start in parts),
        row=f"moment * {batch} + sequence" if is_time_major(node) else f"sequence * {duration} + moment",
        stages=walk.stages(),
    )
    for first in steps_to(duration, stride):
        earlier, state = state, ctx.scratch(state.shape, INT)
        args: Arguments = {
            "shares": ctx.read(shares),
            "src": ctx.read(earlier),
            # From memory, so that every dispatch has the same source.
            "first_step": BufferDescriptor(np.array([first], np.int32), 1),
            "steps": min(stride, duration - first),
            "state": ctx.write(state),
            "dst": ctx.write(node.output, (rows, size)),
        }
        ctx.emit("recurrence", code, walk.args | args, batch, walk.threads, walk.shared)
    for new, (_, width, start) in zip(node.outputs[1:], parts, strict=False):
        ctx.share(new, part(ctx, state, state.shape, 1, start, width))
