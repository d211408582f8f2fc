"""Threads, and the garbage collector, which may run on any of them."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import models
from support.models import dense, is_right, sample

import litegpu
from litegpu.backend.process import finish_deferred

pytestmark = pytest.mark.usefixtures("nothing_left_over")

X = sample()
PATIENCE = 120


def elsewhere(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function, *arguments, **keywords).result(PATIENCE)
    finally:
        pool.shutdown(wait=False)


def test_load_run_and_close_each_on_its_own_thread(backend):
    model = elsewhere(litegpu.load, dense(), backend=backend)
    assert is_right(elsewhere(model, X), X)
    elsewhere(model.close)
    with pytest.raises(litegpu.Error, match="closed"):
        model(X)


def test_eight_threads_keep_every_result(backend):
    def serve(thread):
        inputs = [sample(10 * thread + call) for call in range(10)]
        with litegpu.load(dense(thread), backend=backend) as own:
            assert own._engine.context is common._engine.context
            results = [(x, common(x), own(x)) for x in inputs]
        return all(is_right(first, x) and is_right(second, x, thread) for x, first, second in results)

    with litegpu.load(dense(), backend=backend) as common, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def test_no_update_of_the_state_is_lost_between_threads(backend):
    with litegpu.load(models.accumulator(), backend=backend) as model, ThreadPoolExecutor(8) as pool:
        list(pool.map(model, [X] * 39))
        assert np.allclose(model(X)[0], 1 + 40 * models.expected(X), atol=1e-3)


def test_a_long_compile_blocks_no_other_model(faults):
    started, finish = threading.Event(), threading.Event()

    def dawdle(point):
        if point == "compile":
            started.set()
            finish.wait(PATIENCE)

    other = litegpu.load(dense(), backend="faulty")
    with faults.calling(dawdle), ThreadPoolExecutor(1) as pool:
        slow = pool.submit(litegpu.load, models.accumulator(), backend="faulty")
        try:
            assert started.wait(PATIENCE)
            assert is_right(elsewhere(other, X), X)
            elsewhere(litegpu.load, dense(1), backend="faulty").close()
            elsewhere(other.close)
            assert not slow.done()
        finally:
            finish.set()
    with slow.result() as model:
        assert np.allclose(model(X)[0], 1 + models.expected(X), atol=1e-4)
    assert not model._engine.context.alive


@pytest.mark.parametrize("point", ["allocate", "write", "compile", "record", "submit", "collect"])
def test_collection_in_the_middle_of_another_models_work(faults, point):
    doomed = [litegpu.load(dense(), backend="faulty")]
    context = doomed[0]._engine.context
    doomed.append(doomed[0].map([X] * 5))
    next(doomed[1])
    with (
        faults.calling(lambda reached: reached == point and doomed.clear()),
        litegpu.load(models.partitioned(), backend="faulty") as first,
        litegpu.load(models.accumulator(), backend="faulty") as second,
    ):
        assert is_right(first(X), models.expected(X) + 1, seed=1)
        assert np.allclose(second(X)[0], 1 + models.expected(X), atol=1e-4)
    finish_deferred()
    assert not doomed and not context.alive


@pytest.mark.parametrize("backend", ["gl"], indirect=True)
def test_collection_on_the_gl_plugins_own_thread(backend):
    doomed = [litegpu.load(dense(), backend=backend)]
    context = doomed[0]._engine.context
    doomed.append(doomed[0].map([X] * 5))
    next(doomed[1])
    held = len(context.alive)
    elsewhere(context.device.context.call, doomed.clear)
    finish_deferred()
    assert len(context.alive) <= held - 5


def test_closing_from_inside_a_call_waits_for_its_end(faults):
    model = litegpu.load(dense(), backend="faulty")
    with faults.calling(lambda point: model.close()):
        assert is_right(model(X), X)
    finish_deferred()
    assert not model._engine.context.alive


def test_closing_while_other_threads_call(backend):
    model, running = litegpu.load(dense(), backend=backend), threading.Barrier(5)

    def serve():
        running.wait(PATIENCE)
        with pytest.raises(litegpu.Error, match="closed"):
            while True:
                assert is_right(model(X), X)

    with ThreadPoolExecutor(4) as pool:
        served = [pool.submit(serve) for _ in range(4)]
        running.wait(PATIENCE)
        model.close()
    assert [each.result() for each in served] == [None] * 4


@pytest.fixture
def gl_context(backend):
    import moderngl

    context = moderngl.create_context(standalone=True, backend="egl", require=430)
    yield context
    context.release()


def test_models_run_beside_the_callers_gl_context(backend, gl_context):
    buffer = gl_context.buffer(b"mine")
    with litegpu.load(dense(), backend=backend) as model:
        assert is_right(model(X), X) and is_right(elsewhere(model, X), X)
    assert buffer.read() == b"mine" and gl_context.error == "GL_NO_ERROR"


@pytest.mark.parametrize("backend", ["gl"], indirect=True)
def test_a_callers_gl_context_is_shared_and_then_let_go(backend, gl_context):
    first, second = (litegpu.load(dense(seed), backend=backend, gl_context=gl_context) for seed in range(2))
    assert first._engine.context is second._engine.context
    assert is_right(first(X), X) and is_right(second(X), X, seed=1)
    context = weakref.ref(first._engine.context)
    gl = first._engine.context.device.context.gl
    names = [buffer.name for model in (first, second) for buffer in model._runner.latest.holdings.arena]
    # This thread has the context, so the other can only leave the work for later.
    elsewhere(second.close)
    del first, second
    gc.collect()
    assert context() is None and not any(map(gl.IsBuffer, names))
