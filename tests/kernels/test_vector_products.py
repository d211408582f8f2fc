"""One vector times a matrix, in each stored form and with what it takes in."""

from unittest import mock

import numpy as np
import pytest
from support.stored_weights import FORMS, Stored

import litegpu
from litegpu.api.inspection import dispatches
from litegpu.kernels.product import vector
from litegpu.kernels.product.vector import Strip
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases.fused import rms_norm
from litegpu.testing.poison import run_poisoned

STRIPS = [Strip(1, 64), Strip(8, 4)]


def check(data, inputs, want, strip, backend, count=1):
    with (
        mock.patch.object(vector, "_strips", lambda *_: [strip]),
        litegpu.load(data, backend=backend, cpu_fallback=False, cache_dir=False) as model,
    ):
        assert_close(run_poisoned(model, inputs), [want.astype(np.float32)], 1e-5)
        assert model.report.dispatches == count


@pytest.mark.parametrize(("position", "form"), list(enumerate(FORMS)))
def test_packed_weights_after_a_normalisation(position, form, backend):
    b = GraphBuilder()
    stored = Stored(b, *FORMS[form])
    units, depth = stored.real.shape
    x, gains, bias, residual = 300 * b.random(1, depth), b.random(depth), b.random(units), b.random(1, units)
    normed = b.op("MUL", rms_norm(b, b.input(x)), gains)
    result = b.op("FULLY_CONNECTED", normed, b.op("DEQUANTIZE", stored.tensor, dtype=np.float32), bias)
    data = stored.narrowed(b.build(b.op("ADD", result, b.input(residual))))
    want = (x * gains / np.sqrt(np.mean(x**2.0) + 1e-6)) @ stored.real.T + bias + residual
    check(data, b.samples, want, STRIPS[position % 2], backend, 2 if depth % 4 else 1)


@pytest.mark.parametrize("strip", STRIPS, ids=str)
def test_floats_after_an_elementwise_kernel(strip, backend):
    b = GraphBuilder()
    x, weights = b.random(1, 1100), b.random(61, 1100)
    data = b.build(b.op("RELU", b.op("FULLY_CONNECTED", b.op("ABS", b.input(x)), weights, None)))
    check(data, b.samples, np.maximum(abs(x) @ weights.T.astype(np.float64), 0), strip, backend)


@pytest.mark.parametrize("early", [False, True])
def test_a_normalised_row_that_others_read_too(early, backend):
    """The product stores the row for a later reader, and leaves it alone where one comes before it."""
    b = GraphBuilder()
    x, residual, weights = b.random(1, 1100), b.random(1, 1100), b.random(61, 1100)
    row = b.op("ADD", rms_norm(b, b.input(x)), b.input(residual))
    readers = [
        lambda: b.op("FULLY_CONNECTED", row, weights, None),
        lambda: b.op("REDUCE_MAX", row, [1], keep_dims=True),
    ]
    data = b.build(b.op("ADD", *[reader() for reader in readers[:: -1 if early else 1]]))
    want = x / np.sqrt(np.mean(x**2.0) + 1e-6) + residual
    with litegpu.load(data, backend=backend) as model:
        assert_close(run_poisoned(model, b.samples), [(want @ weights.T + want.max()).astype(np.float32)], 1e-5)
        assert any(each.name == "normalize+dense" for each in dispatches(model)) != early
