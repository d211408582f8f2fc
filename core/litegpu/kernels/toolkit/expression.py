"""Elementwise kernels: one scalar expression over broadcast operands, alone or spliced into a producer.

Drivers simplify floats as if they were real numbers: `(x + c) - c` to `x`, and `x - x` or `x * 0` to 0. So an operand
that they could know something of is `hidden`. GLSL's `precise` is not on every device, and spreads to the sums before.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...codegen.functions import define_function
from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...descriptors import LONG, TensorDescriptor, TensorLinearDescriptor, View
from ...descriptors.addressing import digit
from ...descriptors.base import vector_of
from ...graph import Shape, Tensor
from ...graph.sizes import in_fours
from .context import Lowering
from .long_math import long_literal
from .template import each_lane, fill, suffix

CHECK_INPUTS = "check the model's inputs"
_COPY = "{0}"

define_function("float hide(float x, int zero) { return intBitsToFloat(floatBitsToInt(x) + zero); }")


def hidden(value: str, copy: int = 0) -> str:
    """The float `value`, of which the compiler knows nothing: not even that it equals another `copy` of itself."""
    return f"hide({value}, UNKNOWN_ZERO << {copy})" if copy else f"hide({value}, UNKNOWN_ZERO)"


def float_literal(value: float) -> str:
    """Hidden where a compiler would drop a product with it, or would not find its reciprocal."""
    return literal(value) if 1e-37 < abs(value) < 1e37 else hidden(literal(value))


class Operand(ABC):
    """How one input of an expression is read for the output's element at some index."""

    argument: TensorDescriptor | TensorLinearDescriptor

    @abstractmethod
    def load(self, name: str, index: str, lanes: int, arg: str) -> str:
        """Statements that declare `name`, through the argument `arg`."""

    @abstractmethod
    def vectorises(self) -> bool: ...


@dataclass
class Viewed(Operand):
    """A tensor whose view is already broadcast to the output's shape."""

    argument: TensorDescriptor

    @property
    def type(self) -> str:
        return self.argument.compute_type

    def load(self, name: str, index: str, lanes: int, arg: str) -> str:
        return f"{vector_of(self.type, lanes)} {name} = args.{arg}.Read{suffix(lanes)}({index});"

    def vectorises(self) -> bool:
        return self.type != LONG


@dataclass
class PerChannel(Operand):
    """A float constant that varies along the last axis alone."""

    argument: TensorLinearDescriptor
    channels: int

    def load(self, name: str, index: str, lanes: int, arg: str) -> str:
        channel = digit(index, 1, self.channels)
        vector = f"args.{arg}.Read({channel} >> 2)"
        return f"vec4 {name} = {vector};" if lanes == 4 else f"float {name} = lane_of({vector}, {channel} & 3);"

    def vectorises(self) -> bool:
        return self.channels % 4 == 0


@dataclass
class Failure:
    """Where `condition`, an expression like the kernel's own, holds, the call raises InputError(message)."""

    condition: str
    message: str


@dataclass
class _Expression:
    text: str
    # A string is a literal.
    operands: Sequence[Operand | str]
    result_type: str
    check: tuple[str, TensorDescriptor, int] | None

    def held_operands(self, held: Mapping[View, str], value_type: str) -> list[View]:
        viewed = [operand for operand in self.operands if isinstance(operand, Viewed)]
        return [each.argument.view for each in viewed if each.argument.view in held and each.type == value_type]

    def write(self, lanes: int, held: Mapping[View, str], prefix: str) -> tuple[str, Arguments]:
        parts = each_lane(lanes)
        lines: list[str] = []
        args: Arguments = {}
        columns = []
        views: list[View] = []
        for position, operand in enumerate(self.operands):
            name = f"{prefix}in{position}"
            if isinstance(operand, str):
                columns.append([operand] * lanes)
            elif isinstance(operand, Viewed) and operand.argument.view in held and operand.type == self.result_type:
                columns.append([held[operand.argument.view] + part for part in parts])
            elif lanes == 1 or operand.vectorises():
                args[name] = operand.argument
                lines.append(operand.load(name, "out_index", lanes, name))
                columns.append([name + part for part in parts])
            else:
                args[name] = operand.argument
                lines += [operand.load(f"{name}_{k}", f"out_index + {k}", 1, name) for k in range(lanes)]
                columns.append([f"{name}_{k}" for k in range(lanes)])
            if isinstance(operand, Viewed) and operand.type == "float" and self.text != _COPY:
                view = operand.argument.view
                if view in held or view in views:
                    values = ", ".join(hidden(value, position) for value in columns[-1])
                    lines.append(f"{vector_of('float', lanes)} {name}_hidden = {vector_of('float', lanes)}({values});")
                    columns[-1] = [f"{name}_hidden{part}" for part in parts]
                views.append(view)
        rows = [[column[lane] for column in columns] for lane in range(lanes)]
        if self.check:
            condition, args[f"{prefix}flag"], code = self.check
            failed = " || ".join(f"({fill(condition, *row)})" for row in rows)
            lines.append(f"if ({failed}) args.{prefix}flag.Write({code}, 0);")
        results = ", ".join(fill(self.text, *row) for row in rows)
        constructor = "" if self.result_type == LONG else vector_of(self.result_type, lanes)
        lines.append(f"value_0 = {constructor}({results});")
        return "\n".join(lines), args


def materialise(ctx: Lowering, tensor: Tensor) -> View:
    """Makes `tensor` the whole of a dense storage, by a copy if need be."""
    if not ctx.view(tensor).is_whole or ctx.is_narrowed(tensor):
        dense = tensor.like(data=None)
        emit_copy(ctx, tensor, dense)
        ctx.views[tensor] = ctx.views[dense]
    return ctx.views[tensor]


def broadcast(ctx: Lowering, tensor: Tensor, shape: Shape) -> Tensor:
    """A view of `tensor` stretched to `shape`."""
    layout = ctx.view(tensor).layout.broadcast(tensor.shape, shape)
    layout = layout or materialise(ctx, tensor).layout.broadcast(tensor.shape, shape)
    assert layout is not None
    return ctx.alias(tensor, shape, View(ctx.view(tensor).storage, layout))


def read_as(ctx: Lowering, tensor: Tensor, shape: Shape, value_type: str) -> Viewed:
    """An operand of another type than the tensor's own: only kernels of one type fuse."""
    return Viewed(replace(ctx.read(broadcast(ctx, tensor, shape)), compute_type=value_type))


def _operand(ctx: Lowering, tensor: Tensor, shape: Shape) -> Operand | str:
    value = None if tensor.value is None or tensor.value.varies else tensor.value
    if value is not None and value.size == 1 and value.dtype.kind == "f":
        return float_literal(value.array().item())
    if value is not None and value.size == 1 and value.dtype == "int64":
        return long_literal(value.array().item())
    if value is not None and value.size == 1:
        return literal(value.array().astype("int32").item())
    if value is not None and value.dtype.kind == "f" and value.size == value.shape[-1] == shape[-1]:
        return PerChannel(ctx.linear(value), value.size)
    return Viewed(ctx.read(broadcast(ctx, tensor, shape)))


def emit_expression(
    ctx: Lowering,
    text: str,
    inputs: Sequence[Tensor | Operand],
    output: Tensor,
    *,
    result_type: str | None = None,
    failure: Failure | None = None,
    name: str = "elementwise",
) -> None:
    """output = `text`, in which `{0}`, `{1}`... are scalars of the inputs: floats, LONGs, or ints for the rest.

    `result_type` is "float" for a whole number that is stored as an integer, so that the kernel can follow
    a producer of floats.
    """
    operands = [_operand(ctx, each, output.shape) if isinstance(each, Tensor) else each for each in inputs]
    dst = ctx.write(output)
    dst.compute_type = result_type or dst.compute_type
    check = (failure.condition, *ctx.error_flag(failure.message)) if failure else None
    expression = _Expression(text, operands, dst.compute_type, check)
    size = dst.view.layout.size
    lanes = 4 if dst.compute_type != LONG and in_fours(size, size) else 1
    body, args = expression.write(lanes, {}, "")
    ctx.emit_per_element(name, body, {**args, "dst": dst}, lanes).inline = expression


def emit_copy(ctx: Lowering, source: Tensor, target: Tensor) -> None:
    """Copies in row-major order. It costs no dispatch where the source's producer can do the writing."""
    emit_expression(ctx, _COPY, [Viewed(ctx.read(source))], target, name="copy")


def emit_copy_to(ctx: Lowering, source: Tensor, target: View) -> None:
    if source.size:
        emit_copy(ctx, source, ctx.alias(source, source.shape, target))
