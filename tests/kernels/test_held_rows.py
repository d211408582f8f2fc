"""Kernels over short rows that make those rows themselves, against LiteRT."""

import pytest
from reference import judge
from support.variants import SEEDS, use_variants

import litegpu
from litegpu.compiler import fusion, merging
from litegpu.plugin import unregister_backend
from litegpu.testing import GraphBuilder, assert_close, register_limited
from litegpu.testing.cases.fused import dense, layer_norm, rms_norm
from litegpu.testing.cases.samples import floats
from litegpu.testing.poison import run_poisoned


@pytest.fixture
def card(backend):
    name = register_limited(backend, f"{backend}-card", kind="discrete")
    yield name
    unregister_backend(name)


def dispatches_saved(b, outputs, card, monkeypatch, half=False):
    data, counts = b.build(*outputs), []
    # Merging would save dispatches of its own.
    monkeypatch.setattr(merging, "_MOST_MEMBERS", 1)
    for most in (0, fusion._MOST_HELD_READS):
        monkeypatch.setattr(fusion, "_MOST_HELD_READS", most)
        with litegpu.load(data, backend=card, cpu_fallback=False, precision_loss_allowed=half) as model:
            assert_close(run_poisoned(model, b.samples), judge(data, b.samples, 1)[0], 5e-3 if half else 2e-5)
            counts.append(model.report.dispatches)
    return counts[0] - counts[1]


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_layer_norm_joins_a_split_product_and_stores_the_residual(card, monkeypatch, seed, half):
    use_variants(monkeypatch, "split", seed)
    b = GraphBuilder()
    x = b.op("ADD", dense(b, floats(b, 1, 19, 520), 40), floats(b, 1, 19, 40))
    wide = b.op("CONCATENATION", layer_norm(b, x), floats(b, 1, 19, 480), axis=2)
    result = b.op("ADD", dense(b, wide, 40), x)
    assert dispatches_saved(b, [result], card, monkeypatch, half) == 1


@pytest.mark.in_turn
@pytest.mark.parametrize("shape", [(3, 4), (70, 12), (5, 100), (2, 772)])
@pytest.mark.parametrize("kept", [False, True])
def test_a_softmax_takes_in_the_kernel_before_it(card, monkeypatch, shape, kept):
    b = GraphBuilder()
    x = b.op("MUL", b.op("TANH", floats(b, *shape)), floats(b, shape[1]))
    assert dispatches_saved(b, [b.op("SOFTMAX", x), *[x] * kept], card, monkeypatch) == 1


def test_a_follower_that_reads_the_rows_keeps_them_apart(card, monkeypatch):
    b = GraphBuilder()
    x = b.op("TANH", floats(b, 6, 6, 8))
    mixed = b.op("ADD", rms_norm(b, x), b.op("TRANSPOSE", x, [1, 0, 2]))
    assert dispatches_saved(b, [mixed], card, monkeypatch) == 0


def test_an_earlier_reader_keeps_them_apart(card, monkeypatch):
    b = GraphBuilder()
    x = b.op("TANH", floats(b, 6, 8))
    assert dispatches_saved(b, [b.op("SUM", x, [0]), b.op("SOFTMAX", x)], card, monkeypatch) == 0


def test_a_reader_that_is_chained_to_an_earlier_product_keeps_them_apart(card, monkeypatch):
    chains = fusion.ranked_pairs
    monkeypatch.setattr(fusion, "ranked_pairs", lambda *a: [p for p in chains(*a) if isinstance(p, fusion.Chained)])
    b = GraphBuilder()
    x = b.op("TANH", floats(b, 1, 40, 8))
    hidden = b.op("RELU", dense(b, floats(b, 1, 40, 12), 16))
    outputs = [b.op("SOFTMAX", x), b.op("ADD", dense(b, hidden, 8), x)]
    assert dispatches_saved(b, outputs, card, monkeypatch) == 0
