"""What a model keeps, on the device and on the host."""

import gc
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from support import models
from support.child import ROOT, python
from support.models import dense, is_right, sample

import litegpu
from litegpu.testing import GraphBuilder, quantization
from litegpu.testing.cases import control

pytestmark = pytest.mark.usefixtures("nothing_left_over")

X = sample()
WIDE = 1024
FILE_BYTES = 1 << 20


@pytest.mark.parametrize("ending", ["close", "drop", "cycle"])
def test_everything_is_freed(backend, ending):
    with litegpu.load(dense(), backend=backend) as model:
        context = model._engine.context
    before = set(context.alive)
    model = litegpu.load(models.accumulator(), backend=backend)
    pipeline = model.map([X] * 4)
    next(pipeline)
    assert len(context.alive) >= len(before) + 6
    if ending == "close":
        model.close()
        model.close()
    else:
        model.cycle = (model, pipeline) if ending == "cycle" else None
        del model, pipeline
        gc.collect()
    assert context.alive == before


def test_every_use_after_close_is_refused(backend):
    model = litegpu.load(models.with_signatures(first=models.layer, second=models.layer), backend=backend)
    first = model.signature("first")
    model.close()
    uses = [model.reset, model.get_serialized_binary_cache, lambda: model.signature("second")]
    for use in [*uses, lambda: model(X), lambda: first(X), lambda: list(model.map([X]))]:
        with pytest.raises(litegpu.Error, match="has been closed"):
            use()
    assert model.report.dispatches == 1


def test_a_signature_outlives_the_model_object(backend):
    function = litegpu.load(models.with_signatures(only=models.layer), backend=backend).signature("only")
    gc.collect()
    assert is_right(function(X), X)


@contextmanager
def traced():
    """Gives a function for the bytes allocated in the block, and not yet freed, in pieces of 64 kB or more."""
    tracemalloc.start()
    try:
        yield lambda: sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= 1 << 16)
    finally:
        tracemalloc.stop()


def quantized_weights(b, x):
    stored = b.constant(b.rng.integers(-127, 128, (WIDE, WIDE), np.int8), quantization(np.full(WIDE, 0.01)))
    return b.op("FULLY_CONNECTED", x, stored, None)


def constant_output(b, x):
    return [models.layer(b, x), b.op("ABS", np.ones(3)), b.constant(np.ones(3))]


def in_a_branch(b, x):
    return control.call(b, "IF", [models.layer, lambda b, x: b.op("NEG", x)], b.input([True]), x)


def built(body):
    b = GraphBuilder()
    outputs = body(b, b.input(sample(width=WIDE)))
    return b.build(*outputs) if isinstance(outputs, list) else b.build(outputs)


HEAVY = {
    "plain": lambda: dense(width=WIDE),
    "packed": lambda: built(quantized_weights),
    "host step": lambda: models.partitioned(WIDE),
    "constant output": lambda: built(constant_output),
    "branch": lambda: built(in_a_branch),
    "state": lambda: built(models.add_to_total),
    "signatures": lambda: models.with_signatures(WIDE, first=models.layer, second=models.layer),
}


@pytest.mark.in_turn
@pytest.mark.parametrize("kind", HEAVY)
def test_weights_do_not_stay_on_the_host(backend, kind, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(HEAVY[kind]())
    # Whatever the first load imports is not the model's.
    litegpu.load(dense(), backend=backend).close()
    with traced() as held, litegpu.load(path, backend=backend) as model:
        for key in model.signatures:
            model.signature(key)
        assert model.report.weight_bytes >= FILE_BYTES and held() < FILE_BYTES / 2


def test_close_frees_the_weights_that_new_shapes_would_need(backend):
    data = bytearray(dense(dynamic=True, width=WIDE))
    with traced() as held:
        model = litegpu.load(data, backend=backend)
        assert held() >= FILE_BYTES
        model.close()
        assert held() < FILE_BYTES / 2


def test_a_short_soak(backend):
    done = python(ROOT / "benchmarks/soak.py", "--backend", backend, "--calls", 200, "--cycles", 10)
    assert (done.returncode, done.stdout.count("ok  ")) == (0, 4), done.stdout + done.stderr


@pytest.mark.sweep
def test_the_whole_soak(backend):
    done = python(ROOT / "benchmarks/soak.py", "--backend", backend, timeout=1800)
    assert (done.returncode, done.stdout.count("ok  ")) == (0, 4), done.stdout + done.stderr
