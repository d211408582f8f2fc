"""What constant folding and the folding of scales may spend."""

import tracemalloc

import growth
import numpy as np
import pytest

import litegpu
from litegpu.compiler import Settings, compile_graph
from litegpu.passes import folding, lower, specialize
from litegpu.plugin import GpuInfo
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import limits, read_model, write_model

INFO = GpuInfo(name="card", kind="discrete", driver_version="1", max_buffer_bytes=1 << 30)


def left_to_do(b, *outputs):
    graph = lower(b.graph(*outputs))
    return [node.op for node in specialize(graph, [tensor.shape for tensor in graph.inputs], {}).nodes]


def filled(b, *shape):
    return b.op("FILL", list(shape), 1.0)


COSTLY = {
    "CONV_2D": lambda b: b.op("CONV_2D", filled(b, 1, 512, 512, 8), filled(b, 8, 255, 255, 8), None, padding="SAME"),
    "BATCH_MATMUL": lambda b: b.op("BATCH_MATMUL", filled(b, 2800, 2800), filled(b, 2800, 2800)),
    "AVERAGE_POOL_2D": lambda b: b.op(
        "AVERAGE_POOL_2D", filled(b, 1, 2000, 2000, 1), filter_height=1000, filter_width=1000, padding="SAME"
    ),
    "TRANSPOSE_CONV": lambda b: b.op(
        "TRANSPOSE_CONV", [1, 512, 512, 4], filled(b, 4, 255, 255, 4), filled(b, 1, 512, 512, 4), padding="SAME"
    ),
}


@pytest.mark.parametrize("op", COSTLY)
def test_work_past_the_budget_is_left_to_the_device(op, monkeypatch):
    monkeypatch.setattr(folding, "compute", None)
    b = GraphBuilder()
    assert left_to_do(b, b.op("SUM", COSTLY[op](b), [0, 1])) == [op, "SUM"]


def test_what_real_models_fold_is_within_the_budget():
    b = GraphBuilder()
    merged = b.op("ADD", b.random(1024, 1024), b.op("BATCH_MATMUL", b.random(1024, 16), b.random(16, 1024)))
    positions = b.op("CAST", b.op("RANGE", 0, 2048, 1), dtype=np.float32)
    mask = b.op("CAST", b.op("LESS", b.op("RESHAPE", positions, [2048, 1]), positions, dtype=bool), dtype=np.float32)
    assert left_to_do(b, b.op("TRANSPOSE", merged, [1, 0]), b.op("MUL", mask, -1e9)) == []


def peak_while_compiling(data):
    tracemalloc.start()
    try:
        plan = compile_graph(lower(read_model(data).subgraphs[0]), INFO, Settings())
        for weight in plan.weights:
            weight.value.array()
        return tracemalloc.get_traced_memory()[1], plan
    finally:
        tracemalloc.stop()


def test_a_chain_of_large_constants_keeps_no_intermediates():
    assert peak_while_compiling(growth.steps_on_a_large_constant(60))[0] < 4 * (16 << 20)


def test_a_run_of_scales_rewrites_the_weights_once():
    peak, plan = peak_while_compiling(growth.folds_into_one_matrix(100))
    assert peak < 3 * (4 << 20) and len(plan.steps[0].launches) == 1


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("conv_2d", "softmax", "concat", "sum"))])
def test_the_device_computes_what_is_not_folded(name, backend, monkeypatch):
    data, inputs = CASES[name].make()
    model = read_model(data)
    graph = model.subgraphs[0]
    want = run_graph(lower(graph), inputs, {})
    for tensor, array in zip(graph.inputs, inputs, strict=True):
        tensor.data, tensor.shape, tensor.shape_signature = array, array.shape, None
    graph.inputs = []
    monkeypatch.setattr(limits, "MAX_FOLDING_WORK", -(2**40))
    with litegpu.load(write_model(model), backend=backend, cpu_fallback=False) as loaded:
        assert_close(run_poisoned(loaded, []), want)
        assert loaded.report.dispatches


def test_one_constant_keeps_each_of_its_shapes_on_the_host(backend):
    b = GraphBuilder()
    values = b.random(8, 12)
    table = b.constant(values)
    flat, tall = (b.op("RESHAPE", table, shape) for shape in ([96], [12, 8]))
    with litegpu.load(b.build(table, flat, tall, b.op("NEG", b.input(values))), backend=backend) as model:
        for got, shape in zip(model(values), [(8, 12), (96,), (12, 8)], strict=False):
            np.testing.assert_array_equal(got, values.reshape(shape), strict=True)
