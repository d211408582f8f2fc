"""Shapes, signatures, state, control flow and partitions, through a Model."""

import numpy as np
import pytest
from reference import LiteRT
from support import models
from support.models import dense, expected, is_right, sample

import litegpu
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES, control

X = sample()


def test_many_small_shapes_are_all_kept(backend):
    with litegpu.load(dense(dynamic=True), backend=backend) as model:
        compiled = []
        for batch in [*range(1, 10)] * 2:
            model(sample(batch=batch))
            compiled.append(model._runner.latest)
        assert compiled[:9] == compiled[9:] and not model.report.notes


def test_recent_shapes_are_kept_and_share_their_weights(backend, monkeypatch):
    monkeypatch.setattr("litegpu.runtime.runner._ARENA_BYTES_KEPT", 0)
    monkeypatch.setattr("litegpu.runtime.runner.SHAPES_KEPT", 2)
    with litegpu.load(dense(dynamic=True), backend=backend) as model:
        weight_bytes, compiled = model.report.weight_bytes, []
        for batch in (2, 3, 2, 1, 2, 3):
            assert is_right(model(x := sample(batch=batch)), x)
            compiled.append(model._runner.latest)
            assert model.report.weight_bytes == weight_bytes
        assert [each.closed for each in compiled] == [False, True, False, True, False, False]
        assert compiled[0] is compiled[2] is compiled[4] and "more shapes" in model.report.notes[0]
        assert model(sample(batch=0))[0].shape == (0, models.WIDTH)


def test_shapes_that_do_not_fit_together_are_the_callers_error(backend):
    b = GraphBuilder()
    data = b.build(b.op("ADD", *(b.input(X, signature=(-1, models.WIDTH)) for _ in range(2))))
    with litegpu.load(data, backend=backend) as model:
        for call in (model, lambda *inputs: list(model.map([inputs]))):
            with pytest.raises(litegpu.InputError, match="cannot run on inputs of shapes"):
                call(X, sample(batch=3))
        assert np.array_equal(model(X, X)[0], X + X)


def test_signatures_share_weights(backend):
    data = models.with_signatures(once=models.layer, twice=lambda b, x: models.layer(b, models.layer(b, x)))
    with litegpu.load(data, backend=backend) as model:
        alone = model.report.weight_bytes
        assert model.signatures == ("once", "twice")
        assert is_right(model.signature("twice")(x=X), expected(X)) and is_right(model(x=X), X)
        assert model.signature("twice").report.weight_bytes == alone
        with pytest.raises(litegpu.InputError, match="once, twice"):
            model.signature("thrice")


def test_signatures_share_state_until_a_reset(backend):
    def peek(b, x):
        control.initialize(b, total=b.constant(np.ones_like(X)))
        return control.read(b, "total", x)

    data = models.with_signatures(add=models.add_to_total, peek=peek)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model, litegpu.load(data, backend=backend) as other:
        model(X)
        model.signature("add")(X)
        assert np.allclose(model.signature("peek")(X)[0], 1 + 2 * expected(X), atol=1e-4)
        assert np.allclose(other(X)[0], 1 + expected(X), atol=1e-4)
        model.reset()
        assert np.array_equal(model.signature("peek")(X)[0], np.ones_like(X))


@pytest.mark.parametrize("name", ["while_nested", "if_else", "variable_in_loop"])
def test_control_flow_stays_on_the_gpu(backend, name):
    data, inputs = CASES[name].make()
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for _ in range(2):
            judge = LiteRT(data)
            for first in (0, 3, 1):
                inputs[0] = np.full_like(inputs[0], first)
                assert_close(model(*inputs), judge(inputs))
            model.reset()


def test_an_endless_loop_is_ended(backend, monkeypatch):
    monkeypatch.setattr("litegpu.runtime.steps.MAX_LOOP_TRIPS", 5)
    data, (_, x) = CASES["while_nested"].make()
    with litegpu.load(data, backend=backend) as model, pytest.raises(litegpu.UnsupportedError, match="5 trips"):
        model(2**31 - 1, x)


def test_a_cpu_operator_in_the_middle(backend):
    with litegpu.load(models.partitioned(), backend=backend) as model:
        assert is_right(model(X), expected(X) + 1, seed=1)
        assert [(op.op, op.index) for op in model.report.cpu_ops] == [("TestShift", 1)]
        assert [op.index for op in model.report.gpu_ops] == [0, 2]
    with pytest.raises(litegpu.UnsupportedError, match="TestShift"):
        litegpu.load(models.partitioned(), backend=backend, cpu_fallback=False)


def test_a_cpu_operator_inside_a_loop(backend):
    def body(b, count, limit, x):
        return [b.op("ADD", count, 1), limit, models.layer(b, models.shift(b, x, 1))]

    b = GraphBuilder()
    loop = control.call(b, "WHILE", [control.counts_to_limit, body], b.constant(0), b.input(2), b.input(X))
    with litegpu.load(b.build(loop[2]), backend=backend) as model:
        assert is_right(model(2, X), expected(X + 1) + 1)
        assert [op.op for op in model.report.cpu_ops] == ["TestShift"]


def test_shapes_that_depend_on_values_run_in_stages(backend):
    b = GraphBuilder()
    rows = b.op("SLICE", b.input(sample(batch=4)), [0, 0], b.input([2, models.WIDTH]), shape=X.shape)
    x = b.samples[0]
    with litegpu.load(b.build(models.layer(b, rows)), backend=backend, cpu_fallback=False) as model:
        before = model._engine.context.alive.copy()
        for count in (2, 3, 2):
            assert is_right(model(x, [count, models.WIDTH]), x[:count])
        out = np.empty_like(X)
        assert model(x, [2, models.WIDTH], out=out)[0] is out and is_right([out], x[:2])
        assert "FULLY_CONNECTED" in [op.op for op in model.report.gpu_ops]
        with pytest.raises(litegpu.InputError):
            model(x, [5, models.WIDTH])
    assert model._engine.context.alive <= before


def test_priorities(backend):
    b = GraphBuilder()
    x = b.input(sample(batch=64))
    total = x
    for seed in range(4):
        # A card would fuse two layers alone, and leave nothing between them to store.
        total = b.op("ADD", total, models.layer(b, b.op("SOFTMAX", models.layer(b, x, seed)), seed))
    data = b.build(total)

    def outcome(**fields):
        with litegpu.load(data, backend=backend, **fields) as model:
            return model(*b.samples)[0], model.report

    exact, report = outcome()
    assert np.array_equal(outcome(precision_loss_allowed=True, inference_priority="max_precision")[0], exact)
    assert 0 < np.abs(outcome(precision_loss_allowed=True)[0] - exact).max() < 0.05
    frugal, frugal_report = outcome(inference_priority="min_memory_usage")
    assert np.allclose(frugal, exact, atol=1e-5) and frugal_report.arena_bytes < report.arena_bytes
