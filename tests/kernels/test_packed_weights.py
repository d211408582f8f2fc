"""Quantised matrices stay as narrow as the file has them, and every reader shares the one copy."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.stored_weights import CARD, FORMS, Stored

import litegpu
from litegpu.compiler import Settings, compile_graph, fusion
from litegpu.graph import ModelDef, Signature
from litegpu.kernels.product.blocked import DIRECT, TILED, Blocking
from litegpu.kernels.product.matrix_units import Fragments
from litegpu.kernels.product.variants import ranked
from litegpu.kernels.toolkit import weights as weights_module
from litegpu.passes import lower
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model, write_model


def tied(b, stored):
    """A lookup, and two products of which one reads the matrix through a transposition."""
    rows, depth = stored.values.shape
    ids = b.rng.integers(0, rows, 37).astype(np.int32)
    ids[:2] = 0, rows - 1
    real = b.op("DEQUANTIZE", stored.tensor, dtype=np.float32)
    found = b.op("EMBEDDING_LOOKUP", b.input(ids), real)
    x, bias = b.random(37, depth), b.random(rows)
    logits = b.op("FULLY_CONNECTED", b.input(x), real, bias)
    again = b.op("BATCH_MATMUL", found, b.op("TRANSPOSE", real, [1, 0]))
    want = [stored.real[ids], x @ stored.real.T + bias, stored.real[ids] @ stored.real.T]
    return stored.narrowed(b.build(found, logits, again)), [each.astype(np.float32) for each in want]


def only(monkeypatch, wanted):
    def pick(size, info):
        variants = ranked(size, replace(info, kind="discrete"), 100_000)
        return [random.Random(0).choice([variant for variant in variants if wanted(variant)] or variants)]

    monkeypatch.setattr(fusion, "ranked", pick)


KINDS = {
    "direct": lambda v: isinstance(v, Blocking) and (v.mode, v.split) == (DIRECT, 1),
    "tiled and split": lambda v: isinstance(v, Blocking) and v.mode == TILED and v.split > 1,
}


@pytest.mark.in_turn
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_kernels_read_the_stored_form(monkeypatch, backend, form, kind):
    only(monkeypatch, KINDS[kind])
    b = GraphBuilder()
    stored = Stored(b, *FORMS[form])
    data, want = tied(b, stored)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, b.samples), want, 1e-5)
        assert model.report.weight_bytes < 1.1 * stored.nbytes + 1500


@pytest.mark.parametrize("form", FORMS)
def test_matrix_units_read_the_stored_form(monkeypatch, matrix_device, form):
    only(monkeypatch, lambda variant: isinstance(variant, Fragments))
    b = GraphBuilder()
    stored = Stored(b, *FORMS[form])
    data, want = tied(b, stored)
    with litegpu.load(data, device=matrix_device, cpu_fallback=False, precision_loss_allowed=True) as model:
        assert_close(run_poisoned(model, b.samples), want, 3e-3)
        assert model.report.weight_bytes < 1.1 * stored.nbytes + 1500
        used = any("matrix_mad" in each.source for each in model._runner.latest.replays[0].dispatches)
        assert used == (FORMS[form][4] % 8 == 0)


def quantised(b, *shape, axis=0):
    scales = b.rng.uniform(0.001, 0.002, shape[axis])
    stored = b.constant(b.rng.integers(-127, 128, shape).astype(np.int8), quantization(scales, axis=axis))
    return b.op("DEQUANTIZE", stored, dtype=np.float32)


LAYERS = {
    "3x3": lambda b, x: b.op("CONV_2D", x, quantised(b, 62, 3, 3, 32), b.random(62), padding="SAME"),
    "grouped": lambda b, x: b.op("CONV_2D", x, quantised(b, 256, 3, 3, 8), b.random(256), padding="SAME"),
    "transposed": lambda b, x: b.op(
        "TRANSPOSE_CONV", [1, 12, 12, 64], quantised(b, 64, 3, 3, 32), x, padding="SAME", stride_h=2, stride_w=2
    ),
    "batched": lambda b, x: b.op("BATCH_MATMUL", x, quantised(b, 6, 32, 100, axis=2)),
    "scaled along the depth": lambda b, x: b.op("BATCH_MATMUL", x, quantised(b, 32, 600)),
    "scaled by batch": lambda b, x: b.op("BATCH_MATMUL", x, quantised(b, 6, 32, 100)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_give_what_widened_weights_give(monkeypatch, backend, layer):
    b = GraphBuilder()
    data = b.build(LAYERS[layer](b, b.input(b.random(1, 6, 6, 32))))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as packed:
        got = run_poisoned(packed, b.samples)
    monkeypatch.setattr(weights_module, "FEWEST_SHARED", 1 << 30)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as widened:
        assert_close(got, widened(*b.samples), 1e-5)
    assert packed.report.weight_bytes < 0.3 * widened.report.weight_bytes


def two_signatures(weights):
    """Many rows and one row, as prefill and decode have them. The first also looks rows up."""
    signatures = {}
    for key, rows in (("many", 64), ("one", 1)):
        b = GraphBuilder()
        x = b.op("EMBEDDING_LOOKUP", b.input(np.zeros(rows, np.int32)), weights)
        graph = b.graph(b.op("MUL", b.op("FULLY_CONNECTED", x, weights, None), b.random(len(weights))))
        signatures[key] = Signature(graph, {"ids": graph.inputs[0]}, {"y": graph.outputs[0]})
    return write_model(ModelDef([each.graph for each in signatures.values()], signatures))


@pytest.mark.parametrize("half", [False, True])
def test_signatures_and_a_tied_embedding_share_one_copy_of_floats(half):
    weights = GraphBuilder().random(512, 256)
    graphs = read_model(two_signatures(weights)).subgraphs
    plans = [compile_graph(lower(graph), CARD, Settings(half=half)) for graph in graphs]
    large = {weight.key: weight.value.nbytes for plan in plans for weight in plan.weights if weight.value.size > 512}
    assert list(large.values()) == [weights.nbytes // (1 + half)]


def test_the_shared_form_of_floats_gives_right_results(backend):
    check_shared_floats(1e-5, backend=backend)


def test_the_form_that_matrix_units_share_gives_right_results(matrix_device):
    check_shared_floats(3e-3, device=matrix_device, precision_loss_allowed=True)


def check_shared_floats(tolerance, **options):
    weights = GraphBuilder().random(131, 126)
    with litegpu.load(two_signatures(weights), cpu_fallback=False, **options) as model:
        for key, ids in (("many", np.arange(67, 131)), ("one", np.array([5]))):
            want = weights[ids] @ weights.T * GraphBuilder().random(131)
            assert_close(model.signature(key)(ids), [want], tolerance)
        assert model.signature("one").report.weight_bytes < 1.1 * weights.nbytes / (1 + len(options) // 2)


def test_shapes_share_one_copy():
    b = GraphBuilder()
    graph = lower(b.graph(b.op("FULLY_CONNECTED", b.input(b.random(1, 256), signature=(-1, 256)), b.random(512, 256))))
    plans = [compile_graph(graph, CARD, Settings(((rows, 256),), half=True)) for rows in (1, 256)]
    assert ["MATRIX_C" in plan.shaders[0].words for plan in plans] == [False, True]
    assert len({weight.key for plan in plans for weight in plan.weights}) == 1


def test_a_matrix_that_many_layers_scale_is_stored_once(backend):
    b = GraphBuilder()
    weights, x = b.random(128, 128) / 11, b.input(b.random(2, 128))
    want = b.samples[0]
    for scale in 1 + b.random(20, 128) / 8:
        x, want = b.op("MUL", b.op("FULLY_CONNECTED", x, weights, None), scale), want @ weights.T * scale
    with litegpu.load(b.build(x), backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), [want])
        assert model.report.weight_bytes < 1.25 * weights.nbytes and model.report.dispatches <= 20
