"""A dense layer in halves that normalises its own rows."""

import numpy as np
import pytest
from reference import run_litert
from support.variants import SEEDS, use_variants

import litegpu
from litegpu.api.inspection import dispatches
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.poison import run_poisoned

ROWS, DEPTH, UNITS = 21, 136, 70


def normalised(b, x, centred=True, epsilon=1e-5):
    x = b.op("SUB", x, b.op("MEAN", x, [2], keep_dims=True)) if centred else x
    spread = b.op("ADD", b.op("MEAN", b.op("MUL", x, x), [2], keep_dims=True), np.float32([epsilon]))
    return b.op("ADD", b.op("MUL", b.op("MUL", x, b.op("RSQRT", spread)), b.random(DEPTH)), b.random(DEPTH))


def dense(b, x, units=UNITS):
    return b.op("FULLY_CONNECTED", x, b.random(units, DEPTH) / 8, b.random(units), keep_num_dims=True)


def rows(b):
    """Each has a mean and a spread of its own."""
    return b.random(1, ROWS, DEPTH) * (1 + 9 * np.abs(b.random(ROWS, 1))) + b.random(ROWS, 1)


def before_a_layer(b):
    return b.op("GELU", dense(b, normalised(b, b.op("NEG", b.input(rows(b))))))


def without_centring(b):
    return dense(b, normalised(b, b.op("NEG", b.input(rows(b))), centred=False))


def also_a_residual(b):
    y = normalised(b, b.op("NEG", b.input(rows(b))))
    return b.op("ADD", dense(b, y, DEPTH), y)


def of_a_distant_input(b):
    return dense(b, normalised(b, b.input(rows(b) + 3000)))


def run(backend, graph):
    b = GraphBuilder()
    data = b.build(graph(b))
    with litegpu.load(data, backend=backend, precision_loss_allowed=True, cache_dir=False, cpu_fallback=False) as model:
        return run_poisoned(model, b.samples), run_litert(data, b.samples), dispatches(model)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["lanes", "deep lanes"])
@pytest.mark.parametrize("graph", [before_a_layer, without_centring, also_a_residual])
def test_it_gives_litert_result(monkeypatch, lanes_backend, graph, kind, seed):
    use_variants(monkeypatch, kind, seed)
    got, want, kernels = run(lanes_backend, graph)
    assert_close(got, want, 3e-3)
    assert sum("row_squares" in each.source for each in kernels) == 1
    assert any("normalize" in each.name for each in kernels) == (graph is also_a_residual)


def test_floats_from_the_host_are_normalised_before_they_are_rounded(lanes_backend):
    got, want, _ = run(lanes_backend, of_a_distant_input)
    assert_close(got, want, 3e-3)


def test_a_row_of_one_value_gives_the_shift_and_a_nan_stays_in_its_row(lanes_backend):
    def flat_rows(b):
        values = rows(b)
        values[0, :4] = np.float32([[0], [1], [-48], [2000]])
        values[0, 9, 5] = np.nan
        return dense(b, normalised(b, b.op("NEG", b.input(values)), epsilon=1e-12))

    (got,), (want,), kernels = run(lanes_backend, flat_rows)
    assert any("row_squares" in each.source for each in kernels)
    assert np.isnan(got[0, 9]).all()
    assert_close([np.delete(got, 9, 1)], [np.delete(want, 9, 1)], 3e-3)
