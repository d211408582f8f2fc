"""Small models that between them use every part of the file format."""

import numpy as np
import pytest

from litegpu.graph import ModelDef, Signature
from litegpu.testing import GraphBuilder, quantization
from litegpu.tflite import write_model
from litegpu.tflite.flatbuffer import decode, encode


def convolution():
    """Tensors: input, filter, bias, convolved, output."""
    b = GraphBuilder()
    x = b.input(b.random(1, 5, 5, 3), signature=(-1, 5, 5, 3))
    y = b.op("CONV_2D", x, b.random(4, 3, 3, 3), b.random(4), padding="VALID", shape=(1, 3, 3, 4))
    graph = b.graph(b.op("TANH", y, shape=y.shape))
    signature = Signature(graph, {"image": x}, {"features": graph.outputs[0]})
    return write_model(ModelDef([graph], {"serve": signature}, {"note": b"hello"})), b.samples


def per_channel():
    """Tensors: input, weights, output."""
    b = GraphBuilder()
    x = b.input(b.rng.integers(-128, 128, (2, 6), np.int8), quantization(0.1, 3))
    weights = b.constant(b.rng.integers(-8, 8, (3, 6), np.int8), quantization([0.1, 0.2, 0.3]), int4=True)
    return b.build(b.op("FULLY_CONNECTED", x, weights, None, shape=(2, 3), quant=quantization(0.5))), b.samples


def blockwise():
    """Tensors: input, weights, output, scales."""
    b = GraphBuilder()
    scales = quantization(b.rng.uniform(0.1, 1, (4, 2)).astype(np.float16), block_size=32)
    weights = b.constant(b.rng.integers(-8, 8, (4, 64), np.int8), scales, int4=True)
    return b.build(b.op("FULLY_CONNECTED", b.input(b.random(3, 64)), weights, None, shape=(3, 4))), b.samples


def loop():
    """Doubles 3 until it reaches 100."""
    b, cond, body = GraphBuilder(), GraphBuilder(), GraphBuilder()
    below = cond.op("LESS", cond.input([0]), [100], dtype=bool, shape=(1,))
    doubled = body.op("MUL", body.input([0]), [2], shape=(1,))
    subgraphs = (cond.graph(below), body.graph(doubled))
    return b.build(b.op("WHILE", b.input([3]), subgraphs=subgraphs, shape=(1,))), b.samples


def strings():
    """Tensors: indices, strings, output."""
    b = GraphBuilder()
    return b.build(b.op("GATHER", ["one", "", "três"], b.input([2, 0, 1]), shape=(3,))), b.samples


def sparse():
    """A 4x6 constant with three 2x3 blocks. Tensors: input, sparse, dense, output."""
    b = GraphBuilder()
    x = b.input(np.zeros((4, 6), np.float32))
    dense = b.op("DENSIFY", np.zeros((4, 6)), shape=(4, 6))
    model = decode(b.build(b.op("ADD", x, dense, shape=(4, 6))))
    model["buffers"][1]["data"] = np.arange(1, 19, dtype=np.float32).view(np.uint8)
    rows = {
        "format": "SPARSE_CSR",
        "array_segments": ("Uint8Vector", {"values": [0, 1, 3]}),
        "array_indices": ("Uint16Vector", {"values": [1, 0, 1]}),
    }
    model["subgraphs"][0]["tensors"][1]["sparsity"] = {
        "traversal_order": [0, 1, 2, 3],
        "block_map": [0, 1],
        "dim_metadata": [{"dense_size": 2}, rows, {"dense_size": 2}, {"dense_size": 3}],
    }
    return encode(model), b.samples


@pytest.fixture(scope="session")
def samples():
    """name -> (model, inputs)"""
    return {make.__name__: make() for make in (convolution, per_channel, blockwise, loop, strings, sparse)}
