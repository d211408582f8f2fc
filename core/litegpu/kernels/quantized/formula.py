"""Elementwise terms as a kernel, alone or spliced into a producer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...descriptors import BufferDescriptor, Layout, TensorDescriptor, View
from ...descriptors.base import vector_of
from ...graph import Shape, Tensor
from ...graph.sizes import varies
from ...graph.walking import parts_first
from ...ops.quantized.terms import BOOL, Term, Value, is_wide
from ..toolkit.context import Lowering
from ..toolkit.expression import CHECK_INPUTS, broadcast
from ..toolkit.template import each_lane, fill, suffix
from .primitives import NARROW, WIDE, double_parts


def is_elementwise(term: Term) -> bool:
    return term.op in NARROW or term.op in WIDE or term.op in ("lookup", "checked", "counted")


def in_order(roots: Sequence[Term], parts: Callable[[Term], Sequence[Value]]) -> Iterator[Term]:
    """Each term once, after those of its `parts`."""
    return parts_first(roots, lambda term: [part for part in parts(term) if isinstance(part, Term)])


def operands(term: Term) -> Sequence[Value]:
    """What it takes element by element."""
    return () if not is_elementwise(term) else term.args[1:] if term.op == "lookup" else term.args


class _Pool:
    """Constants that share a buffer."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._starts, self._parts, self._size = lanes, dict[bytes, int](), list[np.ndarray](), 0

    def start(self, array: np.ndarray) -> int:
        flat = array.astype(np.int32).reshape(-1)
        if (key := flat.tobytes()) not in self._starts:
            self._starts[key], self._size = self._size, self._size + flat.size
            self._parts.append(flat)
        return self._starts[key]

    def argument(self, name: str) -> Arguments:
        return {name: BufferDescriptor(np.concatenate(self._parts), self._lanes)} if self._parts else {}


class Writer:
    """Writes terms as statements, once for each of `lanes` elements of `shape` from `out_index`.

    `names` has the code, by lane, for the terms that are not elementwise; `tables` the arguments that some are in.
    """

    def __init__(self, shape: Shape, lanes: int, prefix: str) -> None:
        self.lines: list[str] = []
        self.names: dict[Term, list[str]] = {}
        self.tables: dict[Term, str] = {}
        # What to do, by its message, where a check fails.
        self.complaints: dict[str, str] = {}
        self.shape, self._lanes, self._prefix = shape, lanes, prefix
        self._scalars, self._vectors = _Pool(1), _Pool(4)
        self._count = 0

    @property
    def arguments(self) -> Arguments:
        return self._scalars.argument(f"{self._prefix}table") | self._vectors.argument(f"{self._prefix}vectors")

    def declare(self, kind: str, code: str) -> str:
        self._count += 1
        self.lines.append(f"{kind} {self._prefix}t{self._count} = {code};")
        return f"{self._prefix}t{self._count}"

    def write(self, value: Value) -> list[str]:
        """Adds the statements that are missing, and gives the value's code."""
        if varies(value):
            return [str(value)] * self._lanes
        if not isinstance(value, Term):
            return self._constant(np.asarray(value), is_wide(value))
        for term in in_order([value], lambda term: () if term in self.names else operands(term)):
            if term not in self.names:
                self.names[term] = self._term(term)
        return self.names[value]

    def _term(self, term: Term) -> list[str]:
        args = term.args
        if term.op == "checked":
            self.lines.append(f"if ({' || '.join(self.write(args[1]))}) {self.complaints[args[2]]}")
            return self.write(args[0])
        if term.op == "counted":
            return self._each_place(self._spread(term), "{0}")
        if term.op == "lookup":
            known = not isinstance(args[0], Term)
            name, start = (f"{self._prefix}table", self._scalars.start(args[0])) if known else (self.tables[args[0]], 0)
            return [self.declare("int", f"args.{name}.Read({start} + {index})") for index in self.write(args[1])]
        if term.op == "times_double":
            args = (args[0], *double_parts(args[1]))
        columns = [self._wide(arg) if is_wide(term) else self.write(arg) for arg in args]
        kind = "ivec4" if is_wide(term) else "bool" if term.dtype == BOOL else "int"
        text = WIDE[term.op] if is_wide(term) else NARROW[term.op]
        return [self.declare(kind, fill(text, *row)) for row in zip(*columns, strict=True)]

    def _spread(self, value: Term | np.ndarray) -> Layout:
        layout = Layout.dense(math.prod(value.shape)).broadcast(value.shape, self.shape)
        assert layout is not None
        return layout

    def _each_place(self, layout: Layout, text: str) -> list[str]:
        """For each lane, an int that `text` makes of its place in `layout`."""
        alike = layout.inner[1] == 0 and layout.whole_runs(4)
        places = [layout.address(self.shape, [f"out_index + {k}"]) for k in range(1 if alike else self._lanes)]
        return [self.declare("int", text.format(place)) for place in places] * (self._lanes // len(places))

    def _wide(self, value: Value) -> list[str]:
        if isinstance(value, int):
            return self._constant(np.asarray(value), wide=True)
        return [code if is_wide(value) else f"long_of({code})" for code in self.write(value)]

    def _constant(self, array: np.ndarray, wide: bool = False) -> list[str]:
        if wide:
            words = [self._constant(word.astype(np.int32)) for word in (array, array >> 32)]
            return [f"ivec4({low}, {high}, 0, 0)" for low, high in zip(*words, strict=True)]
        if array.min() == array.max():
            first = array.flat[0]
            return [str(first).lower() if array.dtype == BOOL else literal(first)] * self._lanes
        layout = self._spread(array)
        if self._lanes == 4 and layout.aligned(4) and array.size % 4 == 0:
            place = f"{self._vectors.start(array) // 4} + (({layout.address(self.shape, ['out_index'])}) >> 2)"
            vector = self.declare("ivec4", f"args.{self._prefix}vectors.Read({place})")
            found = [vector + lane for lane in each_lane(4)]
        else:
            found = self._each_place(layout, f"args.{self._prefix}table.Read({self._scalars.start(array)} + {{0}})")
        return [f"({code} != 0)" for code in found] if array.dtype == BOOL else found


@dataclass
class _Formula:
    result: Value
    shape: Shape
    inputs: dict[Term, TensorDescriptor] = field(default_factory=dict)
    tables: dict[Term, TensorDescriptor] = field(default_factory=dict)
    flag: TensorDescriptor | None = None
    codes: dict[str, int] = field(default_factory=dict)

    def held_operands(self, held: Mapping[View, str], value_type: str) -> list[View]:
        return [each.view for each in self.inputs.values() if each.view in held and value_type == "int"]

    def write(self, lanes: int, held: Mapping[View, str], prefix: str) -> tuple[str, Arguments]:
        writer, kind = Writer(self.shape, lanes, prefix), vector_of("int", lanes)
        args: Arguments = {f"{prefix}flag": self.flag} if self.flag else {}
        writer.complaints = {problem: f"args.{prefix}flag.Write({code}, 0);" for problem, code in self.codes.items()}
        for position, (term, tensor) in enumerate(self.inputs.items()):
            name = held.get(tensor.view)
            if name is None:
                args[f"{prefix}in{position}"] = tensor
                name = writer.declare(kind, f"args.{prefix}in{position}.Read{suffix(lanes)}(out_index)")
            writer.names[term] = [name + lane for lane in each_lane(lanes)]
        for position, (term, tensor) in enumerate(self.tables.items()):
            writer.tables[term] = f"{prefix}source{position}"
            args[writer.tables[term]] = tensor
        results = ", ".join(writer.write(self.result))
        return "\n".join([*writer.lines, f"value_0 = {kind}({results});"]), args | writer.arguments


def sources(result: Term) -> list[Term]:
    """What must be in memory before the elementwise term `result` can be worked out."""
    terms = list(in_order([result], operands))
    tables = [term.args[0] for term in terms if term.op == "lookup" and isinstance(term.args[0], Term)]
    return [term for term in terms if not is_elementwise(term)] + tables


def emit_formula(ctx: Lowering, name: str, result: Term, tensors: Mapping[Term, Tensor], output: Tensor) -> None:
    """`tensors` has its `sources`."""
    formula = _Formula(result, result.shape)
    for term in in_order([result], operands):
        if not is_elementwise(term):
            formula.inputs[term] = ctx.read(broadcast(ctx, ctx.alias(tensors[term], term.shape), result.shape))
        elif term.op == "lookup" and isinstance(table := term.args[0], Term):
            formula.tables[table] = ctx.read(tensors[table], (tensors[table].size,))
        elif term.op == "checked":
            formula.flag, formula.codes[term.args[2]] = ctx.error_flag(f"{term.args[2]}; {CHECK_INPUTS}")
    lanes = 4 if output.size % 4 == 0 else 1
    body, args = formula.write(lanes, {}, "")
    for table in args.values():
        if isinstance(table, BufferDescriptor) and table.value:
            ctx.check_size(table.value.nbytes)
    reads = 1 + 16 * len(formula.tables)
    ctx.emit_per_element(name, body, {**args, "dst": ctx.write(output)}, lanes, reads).inline = formula
