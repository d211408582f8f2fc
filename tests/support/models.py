"""Small models for the runtime's tests. They share kernels where they can, since each costs a compile."""

import numpy as np

import litegpu
from litegpu.graph import ModelDef, Signature
from litegpu.testing import GraphBuilder
from litegpu.testing.cases import control
from litegpu.tflite import write_model

WIDTH = 16

litegpu.register_op("TestShift", lambda inputs, options: [inputs[0] + inputs[1]], shapes=lambda s, options: s[:1])


def weights(seed=0, width=WIDTH):
    return GraphBuilder(seed).random(width, width) / np.float32(width**0.5)


def sample(seed=0, batch=2, width=WIDTH):
    return GraphBuilder(1000 + seed).random(batch, width)


def layer(b, x, seed=0):
    return b.op("FULLY_CONNECTED", x, weights(seed, x.shape[1]), None)


def expected(x, seed=0):
    return x @ weights(seed, x.shape[1]).T


def is_right(results, x, seed=0):
    return np.allclose(results[0], expected(x, seed), atol=1e-4)


def dense(seed=0, dynamic=False, width=WIDTH):
    b = GraphBuilder()
    x = b.input(sample(width=width), name="x", signature=(-1, width) if dynamic else None)
    return b.build(layer(b, x, seed))


def shift(b, x, by):
    """An operator that only the CPU has."""
    return b.op("CUSTOM:TestShift", x, np.float32(by), shape=x.shape)


def partitioned(width=WIDTH):
    b = GraphBuilder()
    return b.build(layer(b, shift(b, layer(b, b.input(sample(width=width))), 1), seed=1))


def add_to_total(b, x, start=1.0):
    control.initialize(b, total=b.constant(np.full(x.shape, start, np.float32)))
    total = b.op("ADD", control.read(b, "total", x), layer(b, x))
    control.assign(b, "total", total)
    return total


def accumulator():
    """Each call adds `expected(x)` to a total that starts at one, and returns that."""
    b = GraphBuilder()
    return b.build(add_to_total(b, b.input(sample())))


def lookup():
    b = GraphBuilder()
    return b.build(b.op("GATHER", weights(), b.input([0, 1, 2])))


def with_signatures(width=WIDTH, **bodies):
    """A signature for each `body(builder, x)`; the first is the main graph."""
    signatures = {}
    for key, body in bodies.items():
        b = GraphBuilder()
        x = b.input(sample(width=width), name=f"{key}_x:0")
        graph = b.graph(body(b, x))
        signatures[key] = Signature(graph, {"x": x}, {"y": graph.outputs[0]})
    return write_model(ModelDef([signature.graph for signature in signatures.values()], signatures))
