"""Out of memory, failed compiles, lost devices and interrupts."""

import gc
import itertools

import numpy as np
import pytest
from support import models
from support.models import dense, is_right, sample

import litegpu

pytestmark = pytest.mark.usefixtures("nothing_left_over")

X = sample()


def test_a_failure_at_any_step_of_a_load_leaks_nothing(faults):
    other = litegpu.load(dense(), backend="faulty")
    context = other._engine.context
    before = set(context.alive)
    for skip in itertools.count():
        try:
            with faults.raising(litegpu.DeviceError("out of device memory"), skip=skip):
                model = litegpu.load(models.accumulator(), backend="faulty")
            break
        except litegpu.DeviceError as error:
            assert "out of device memory" in str(error)
        assert context.alive == before
        assert is_right(other(X), X)
        # The next load checks the device first, which is not the step under test.
        assert not context.is_lost()
    assert skip >= 7
    assert np.allclose(model(X)[0], 1 + models.expected(X), atol=1e-4)
    model.close()
    other.close()
    assert not context.alive and len(faults.devices) == 1


@pytest.mark.parametrize(
    "error, message", [(MemoryError(), "out of memory"), (RuntimeError("driver says no"), "RuntimeError: driver says")]
)
def test_foreign_exceptions_become_device_errors(faults, error, message):
    for point in ("allocate", "write", "compile", "record"):
        litegpu.load(dense(), backend="faulty").close()
        with faults.raising(error, point), pytest.raises(litegpu.DeviceError, match=message):
            litegpu.load(dense(), backend="faulty")
    with litegpu.load(dense(), backend="faulty") as model:
        for point, use in itertools.product(("submit", "collect"), (model, lambda x: list(model.map([x, x])))):
            with faults.raising(error, point), pytest.raises(litegpu.DeviceError, match=message):
                use(sample(1))
            assert is_right(model(X), X)
    assert not model._engine.context.alive


def test_a_failed_compile_for_new_shapes_leaves_the_old_ones_usable(faults):
    with litegpu.load(dense(dynamic=True), backend="faulty") as model:
        before, wider = set(model._engine.context.alive), sample(batch=3)
        with (
            faults.raising(litegpu.DeviceError("no registers"), "compile"),
            pytest.raises(litegpu.DeviceError, match="no registers"),
        ):
            model(wider)
        assert model._engine.context.alive == before
        assert is_right(model(X), X) and is_right(model(wider), wider)


def test_a_lost_device_is_opened_afresh(faults):
    old = litegpu.load(dense(), backend="faulty")
    faults.devices[0].lost = True
    with pytest.raises(litegpu.DeviceError, match="lost"):
        old(X)
    with litegpu.load(dense(), backend="faulty") as new:
        assert is_right(new(X), X) and len(faults.devices) == 2
        old.close()
        assert not old._engine.context.alive
        del old
        gc.collect()
        assert [device.released for device in faults.devices] == [True, False]
        assert is_right(new(X), X)


def test_an_interrupt_leaves_the_model_usable(faults):
    with faults.raising(KeyboardInterrupt(), "compile"), pytest.raises(KeyboardInterrupt):
        litegpu.load(dense(), backend="faulty")
    with litegpu.load(dense(), backend="faulty") as model:
        with faults.raising(KeyboardInterrupt(), "collect"), pytest.raises(KeyboardInterrupt):
            model(sample(1))
        assert is_right(model(X), X)
    assert not model._engine.context.alive


def test_an_interrupt_that_trips_a_lock_is_still_an_interrupt(faults):
    error = RuntimeError("release unlocked lock")
    error.__context__ = KeyboardInterrupt()
    with faults.raising(error, "compile"), pytest.raises(KeyboardInterrupt):
        litegpu.load(dense(), backend="faulty")


def test_running_out_of_host_memory_is_a_device_error(backend, monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    with litegpu.load(models.partitioned(), backend=backend) as model:
        monkeypatch.setattr("litegpu.runtime.steps.compute", refuse)
        with pytest.raises(litegpu.DeviceError, match="out of memory"):
            model(X)
    for step in ("compiler.compile.plan_memory", "compiler.compile.specialize", "api.outline.lower"):
        monkeypatch.setattr(f"litegpu.{step}", refuse)
        with pytest.raises(litegpu.DeviceError, match="out of memory"):
            litegpu.load(dense(), backend=backend, cache_dir=False)


@pytest.mark.parametrize("index", [-1, models.WIDTH, 2**31 - 1])
def test_an_index_out_of_range_fails_only_its_call(backend, index):
    with litegpu.load(models.lookup(), backend=backend, cpu_fallback=False) as model:
        with pytest.raises(litegpu.InputError, match="GATHER"):
            model([0, index, 1])
        assert np.array_equal(model([3, 1, 2])[0], models.weights()[[3, 1, 2]])
