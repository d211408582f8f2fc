"""Fork, spawn, pickling, and the end of the process."""

import pickle

import pytest
from support.child import script
from support.faulty import faulty_backend
from support.models import dense, is_right, sample

import litegpu

X = sample()

pytestmark = pytest.mark.usefixtures("nothing_left_over")

FORK = """
import gc, os, pickle, signal, sys, threading

def forked(*actions):
    sys.stdout.flush()
    if pid := os.fork():
        return print("status", os.waitpid(pid, 0)[1])
    signal.alarm(100)
    for action in actions:
        try:
            print(action())
        except litegpu.DeviceError as error:
            print("refused" if "spawn" in str(error) else error)
    sys.exit()

def fresh():
    return is_right(litegpu.load(dense())(sample()), sample())
"""


def test_fork_works_before_a_driver_starts_and_is_refused_after(backend):
    source = """
forked(fresh)
litegpu.devices()
forked(fresh)
models = [litegpu.load(dense())]
pipeline = models[0].map([sample()] * 4)
next(pipeline)
blob = pickle.dumps(models[0])

def hold_every_lock():
    from litegpu.backend import discovery
    from litegpu.device import opened as context
    with models[0]._engine.lock, models[0]._engine.context._lock, discovery._lock, context._opening:
        held.set()
        done.wait()

held, done = threading.Event(), threading.Event()
threading.Thread(target=hold_every_lock).start()
held.wait()
uses = [fresh, lambda: models[0](sample()), lambda: next(pipeline), lambda: pickle.loads(blob)(sample())]
forked(*uses, lambda: models.pop().close(), lambda: gc.collect() >= 0)
done.set()
print(is_right(models[0](sample()), sample()), len(list(pipeline)))
"""
    before, listed = ["True", "status 0"], ["refused", "status 0"]
    opened = [*["refused"] * 4, "None", "True", "status 0"]
    assert script(FORK + source, backend) == [*before, *listed, *opened, "True 3"]


def test_fork_works_where_there_is_no_device():
    source = "model = litegpu.load(dense())\nforked(fresh, lambda: is_right(model(sample()), sample()))"
    assert script(FORK + source, "", LITEGPU_DISABLE="gl,cl,vk") == ["True", "True", "status 0"]


def test_spawned_workers_take_a_pickled_model(backend):
    source = """
        import multiprocessing
        with litegpu.load(dense()) as model, multiprocessing.get_context("spawn").Pool(1) as pool:
            print(is_right(pool.apply(model, [sample()]), sample()))
    """
    assert script(source, backend) == ["True"]


def test_exit_is_clean_with_models_open_and_at_work(backend):
    source = """
        import threading
        idle, busy = litegpu.load(accumulator()), litegpu.load(dense())
        pipeline = idle.map([sample()] * 4)
        next(pipeline)
        started = threading.Event()
        def serve():
            while True:
                try:
                    busy(sample())
                except litegpu.DeviceError:
                    return
                started.set()
        threading.Thread(target=serve, daemon=True).start()
        print(started.wait())
    """
    assert script(source, backend) == ["True"]


def test_ctrl_c_in_compiles_and_runs(backend):
    source = """
        import signal
        from support.faulty import faulty_backend
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def interrupt(point, delay, action):
            armed = []
            def arm(reached):
                if reached == point and not armed:
                    armed.append(signal.setitimer(signal.ITIMER_REAL, delay))
            try:
                with faults.calling(arm):
                    # Python drops an interrupt that lands in a finalizer.
                    for _ in range(10_000):
                        action()
            except KeyboardInterrupt:
                pass

        sys.unraisablehook = lambda report: None
        with faulty_backend(os.environ["LITEGPU_BACKEND"]) as faults:
            model = litegpu.load(dense(), backend="faulty")
            for step in range(1, 30):
                interrupt("submit", step * 3e-5, lambda: model(sample(1)))
                assert is_right(model(sample()), sample())
            for delay in (1e-4, 2e-3, 1e-2):
                interrupt("compile", delay, lambda: litegpu.load(accumulator(), backend="faulty", cache_dir=False))
                assert is_right(model(sample()), sample())
            interrupt("submit", 1e-4, lambda: model(sample(1)))
        print("done")
    """
    assert script("        import os, sys" + source, backend) == ["done"]


def test_a_pickle_carries_the_file_and_the_options(backend, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(dense())
    with litegpu.load(path, backend=backend, cpu_fallback=False) as model:
        blob = pickle.dumps(model)
        path.write_bytes(dense(width=4))
        with pytest.raises(litegpu.ModelError, match="has changed"):
            pickle.dumps(model)
    with pytest.raises(litegpu.Error, match="closed"):
        pickle.dumps(model)
    path.unlink()
    with pickle.loads(blob) as copy:
        assert copy.options == model.options and is_right(copy(X), X)


def test_a_pickle_whose_device_is_absent_says_so_when_used(backend):
    with faulty_backend(backend), litegpu.load(dense(), device="faulty:0") as model:
        blob = pickle.dumps(model)
    with pickle.loads(blob) as copy, pytest.raises(litegpu.DeviceError, match=r"pickled model .* 'faulty'"):
        copy(X)
    with litegpu.load(dense(), device=f"{backend}:0") as model:
        blob = pickle.dumps(model).replace(f"{backend}:0".encode(), f"{backend}:9".encode())
    with pytest.raises(litegpu.DeviceError, match=f"pickled model .* no device '{backend}:9'"):
        pickle.loads(blob)(X)
