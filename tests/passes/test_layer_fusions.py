"""The passes that fuse normalisation, attention and squeeze-excite: where they apply, and where they must not."""

from collections import Counter

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.passes import lower, specialize
from litegpu.passes.optional import optimize
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.cases.fused import dense, group_norm, layer_norm, partly_rotated, rms_norm, rotated
from litegpu.testing.cases.samples import floats
from litegpu.tflite import read_model

INFO = GpuInfo(name="any", kind="discrete", driver_version="1")


def optimized_operators(define):
    """Also checks that the graph gives LiteRT's results, fused or not, and that no operator's origin is lost."""
    b = GraphBuilder()
    outputs = define(b)
    data = b.build(*(outputs if isinstance(outputs, list) else [outputs]))
    plain = specialize(lower(read_model(data).subgraphs[0]), [x.shape for x in b.samples], {})
    origins = {origin for node in plain.nodes for origin in node.origins}
    fused = optimize(plain, INFO)
    for graph in (plain, fused):
        assert_close(run_graph(graph, b.samples, {}), run_litert(data, b.samples), 2e-5)
    assert {origin for node in fused.nodes for origin in node.origins} == origins
    return Counter(node.op for node in fused.nodes)


def norm(b, axes=(-1,), variance_axes=None, shown=None, centre=1.0, form="difference", epsilon=1e-3):
    x = b.input(b.random(2, 6, 6) + 1)
    mean = b.op("MEAN", x, list(axes), keep_dims=True)
    if form == "moments":
        variance = b.op("SUB", b.op("MEAN", b.op("SQUARE", x), list(axes), keep_dims=True), b.op("SQUARE", mean))
    else:
        power = b.op("POW", b.op("SUB", x, mean), 4.0 if form == "fourth" else 2.0)
        variance = b.op("MEAN", power, list(variance_axes or axes), keep_dims=True)
    scale = b.op("MUL", b.op("RSQRT", b.op("ADD", variance, epsilon)), b.random(6))
    shift = b.op("SUB", b.random(6), b.op("MUL", b.op("MUL", mean, centre), scale))
    if form == "crossed":
        x = b.op("TRANSPOSE", x, [0, 2, 1])
    result = b.op("ADD", b.op("MUL", x, scale), shift)
    return [result, *{"mean": [mean], "variance": [b.op("NEG", variance)], None: []}[shown]]


def half_reshaped(b):
    x = floats(b, 3, 6)
    mean = b.op("MEAN", b.op("MUL", x, b.op("RESHAPE", x, [1, 3, 6])), [-1], keep_dims=True)
    return b.op("MUL", x, b.op("RSQRT", b.op("ADD", mean, 1e-3)))


NORMS = {
    "one factor of the square is reshaped": (half_reshaped, 1),
    "keras": (norm, 1),
    "first and last axes": (lambda b: norm(b, axes=(0, 2)), 1),
    "difference of moments": (lambda b: norm(b, form="moments"), 1),
    "group": (lambda b: group_norm(b, floats(b, 2, 3, 5, 6), 2), 1),
    "instance": (lambda b: group_norm(b, floats(b, 2, 3, 5, 6), 6), 1),
    "one after another": (lambda b: rms_norm(b, layer_norm(b, layer_norm(b, floats(b, 1, 3, 8)))), 3),
    "mean is an output": (lambda b: norm(b, shown="mean"), 0),
    "variance has another reader": (lambda b: norm(b, shown="variance"), 0),
    "variance over another axis": (lambda b: norm(b, variance_axes=(1,)), 0),
    "half the mean is taken off": (lambda b: norm(b, centre=0.5), 0),
    "fourth moment": (lambda b: norm(b, form="fourth"), 0),
    "statistics of the transposed rows": (lambda b: norm(b, form="crossed"), 0),
    "epsilon for each channel": (lambda b: norm(b, epsilon=np.arange(1, 7, dtype=np.float32)), 0),
}


@pytest.mark.parametrize("name", NORMS)
def test_normalization(name):
    define, count = NORMS[name]
    operators = optimized_operators(define)
    assert operators["NORMALIZE"] == count
    assert bool(operators["MEAN"] + operators["SUM"]) == (not count)


def attention(b, before=None, after=None, shown=False, keys=6, value_batches=2, beta=1.0, **adjoints):
    q, k, v = floats(b, 2, 6, 4), floats(b, 2, 4, keys), floats(b, value_batches, keys, keys if adjoints else 4)
    scores = b.op("BATCH_MATMUL", q, k)
    shares = b.op("SOFTMAX", before(b, scores) if before else scores, beta=beta)
    result = b.op("BATCH_MATMUL", after(b, shares) if after else shares, v, **adjoints)
    return [result, shares] if shown else result


def flipped(b, x):
    return b.op("TRANSPOSE", x, [0, 2, 1])


def masked(b, x):
    return b.op("ADD", b.random(6, 6), x)


ATTENTIONS = {
    "plain": ({}, 1),
    "constant mask": ({"before": masked}, 1),
    "softmax down the columns": ({"before": flipped}, 1),
    "transposed twice": ({"after": flipped, "adj_x": True}, 1),
    "adjoint values": ({"adj_y": True}, 1),
    "shares are an output": ({"shown": True}, 0),
    "sum over the queries": ({"adj_x": True}, 0),
    "transposed shares": ({"after": flipped}, 0),
    "mask is scaled too": ({"before": lambda b, x: b.op("MUL", masked(b, x), 0.5)}, 0),
    "mask under a beta": ({"before": masked, "beta": 2.0}, 0),
    "mask of transposed scores": ({"before": lambda b, x: masked(b, flipped(b, x))}, 0),
    "added after the softmax": ({"after": masked}, 0),
    "scale for each key": ({"before": lambda b, x: b.op("MUL", x, b.random(6))}, 0),
    "softmax over two rows": (
        {"before": lambda b, x: b.op("RESHAPE", x, [2, 3, 12]), "after": lambda b, x: b.op("RESHAPE", x, [2, 6, 6])},
        0,
    ),
    "shared values": ({"value_batches": 1}, 1),
    "more keys than shared memory holds": ({"keys": 4000}, 1),
    "capped": ({"before": lambda b, x: b.op("MUL", b.op("TANH", b.op("DIV", x, 3.0)), 3.0), "beta": 0.5}, 1),
    "capped twice": ({"before": lambda b, x: b.op("TANH", b.op("TANH", x))}, 0),
    "capped after the mask": ({"before": lambda b, x: b.op("TANH", masked(b, x))}, 0),
    "selected": ({"before": lambda b, x: b.op("SELECT_V2", b.random(6, 6) > 0, x, -2.0, dtype=np.float32)}, 1),
    "selected the other way": (
        {"before": lambda b, x: b.op("SELECT_V2", b.random(6, 6) > 0, -2.0, x, dtype=np.float32)},
        0,
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    options, count = ATTENTIONS[name]
    operators = optimized_operators(lambda b: attention(b, **options))
    assert (operators["ATTENTION"], operators["SOFTMAX"]) == (count, 1 - count)


@pytest.mark.parametrize(("shown", "layers"), [(0, 1), (1, 2), (2, 3)])
def test_projections_merge_unless_they_have_other_readers(shown, layers):
    def define(b):
        x = floats(b, 2, 5, 8)
        q, k, v = projections = [dense(b, x, units) for units in (4, 4, 6)]
        shares = b.op("SOFTMAX", b.op("BATCH_MATMUL", q, k, adj_y=True))
        return [b.op("BATCH_MATMUL", shares, v), *projections[:shown]]

    assert optimized_operators(define)["FULLY_CONNECTED"] == layers


def excite(b, window=(4, 5), shown=None, activation="RELU", units=4, pool="AVERAGE_POOL_2D"):
    x = floats(b, 2, 4, 5, 8)
    pooled = b.op(pool, x, filter_height=window[0], filter_width=window[1], stride_h=4, stride_w=5, padding="VALID")
    hidden = dense(b, pooled, units)
    active = b.op("MUL", hidden, b.op("LOGISTIC", hidden)) if activation == "swish" else b.op(activation, hidden)
    return [dense(b, active, 8), *{"pooled": [pooled], "hidden": [hidden], "active": [active], None: []}[shown]]


EXCITATIONS = {
    "relu": ({}, 1),
    "hard swish": ({"activation": "HARD_SWISH"}, 1),
    "swish": ({"activation": "swish"}, 1),
    "window misses a row": ({"window": (3, 5)}, 0),
    "maximum": ({"pool": "MAX_POOL_2D"}, 0),
    "pooled is an output": ({"shown": "pooled"}, 0),
    "activation is an output": ({"shown": "active"}, 0),
    "input of the swish is an output": ({"activation": "swish", "shown": "hidden"}, 0),
    "too wide": ({"units": 7000}, 0),
}


@pytest.mark.parametrize("name", EXCITATIONS)
def test_squeeze_excite(name):
    options, count = EXCITATIONS[name]
    assert optimized_operators(lambda b: excite(b, **options))["SQUEEZE_EXCITE"] == count


DISPATCHES = {
    "layer_norm": 1,
    "group_norm": 1,
    "rms_norm": 1,
    "attention_with_heads_and_mask": 2,
    "squeeze_excite": 2,
    "squeeze_excite_large_image_swish": 2,
}


@pytest.mark.parametrize("name", DISPATCHES)
def test_dispatches_of_a_fused_pattern(name, backend):
    data, inputs = CASES[name].make()
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        model(*inputs)
        assert model.report.dispatches == DISPATCHES[name]


def by_halves(b, x, second="ADD"):
    low, high = b.op("SPLIT", 2, x, num_splits=2, dtype=[np.float32] * 2)
    cos, sin = floats(b, 3, 8), floats(b, 3, 8)
    first = b.op("SUB", b.op("MUL", low, cos), b.op("MUL", sin, high))
    return b.op("CONCATENATION", first, b.op(second, b.op("MUL", low, sin), b.op("MUL", high, cos)), axis=-1)


def whole(b, x, **options):
    return rotated(b, x, floats(b, 3, 16), floats(b, 3, 16), **options)


def normalised(b, x, gains=(16,), order=(0, 1, 2)):
    return b.op("TRANSPOSE", b.op("MUL", rms_norm(b, x), b.random(*gains)), order)


ROTATIONS = {
    "whole": (lambda b: whole(b, floats(b, 2, 3, 16)), 1, 0),
    "by halves": (lambda b: by_halves(b, floats(b, 2, 3, 16)), 1, 0),
    "another sign": (lambda b: by_halves(b, floats(b, 2, 3, 16), "SUB"), 0, 0),
    "another factor": (lambda b: whole(b, floats(b, 2, 3, 16), sign=-2.0), 0, 0),
    "uneven parts": (lambda b: whole(b, floats(b, 2, 3, 16), cut=4), 0, 0),
    "normalised": (lambda b: whole(b, normalised(b, floats(b, 3, 2, 16), order=(1, 0, 2))), 1, 0),
    "normalised across the rows": (lambda b: whole(b, normalised(b, floats(b, 16, 3, 16), order=(2, 1, 0))), 1, 1),
    "gains for each head": (lambda b: whole(b, normalised(b, floats(b, 2, 3, 16), (2, 1, 16))), 1, 1),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary(name):
    define, *counts = ROTATIONS[name]
    operators = optimized_operators(define)
    assert [operators["ROTARY"], operators["NORMALIZE"]] == counts


@pytest.mark.parametrize(
    ("options", "joins"), [({}, 0), ({"factors": (0.5, 0.5)}, 0), ({"factors": (0.5, 2.0)}, 1), ({"rest_at": 4}, 1)]
)
def test_partial_rotary(options, joins):
    operators = optimized_operators(lambda b: partly_rotated(b, normalised(b, floats(b, 2, 3, 16)), 8, **options))
    assert [operators["ROTARY"], operators["CONCATENATION"], operators["NORMALIZE"]] == [1, joins, joins]


def test_projections_that_are_normalised_are_one_layer():
    def define(b):
        x = floats(b, 1, 3, 8)
        return [rms_norm(b, dense(b, x, units)) for units in (12, 4)]

    assert optimized_operators(define)["FULLY_CONNECTED"] == 1


@pytest.mark.parametrize(("rows", "norm", "count"), [(1, rms_norm, 1), (2, rms_norm, 0), (1, layer_norm, 0)])
def test_a_dense_layer_takes_the_rms_norm_of_one_row(rows, norm, count):
    operators = optimized_operators(lambda b: dense(b, norm(b, floats(b, 1, rows, 12)), 5))
    assert (operators["NORMALIZED_DENSE"], operators["NORMALIZE"]) == (count, 1 - count)


def test_a_gate_and_what_it_weighs_are_one_layer():
    def define(b):
        x = floats(b, 1, 3, 8)
        return b.op("MUL", b.op("GELU", dense(b, x, 12)), dense(b, x, 12))

    assert optimized_operators(define)["FULLY_CONNECTED"] == 1


def test_only_the_same_work_is_merged():
    def define(b):
        x = floats(b, 4)
        return b.op("ADD_N", *(b.op("SIN", b.op("MUL", x, factor)) for factor in (2.0, 3.0, 2.0)))

    assert optimized_operators(define)["SIN"] == 2
