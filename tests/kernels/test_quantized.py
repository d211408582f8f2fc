"""Quantised operators equal LiteRT's reference kernels, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import BACKENDS
from random_integer_graphs import check, check_seed, make
from random_integer_steps import STEPS, Draft
from reference import LiteRT, run_litert

import litegpu
from litegpu.api import inspection
from litegpu.compiler import compile as compiling
from litegpu.kernels.quantized import lstm_walk
from litegpu.kernels.toolkit.context import Lowering
from litegpu.passes.required import lower, without_integer_arithmetic
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.conformance.operators import on_host
from litegpu.tflite import read_model

EVERY_STEP = [(name, dtype) for name, (_, types) in STEPS.items() for dtype in types]
BYTES = np.arange(-128, 128).astype(np.int8)


def check_built(b, outputs, backend):
    data = b.build(*outputs)
    check(data, [b.samples], "numpy")
    check(data, [b.samples], backend)


@pytest.mark.parametrize(("name", "dtype"), EVERY_STEP)
def test_operator_on_the_host(name, dtype):
    for seed in range(4):
        check(*make(seed, name, dtype), "numpy")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.sweep] * (backend == "cl" and position % 4 > 0))
        for position, name in enumerate(STEPS)
        for backend in BACKENDS
    ],
    indirect=["backend"],
)
def test_operator(name, backend):
    """Each backend takes another type and other options. PoCL compiles slowly, so by default it takes a quarter."""
    turn, types = sum(map(ord, backend)), STEPS[name][1]
    check(*make(turn, name, types[turn // 2 % len(types)]), backend)


@pytest.mark.parametrize("seed", range(8))
def test_random_graph(seed, backend):
    check_seed(seed, backend)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, 5000, 50))
def test_many_random_graphs(first, backend):
    for seed in range(first, first + 50):
        check_seed(seed, backend)


def test_floats_at_and_beside_each_half_step(backend):
    b, outputs = GraphBuilder(), []
    for scale, dtype in [(0.1, np.int8), (1 / 3, np.uint8), (3.1e-5, np.int16), (0.25, np.int8), (7.7e8, np.int16)]:
        steps = np.concatenate([np.arange(-130, 130), b.rng.integers(-32768, 32768, 252)]) + 0.5
        bits = (steps * np.float32(scale)).astype(np.float32).view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]
        outputs.append(b.op("QUANTIZE", b.input(bits.view(np.float32)), dtype=dtype, quant=quantization(scale)))
    check_built(b, outputs, backend)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_dense_sums_that_a_double_rounds_to_a_half(dtype, backend):
    """3 / 6 is below a half, as doubles hold it, until the product is rounded."""
    b = GraphBuilder()
    x = b.input((BYTES.astype(dtype) * (1 if dtype == np.int8 else 255))[:, None], quantization(1))
    weights = b.constant(np.int8([[1], [3], [5], [-7]]), quantization(1))
    check_built(b, [b.op("FULLY_CONNECTED", x, weights, None, quant=quantization(n)) for n in (6, 10, 14, 98)], backend)


def test_sums_and_biases_beyond_32_bits(backend):
    b = GraphBuilder()
    x = b.input(b.rng.integers(20000, 32768, (1, 2, 2, 2048)).astype(np.int16), quantization(1e-4))
    weights = b.constant(b.rng.integers(90, 128, (4, 1, 1, 2048)).astype(np.int8), quantization(1e-4))
    bias = b.constant(np.int64([0, -(2**35), 2**34, -(2**32)]), quantization(1e-8))
    wide = b.constant(b.rng.integers(-32767, 0, (3, 2048)).astype(np.int16), quantization(1e-6))
    outputs = [
        b.op("CONV_2D", x, weights, bias, quant=quantization(0.02)),
        b.op("FULLY_CONNECTED", x, b.constant(weights.data[:, 0, 0], weights.quant), bias, quant=quantization(0.02)),
        b.op("FULLY_CONNECTED", x, wide, None, quant=quantization(0.004)),
        b.op("BATCH_MATMUL", x, x, adj_y=True, quant=quantization(0.7)),
    ]
    assert all(0 < np.abs(want).max() < 32767 for want in run_litert(b.build(*outputs), b.samples))
    check_built(b, outputs, backend)


def test_products_into_other_types(backend):
    d = Draft(0)
    x, y = (d.input(d.values(np.int8, (2, 6, 6)), quantization(0.1, zero)) for zero in (3, -9))
    short = d.input(d.values(np.int16, (5, 8)), quantization(2**-15))
    unsigned = d.input(d.values(np.uint8, (3, 8)), quantization(0.02, 120))
    weights, bias, _ = d.weights(unsigned, (4, 8), 0, 8)
    outputs = [
        d.op("BATCH_MATMUL", x, y, dtype=np.int32, shape=x.shape),
        d.op("MUL", short, short, dtype=np.int8, quant=quantization(2**-7), shape=short.shape),
        d.op("FULLY_CONNECTED", unsigned, weights, bias, dtype=np.int16, quant=quantization(2**-12)),
        wide := d.op("QUANTIZE", short, dtype=np.int32, quant=quantization(1e-7)),
        d.op("QUANTIZE", wide, dtype=np.int8, quant=quantization(0.01, 5)),
    ]
    check_built(d, outputs, backend)


def test_every_16_bit_value_through_the_tables(backend):
    b, fraction = GraphBuilder(), quantization(2**-15)
    inputs = [b.input(np.arange(-32768, 32768).astype(np.int16), quantization(s)) for s in (2**-12, 2**-11, 3.3e-4)]
    outputs = [b.op(op, x, quant=fraction) for op in ("LOGISTIC", "TANH") for x in inputs]
    check_built(b, [*outputs, b.op("GELU", inputs[2], quant=quantization(3.4e-4))], backend)


def test_results_are_true_where_the_reference_has_none(backend):
    """It aborts on a softmax this flat, and shifts by more than 31 bits for a quotient this small."""
    b, q = GraphBuilder(), quantization(0.1)
    flat = b.op("SOFTMAX", b.input(np.zeros((1, 1000), np.int8), q), quant=quantization(1 / 256, -128))
    small = b.op("DIV", b.input(np.int8([1, -1]), q), b.constant(np.int8([127]), q), quant=q)
    data, want = b.build(flat, small), [np.full((1, 1000), -128, np.int8), np.int8([0, 0])]
    assert_close(on_host(data, b.samples)[0], want)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), want)


@pytest.mark.parametrize(("op", "problem"), [("SQRT", "negative"), ("RSQRT", "negative"), ("DIV", "by zero")])
def test_input_that_litert_refuses_raises(op, problem, backend):
    b = GraphBuilder()
    x = b.input(BYTES, quantization(0.1, 3))
    data = b.build(b.op(op, *[x] * (1 + (op == "DIV"))))
    with pytest.raises(litegpu.InputError, match=problem):
        on_host(data, b.samples)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        with pytest.raises(litegpu.InputError, match=problem):
            model(BYTES)
        assert_close(model(good := np.maximum(BYTES, 100)), run_litert(data, [good]))


def test_residual_block_is_fused_and_keeps_bytes(backend):
    d = Draft(0)
    x = d.input(d.values(np.int8, (1, 8, 8, 16)), quantization(0.05, -7))
    y = d.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    weights = d.constant(d.values(np.int8, (16, 3, 3, 16)), quantization(1e-3))
    y = d.op(
        "CONV_2D",
        y,
        weights,
        d.constant(np.zeros(16, np.int32), quantization(5e-5)),
        padding="VALID",
        quant=quantization(0.08, 4),
    )
    total = d.then("HARD_SWISH", d.then("ADD", y, x))
    data = d.build(d.op("AVERAGE_POOL_2D", total, filter_height=2, filter_width=2, stride_h=2, stride_w=2))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(*d.samples), run_litert(data, d.samples))
        assert model.report.dispatches == 2
        assert {block.size for block in inspection.memory_plan(model)} == {total.size}


@pytest.mark.in_turn
@pytest.mark.parametrize("form", ["step by step", "in stretches"])
def test_lstm_that_one_loop_cannot_take(form, backend, monkeypatch):
    if form == "step by step":
        monkeypatch.setattr(lstm_walk, "_MOST_WEIGHTS", 0)
    else:
        monkeypatch.setattr(compiling, "Lowering", lambda i, *rest: Lowering(replace(i, max_loop_trips=250), *rest))
    check(*make(9, "UNIDIRECTIONAL_SEQUENCE_LSTM", "int8"), backend, cache_dir=False)


def test_lstm_takes_as_many_kernels_for_any_length(backend, shared):
    with litegpu.load(shared / "faults" / "lstm_int8_cell_saturates.tflite", backend=backend) as model:
        assert model.report.dispatches <= 9


@pytest.mark.parametrize("name", STEPS)
def test_every_operator_has_a_form_in_floats(name):
    data, (inputs, _) = make(0, name, STEPS[name][1][0])
    graph = without_integer_arithmetic(lower(read_model(data).subgraphs[0]))
    assert not [node.op for node in graph.nodes if node.op.startswith("INTEGER:")]
    forms = [
        [(each.shape, each.dtype) for each in got] for got in (run_graph(graph, inputs, {}), run_litert(data, inputs))
    ]
    assert forms[0] == forms[1]


def test_integers_stay_exact_where_precision_may_be_lost(backend):
    check(*make(1, "CONV_2D", "int8"), backend, precision_loss_allowed=True)


def test_sizes_that_change(backend):
    d = Draft(2)
    x = d.input(d.values(np.int8, (1, 5, 4, 8)), quantization(0.05, -7), signature=(-1, -1, 4, 8))
    weights, bias, steps = d.weights(x, (8, 3, 3, 8), 0, 72)
    y = d.then("ADD", d.op("CONV_2D", x, weights, bias, padding="SAME", **steps), x)
    data = d.build(d.op("SOFTMAX", d.then("MEAN", y, [1, 2]), quant=quantization(2**-8, -128)), y)
    sizes = [(1, 5), (2, 3), (3, 7), (4, 2), (2, 9)]
    check(data, [[d.values(np.int8, (*size, 4, 8)), *d.samples[1:]] for size in sizes], backend)


@pytest.mark.parametrize(
    ("dtype", "place"), [("int8", "half_pixel_centers"), ("int16", "align_corners"), ("uint8", "")]
)
def test_bilinear_resize_at_sizes_that_change(dtype, place, backend):
    d = Draft(0)
    x = d.input(d.values(np.dtype(dtype), (1, 3, 4, 4)), quantization(0.05), signature=(-1, -1, -1, 4))
    extent = d.op("MUL", d.op("SLICE", d.op("SHAPE", x, dtype=np.int32, out_type=np.int32), [1], [2]), [3, 2])
    data = d.build(d.op("RESIZE_BILINEAR", x, extent, shape=(1, 9, 8, 4), **({place: True} if place else {})))
    with litegpu.load(data, backend=backend, cpu_fallback=False, cache_dir=False) as model:
        programs = []
        for shape in [(2, 5, 6, 4), (3, 6, 5, 4), (2, 4, 6, 4)]:
            inputs = [d.values(np.dtype(dtype), shape)]
            assert_close(model(*inputs), LiteRT(data, reference=True)(inputs), 0)
            programs.append(model.report.programs_compiled)
        assert dtype == "uint8" or programs[0] == programs[-1]


def test_zero_weights_with_an_infinite_scale(backend):
    """The int16 converter leaves them after a layer that is always zero."""
    d, endless = Draft(0), quantization([np.inf] * 3)
    x = d.input(d.values(np.int16, (1, 2, 2, 4)), quantization(1e-4))
    weights, bias = d.constant(np.zeros((3, 1, 1, 4), np.int8), endless), d.constant(np.zeros(3, np.int64), endless)
    check_built(d, [d.op("LOGISTIC", d.op("CONV_2D", x, weights, bias), quant=quantization(2**-15))], backend)
