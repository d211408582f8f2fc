"""An 8-bit detector's layers round as they do in MediaPipe, which runs them through XNNPACK."""

import numpy as np
import pytest
from reference import run_litert

from litegpu.testing import GraphBuilder, quantization


def residual_detector(dtype):
    """Its outputs are taken for boxes, classes, scores and their count. Returns the file and a frame."""
    b, middle = GraphBuilder(), 128 * (dtype == np.uint8)

    def grid():
        return quantization(b.rng.uniform(0.02, 0.04), middle + b.rng.integers(-9, 9))

    def layer(name, x, *shape):
        axis = 3 * (name != "CONV_2D")
        scales = b.rng.uniform(0.001, 0.003, 1 if middle else shape[axis])
        stored = (b.rng.integers(-127, 128, shape) + middle).astype(dtype)
        weights = b.constant(stored, quantization(scales, middle, 0 if middle else axis))
        bias = b.constant(b.rng.integers(-999, 999, shape[axis], np.int32), quantization(scales * x.quant.scale))
        return b.op(name, x, weights, bias, quant=grid(), **{"depth_multiplier": 1} if axis else {})

    frame = b.rng.integers(0, 256, (16, 16, 3), np.uint8)
    pixels = b.input((frame[None] - (128 - middle)).astype(dtype), quantization(1 / 255, middle - 128))
    x = layer("CONV_2D", pixels, 16, 3, 3, 3)
    for _ in range(3):
        x = b.op("ADD", x, layer("CONV_2D", layer("DEPTHWISE_CONV_2D", x, 1, 3, 3, 16), 16, 1, 1, 16), quant=grid())
    scores = b.op("RESHAPE", b.op("DEQUANTIZE", x, dtype=np.float32), [1, -1])
    zeros = b.op("MUL", scores, 0.0)
    boxes = b.op("ADD", b.op("RESHAPE", zeros, [1, -1, 1]), [0.0, 0, 1, 1])
    count = b.op("ADD", b.op("SUM", zeros, [1]), float(scores.size))
    return b.build(boxes, zeros, scores, count), b.samples, frame


@pytest.mark.in_turn
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_score_is_xnnpack_s(load_on_each, dtype):
    data, inputs, frame = residual_detector(dtype)
    own, want = (np.sort(run_litert(data, inputs, xnnpack)[2][0])[::-1] for xnnpack in (False, True))
    scores = [each.score for each in load_on_each(data, mean=0, scale=255, threshold=-99)(frame).detections]
    assert np.array_equal(scores, want) and not np.array_equal(own, want)
