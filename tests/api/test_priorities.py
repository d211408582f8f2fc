"""What `precision_loss_allowed` and each `inference_priority` do."""

import itertools

import numpy as np
import pytest
from conftest import BACKENDS
from reference import LiteRT, run_litert

import litegpu
from litegpu.plugin import unregister_backend
from litegpu.runtime import tuning
from litegpu.testing import GraphBuilder, assert_close, register_limited
from litegpu.testing.cases.control import assign, initialize, read
from litegpu.verify.measures import relative_error

QUICKEST = BACKENDS[-1]


def measure(data, inputs, backend, **fields):
    with litegpu.load(data, backend=backend, cpu_fallback=False, **fields) as model:
        return model(*inputs), model.report


def dense(b, x, units):
    return b.op("FULLY_CONNECTED", x, b.random(units, x.shape[-1]) / np.float32(x.shape[-1] ** 0.5), b.random(units))


def test_half_precision_halves_weights_and_activations(backend):
    b = GraphBuilder()
    x = b.input(b.random(256, 4))
    for units in (128, 128, 128, 4):
        x = dense(b, x, units)
    data = b.build(x)
    want = run_litert(data, b.samples)

    full, full_report = measure(data, b.samples, backend)
    half, half_report = measure(data, b.samples, backend, precision_loss_allowed=True)
    assert_close(full, want, 1e-5)
    assert 2e-5 < relative_error(half[0], want[0]) < 3e-3
    assert half_report.weight_bytes < 0.55 * full_report.weight_bytes
    assert half_report.arena_bytes < 0.55 * full_report.arena_bytes

    strict, report = measure(data, b.samples, backend, precision_loss_allowed=True, inference_priority="max_precision")
    assert np.array_equal(strict[0], full[0]) and report == full_report


def test_sums_stay_in_fp32(backend):
    """A sum in halves would stop growing at 2048, and one that passes 65504 on its way would be lost."""
    b = GraphBuilder()
    ones = b.op("ABS", b.input(-np.ones((4, 8192), np.float32)))
    weights = np.ones((4, 8192), np.float32)
    weights[1] = np.repeat([64, -64], 4096)
    data = b.build(b.op("FULLY_CONNECTED", ones, weights, None), b.op("MEAN", b.op("MUL", ones, 512.0), [1]))
    (product, mean), _ = measure(data, b.samples, backend, precision_loss_allowed=True)
    assert product.tolist() == [[8192, 0, 8192, 8192]] * 4 and mean.tolist() == [512] * 4


EVERYDAY_MASKS = [(-3e38, "computed", False), (-1e9, "constant", True)]
MASKS = [
    pytest.param(*mask, marks=[] if mask in EVERYDAY_MASKS else [pytest.mark.sweep])
    for mask in itertools.product([-1e9, -3e38], ["constant", "computed", "selected"], [True, False])
]


@pytest.mark.parametrize(("low", "kind", "optimized"), MASKS)
def test_large_masks_give_no_nan(backend, low, kind, optimized):
    """The fourth row is masked throughout."""
    b = GraphBuilder()
    q, k, v = (b.input(b.random(2, 8, 8)) for _ in range(3))
    hidden = np.triu(np.ones((8, 8), np.float32), 1)
    hidden[3] = 1
    scores = b.op("BATCH_MATMUL", q, k, adj_y=True)
    if kind == "selected":
        masked = b.op("SELECT_V2", b.input(hidden == 0), scores, low)
    else:
        mask = hidden * np.float32(low) if kind == "constant" else b.op("MUL", b.input(hidden), low)
        masked = b.op("ADD", scores, mask)
    data = b.build(b.op("BATCH_MATMUL", b.op("SOFTMAX", masked), v))
    options = litegpu.Options(backend=backend, precision_loss_allowed=True, cpu_fallback=False)
    with litegpu.Model(data, options, optimized) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples), 1e-2)


def branches(widths):
    """Each branch goes through its widths in turn, and all are summed."""
    b = GraphBuilder()
    x, total = b.input(b.random(64, 4)), None
    for branch in widths:
        y = x
        for units in branch:
            y = dense(b, y, units)
        total = y if total is None else b.op("ADD", total, y)
    return b.build(total), b.samples


def test_min_memory_usage_shrinks_the_arena_of_a_branching_graph(backend):
    # A GPU may chain two layers, but not three.
    data, inputs = branches([(128, 128, 128, 4)] * 4)
    _, auto = measure(data, inputs, backend)
    got, small = measure(data, inputs, backend, inference_priority="min_memory_usage")
    assert_close(got, run_litert(data, inputs))
    assert small.arena_bytes < auto.arena_bytes / 2


def test_min_memory_usage_does_as_well_as_auto_on_branches_that_chain(backend):
    data, inputs = branches([(128, 4)] * 4)
    register_limited(backend, "gpu", kind="discrete", compute_units=132)
    try:
        _, auto = measure(data, inputs, "gpu")
        got, small = measure(data, inputs, "gpu", inference_priority="min_memory_usage")
    finally:
        unregister_backend("gpu")
    assert_close(got, run_litert(data, inputs))
    assert small.arena_bytes <= auto.arena_bytes < 64 * 128 * 4


def test_min_memory_usage_is_never_larger_than_auto():
    """In the file's order, the wide result of the first branch waits through the second one's widest step."""
    b = GraphBuilder()
    x = b.input(b.random(64, 4))
    late = dense(b, dense(b, dense(b, x, 4), 4), 128)
    data = b.build(late, dense(b, dense(b, x, 128), 4))
    _, auto = measure(data, b.samples, QUICKEST)
    got, small = measure(data, b.samples, QUICKEST, inference_priority="min_memory_usage")
    assert_close(got, run_litert(data, b.samples))
    assert small.arena_bytes <= auto.arena_bytes < 2 * 64 * 128 * 4


@pytest.fixture
def timings(monkeypatch):
    """Every timing is real, but each reads shorter than the one before, so that the last variant wins."""
    calls, time_choices = [], tuning.time_choices

    def timed(executables):
        calls.extend([d.source for replay in each.replays for d in replay.dispatches] for each in executables)
        measured = time_choices(executables, 1)
        assert all(times and min(times.values()) >= 0 for times in measured)
        return [dict.fromkeys(times, 1 / (position + 1)) for position, times in enumerate(measured)]

    monkeypatch.setattr(tuning, "ROUNDS", 2)
    monkeypatch.setattr(tuning, "time_choices", timed)
    return calls


def test_min_latency_tunes_once(backend, timings, tmp_path):
    data, inputs = branches([(24,)])

    def load(**fields):
        with litegpu.load(data, backend=backend, **fields) as model:
            assert_close(model(*inputs), run_litert(data, inputs))
            sources = [dispatch.source for dispatch in model._runner.latest.replays[0].dispatches]
            return sources, model.get_serialized_binary_cache()

    untuned, _ = load(cache_dir=tmp_path)
    assert not timings
    tuned, blob = load(cache_dir=tmp_path, inference_priority="min_latency")
    assert timings == [untuned, tuned] and tuned != untuned
    assert load(cache_dir=tmp_path, inference_priority="min_latency")[0] == tuned
    assert load(cache_dir=False, serialized_binary_cache=blob, inference_priority="min_latency")[0] == tuned
    assert len(timings) == 2


def test_a_stored_winner_that_is_no_longer_offered_is_tuned_again(timings, tmp_path):
    data, inputs = branches([(24,)])
    fields = {"backend": QUICKEST, "cache_dir": tmp_path, "inference_priority": "min_latency"}
    with litegpu.load(data, **fields) as model:
        engine = model._engine
        engine.cache.put(dict.fromkeys(engine.tuner.entries(), b"Retired(rows=3)"))
    for _ in range(2):
        with litegpu.load(data, **fields) as model:
            assert_close(model(*inputs), run_litert(data, inputs))
        assert len(timings) == 4


def test_tuning_leaves_the_state_alone(backend, timings, tmp_path):
    b = GraphBuilder()
    start = b.constant(b.random(4))
    initialize(b, count=start)
    x = b.input(b.random(64, 4), signature=(-1, 4))
    count = b.op("ADD", read(b, "count", start), 1.0)
    assign(b, "count", count)
    data = b.build(dense(b, x, 24), count)
    reference = LiteRT(data)
    with litegpu.load(data, backend=backend, cache_dir=tmp_path, inference_priority="min_latency") as model:
        for rows in (64, 64, 96):
            inputs = [b.random(rows, 4)]
            assert_close(model(*inputs), reference(inputs))
    # Once at load, and once for the new shape.
    assert len(timings) == 4
