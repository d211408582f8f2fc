"""Reducing kernels as a big card and a small one would run them, and at sizes that need several dispatches."""

from functools import cache

import numpy as np
import pytest
from reference import judge

import litegpu
from litegpu.plugin import unregister_backend
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.cases.fused import group_norm, rms_norm
from litegpu.testing.cases.recurrent import lstm_states, lstm_weights
from litegpu.testing.cases.samples import floats, integers
from litegpu.testing.limited import RASPBERRY_PI_5, register_limited
from litegpu.testing.poison import run_poisoned

FAMILIES = {"fused", "pool", "recurrent", "reduce", "resize", "signal"}
# Each way in which teams of threads are formed and joined.
SAMPLE = {
    *("arg_extremes_with_ties", "attention_with_heads_and_mask", "group_norm", "lstm_projection_norm"),
    *("pool_whole_image", "reduce_long_columns", "reduce_long_rows", "softmax", "squeeze_excite"),
}
DEVICES = {"big": {"kind": "discrete"}, "small": RASPBERRY_PI_5}


@pytest.fixture
def shaped(request, backend):
    name = register_limited(backend, f"{backend}-{request.param}", **DEVICES[request.param])
    yield name
    unregister_backend(name)


def check(data, inputs, backend, tolerance=1e-5):
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for want in judge(data, inputs, 2):
            assert_close(run_poisoned(model, inputs), want, tolerance)


def swept(names, sample):
    return [pytest.param(name, marks=() if name in sample else pytest.mark.sweep) for name in names]


@pytest.mark.in_turn
@pytest.mark.parametrize("shaped", swept(DEVICES, {"big"}), indirect=True)
@pytest.mark.parametrize("name", swept([name for name, case in CASES.items() if case.family in FAMILIES], SAMPLE))
def test_case_with_the_groups_of_a_real_gpu(name, shaped):
    check(*CASES[name].make(), shaped)


def lstm(b, steps, cells, features="", run_time=False):
    def store(array):
        return (b.input if run_time else b.constant)(array / np.float32(cells**0.5))

    x = floats(b, 2, steps, 3)
    operands = [*lstm_weights(b, 3, cells, features, store), *lstm_states(b, 2, cells, features), *[None] * 4]
    return b.op("RELU", b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, fused_activation_function="TANH"))


def diagonal_lstm(b):
    weights = lstm_weights(b, 3, 6, "")
    weights[4:8] = b.random(4, 6)
    operands = [floats(b, 2, 4, 3), *weights, *lstm_states(b, 2, 6, ""), *[None] * 4]
    options = {"fused_activation_function": "TANH", "diagonal_recurrent_tensors": True}
    return b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, **options)


def wide_rnn(b):
    operands = [floats(b, 2, 3, 4), b.random(530, 4), b.random(530, 530) / 30, b.random(530)]
    return b.op("UNIDIRECTIONAL_SEQUENCE_RNN", *operands, b.variable((2, 530), np.float32))


def pool(b, name, window, padding):
    sizes = {"filter_height": window, "filter_width": window, "stride_h": 200, "stride_w": 200}
    return b.op(name, b.input(b.random(1, 290, 270, 3) + 1), padding=padding, **sizes)


def long_attention(b):
    shares = b.op("SOFTMAX", b.op("BATCH_MATMUL", floats(b, 1, 9, 12), floats(b, 1, 12, 2000)))
    return b.op("BATCH_MATMUL", shares, floats(b, 1, 2000, 255))


LARGE = {
    "softmax": lambda b: b.op("SOFTMAX", floats(b, 2, 70001)),
    "group_norm": lambda b: group_norm(b, floats(b, 1, 200, 180, 4), 2),
    "rms_norm": lambda b: rms_norm(b, floats(b, 1, 300000)),
    "arg_max": lambda b: b.op("ARG_MAX", b.input(b.random(70001, 3).round()), 0, dtype=np.int32, output_type=np.int32),
    "integer_mean": lambda b: b.op("MEAN", integers(b, 3, 70001, low=-(2**31), high=2**30), [1]),
    "cumsum": lambda b: b.op("CUMSUM", integers(b, 70001, 2), 0, reverse=True),
    "top_k": lambda b: b.op("TOPK_V2", b.input((50 * b.random(2, 16001)).round()), 100, dtype=[np.float32, np.int32]),
    "average_pool": lambda b: pool(b, "AVERAGE_POOL_2D", 260, "SAME"),
    "max_pool": lambda b: pool(b, "MAX_POOL_2D", 260, "VALID"),
    "attention": long_attention,
    "lstm_longer_than_a_thread_may_loop": lambda b: lstm(b, 3000, 24),
    "lstm_step_by_step": lambda b: lstm(b, 3, 300, "peephole projection"),
    "lstm_run_time_weights": lambda b: lstm(b, 3, 7, "cifg peephole projection", run_time=True),
    "lstm_diagonal": diagonal_lstm,
    "rnn_step_by_step": wide_rnn,
}
LARGE_SAMPLE = {"softmax", "cumsum", "top_k", "integer_mean", "lstm_longer_than_a_thread_may_loop", "lstm_step_by_step"}


@cache
def large(name):
    b = GraphBuilder()
    outputs = LARGE[name](b)
    return b.build(*(outputs if isinstance(outputs, list) else [outputs])), b.samples


# LiteRT sums these in float32, one term after another, and drifts.
LARGE_LIMIT = 1e-4


@pytest.mark.in_turn
@pytest.mark.parametrize("name", swept(LARGE, LARGE_SAMPLE))
def test_large(name, backend):
    check(*large(name), backend, LARGE_LIMIT)


@pytest.mark.sweep
@pytest.mark.parametrize("shaped", DEVICES, indirect=True)
@pytest.mark.parametrize("name", LARGE)
def test_large_with_the_groups_of_a_real_gpu(name, shaped):
    check(*large(name), shaped, LARGE_LIMIT)


def test_half_precision_does_not_shuffle_a_ranking(backend):
    b = GraphBuilder()
    # The scores differ by less than halves can tell apart.
    weights = 1 + b.rng.permutation(64).astype(np.float32)[:, None] * np.full(4, 1e-5, np.float32)
    scores = b.op("FULLY_CONNECTED", b.input(np.ones((1, 4), np.float32)), weights)
    data = b.build(b.op("TOPK_V2", scores, 8, dtype=[np.float32, np.int32])[1])
    with litegpu.load(data, backend=backend, cpu_fallback=False, precision_loss_allowed=True) as model:
        assert_close(model(*b.samples), judge(data, b.samples, 1)[0])
