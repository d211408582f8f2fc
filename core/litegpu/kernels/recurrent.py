"""LSTM and RNN: one product for the inputs of all steps, then a work group for each sequence walks through time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backend.shader import SharedArray
from ..codegen.kernel import Arguments
from ..codegen.slots import parse, without_epilogues
from ..descriptors import BufferDescriptor
from ..graph import Constant, Node, Tensor, constant
from ..ops.recurrent import is_time_major, lstm_gates
from .elementwise import FLOAT_EXPRESSIONS
from .product import emit_matmul
from .toolkit.context import Lowering
from .toolkit.group_product import Group
from .toolkit.registry import Unsupported, kernel
from .toolkit.teams import ADD, largest_group
from .toolkit.template import fill, power_of_two_above
from .toolkit.viewing import part, rearrange

_WALK = """
    int member = LOCAL_ID;
    int sequence = GROUP_ID;
    {load}
    BARRIER;
    for (int step = 0; step < args.steps; step++) {
      int moment = args.first_step.Read(0) + step;
      int out_row = {row};
      {recur}
      {update}
      BARRIER;
    }
    {save}
"""

_PUBLISH = """
    float value_0 = {value};
    if (k_exists) {
      {remember}
      if (step == args.steps - 1) args.state.Write(value_0, sequence, k);
      int out_index = out_row * {size} + k;
      $inplace_update:value_0$
      args.dst.Write(value_0, out_index);
    }
"""

# The lanes of `gates` are the input, forget, cell and output gates.
_GATES = """
    vec4 gates = args.products.Read4(out_row, k * 4) + {fed_back};
    vec4 peephole = {peephole};
    gates += vec4(peephole.x, peephole.y, 0.0f, 0.0f) * cell[turn];
    raw[turn] = gates;
"""

_CELL = """
    vec4 gates = {normalised} + {bias};
    float retained = logistic(gates.y);
    float fresh = retained * cell[turn] + {admitted} * {candidate};
    cell[turn] = {clipped};
    raw[turn].w += {peephole}.w * cell[turn];
"""

_EMIT = """
    vec4 gates = {normalised} + {bias};
    float memory = cell[turn];
    float emitted = logistic(gates.w) * {activated};
    {use}
"""

_MOMENTS = """
    mean = vec4(0.0f);
    spread = vec4(0.0f);
    {sum}
    {join_mean}
    mean /= {cells};
    {squares}
    {join_spread}
    spread = inversesqrt(spread / {cells} + 1e-8f);
"""

# Above this many recurrent weights, the whole device does each step's product sooner than one group would.
_MOST_FOR_A_GROUP = 1 << 18


def activation(node: Node, value: str) -> str:
    name = node.attrs["fused_activation_function"]
    return value if name == "NONE" else fill(FLOAT_EXPRESSIONS[name], value)


def _clipped(value: str, limit: float) -> str:
    return fill("bounded({0}, -{limit}, {limit})", value, limit=float(limit)) if limit > 0 else value


def _joined(ctx: Lowering, pieces: Sequence[Tensor], axis: int) -> Tensor:
    """The concatenation, which is a constant if all the pieces are."""
    if all(piece.is_constant for piece in pieces):
        return constant(pieces[0].known.join([piece.known for piece in pieces[1:]], axis))
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    result = ctx.scratch(tuple(shape))
    ctx.lower(Node("CONCATENATION", list(pieces), [result], {"axis": axis}))
    return result


def _by_cell(ctx: Lowering, gates: Sequence[Tensor | None]) -> Tensor:
    """The gates' (cells, depth) operands as one of (1, depth, cells * gates), with zeros for those omitted."""
    model = next(tensor for tensor in gates if tensor)
    cells = model.shape[0]
    depth = model.size // cells
    pieces = [
        ctx.alias(t or constant(Constant.of(np.float32(0)).broadcast(model.shape)), (cells, depth, 1)) for t in gates
    ]
    joined = _joined(ctx, pieces, 2)
    return rearrange(ctx, joined, joined.shape, (1, 0, 2), (1, depth, cells * len(gates)))


@dataclass
class _Walk:
    """The source of a kernel that takes `steps` steps. Unless `whole`, the recurrent product is given to it."""

    ctx: Lowering
    node: Node
    recurrent: Tensor
    whole: bool
    group: Group
    # All other weights share one binding.
    table: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size, self.cells = self.node.output.shape[-1], self.node.input(2).shape[0]
        self.everyone = self.group.teams(self.group.threads)

    def stored(self, tensor: Tensor) -> int:
        """Adds to the table, and returns where."""
        self.table.append(self.ctx.alias(tensor, (tensor.size,)))
        return sum(each.size for each in self.table[:-1])

    def per_cell(self, gates: Sequence[Tensor | None]) -> str:
        if not any(gates):
            return "vec4(0.0f)"
        return f"args.table.Read4({self.stored(_by_cell(self.ctx, gates))} + k * 4)"

    def each(self, count: int, body: str) -> str:
        self.group.trips += 2 * self.everyone.turns(count)
        return self.everyone.share(count, body, own_arrays=True)

    def product(self, name: str, factor: str, matrix: Tensor, finish: str = "{0}") -> str:
        depth, columns = matrix.shape[-2:]
        read = f"args.table.Read{{suffix}}({self.stored(matrix)} + k * {columns} + column)"
        return self.group.product_into(name, factor, read, depth, columns, finish)

    def publish(self, value: str) -> str:
        remember = "hidden[k] = value_0;" if self.whole else ""
        return fill(_PUBLISH, value=value, remember=remember, size=self.size)

    def rnn(self) -> tuple[str, str]:
        recur = self.product("sums", "hidden[k]", self.recurrent) if self.whole else ""
        fed_back = "sums[k]" if self.whole else "args.sums.Read(sequence, k)"
        bias = f"args.table.Read({self.stored(self.node.input(3))} + k)"
        total = f"float total = args.products.Read(out_row, k) + {fed_back} + {bias};"
        return recur, self.each(self.size, total + self.publish(activation(self.node, "total")))

    def lstm(self) -> tuple[str, str]:
        node, gates, recur = self.node, lstm_gates(self.node.inputs), ""
        if node.attrs.get("diagonal_recurrent_tensors"):
            last = "hidden[k]" if self.whole else "args.h.Read(sequence, k)"
            fed_back = f"{self.per_cell([gate.recurrent for gate in gates])} * {last}"
        elif self.whole:
            recur = self.product("sums", "hidden[k]", self.recurrent)
            fed_back = "vec4(sums[k * 4], sums[k * 4 + 1], sums[k * 4 + 2], sums[k * 4 + 3])"
        else:
            fed_back = "args.sums.Read4(sequence, k * 4)"
        peephole, bias = self.per_cell([g.peephole for g in gates]), self.per_cell([g.bias for g in gates])
        normalised, moments = "raw[turn]", ""
        if gates[3].norm:
            normalised = f"(raw[turn] - mean) * spread * {self.per_cell([gate.norm for gate in gates])}"
            moments = self._moments()
        cell = fill(
            _CELL,
            normalised=normalised,
            bias=bias,
            admitted="logistic(gates.x)" if gates[0].weights else "(1.0f - retained)",
            candidate=activation(node, "gates.z"),
            clipped=_clipped("fresh", node.attrs["cell_clip"]),
            peephole=peephole,
        )
        use = "if (k_exists) unprojected[k] = emitted;" if node.optional(16) else self.publish("emitted")
        emit = fill(_EMIT, normalised=normalised, bias=bias, activated=activation(node, "memory"), use=use)
        stages = [
            f"vec4 raw[{self.everyone.turns(self.cells)}];\nvec4 mean;\nvec4 spread;",
            self.each(self.cells, fill(_GATES, fed_back=fed_back, peephole=peephole)),
            moments,
            self.each(self.cells, cell),
            # The output gate peeps at the new cell, which changes its moments.
            moments if gates[3].peephole else "",
            self.each(self.cells, emit),
            self._project() if node.optional(16) else "",
        ]
        return recur, "\n".join(stages)

    def _moments(self) -> str:
        self.group.trips += 200
        return fill(
            _MOMENTS,
            cells=float(self.cells),
            sum=self.each(self.cells, "if (k_exists) mean += raw[turn];"),
            squares=self.each(self.cells, "if (k_exists) spread += (raw[turn] - mean) * (raw[turn] - mean);"),
            join_mean=self.everyone.join("mean", "vec4", ADD),
            join_spread=self.everyone.join("spread", "vec4", ADD),
        )

    def _project(self) -> str:
        self.group.shared.append(SharedArray("float", "unprojected", self.cells))
        product = self.product("projected", "unprojected[k]", _by_cell(self.ctx, [self.node.input(16)]))
        bias = self.node.optional(17)
        value = "projected[k]" + (f" + args.table.Read({self.stored(bias)} + k)" if bias else "")
        return f"BARRIER;\n{product}" + self.each(
            self.size, self.publish(_clipped(value, self.node.attrs["proj_clip"]))
        )

    def source(self, row: str) -> str:
        load = save = ""
        if self.whole:
            self.group.shared.append(SharedArray("float", "hidden", self.size))
            load = self.each(self.size, "if (k_exists) hidden[k] = args.h.Read(sequence, k);")
        if _is_lstm(self.node):
            load += f"float cell[{self.everyone.turns(self.cells)}];"
            load += self.each(self.cells, "cell[turn] = args.c.Read(sequence, k);")
            save = self.each(self.cells, f"if (k_exists) args.state.Write(cell[turn], sequence, {self.size} + k);")
        recur, update = self.lstm() if _is_lstm(self.node) else self.rnn()
        return fill(_WALK, load=load, row=row, recur=recur, update=update, save=save)


def _is_lstm(node: Node) -> bool:
    return node.op.endswith("LSTM")


def _plan(ctx: Lowering, node: Node, recurrent: Tensor, row: str) -> tuple[_Walk, str, int]:
    """The kernel, its source, and the most steps that it can take in one dispatch."""
    info = ctx.info
    threads = min(max(power_of_two_above(recurrent.size // 32), 32), largest_group(info))
    for whole in (True, False) if recurrent.size <= _MOST_FOR_A_GROUP else (False,):
        walk = _Walk(ctx, node, recurrent, whole, Group(info, threads))
        code = walk.source(row)
        steps = info.max_loop_trips // (2 * walk.group.trips + 2) if info.max_loop_trips else 1 << 30
        if walk.group.fits and steps:
            return walk, code, steps if whole else 1
    raise Unsupported("its projection is too large for one work group")


@kernel(
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "RNN",
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    limits="with a projection, the cells must fit shared memory",
)
def recurrent_layer(ctx: Lowering, node: Node) -> None:
    source, output = node.input(0), node.output
    if _is_lstm(node):
        weights, fed_back, states = node.inputs[1:5], node.inputs[5:9], [node.input(18), node.input(19)]
    else:
        weights, fed_back, states = node.inputs[1:2], node.inputs[2:3], [node.input(4)]
    rows, batch = output.size // output.shape[-1], states[0].size // output.shape[-1]
    duration, widths = rows // batch, [state.size // batch for state in states]
    recurrent = _by_cell(ctx, fed_back)
    products = ctx.scratch((rows, recurrent.shape[2]))
    emit_matmul(ctx, "recurrent_inputs", source, _by_cell(ctx, weights), None, products)

    row = f"moment * {batch} + sequence" if is_time_major(node) else f"sequence * {duration} + moment"
    walk, code, stride = _plan(ctx, node, recurrent, row)
    table, group = _joined(ctx, walk.table, 0), walk.group
    # A follower must see all of the output.
    body = parse(code) if stride >= duration else without_epilogues(parse(code))
    first = 0
    while first < duration:
        state = ctx.scratch((batch, sum(widths)))
        args: Arguments = {
            "products": ctx.read(products),
            "table": ctx.read(table),
            # From memory, so that every dispatch has the same source.
            "first_step": BufferDescriptor(np.array([first], np.int32), 1),
            "state": ctx.write(state),
            "dst": ctx.write(output),
            **{name: ctx.read(old, (batch, width)) for name, old, width in zip("hc", states, widths, strict=False)},
        }
        if not walk.whole and not node.attrs.get("diagonal_recurrent_tensors"):
            sums = ctx.scratch((batch, recurrent.shape[2]))
            emit_matmul(ctx, "recurrent_step", states[0], recurrent, None, sums)
            args["sums"] = ctx.read(sums)
        args["steps"] = min(stride, duration - first)
        first += stride
        ctx.emit("recurrence", body, args, batch, group.threads, group.shared)
        states = [part(ctx, state, state.shape, 1, sum(widths[:i]), width) for i, width in enumerate(widths)]
    ctx.views.update({new: ctx.view(state) for new, state in zip(node.outputs[1:], states, strict=False)})
