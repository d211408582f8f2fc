"""No pass moves a shift to where rounding it would swamp the result."""

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.testing import GraphBuilder, assert_close

MEAN = np.float32([1, 0.3, -0.7, 0.9])
# As Keras scales a feature that is constant.
STEEP = np.float32([1e7, 1, 1, 1])


def dense(b, x, gain=1):
    return b.op("FULLY_CONNECTED", x, b.random(8, 4) * np.float32(gain), b.random(8) * np.float32(np.min(gain)))


def centred(b, spread):
    return b.op("SUB", b.input(MEAN + b.random(16, 4) * np.float32(spread)), MEAN)


def scale_before_the_layer(b):
    return dense(b, b.op("MUL", centred(b, [0, 1, 1, 1]), STEEP))


def scale_in_several_steps(b):
    x = centred(b, [0, 1, 1, 1])
    for _ in range(4):
        x = b.op("MUL", x, np.float32([50, 1, 1, 1]))
    return dense(b, x)


def scale_in_the_weights(b):
    return dense(b, centred(b, [0, 1, 1, 1]), [1e4, 1, 1, 1])


def scale_after_the_layer(b):
    return b.op("MUL", b.op("FULLY_CONNECTED", centred(b, 1e-4), b.random(8, 4), None), 1e4)


def scale_after_an_activation(b):
    return b.op("MUL", b.op("RELU", b.op("FULLY_CONNECTED", centred(b, 1e-4), b.random(8, 4), None)), 1e4)


def rounding_after_the_layer(b):
    # Eighths, so that neither the order of the sum nor halves can move a tie.
    x, weights, bias = (np.round(b.random(*shape) * 2) / 2 for shape in ((16, 4), (8, 4), (8,)))
    y = b.op("FULLY_CONNECTED", b.input(x), weights, bias + 0.375)
    return b.op("SUB", b.op("ADD", y, 12582912.0), 12582912.0)


def dead_unit_after_the_layer(b):
    bias = b.random(8)
    y = b.op("FULLY_CONNECTED", b.input(np.zeros((16, 4))), b.random(8, 4), bias)
    return b.op("MUL", b.op("SUB", y, np.nextafter(bias, np.float32(9))), 1e7)


GRAPHS = [
    *(scale_before_the_layer, scale_in_several_steps, scale_in_the_weights, scale_after_the_layer),
    *(scale_after_an_activation, rounding_after_the_layer, dead_unit_after_the_layer),
]


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("define", GRAPHS)
def test_what_cancels_in_the_file_still_does(define, half, backend):
    b = GraphBuilder()
    data = b.build(define(b))
    with litegpu.load(data, backend=backend, cpu_fallback=False, precision_loss_allowed=half) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples), 2e-2 if half else 1e-5)


FREQUENCIES = 10000.0 ** -np.linspace(0, 1, 16, dtype=np.float32)
ANGLES = {
    "product": lambda b, at: b.op("MUL", at, FREQUENCIES),
    "outer product": lambda b, at: b.op("BATCH_MATMUL", at, FREQUENCIES[None]),
    "transposed outer product": lambda b, at: b.op("BATCH_MATMUL", FREQUENCIES[:, None], at, adj_y=True),
    "dense": lambda b, at: b.op("FULLY_CONNECTED", at, FREQUENCIES[:, None], None),
}


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("form", ANGLES)
def test_rotary_angles_keep_their_fraction_in_half_precision(form, dtype, backend):
    """Each value is reversed before its reader, so that it must pass through memory."""
    b = GraphBuilder()
    at = b.op("ADD", b.op("CAST", b.input(np.arange(3000, 3020, dtype=dtype)[:, None]), dtype=np.float32), 1.0)
    angle = b.op("REVERSE_V2", ANGLES[form](b, b.op("REVERSE_V2", at, [0])), [0])
    angle = b.op("NEG", b.op("CONCATENATION", angle, angle, axis=1))
    data = b.build(b.op("SIN", angle), b.op("COS", angle))
    with litegpu.load(data, backend=backend, cpu_fallback=False, precision_loss_allowed=True) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples), 1e-3)
