"""Loops, branches, variables and composites, all with static shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...graph import Graph, Tensor
from ..builder import GraphBuilder, quantization
from .registry import case

Body = Callable[..., Any]

# An empty FlexBuffers map.
_NO_ATTRIBUTES = b"\x00\x01\x00\x00\x24\x01"


def subgraph(body: Body, arguments: Sequence[Tensor]) -> Graph:
    """The graph that `body(builder, *inputs)` defines, for inputs like `arguments`."""
    b = GraphBuilder()
    outputs = body(b, *(b.input(np.zeros(t.shape, t.dtype), t.quant) for t in arguments))
    return b.graph(outputs) if isinstance(outputs, Tensor) else b.graph(*outputs)


def call(b: GraphBuilder, op: str, bodies: Sequence[Body], *inputs: Tensor, **attrs: Any) -> Any:
    """Adds a WHILE, an IF or a composite."""
    graphs = [subgraph(body, inputs[1:] if op == "IF" else inputs) for body in bodies]
    results = graphs[-1].outputs
    types: dict[str, Any] = {"dtype": [t.dtype for t in results], "quant": [t.quant for t in results]}
    return b.op(op, *inputs, subgraphs=graphs, shape=[t.shape for t in results], **types, **attrs)


def handle(b: GraphBuilder, name: str) -> Tensor:
    return b.op("VAR_HANDLE", dtype=object, container="", shared_name=name)


def read(b: GraphBuilder, name: str, like: Tensor) -> Tensor:
    return b.op("READ_VARIABLE", handle(b, name), shape=like.shape, dtype=like.dtype, quant=like.quant)


def assign(b: GraphBuilder, name: str, value: Any) -> list[Tensor]:
    return b.op("ASSIGN_VARIABLE", handle(b, name), value)


def initialize(b: GraphBuilder, **values: Tensor) -> None:
    init = GraphBuilder()
    for name, value in values.items():
        assign(init, name, value)
    b.op("CALL_ONCE", subgraphs=[init.graph()])


def counts_to_limit(b: GraphBuilder, count: Tensor, limit: Tensor, *rest: Tensor) -> Tensor:
    """The condition of a loop whose first two values are a counter and its limit."""
    return b.op("LESS", count, limit, dtype=bool)


def _repeat(b: GraphBuilder, trips: Tensor, step: Body, *values: Tensor) -> list[Tensor]:
    def body(b: GraphBuilder, count: Tensor, limit: Tensor, *values: Tensor) -> list[Tensor]:
        return [b.op("ADD", count, 1), limit, *step(b, *values)]

    return call(b, "WHILE", [counts_to_limit, body], b.constant(0), trips, *values)[2:]


def _while(trips: int, b: GraphBuilder) -> list[Tensor]:
    def step(b: GraphBuilder, x: Tensor, weights: Tensor) -> list[Tensor]:
        return [b.op("TANH", b.op("FULLY_CONNECTED", x, weights, b.random(6))), weights]

    return _repeat(b, b.input(trips), step, b.input(b.random(2, 6)), b.constant(b.random(6, 6) / 2))


case("while")(partial(_while, 4))
case("while_no_trips")(partial(_while, 0))


@case("while_rotates_values")
def _(b: GraphBuilder) -> list[Tensor]:
    def step(b: GraphBuilder, x: Tensor, y: Tensor) -> list[Tensor]:
        return [b.op("ABS", y), b.op("SUB", x, y)]

    x, y = b.input(b.random(5)), b.input(b.random(5))
    return [*_repeat(b, b.input(3), step, x, y), b.op("NEG", x)]


@case("while_nested")
def _(b: GraphBuilder) -> list[Tensor]:
    def outer(b: GraphBuilder, x: Tensor) -> list[Tensor]:
        return _repeat(b, b.constant(2), lambda b, x: [b.op("ADD", b.op("MUL", x, 0.9), 0.5)], x)

    return _repeat(b, b.input(3), outer, b.input(b.random(3, 2)))


def _if(condition: bool, constant: bool, b: GraphBuilder) -> list[Tensor]:
    branches = [
        lambda b, x, y: [b.op("MUL", x, y), b.op("ABS", y)],
        lambda b, x, y: [b.op("SUB", x, y), b.op("ADD", y, 1.0)],
    ]
    flag = b.constant([condition]) if constant else b.input([condition])
    return call(b, "IF", branches, flag, b.input(b.random(3, 5)), b.constant(b.random(5)))


case("if_then")(partial(_if, True, False))
case("if_else")(partial(_if, False, False))
case("if_constant")(partial(_if, False, True))


@case("variables")
def _(b: GraphBuilder) -> list[Tensor]:
    initialize(b, total=b.constant(b.random(2, 3)), last=b.constant(b.random(2, 3)))
    x = b.input(b.random(2, 3))
    total, last = read(b, "total", x), read(b, "last", x)
    assign(b, "total", b.op("ADD", total, x))
    assign(b, "last", total)
    # `total` must still hold the value from before the assignment.
    return [b.op("SUB", total, last), b.op("ABS", read(b, "total", x))]


@case("variables_quantized")
def _(b: GraphBuilder) -> Tensor:
    quant = quantization(0.1, -7)
    start = b.constant(np.full((1, 4, 3), -7, np.int8), quant)
    initialize(b, history=start)
    x = b.input(b.rng.integers(-128, 128, (1, 2, 3), np.int8), quant)
    joined = b.op("CONCATENATION", read(b, "history", start), x, axis=1)
    assign(b, "history", b.op("SLICE", joined, [0, 2, 0], [1, 4, 3]))
    return joined


@case("variable_in_loop")
def _(b: GraphBuilder) -> Tensor:
    def step(b: GraphBuilder, x: Tensor) -> list[Tensor]:
        assign(b, "total", b.op("ADD", read(b, "total", x), x))
        return [b.op("MUL", x, 0.5)]

    initialize(b, total=b.constant(b.random(5)))
    (x,) = _repeat(b, b.input(3), step, b.input(b.random(5)))
    return b.op("ADD", read(b, "total", x), x)


@case("composite")
def _(b: GraphBuilder) -> Tensor:
    def decomposition(b: GraphBuilder, x: Tensor, y: Tensor) -> Tensor:
        return b.op("MUL", b.op("LOGISTIC", x), y)

    x, y = b.input(b.random(2, 7)), b.constant(b.random(7))
    shared = [subgraph(decomposition, [x, y])]
    for _ in range(2):
        x = b.op(
            "STABLEHLO_COMPOSITE",
            x,
            y,
            subgraphs=shared,
            name="test.gate",
            composite_attributes=_NO_ATTRIBUTES,
        )
    return x
