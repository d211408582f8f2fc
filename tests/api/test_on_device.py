"""Arrays that stay on the device: between calls, models and threads, and updated in place."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import models
from support.child import script
from support.models import dense, expected, sample

import litegpu
from litegpu.api.inspection import dispatches
from litegpu.backend.process import finish_deferred
from litegpu.passes import lower
from litegpu.runtime.engine import start_device
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model

X = sample()
PLANS = "while|if_|variable|state|cast|where|unique|string|empty|update"
TYPES = "float32 float16 float64 int8 uint8 bool int16 uint16 int32 uint32 int64 uint64 complex64 >f4"


def updater(rows=4096, width=64, then=lambda b, old, new: [new], dtype=np.float32):
    b = GraphBuilder()
    cache = b.input(np.zeros((1, rows, width), dtype), name="cache")
    row, at = b.input(np.zeros((1, 1, width), dtype), name="row"), b.input([0, 0, 0], name="at")
    return b.build(*then(b, cache, b.op("DYNAMIC_UPDATE_SLICE", cache, row, at)))


def row_of(value, at, width=64, dtype=np.float32):
    return np.full((1, 1, width), value, dtype), np.int32([0, at, 0])


@pytest.mark.parametrize("dtype", TYPES.split())
def test_an_array_comes_back_as_it_went(backend, dtype):
    for shape in [(), (0, 3), (3, 7)]:
        for scale in (100, 1e12):
            with np.errstate(all="ignore"):
                values = np.asarray(np.random.default_rng(0).standard_normal(shape) * scale).astype(dtype).T
            array = litegpu.to_device(values, backend=backend)
            assert (array.shape, array.dtype.name, array.device[:2]) == (values.shape, values.dtype.name, backend)
            np.testing.assert_array_equal(array.numpy(), values)
            np.testing.assert_array_equal(np.asarray(array), values)


def test_chained_calls_move_nothing_and_compile_nothing(backend):
    with litegpu.load(dense(0), backend=backend) as first, litegpu.load(dense(1), backend=backend) as second:
        compiled = first.report.programs_compiled
        x = litegpu.to_device(X, device=first.report.device.id)
        (middle,) = first.on_device(x)
        (last,) = second.on_device(x=middle)
        for report in first.report, second.report:
            assert (report.bytes_up, report.bytes_down, report.notes) == (0, 0, [])
        assert first.report.programs_compiled == compiled
        assert_close(first(middle), [expected(expected(X))], 1e-5)
        assert (first.report.bytes_up, first.report.bytes_down) == (X.nbytes, X.nbytes)
        first.on_device(X)
        assert (first.report.bytes_up, first.report.bytes_down) == (X.nbytes, 0)
    assert_close([x.numpy(), last.numpy()], [X, expected(expected(X), 1)], 1e-5)


def test_only_what_the_driver_compiled_counts(backend, tmp_path):
    data = dense(width=52)
    with litegpu.load(data, backend=backend, cache_dir=tmp_path) as first:
        assert first.report.programs_compiled == first.report.dispatches > 0
        with litegpu.load(data, backend=backend, cache_dir=tmp_path) as second:
            assert second.report.programs_compiled == 0


def test_a_call_returns_without_waiting(faults):
    with litegpu.load(models.lookup(), backend="faulty") as model:
        seen = []
        with faults.calling(seen.append):
            (y,) = model.on_device(np.int32([2, 1, 0]))
            assert "submit" in seen and "collect" not in seen
            np.testing.assert_array_equal(y.numpy(), models.weights()[2::-1])


@pytest.mark.parametrize("width", [64, 5])
def test_one_row_of_a_cache_is_updated_in_place(faults, width):
    want = GraphBuilder().random(1, 4096, width)
    with litegpu.load(updater(width=width), backend="faulty") as model:
        cache, seen = litegpu.to_device(want, backend="faulty"), []
        with faults.calling(seen.append):
            for step in range(20):
                row, at = row_of(step, step * 250, width)
                assert model.on_device(cache, row, at, out=[cache])[0] is cache
                want[0, min(step * 250, 4095)] = step
        assert (model.report.bytes_up, model.report.bytes_down) == (row.nbytes + 12, 0)
        assert (seen.count("submit"), seen.count("allocate")) == (20, 0) and seen.count("record") <= 4
        (dispatch,) = dispatches(model)
        assert dispatch.groups == 1
        np.testing.assert_array_equal(cache.numpy(), want)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int8, np.bool_])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "then",
    [
        lambda b, old, new: [new],
        lambda b, old, new: [new, new, old],
        lambda b, old, new: [new, b.op("CONCATENATION", old, new, axis=1)],
        lambda b, old, new: [b.op("RESHAPE", old, [1, 6, 8]), new],
        lambda b, old, new: [b.op("REVERSE_V2", new, [1])],
        lambda b, old, new: [b.op("DYNAMIC_UPDATE_SLICE", new, b.op("SLICE", new, [0, 1, 0], [1, 3, 8]), [0, 2, 0])],
    ],
)
def test_whoever_else_needs_the_old_values_gets_them(backend, then, in_place, dtype):
    data, before = updater(6, 8, then, dtype), (np.arange(48).reshape(1, 6, 8) % 7).astype(dtype)
    others = row_of(9, 2, 8, dtype)
    graph = lower(read_model(data).subgraphs[0])
    want = run_graph(graph, [before, *others], {})
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        cache = litegpu.to_device(before, backend=backend)
        results = model.on_device(cache, *others, out=[cache if in_place else None, *[None] * (len(want) - 1)])
        assert model.report.notes == []
        got = [result.numpy() for result in results] + [cache.numpy()] + model(before, *others)
        for each, right in zip(got, [*want, want[0] if in_place else before, *want], strict=True):
            np.testing.assert_array_equal(each, right, strict=True)
        if len(results) == 3:
            model.on_device(results[0], *row_of(0, 2, 8, dtype), out=[results[0], None, None])
            np.testing.assert_array_equal(results[1].numpy(), want[1])


def test_any_output_may_go_over_any_input(backend):
    with litegpu.load(dense(), backend=backend) as model:
        x, other = litegpu.to_device(X, backend=backend), litegpu.to_device(X, backend=backend)
        for _ in range(3):
            model.on_device(x, out=x)
        assert model.on_device(x, out=[other]) == [other]
        want = expected(expected(expected(X)))
        assert_close([x.numpy(), other.numpy()], [want, expected(want)], 1e-5)


def test_an_array_given_twice_is_read_as_it_was(backend):
    b = GraphBuilder()
    first, second = b.input(X), b.input(X)
    new = b.op("DYNAMIC_UPDATE_SLICE", first, np.ones((1, 16), np.float32), [1, 0])
    with litegpu.load(b.build(new, b.op("SUB", new, second)), backend=backend) as model:
        x = litegpu.to_device(X, backend=backend)
        _, difference = model.on_device(x, x, out=[x, None])
        np.testing.assert_array_equal(difference.numpy(), [0 * X[0], 1 - X[1]])


def test_an_error_reaches_all_that_was_made_from_it(backend):
    b = GraphBuilder()
    negate = litegpu.load(b.build(b.op("NEG", b.input(models.weights()[:3]))), backend=backend)
    with litegpu.load(models.lookup(), backend=backend) as model, negate:
        (bad,) = model.on_device(np.int32([0, 99, 1]))
        good = [model.on_device(np.int32([0, 1, 2]))[0] for _ in range(40)]
        (derived,) = negate.on_device(bad)
    for array in (derived, bad, bad):
        with pytest.raises(litegpu.InputError, match="GATHER"):
            array.numpy()
    np.testing.assert_array_equal(good[0].numpy(), models.weights()[:3])


@pytest.mark.in_turn
@pytest.mark.parametrize("name", [name for at, name in enumerate(CASES) if at % 12 == 0 or re.search(PLANS, name)])
def test_every_kind_of_plan_gives_what_a_plain_call_gives(backend, name):
    data, inputs = CASES[name].make()
    with litegpu.load(data, backend=backend) as model:
        want = model(*inputs)
        model.reset()
        arrays = [x if x.dtype == object else litegpu.to_device(x, backend=backend) for x in inputs]
        for got, right in zip([*model.on_device(*arrays), *arrays], [*want, *inputs], strict=True):
            np.testing.assert_array_equal(np.asarray(got), right, strict=True)


def test_only_what_the_host_needs_goes_through_it(backend):
    b = GraphBuilder()
    data = b.build(models.shift(b, b.input(X), 1), models.layer(b, b.input(X)))
    with litegpu.load(data, backend=backend) as model:
        x = litegpu.to_device(X, backend=backend)
        assert_close([y.numpy() for y in model.on_device(x, x)], [X + 1, expected(X)], 1e-5)
        assert (model.report.bytes_up, model.report.bytes_down) == (X.nbytes, X.nbytes)
        assert "through the host" in model.report.notes[0]


def test_arrays_pass_between_threads(backend):
    first, second = (litegpu.load(dense(seed), backend=backend) for seed in (0, 1))
    with first, second, ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda seed: first.on_device(sample(seed))[0], range(40))
        results = list(pool.map(lambda y: second.on_device(y)[0].numpy(), made))
    assert_close(results, [expected(expected(sample(seed)), 1) for seed in range(40)], 1e-5)


def test_a_loop_takes_no_more_from_the_device_and_closing_frees_it(backend, nothing_left_over):
    context = start_device(litegpu.Options(backend=backend))
    litegpu.load(dense(), backend=backend).close()
    before = len(context.alive)
    with litegpu.load(dense(), backend=backend) as model:
        counts = []
        for _ in range(100):
            y = model.on_device(litegpu.to_device(X, backend=backend))
            counts.append(len(context.alive))
        del y
    assert max(counts[50:]) == max(counts[:50]) and len(context.alive) == before


def test_what_does_not_fit_is_refused_and_changes_nothing(backend, faults):
    with litegpu.load(dense(), backend=backend) as model:
        x, closed, short = (litegpu.to_device(each, backend=backend) for each in (X, X, X[:1]))
        closed.close()
        foreign = litegpu.to_device(X, backend="faulty")
        for array, out, message in [
            (closed, None, "input 'x' has been closed"),
            (foreign, None, "is on faulty:0, but the model runs on"),
            (short, None, r"must have shape \[2, 16\]"),
            (litegpu.to_device(np.int32(X), backend=backend), None, "must be float32, not int32"),
            (x, [closed], r"out\[0\] has been closed"),
            (x, [foreign], r"out\[0\] is on faulty:0"),
            (x, [short], r"out\[0\] must be float32\[2, 16\]"),
            (x, [X], "must be a DeviceArray"),
            (x, [x, x], "needs 1"),
        ]:
            with pytest.raises(litegpu.InputError, match=message):
                model.on_device(array, out=out)
        np.testing.assert_array_equal(x.numpy(), X)
    for use in (closed.numpy, lambda: pickle.dumps(x), lambda: model.on_device(x)):
        with pytest.raises(litegpu.Error, match=r"closed|pickled"):
            use()
    for value in ("text", None, [[1], [1, 2]]):
        with pytest.raises(litegpu.InputError, match="cannot be put on"):
            litegpu.to_device(value, backend=backend)


def test_without_a_gpu_arrays_stay_on_the_host(monkeypatch):
    monkeypatch.setattr("litegpu.runtime.engine.candidates", lambda options, needs: ([], []))
    x = litegpu.to_device(X)
    with litegpu.load(dense()) as model:
        assert model.on_device(x, out=[x])[0].device == "cpu"
    assert_close([x.numpy()], [expected(X)], 1e-5)


def test_a_process_may_end_with_arrays_alive_and_calls_in_flight(backend):
    source = """
        import numpy as np
        large = litegpu.to_device(np.zeros(20 << 20, np.float32))
        model = litegpu.load(dense())
        results = [model.on_device(sample()) for _ in range(3)]
        print("done")
    """
    assert script(source, backend) == ["done"]


def test_a_large_array_is_freed_as_it_is_dropped(backend, nothing_left_over, monkeypatch):
    monkeypatch.setattr("litegpu.device.leases._IDLE_BYTES", 16)
    context = start_device(litegpu.Options(backend=backend))
    array = litegpu.to_device(X, backend=backend)
    before = len(context.alive)
    del array
    finish_deferred()
    assert len(context.alive) == before - 1
