import itertools

import numpy as np
import pytest

import litegpu
from litegpu.api.inspection import dispatches, zeros_on_device
from litegpu.device.arrays import contents_of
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


@pytest.mark.parametrize("half_caches", [False, True])
def test_a_model_in_float16_patches_its_cache_and_streams_over_it(backend, half_caches):
    b = GraphBuilder()
    cache, row, at = b.input(np.zeros((1, 6, 8), np.float16)), b.input(b.random(1, 1, 8)), b.input([0, 0, 0])
    half_row = b.op("CAST", row, dtype=np.float16)
    updated = b.op("DYNAMIC_UPDATE_SLICE", cache, half_row, at)
    shares = b.op("SOFTMAX", b.op("BATCH_MATMUL", half_row, updated, adj_y=True))
    options = litegpu.Options(backend=backend, precision_loss_allowed=True, cpu_fallback=False)
    data = b.build(updated, b.op("BATCH_MATMUL", shares, updated))
    with litegpu.Model(data, options, half_caches=half_caches) as model:
        kept, want = zeros_on_device(model, 0), np.zeros((6, 8), np.float16)
        for position, fresh in enumerate(b.random(6, 8)):
            start = np.array([0, position, 0], np.int32)
            _, answer = model.on_device(kept, fresh[None, None], start, out=[kept, None])
            want[position] = fresh
            weights = np.exp(want @ fresh)
            np.testing.assert_allclose(kept.numpy()[0], want, rtol=1e-3)
            np.testing.assert_allclose(answer.numpy()[0, 0], weights @ want / weights.sum(), atol=1e-2)
        assert [each.name for each in dispatches(model)][:2] == ["patch_slice", "attention"]
        assert contents_of(kept).wire.itemsize == (2 if half_caches else 4)
