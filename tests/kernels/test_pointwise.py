"""What the operator cases leave out: accuracy at the ends of the range, integer limits, and run-time errors."""

import math

import numpy as np
import pytest

import litegpu
from litegpu.passes import lower, specialize
from litegpu.plugin import unregister_backend
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.limited import register_limited
from litegpu.testing.poison import run_poisoned

INT32 = np.iinfo(np.int32)


def on_gpu(b, outputs, backend):
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        return run_poisoned(model, b.samples)


def on_host(b, outputs):
    """The NumPy operators, which other tests hold to LiteRT, also take types that LiteRT does not."""
    graph = specialize(lower(b.graph(*outputs)), [x.shape for x in b.samples], {})
    return run_graph(graph, b.samples, {})


def long(values):
    return np.array(values, np.int64)


def test_functions_are_accurate_at_every_size(backend):
    sizes = np.concatenate([np.geomspace(1e-20, 1e30, 500), np.linspace(0.01, 9, 498), [0]])
    b = GraphBuilder()
    x = b.input(np.concatenate([sizes, -sizes]))
    wide, size = b.samples[0].astype(np.float64), b.op("ABS", x)
    erfc = np.vectorize(math.erfc)
    with np.errstate(all="ignore"):
        # Each has its operator, its exact value, and the size below which its error is absolute.
        table = [
            (b.op("TANH", x), np.tanh(wide), 0),
            (b.op("ELU", x), np.where(wide < 0, np.expm1(wide), wide), 0),
            (b.op("LOGISTIC", x), 1 / (1 + np.exp(-wide)), 0.01),
            (b.op("GELU", x), wide * erfc(-wide / math.sqrt(2)) / 2, 0.5),
            (
                b.op("GELU", x, approximate=True),
                wide / (1 + np.exp(-1.5957691216 * wide - 0.0713548163 * wide**3)),
                0.5,
            ),
            (b.op("SIN", x), np.sin(wide), 0.01),
            (b.op("COS", x), np.cos(wide), 0.01),
            (b.op("LOG", size), np.log(np.abs(wide)), 0),
            (b.op("STABLEHLO_CBRT", x), np.cbrt(wide), 0),
            (b.op("ATAN2", x, b.input(np.full(wide.shape, -1.5))), np.arctan2(wide, -1.5), 0),
            (b.op("POW", size, 0.25), np.abs(wide) ** 0.25, 0),
        ]
    for got, (tensor, want, floor) in zip(on_gpu(b, [row[0] for row in table], backend), table, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=2e-6 * floor, err_msg=tensor.name)


def test_powers_of_special_values(backend):
    b = GraphBuilder()
    bases = b.input([[-np.inf], [-2], [-1], [-0.5], [0], [0.5], [1], [2], [np.inf]])
    outputs = [b.op("POW", bases, b.input([-np.inf, -3, -2, -0.5, 0, 0.5, 2, 3, 1e10, np.inf, np.nan]))]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs), 1e-6)


def test_floor_of_a_quotient_is_exact(backend):
    b = GraphBuilder()
    divisors = np.array([0.1, -0.3, 3, 7, -41, 1e-3, 49], np.float32)
    x, y = b.input(np.arange(-300, 301, dtype=np.float32)[:, None] * divisors), b.input(divisors)
    outputs = [b.op("FLOOR_DIV", x, y), b.op("FLOOR_MOD", x, y), b.op("FLOOR_MOD", b.input([[1e30], [-3e9]]), y)]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs), 0)


def test_whole_quotients_and_powers_come_out_whole(backend):
    b = GraphBuilder()
    counts, divisors = np.arange(-100, 100)[:, None], np.arange(1, 65)
    x, exponents = b.input((counts * divisors).astype(np.float32)), np.arange(8)
    results = [b.op("DIV", x, b.input(divisors * 1.0)), b.op("DIV", b.input(41.0 * counts), 41.0)]
    results.append(b.op("POW", b.input([[2.0], [-3], [10]]), b.input(exponents * 1.0)))
    got = on_gpu(b, [b.op("CAST", result, dtype=np.int32) for result in results], backend)
    assert (got[0] == counts).all() and (got[1] == counts).all()
    assert (got[2] == np.array([[2], [-3], [10]]) ** exponents).all()


@pytest.mark.parametrize(("width", "scales", "block"), [(128, (), 0), (127, (301,), 0), (128, (301, 4), 32)])
def test_quantised_table_stays_in_bytes(width, scales, block, backend):
    b = GraphBuilder()
    quant = quantization(b.rng.integers(1, 99, scales) / 1024, 0 if scales else 5, block_size=block)
    table = b.constant(b.rng.integers(-127, 128, (301, width)).astype(np.int8), quant)
    outputs = [b.op("EMBEDDING_LOOKUP", b.input([300, 0, 17]), table, dtype=np.float32, shape=(3, width))]
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, b.samples), on_host(b, outputs), 1e-6)
        assert model.report.weight_bytes < 2 * table.size


@pytest.mark.parametrize("dtype", [np.int8, np.int32, pytest.param(np.int16, marks=pytest.mark.sweep)])
def test_integers_wrap_at_their_own_width(dtype, backend):
    limits, b = np.iinfo(dtype), GraphBuilder()
    values = np.array([limits.min, limits.min + 1, -100, -7, -1, 1, 3, 100, limits.max], dtype)
    x, y = b.input(values[:, None]), b.input(values)
    names = ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", "RIGHT_SHIFT")
    outputs = [*(b.op(name, x, y) for name in names), b.op("ABS", b.op("STABLEHLO_SHIFT_LEFT", x, y))]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs))


def test_unsigned_words(backend):
    b = GraphBuilder()
    x = b.input(np.array([0, 1, 2**31, 2**32 - 256, 12345], np.uint32))
    shifted = b.op("RIGHT_SHIFT", x, np.array([0, 40, 31, 4, 2], np.uint32))
    outputs = [b.op("BITWISE_XOR", shifted, x), b.op("CAST", b.op("CAST", x, dtype=np.float32), dtype=np.uint32)]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs))


def test_rounding_to_float16(backend):
    b = GraphBuilder()
    edges = [0, 1 + 2**-11, 1 + 3 * 2**-11, -(2**-25), 3 * 2**-25, 6.1e-5, 65519, 65520, -1e9, np.inf, np.nan]
    x = b.input(np.concatenate([edges, b.random(50)]))
    outputs = [b.op("CAST", b.op("CAST", x, dtype=np.float16), dtype=np.float32)]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs), 0)


def test_scales_for_each_channel(backend):
    b = GraphBuilder()
    x, outputs = b.input(4 * b.random(3, 5)), []
    for quant in (quantization([0.1, 0.02, 0.5], [3, -4, 0], 0), quantization([0.1, 0.2, 0.3, 0.01, 1], 0, 1)):
        stored = b.input(b.rng.integers(-128, 128, (3, 5)).astype(np.int8), quant)
        outputs += [b.op("QUANTIZE", x, dtype=np.int8, quant=quant), b.op("DEQUANTIZE", stored, dtype=np.float32)]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs), 1e-6)


def test_masks_and_quantisation_fuse_with_their_producer(backend):
    b = GraphBuilder()
    x = b.op("TANH", b.input(b.random(3, 8)))
    mask = b.op("LOGICAL_NOT", b.op("GREATER", x, 0.25, dtype=bool))
    kept = b.op("ADD", b.op("SELECT_V2", mask, x, 0.5), b.op("CAST", mask, dtype=np.float32))
    output = b.op("QUANTIZE", kept, dtype=np.int8, quant=quantization(0.02, -3))
    with litegpu.load(b.build(output), backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), on_host(b, [output]))
        assert model.report.dispatches == 1


def test_layout_changes_are_read_in_place(backend):
    b = GraphBuilder()
    x = b.op("DEPTH_TO_SPACE", b.input(b.random(1, 3, 5, 16)), block_size=2)
    output = b.op("NEG", b.op("TILE", b.op("GATHER", x, [3, 2], axis=3), [2, 1, 1, 1]))
    with litegpu.load(b.build(output), backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), on_host(b, [output]), 0)
        assert model.report.dispatches == 1


@pytest.fixture
def short_loops(backend):
    yield register_limited(backend, "shortloops", max_loop_trips=100)
    unregister_backend("shortloops")


def test_scatter_longer_than_a_thread_may_loop(short_loops):
    b = GraphBuilder()
    outputs = [b.op("SCATTER_ND", b.input(b.rng.integers(0, 4, (37, 1))), b.input(b.random(37, 3)), long([4, 3]))]
    with litegpu.load(b.build(*outputs), backend=short_loops, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, b.samples), on_host(b, outputs), 1e-6)
        assert model.report.dispatches == 3


def test_strided_slice_indexed_at_run_time(backend):
    b = GraphBuilder()
    x, begin = b.input(b.random(4, 3, 5, 6)), b.input([-1, 0, 0, 0, -9])
    masks = {"shrink_axis_mask": 0b10001, "ellipsis_mask": 0b10, "new_axis_mask": 0b100}
    outputs = [b.op("STRIDED_SLICE", x, begin, begin, [1, 1, 1, -2, 1], begin_mask=0b1000, end_mask=0b1000, **masks)]
    assert_close(on_gpu(b, outputs, backend), on_host(b, outputs), 0)


def _table(b, *shape):
    return b.input(b.random(*shape))


# For each: the operator on `x`, a value of `x` that is fine, values that are not, and part of the message.
FAULTS = {
    "gather": (lambda b, x: b.op("GATHER", _table(b, 5, 4), x), [4, 0], [[5, 0], [0, -1], [INT32.max] * 2], "0 to 4"),
    "gather_nd": (lambda b, x: b.op("GATHER_ND", _table(b, 5, 3), x), [4, 2], [[0, 3], [INT32.min, 0]], "index"),
    "scatter": (lambda b, x: b.op("SCATTER_ND", x, _table(b, 2), [3]), [[2], [0]], [[[3], [0]], [[0], [-1]]], "index"),
    "segments": (lambda b, x: b.op("UNSORTED_SEGMENT_SUM", _table(b, 2), x, 3), [2, -1], [[3, 0]], "index"),
    "slice": (lambda b, x: b.op("SLICE", _table(b, 5, 3), x, [2, 3]), [3, 0], [[4, 0], [0, 1], [-1, 0]], "outside"),
    "row": (lambda b, x: b.op("STRIDED_SLICE", _table(b, 5, 3), x, x, [1], shrink_axis_mask=1), [-2], [[5]], "outside"),
    "division": (lambda b, x: b.op("DIV", 7, x), [2, -3], [[2, 0]], "division by zero"),
    "modulo": (lambda b, x: b.op("FLOOR_MOD", 7, x), [2, -3], [[0, 1]], "division by zero"),
    "power": (lambda b, x: b.op("POW", 3, x), [0, 4], [[1, -1]], "negative power"),
    "long_index": (lambda b, x: b.op("GATHER", _table(b, 5, 4), x), long([4]), [[2**32 + 1], [-(2**32)]], "0 to 4"),
    "long_start": (lambda b, x: b.op("SLICE", _table(b, 5), x, long([2])), long([3]), [[2**32]], "outside"),
    "long_division": (lambda b, x: b.op("FLOOR_DIV", long(2**40), x), long([2**32]), [[0]], "division by zero"),
    "long_power": (lambda b, x: b.op("POW", long(3), x), long([2**31]), [[-(2**32)]], "negative power"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_bad_values_raise_and_the_next_call_works(name, backend):
    define, good, bad_values, message = FAULTS[name]
    b = GraphBuilder()
    outputs = [define(b, b.input(good))]
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        for bad in bad_values:
            with pytest.raises(litegpu.InputError, match=message):
                model(np.array(bad, b.samples[0].dtype), *b.samples[1:])
            assert_close(run_poisoned(model, b.samples), on_host(b, outputs), 1e-6)
