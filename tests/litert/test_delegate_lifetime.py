"""Delegates and interpreters come and go in any order."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from delegated import Delegated, one_backend
from reference import run_litert

import litegpu
from litegpu.litert import callbacks
from litegpu.testing import GraphBuilder, assert_close


def dense(seed=0):
    b = GraphBuilder(seed)
    return b.build(b.op("FULLY_CONNECTED", b.input(b.random(2, 8)), b.random(4, 8), b.random(4))), b.samples


def test_the_delegate_goes_first(backend):
    data, (x,) = dense()
    model = Delegated(data, backend=backend)
    delegate, engine = weakref.ref(model.delegate), weakref.ref(model.delegate._engine)
    model.interpreter._delegates.clear()
    del model.delegate
    gc.collect()
    for inputs in ([x], [x[:1]]):
        assert_close(model(inputs), run_litert(data, inputs))
    del model
    gc.collect()
    assert delegate() is None
    assert engine() is None or engine().closed


def test_the_interpreter_goes_first_and_leaves_the_report_and_the_cache(backend):
    data, inputs = dense()
    model = Delegated(data, backend=backend, cache_dir=False)
    want, delegate = model(inputs), model.delegate
    report, blob = delegate.report, delegate.get_serialized_binary_cache()
    del model
    gc.collect()
    assert delegate.report == report and report.dispatches
    assert delegate.get_serialized_binary_cache() == blob
    assert len(blob) >= len(litegpu.load(data, backend=backend, cache_dir=False).get_serialized_binary_cache()) / 2
    assert_close(Delegated(data, backend=backend, cache_dir=False, serialized_binary_cache=blob)(inputs), want)


def test_an_unused_delegate():
    delegate = litegpu.Delegate()
    assert (delegate.report.gpu_ops, delegate.get_serialized_binary_cache()) == ([], b"")
    with pytest.raises(litegpu.InputError, match="cannot be copied"):
        copy.copy(delegate)


def test_one_delegate_serves_two_interpreters_on_two_threads(backend):
    delegate = litegpu.Delegate(backend=backend)
    cases = [dense(seed) for seed in (1, 2)]
    models = [Delegated(data, delegate) for data, _ in cases]

    def work(model, case):
        want = run_litert(*case)
        for _ in range(20):
            assert_close(model(case[1]), want)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, models, cases))
    assert len(delegate.report.gpu_ops) == 1
    del models[1]
    work(models[0], cases[0])


@one_backend
def test_interpreters_leave_nothing_behind(backend):
    gc.collect()
    delegate, before, sizes = litegpu.Delegate(backend=backend), len(callbacks._kernels), set()
    for seed in range(5):
        data, inputs = dense(seed)
        assert_close(Delegated(data, delegate)(inputs), run_litert(data, inputs))
        sizes.add(delegate.report.weight_bytes)
    assert len(sizes) == 1
    assert len(callbacks._kernels) == before


AT_EXIT = """
import sys
import litegpu
from ai_edge_litert.interpreter import Interpreter

def start():
    interpreter = Interpreter(sys.argv[1], experimental_delegates=[litegpu.Delegate(backend=sys.argv[2])])
    interpreter.allocate_tensors()
    interpreter.invoke()
    return interpreter

in_a_module = start()
sys.outlives_modules = start()
in_a_cycle = [start()]
in_a_cycle.append(in_a_cycle)
"""


def test_the_process_ends_quietly_with_live_interpreters(backend, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(dense()[0])
    command = [sys.executable, "-W", "ignore", "-c", AT_EXIT, str(path), backend]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONMALLOC": "debug"})
    assert done.returncode == 0 and "Exception" not in done.stderr, done.stderr
