"""Kernels that may run side by side, as one dispatch."""

from dataclasses import replace

import pytest
from reference import judge

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.compiler import Settings, compile_graph
from litegpu.passes import lower
from litegpu.plugin import unregister_backend
from litegpu.testing import GraphBuilder, assert_close, register_limited
from litegpu.testing.cases.samples import floats
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model

LAUNCHED = {"kind": "discrete", "replays_recording": False, "compute_units": 64, "max_storage_buffers": 16}
CARD = GpuInfo(name="card", driver_version="1", max_work_group_size=512, **LAUNCHED)


def branches(late):
    """Two like chains of three convolutions, of which one starts `late` waves after the other."""
    b, ends = GraphBuilder(), []
    for delay in (0, late):
        x = floats(b, 1, 6, 6, 16)
        for _ in range(delay):
            x = b.op("MAX_POOL_2D", x, filter_height=2, filter_width=2, padding="SAME")
        for _ in range(3):
            x = b.op("RELU", b.op("CONV_2D", x, b.random(16, 3, 3, 16) / 12, b.random(16), padding="SAME"))
        ends.append(x)
    return b.build(*ends), b.samples


def plan_of(data, info, **settings):
    return compile_graph(lower(read_model(data).subgraphs[0]), info, Settings(**settings))


def launches(plan):
    return len(plan.steps[0].launches)


@pytest.mark.parametrize("late", [0, 2])
def test_like_branches_share_their_launches(backend, late):
    data, inputs = branches(late)
    name = register_limited(backend, f"{backend}-launched", **LAUNCHED)
    try:
        with litegpu.load(data, backend=name, cpu_fallback=False) as model:
            assert_close(run_poisoned(model, inputs), judge(data, inputs, 1)[0], 2e-5)
            assert model.report.dispatches == 3 + late
    finally:
        unregister_backend(name)


@pytest.mark.parametrize("fields", [{"replays_recording": True}, {"kind": "integrated"}, {"thread_registers": 128}])
def test_products_stay_apart_where_a_larger_program_does_not_pay(fields):
    assert launches(plan_of(branches(0)[0], replace(CARD, **fields))) == 6


def test_products_stay_apart_until_they_are_tuned():
    data, _ = branches(0)
    untuned = plan_of(data, CARD, priority="min_latency")
    choices = {key: names[0] for key, names in untuned.offered.items()}
    assert (launches(untuned), launches(plan_of(data, CARD, priority="min_latency", choices=choices))) == (6, 3)
