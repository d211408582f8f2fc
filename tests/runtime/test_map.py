"""Model.map."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import models
from support.models import dense, expected, is_right, sample

import litegpu
from litegpu.testing import GraphBuilder

ITEMS = [sample(seed) for seed in range(5)]


@pytest.fixture
def model(backend):
    with litegpu.load(dense(dynamic=True), backend=backend) as model:
        yield model


def all_right(results, items):
    return all(is_right(each, x) for each, x in zip(results, items, strict=True))


def test_results_come_in_order(model):
    for count in (0, 1, 2, 5):
        assert all_right(list(model.map(ITEMS[:count])), ITEMS[:count])
    assert all_right(model.map([(ITEMS[0],), {"x": ITEMS[1]}, ITEMS[2].tolist()]), ITEMS[:3])


def test_the_source_may_reuse_its_frame(backend):
    def camera(frame):
        for item in ITEMS:
            frame[...] = item
            yield frame

    b = GraphBuilder()
    x = b.input(ITEMS[0])
    with litegpu.load(b.build(models.layer(b, x), x), backend=backend) as model:
        results = list(model.map(camera(np.empty_like(ITEMS[0]))))
    assert all_right(results, ITEMS) and np.array_equal([each[1] for each in results], ITEMS)


def test_shapes_may_change_between_items(model, monkeypatch):
    monkeypatch.setattr("litegpu.runtime.runner._ARENA_BYTES_KEPT", 0)
    monkeypatch.setattr("litegpu.runtime.runner.SHAPES_KEPT", 1)
    items = [sample(seed, batch) for seed, batch in enumerate([2, 2, 3, 2, 3, 3, 0, 2])]
    assert all_right(model.map(items), items)


def test_results_before_an_error_are_delivered(model):
    def broken():
        yield from ITEMS[:3]
        raise OSError("the camera is gone")

    for source, error in [(broken(), OSError), ([*ITEMS[:3], "text", ITEMS[3]], litegpu.InputError)]:
        results = []
        with pytest.raises(error):
            results.extend(model.map(source))
        assert all_right(results, ITEMS[:3])


@pytest.mark.parametrize("index", [99, 2**40])
def test_a_bad_value_fails_at_its_own_item(backend, index):
    b = GraphBuilder()
    data = b.build(b.op("GATHER", models.weights(), b.input(np.zeros(1, np.int64))))
    with litegpu.load(data, backend=backend) as model:
        results = []
        with pytest.raises(litegpu.InputError):
            results.extend(model.map([[0], [1], [index], [2]]))
        assert np.array_equal(np.concatenate([each[0] for each in results]), models.weights()[:2])


def test_abandoning_frees_its_recordings(model):
    before = set(model._engine.context.alive)
    for _ in model.map(ITEMS):
        break
    assert model._engine.context.alive <= before and is_right(model(ITEMS[4]), ITEMS[4])


def test_closing_in_mid_flight(model):
    results = model.map(ITEMS)
    next(results)
    model.close()
    with pytest.raises(litegpu.Error, match="closed"):
        next(results)


def test_other_calls_may_come_between(model, monkeypatch):
    monkeypatch.setattr("litegpu.runtime.runner._ARENA_BYTES_KEPT", 0)
    monkeypatch.setattr("litegpu.runtime.runner.SHAPES_KEPT", 1)
    with ThreadPoolExecutor(1) as pool:
        for item, first, second in zip(ITEMS, model.map(ITEMS), model.map(-x for x in ITEMS), strict=True):
            assert is_right(first, item) and is_right(second, -item)
            for other in (sample(9), sample(batch=3)):
                assert is_right(pool.submit(model, other).result(), other)


def test_state_follows_the_order_of_the_items(backend):
    with litegpu.load(models.accumulator(), backend=backend) as model:
        totals = [results[0] for results in model.map(ITEMS)]
    assert np.allclose(totals, 1 + np.cumsum([expected(x) for x in ITEMS], axis=0), atol=1e-4)


def test_a_model_with_cpu_operators(backend):
    with litegpu.load(models.partitioned(), backend=backend) as model:
        assert all(is_right(y, expected(x) + 1, seed=1) for y, x in zip(model.map(ITEMS), ITEMS, strict=True))
