"""The builder, the comparison and the built networks."""

from collections import Counter

import accuracy
import numpy as np
import pytest
from reference import LiteRT

from litegpu.testing import GraphBuilder, assert_close, networks, quantization
from litegpu.tflite import read_model
from litegpu.verify.measures import relative_error


def test_builder_defaults():
    b = GraphBuilder()
    x = b.input(np.zeros((2, 4), np.int8), quantization(0.5))
    halves = b.op("SPLIT", 1, x, num_splits=2)
    assert [(t.shape, t.dtype, t.quant) for t in halves] == [((2, 2), np.int8, x.quant)] * 2
    assert b.op("DEQUANTIZE", x, dtype=np.float32).quant is None
    with pytest.raises(TypeError, match="no option 'stride'"):
        b.op("CONV_2D", x, stride=2)


def floats(*values):
    return np.array(values, np.float32)


ONES = np.ones(100_000, np.float32)


@pytest.mark.parametrize(
    ("got", "want", "options"),
    [
        (floats(1, 2), floats(1, 2).reshape(1, 2), {}),
        (np.array([1.0]), floats(1), {}),
        ([floats(1)], [floats(1), floats(1)], {}),
        (floats(1, np.nan), floats(1, 2), {}),
        (floats(1, 2), floats(1, np.nan), {}),
        (floats(np.inf), floats(-np.inf), {}),
        (floats(1e-9), floats(0), {}),
        (ONES * np.float32(1.0002), ONES, {}),
        (np.append(ONES[1:], floats(1.01)), ONES, {}),
        (np.array([2**60 + 1]), np.array([2**60]), {}),
        (np.array([True]), np.array([False]), {"quantized": True}),
        (np.uint8([255]), np.uint8([0]), {"quantized": True}),
        (np.int8([3]), np.int8([5]), {"quantized": True}),
        ([np.int8([3])] * 2, [np.int8([4])] * 2, {"quantized": [True, False]}),
    ],
)
def test_comparison_rejects(got, want, options):
    with pytest.raises(AssertionError):
        assert_close(got, want, **options)


def test_comparison_accepts():
    assert_close(floats(1.00001, np.nan, np.inf), floats(1, np.nan, np.inf))
    assert_close([np.int8([127, -128]), floats()], [np.int8([126, -127]), floats()], quantized=True)
    assert_close(floats(1e-9), floats(0), atol=1e-8)
    assert_close(np.complex64(1 + 1j), np.complex64(1 + 1.00001j))


@pytest.mark.parametrize(
    ("name", "convolutions", "sums", "weights"),
    [("mobilenet_v2", 52, 10, 3_487_816), ("resnet50", 53, 16, 25_530_472)],
)
def test_networks(name, convolutions, sums, weights):
    data = getattr(networks, name)(batch=2)
    graph = read_model(data).subgraphs[0]
    ops = Counter(node.op for node in graph.nodes)
    assert (ops["CONV_2D"] + ops["DEPTHWISE_CONV_2D"], ops["ADD"]) == (convolutions, sums)
    assert sum(t.size for t in graph.tensors if t.is_constant and t.dtype == np.float32) == weights

    (images,) = accuracy.sample_inputs(name, data, None)[0]
    images[1] = np.sort(images[1], axis=0)
    (logits,) = LiteRT(data, xnnpack=True)([images])
    assert logits.shape == (2, 1000)
    assert 0.2 < logits.std() < 5
    assert relative_error(logits[0], logits[1]) > 0.1
