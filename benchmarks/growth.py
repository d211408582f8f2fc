"""Families of models that grow in one way each, to show that loading grows no faster."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from litegpu.testing import GraphBuilder, quantization

WIDTH = 1024


def operators(count: int, seed: int = 0) -> bytes:
    """Each block of three has a constant of its own, and so a kernel of its own."""
    b = GraphBuilder(seed or count)
    x = b.input(b.random(1, 16, 16, 16))
    for _ in range(count // 3):
        y = b.op("CONV_2D", x, b.random(16, 3, 3, 16) / 48, b.random(16) / 16, padding="SAME")
        x = b.op("ADD", x, b.op("LEAKY_RELU", y, alpha=float(b.rng.random())))
    return b.build(x)


def steps_that_are_outputs(count: int) -> bytes:
    b = GraphBuilder()
    steps = [b.input(b.random(4, 16))]
    for _ in range(count):
        steps.append(b.op("SOFTMAX", steps[-1]))
    return b.build(*steps[1:])


def pairs_of_input_and_output(count: int) -> bytes:
    b = GraphBuilder()
    return b.build(*(b.op("ABS", b.input(b.random(4 + 4 * (position % 7)))) for position in range(count)))


def parts_split_and_joined(count: int) -> bytes:
    b = GraphBuilder()
    parts = b.op("SPLIT", 0, b.input(b.random(count, 16)), num_splits=count)
    return b.build(b.op("CONCATENATION", *parts[::-1], axis=0))


def _dense(count: int, weights: Callable[[GraphBuilder], object], scaled: bool = False) -> bytes:
    b = GraphBuilder()
    x = b.input(b.random(1, WIDTH))
    for _ in range(count):
        x = b.op("FULLY_CONNECTED", x, weights(b), None)
        x = b.op("MUL", x, 1 + b.random(WIDTH) / 8) if scaled else x
    return b.build(x)


def float_matrices(count: int) -> bytes:
    return _dense(count, lambda b: b.random(WIDTH, WIDTH) / 32)


def int4_matrices(count: int) -> bytes:
    quant = quantization(np.full((WIDTH, WIDTH // 32), 1 / 128), block_size=32)
    return _dense(count, lambda b: b.constant(b.rng.integers(-8, 8, (WIDTH, WIDTH), np.int8), quant, int4=True))


def scaled_uses_of_one_matrix(count: int) -> bytes:
    shared = GraphBuilder().random(WIDTH, WIDTH) / 32
    return _dense(count, lambda b: shared, scaled=True)


def folds_into_one_matrix(count: int) -> bytes:
    b = GraphBuilder()
    x = b.op("FULLY_CONNECTED", b.input(b.random(1, WIDTH)), b.random(WIDTH, WIDTH) / 32, None)
    for position in range(count):
        x = b.op("ADD", x, b.random(WIDTH)) if position % 2 else b.op("MUL", x, 1 + b.random(WIDTH) / 64)
    return b.build(x)


def steps_on_a_large_constant(count: int) -> bytes:
    b = GraphBuilder()
    constant = b.op("FILL", [WIDTH, 4 * WIDTH], 1.0)
    for _ in range(count):
        constant = b.op("ADD", constant, 0.5)
    return b.build(b.op("MUL", b.input(b.random(1)), b.op("SLICE", constant, [0, 0], [8, 4 * WIDTH])))


# With the smaller count of each.
FAMILIES: dict[Callable[[int], bytes], int] = {
    operators: 90,
    steps_that_are_outputs: 70,
    pairs_of_input_and_output: 200,
    parts_split_and_joined: 100,
    float_matrices: 4,
    int4_matrices: 20,
    scaled_uses_of_one_matrix: 10,
    folds_into_one_matrix: 30,
    steps_on_a_large_constant: 6,
}
