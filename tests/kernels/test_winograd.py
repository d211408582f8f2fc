"""Winograd's form of 3x3 convolutions, and when it is taken."""

from dataclasses import replace

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.compiler import merging
from litegpu.kernels.product import winograd
from litegpu.kernels.product.costs import Size
from litegpu.kernels.product.variants import ranked
from litegpu.plugin import GpuInfo
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.poison import run_poisoned

CARD = GpuInfo(name="card", kind="discrete", driver_version="1", compute_units=32, max_work_group_size=1024)


def same(b):
    x = b.input(b.random(2, 9, 7, 24))
    y = b.op("CONV_2D", x, b.random(40, 3, 3, 24), b.random(40), padding="SAME", fused_activation_function="RELU")
    return [y, b.op("ADD", y, b.input(b.random(2, 9, 7, 40)))]


def valid_with_odd_units(b):
    return [b.op("CONV_2D", b.input(b.random(1, 10, 5, 16)), b.random(19, 3, 3, 16), b.random(19), padding="VALID")]


def padded_view_and_variable_bias(b):
    x = b.op("TRANSPOSE", b.input(b.random(1, 20, 6, 5)), [0, 2, 3, 1])
    x = b.op("PAD", x, [[0, 0], [2, 0], [0, 3], [0, 0]])
    return [b.op("CONV_2D", x, b.random(16, 3, 3, 20), b.input(b.random(16)), padding="VALID")]


def into_a_concatenation(b):
    x = b.input(b.random(1, 1, 3, 16))
    parts = [b.op("CONV_2D", x, b.random(18, 3, 3, 16), b.random(18), padding="SAME") for _ in range(2)]
    return [b.op("CONCATENATION", *parts, axis=3)]


def force(monkeypatch, tile):
    def pick(size, output, info):
        rows = output[0] * -(-output[1] // tile) * -(-output[2] // tile)
        inner = Size((tile + 2) ** 2, rows, size.depth // 9, size.columns, 1, 0, 4, 4, False)
        return [winograd.Winograd(tile, ranked(inner, replace(info, kind="discrete"))[0])]

    monkeypatch.setattr(winograd, "ranked_forms", pick)


def run(graph, tolerance=1e-5, **options):
    b = GraphBuilder()
    data = b.build(*graph(b))
    with litegpu.load(data, cpu_fallback=False, **options) as model:
        assert_close(run_poisoned(model, b.samples), run_litert(data, b.samples), tolerance)
        return model.report.dispatches


@pytest.mark.in_turn
@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("graph", [same, valid_with_odd_units, padded_view_and_variable_bias, into_a_concatenation])
def test_winograd_gives_litert_result(monkeypatch, backend, graph, tile):
    force(monkeypatch, tile)
    # A GPU would run the two convolutions' transforms in one dispatch.
    monkeypatch.setattr(merging, "_MOST_MEMBERS", 1)
    assert run(graph, backend=backend) == (6 if graph is into_a_concatenation else 3)


@pytest.mark.parametrize(
    "options",
    [
        {"inference_priority": "max_precision"},
        {"inference_priority": "min_memory_usage"},
        {"precision_loss_allowed": True},
    ],
    ids=str,
)
def test_options_that_rule_it_out(monkeypatch, backend, options):
    force(monkeypatch, 4)
    assert run(same, 3e-3 if "precision_loss_allowed" in options else 1e-5, backend=backend, **options) == 1


@pytest.mark.parametrize("attrs", [{"stride_h": 2}, {"dilation_w_factor": 2}], ids=str)
def test_windows_that_rule_it_out(monkeypatch, backend, attrs):
    def graph(b):
        x = b.input(b.random(1, 9, 9, 16))
        return [b.op("CONV_2D", x, b.random(16, 3, 3, 16), b.random(16), padding="SAME", **attrs)]

    force(monkeypatch, 4)
    assert run(graph, backend=backend) == 1


def chosen(batch, side, channels, info=CARD):
    size = Size(1, batch * side * side, 9 * channels, channels, 3, 0, 4, 4, False)
    forms = winograd.ranked_forms(size, (batch, side, side, channels), info)
    return bool(forms) and isinstance(forms[0], winograd.Winograd)


def test_large_layers_take_it_while_their_tiles_fit():
    assert chosen(1, 56, 128) and not chosen(1, 8, 32)
    assert not chosen(1, 56, 128, replace(CARD, max_buffer_bytes=2 << 20))
    assert not chosen(1, 56, 128, replace(CARD, kind="software"))


def test_a_larger_batch_never_brings_it_in():
    """Its scratch space would make the arena grow faster than the batch."""
    layers = [(side, channels) for side in (4, 8, 16, 32) for channels in (16, 32, 64, 128)]
    single, tenfold = (np.array([chosen(batch, *layer) for layer in layers]) for batch in (1, 10))
    assert tenfold.any() and not (tenfold & ~single).any()
