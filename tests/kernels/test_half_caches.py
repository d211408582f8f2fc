import itertools

import numpy as np
import pytest

import litegpu
from litegpu.api.inspection import zeros_on_device
from litegpu.testing import GraphBuilder


@pytest.mark.parametrize(
    ("shape", "part"),
    [
        ((2, 5, 4), (2, 2, 4)),
        ((4, 7), (4, 1)),
        ((4, 7), (3, 6)),
        ((2, 6, 3), (1, 2, 3)),
        ((8,), (3,)),
        ((2, 2), (2, 2)),
    ],
)
def test_halves_are_patched_in_place_at_every_offset(backend, shape, part):
    b = GraphBuilder()
    inputs = b.input(b.random(*shape)), b.input(b.random(*part)), b.input([0] * len(shape))
    options = litegpu.Options(backend=backend, precision_loss_allowed=True, cpu_fallback=False)
    with litegpu.Model(b.build(b.op("DYNAMIC_UPDATE_SLICE", *inputs)), options, half_caches=True) as model:
        cache, want = zeros_on_device(model, 0), np.zeros(shape, np.float32)
        for start in itertools.product(*(range(-1, n - k + 2) for n, k in zip(shape, part, strict=True))):
            # A half holds these but for the last digit, which it must lose.
            fresh = b.rng.integers(1, 999, part).astype(np.float32)
            model.on_device(cache, fresh + np.float32(1e-4), np.array(start, np.int32), out=[cache])
            corner = np.clip(start, 0, np.subtract(shape, part))
            want[tuple(map(slice, corner, corner + part))] = fresh
            np.testing.assert_array_equal(cache.numpy(), want)
            assert model.report.notes == []
