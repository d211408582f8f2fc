"""Two products in one kernel."""

import random
from dataclasses import replace

import pytest
from reference import run_litert

import litegpu
from litegpu.compiler import fusion, merging
from litegpu.kernels.product.chains import Apart, Chained, ranked_pairs
from litegpu.plugin import unregister_backend
from litegpu.testing import RASPBERRY_PI_5, GraphBuilder, assert_close, register_limited
from litegpu.testing.poison import run_poisoned

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))]


def conv(b, x, units, size=1, **attrs):
    weights = b.random(units, size, size, x.shape[-1]) / 4
    return b.op("CONV_2D", x, weights, b.random(units), padding="SAME", **attrs)


def dense(b, x, units):
    return b.op("FULLY_CONNECTED", x, b.random(units, x.shape[-1]) / 4, b.random(units))


def inverted_residual(b):
    """The sum is also an output, so it must still be stored."""
    x, shortcut = b.input(b.random(2, 7, 9, 40)), b.op("ABS", b.input(b.random(2, 7, 9, 24)))
    y = b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, 40), b.random(40), padding="SAME", depth_multiplier=1)
    y = b.op("ADD", conv(b, b.op("RELU6", y), 24), shortcut)
    return [y, conv(b, y, 92, fused_activation_function="RELU6")]


def window_then_odd_columns(b):
    return [conv(b, b.op("PRELU", conv(b, b.input(b.random(1, 11, 5, 6)), 20, 3), b.random(1, 1, 20)), 39)]


def reads_an_earlier_value(b):
    y = conv(b, b.input(b.random(1, 5, 7, 16)), 12)
    return [b.op("TANH", y), conv(b, y, 16)]


def perceptron(b):
    hidden = b.op("GELU", dense(b, b.input(b.random(37, 28)), 44))
    return [dense(b, b.op("RESHAPE", hidden, [1, 37, 44]), 28)]


def adds_the_middle_value(b):
    """The second product's follower would read from memory what the same dispatch writes."""
    y = dense(b, b.input(b.random(33, 16)), 24)
    return [b.op("ADD", dense(b, y, 24), y)]


def waits_for_another_branch(b):
    x = b.input(b.random(33, 16))
    y, other = dense(b, x, 24), b.op("SOFTMAX", x)
    return [b.op("MUL", dense(b, y, 16), other)]


def other_rows(b):
    return [dense(b, b.op("RESHAPE", dense(b, b.input(b.random(32, 16)), 24), [64, 12]), 8)]


def strided(b):
    return [conv(b, conv(b, b.input(b.random(1, 8, 8, 16)), 16), 8, stride_h=2, stride_w=2)]


# With the dispatches that each needs.
GRAPHS = {
    inverted_residual: 2,
    window_then_odd_columns: 1,
    reads_an_earlier_value: 1,
    perceptron: 1,
    adds_the_middle_value: 2,
    waits_for_another_branch: 3,
    other_rows: 2,
    strided: 2,
}


def run(graph, tolerance=1e-5, **options):
    b = GraphBuilder()
    data = b.build(*graph(b))
    with litegpu.load(data, cpu_fallback=False, **options) as model:
        assert_close(run_poisoned(model, b.samples), run_litert(data, b.samples), tolerance)
        return model.report


def offer_only(monkeypatch, kind, seed):
    def pick(first, second, info):
        pairs = ranked_pairs(first, second, replace(info, kind="discrete", compute_units=64), 150)
        return [random.Random(seed).choice([pair for pair in pairs if isinstance(pair, kind)])]

    monkeypatch.setattr(fusion, "ranked_pairs", pick)
    # On a card, kernels that merely run side by side could share a dispatch too.
    monkeypatch.setattr(merging, "_MOST_MEMBERS", 1)


@pytest.mark.in_turn
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("graph", GRAPHS)
def test_chain_gives_litert_result(monkeypatch, backend, graph, seed):
    offer_only(monkeypatch, Chained, seed)
    assert run(graph, backend=backend).dispatches == GRAPHS[graph]


def test_chain_of_halves(monkeypatch, backend):
    offer_only(monkeypatch, Chained, 1)
    assert run(inverted_residual, 3e-3, backend=backend, precision_loss_allowed=True).dispatches == 2


def test_tuning_may_keep_the_products_apart(monkeypatch, backend):
    offer_only(monkeypatch, Apart, 0)
    assert run(perceptron, backend=backend).dispatches == 2


@pytest.mark.parametrize("fields", [{"kind": "discrete", "compute_units": 64}, RASPBERRY_PI_5], ids=["large", "small"])
@pytest.mark.parametrize(("widths", "dispatches"), [((8, 64, 8), 1), ((64, 8, 64), 2)], ids=["wide", "narrow"])
def test_a_gpu_chains_unless_memory_comes_first_and_that_takes_more(backend, fields, widths, dispatches):
    def layers(b):
        x = b.input(b.random(64, widths[0]))
        for units in widths[1:]:
            x = b.op("FULLY_CONNECTED", x, b.random(units, x.shape[-1]), None, fused_activation_function="RELU")
        return [x]

    register_limited(backend, "gpu", **fields)
    try:
        auto, small = (run(layers, backend="gpu", inference_priority=p) for p in ("auto", "min_memory_usage"))
    finally:
        unregister_backend("gpu")
    assert (auto.dispatches, small.dispatches) == (1, dispatches)
    assert small.arena_bytes == auto.arena_bytes if dispatches == 1 else small.arena_bytes < auto.arena_bytes
