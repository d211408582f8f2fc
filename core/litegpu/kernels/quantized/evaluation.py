"""Emits the kernels that an integer operator's terms stand for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph import Node, Quantization, Tensor, constant
from ...ops.quantization import zero_point
from ...ops.quantized.rules import INTEGER, RULES, as_value, plain
from ...ops.quantized.terms import INT, Term, Value, is_known, is_wide, operand_places, widened
from ..pool import pool
from ..toolkit.context import Lowering
from ..toolkit.parallel_fold import Fold, emit_reduction, fold_of, over_axes
from ..toolkit.registry import KERNELS, NUMBERS, Unsupported, kernel
from ..toolkit.teams import ADD
from .formula import emit_formula, in_order, is_elementwise, sources

_FOLDS = {"sum": Fold(ADD, "0"), "max": fold_of("MAX", INT)}
_MOST_KERNELS = 4096


def value_of(tensor: Tensor | None, is_matrix: bool = False) -> Value:
    """A small constant is known, so that what follows from it alone is worked out at once."""
    if tensor is None:
        return None
    value, width = tensor.value, tensor.dtype.itemsize
    if value is not None and not is_matrix and (value.is_small or width > 2) and (width == 8 or not value.varies):
        return as_value(value.array())
    if width == 8:
        raise Unsupported("its 64-bit bias is not constant")
    return Term("input", (tensor,), tensor.shape)


def values_of(node: Node) -> list[Value]:
    has_matrices = "CONV" in node.op or node.op.endswith(("CONNECTED", "MATMUL", "LSTM", "CELL", "SVDF"))
    return [value_of(t, bool(has_matrices and t and t.rank > 1)) for t in node.inputs]


@kernel(*(INTEGER + name for name in RULES), types=NUMBERS)
def integer_operator(ctx: Lowering, node: Node) -> None:
    name, node = node.op.removeprefix(INTEGER), plain(node)
    with np.errstate(all="ignore"):
        results = RULES[name].compute(node, *values_of(node))
        Evaluation(ctx, name.lower()).emit(results if isinstance(results, list) else [results], node.outputs)


class Evaluation:
    def __init__(self, ctx: Lowering, name: str) -> None:
        self._ctx, self._name = ctx, name
        self._tensors: dict[Term, Tensor] = {}
        self._expanded: dict[Term, Value] = {}

    def emit(self, values: Sequence[Value], outputs: Sequence[Tensor]) -> None:
        ctx, pairs = self._ctx, list(zip(values, outputs, strict=False))
        roots = [self._expand(value) for value, _ in pairs]
        types = {root: output.dtype for root, output in zip(roots, outputs, strict=False) if isinstance(root, Term)}
        order = list(in_order(list(types), self._needs))
        if len(order) > _MOST_KERNELS:
            raise Unsupported("its steps would take too many kernels")
        for term in order:
            if term.op == "stored":
                types.setdefault(term.args[0], types.get(term, term.args[1]))
        for term in order:
            self._tensors[term] = self._make(term, ctx.scratch(term.shape, types.get(term, INT)))
        for root, (_, output) in zip(roots, pairs, strict=True):
            ctx.share(output, self._tensor(root))

    def _expand(self, value: Value) -> Value:
        """Replaces each wide sum of products by sums of products of bytes."""
        if not isinstance(value, Term):
            return value
        for term in in_order([value], lambda term: () if term in self._expanded else term.args):
            if term not in self._expanded:
                args = tuple(self._expanded[arg] if isinstance(arg, Term) else arg for arg in term.args)
                made = Term(term.op, args, term.shape, term.dtype)
                self._expanded[term] = _by_bytes(made) if term.op == "products" and is_wide(term) else made
        return self._expanded[value]

    def _needs(self, term: Term) -> Sequence[Value]:
        return sources(term) if is_elementwise(term) else term.args

    def _tensor(self, value: Value) -> Tensor:
        return constant(value, INT) if is_known(value) else self._tensors[value]

    def _as(self, value: Value, like: Tensor) -> Tensor:
        """With the shape, the type and the zero point of `like`."""
        tensor = self._tensor(value)
        if tensor.value is not None:
            return like.like(value=tensor.value.reshape(like.shape).astype(like.dtype))
        return self._ctx.alias(like, like.shape, self._ctx.view(tensor))

    def _make(self, term: Term, output: Tensor) -> Tensor:
        ctx, args = self._ctx, term.args
        if term.op in ("input", "stored"):
            return args[0] if term.op == "input" else self._tensor(args[0])
        ctx.check_holds(output)
        if is_elementwise(term):
            emit_formula(ctx, self._name, term, self._tensors, output)
        elif term.op == "folded":
            source = ctx.alias(self._tensor(args[1]), args[1].shape)
            emit_reduction(ctx, over_axes(ctx, f"{self._name}_{args[0]}", source, args[2], _FOLDS[args[0]]), output)
        elif term.op == "pooled":
            pool(ctx, args[0].like(inputs=[self._as(args[1], args[0].input(0))], outputs=[output]))
        elif term.op == "applied":
            pairs = zip(args[1:], args[0].inputs, strict=True)
            inputs = [like if is_known(value) else self._as(value, like) for value, like in pairs]
            KERNELS[args[0].op].build(ctx, args[0].like(inputs=inputs, outputs=[output]))
        else:
            node, places = args[0], operand_places(args[0])
            operands = [*node.inputs[: places[2]], None if args[3] is None else constant(args[3].reshape(-1))]
            for place, value in zip(places[:2], args[1:], strict=False):
                operands[place] = self._as(value, node.input(place))
            KERNELS[node.op].build(ctx, node.like(inputs=operands, outputs=[output]))
        return output


def _planes(value: Value, tensor: Tensor) -> list[tuple[Value, Tensor, int]]:
    """Bytes, each with its tensor and its shift, whose sum is the value less its zero point."""
    if tensor.dtype.itemsize == 1:
        return [(value, tensor, 0)]
    if not is_known(value) and value.op == "input" and value.args[0].is_constant:
        value = as_value(value.args[0].data)
    zero, byte = zero_point(tensor), np.dtype(np.int8)
    planes = []
    for part, own_zero, shift in ((value >> 8, zero >> 8, 8), ((value & 255) - 128, (zero & 255) - 128, 0)):
        quant = Quantization(np.ones(1, np.float32), np.array([own_zero]))
        part = part if is_known(part) else Term("stored", (part, byte), part.shape)
        planes.append((part, tensor.like(dtype=byte, quant=quant, value=None), shift))
    return planes


def _by_bytes(term: Term) -> Term:
    node, x, weights, _ = term.args
    first, second, _ = operand_places(node)
    total, of_weights = 0, _planes(weights, node.input(second))
    for a, a_tensor, a_shift in _planes(x, node.input(first)):
        for b, b_tensor, b_shift in of_weights:
            inputs = [{first: a_tensor, second: b_tensor}.get(place, t) for place, t in enumerate(node.inputs)]
            sums = Term("products", (node.like(inputs=inputs), a, b, None), term.shape)
            total = total + (widened(sums) << (a_shift + b_shift))
    assert isinstance(total, Term)
    return total
