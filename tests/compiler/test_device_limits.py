"""Models that pass a device's limits are split or fall back, and are never cut short."""

import pytest
from reference import run_litert
from support import models

import litegpu
from litegpu.plugin import unregister_backend
from litegpu.testing import GraphBuilder, assert_close, register_limited
from litegpu.testing.cases import CASES, control

pytestmark = pytest.mark.usefixtures("nothing_left_over")

LIMIT = 4096


@pytest.fixture
def tiny(backend):
    yield register_limited(backend, "tiny", max_buffer_bytes=LIMIT, max_work_groups=3, max_work_group_size=64)
    unregister_backend("tiny")


def checked(backend, b, *outputs):
    """The closed model, once its results have agreed with LiteRT's."""
    data = b.build(*outputs)
    with litegpu.load(data, backend=backend) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples))
        model.buffers = len(model._runner.latest.holdings.arena)
    return model


def test_the_arena_and_the_constants_span_buffers(tiny):
    b = GraphBuilder()
    inputs = [b.input(b.random(24, 24)) for _ in range(3)]
    model = checked(tiny, b, *(models.layer(b, x, seed) for seed, x in enumerate(inputs)))
    assert not model.report.cpu_ops and model.buffers >= 4 and model.report.weight_bytes > LIMIT


def test_a_grid_above_the_limit_folds_into_rows(tiny):
    b = GraphBuilder()
    # Seven groups of 64, on axes of at most three.
    model = checked(tiny, b, b.op("TRANSPOSE", b.input(b.random(21, 21)), [1, 0]))
    assert not model.report.cpu_ops


def test_a_tensor_above_the_limit_falls_back_with_its_reason(tiny):
    b = GraphBuilder()
    wide = b.op("ABS", b.input(b.random(70, 16)))
    model = checked(tiny, b, models.layer(b, b.op("SLICE", wide, [3, 0], [2, 16])))
    assert [op.op for op in model.report.gpu_ops] == ["FULLY_CONNECTED"]
    assert model.report.cpu_ops[0].op == "ABS" and str(LIMIT) in model.report.cpu_ops[0].reason
    with pytest.raises(litegpu.UnsupportedError, match=f"ABS .*{LIMIT}"):
        litegpu.load(b.build(wide), backend=tiny, cpu_fallback=False)


@pytest.mark.parametrize("reader", ["output", "host"])
def test_a_view_above_the_limit_falls_back(tiny, reader):
    b = GraphBuilder()
    view = b.op("BROADCAST_TO", models.layer(b, b.input(models.sample())), [40, 2, 16])
    model = checked(tiny, b, view if reader == "output" else b.op("ABS", view))
    assert model.report.cpu_ops[0].op == "BROADCAST_TO" and model.report.gpu_ops[0].op == "FULLY_CONNECTED"


def test_a_loop_that_is_refused_half_way_runs_on_the_cpu(tiny):
    def body(b, count, limit, value):
        return [b.op("ADD", count, 1), limit, b.constant(b.random(LIMIT))]

    b = GraphBuilder()
    before = models.layer(b, b.input(models.sample()))
    start = b.constant(b.random(LIMIT))
    loop = control.call(b, "WHILE", [control.counts_to_limit, body], b.constant(0), b.input(2), start)
    model = checked(tiny, b, loop[2], before)
    assert "WHILE" in [op.op for op in model.report.cpu_ops]


def test_a_variable_is_never_split_between_the_device_and_the_host(tiny):
    def assigning(b, large):
        control.assign(b, "total", b.op("SLICE", large, [0], [1]))
        return large

    b = GraphBuilder()
    x = b.input(b.random(1))
    control.initialize(b, total=b.constant(b.random(1)))
    old = b.op("ADD", control.read(b, "total", x), x)
    large = control.call(b, "IF", [assigning, assigning], b.input([True]), b.input(b.random(LIMIT)))
    with pytest.raises(litegpu.UnsupportedError, match="is on the GPU, but IF"):
        litegpu.load(b.build(old, large), backend=tiny)


@pytest.mark.sweep
@pytest.mark.parametrize("limit", [256, 1024])
@pytest.mark.parametrize("name", CASES)
def test_every_case_under_tight_limits(backend, name, limit):
    data, inputs = CASES[name].make()
    register_limited(backend, "tight", max_buffer_bytes=limit, max_work_groups=2)
    try:
        with litegpu.load(data, backend="tight") as tight, litegpu.load(data, backend=backend) as roomy:
            assert_close(tight(*inputs), roomy(*inputs))
            context = tight._engine.context
        context.device.release()
    finally:
        unregister_backend("tight")
