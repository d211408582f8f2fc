"""Float arithmetic keeps the file's order, and its infinities and NaNs."""

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.passes import lower, specialize
from litegpu.plugin import unregister_backend
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder
from litegpu.testing.cases.control import call
from litegpu.testing.limited import register_limited
from litegpu.verify.measures import relative_error

NAN, INF, LARGEST = np.nan, np.inf, np.finfo(np.float32).max
# Adding it leaves no bits after the point.
ROUNDER = 12582912.0


def on_gpu(b, outputs, backend, **options):
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False, **options) as model:
        return model(*b.samples)


def on_host(b, outputs):
    return run_graph(specialize(lower(b.graph(*outputs)), [x.shape for x in b.samples], {}), b.samples, {})


def assert_each_close(got, want, outputs, rtol=0.0, atol=0.0):
    for one, wanted, tensor in zip(got, want, outputs, strict=True):
        np.testing.assert_allclose(one, wanted, rtol, atol, err_msg=tensor.name)


def cancelling_chains(b, count):
    x, p = b.input(4 * b.random(count)), b.input(np.resize([1, 0.5, 0], count))
    large = b.op("MUL", x, 4097.0)
    return [
        b.op("SUB", b.op("ADD", x, ROUNDER), ROUNDER),
        b.op("ADD", b.op("SUB", 1.0, p), 1e-8),
        b.op("MUL", b.op("MUL", x, 1e-30), 1e30),
        # A product that is not rounded before a sum breaks both of these.
        b.op("SUB", large, b.op("SUB", large, x)),
        b.op("SUB", b.op("MUL", x, x), b.op("SQUARE", x)),
        b.op("ADD_N", x, np.full(count, ROUNDER), np.full(count, -ROUNDER)),
    ]


@pytest.mark.parametrize("count", [16, 7])
def test_each_step_is_rounded_in_turn(count, backend):
    b = GraphBuilder()
    outputs = cancelling_chains(b, count)
    assert_each_close(on_gpu(b, outputs, backend), on_host(b, outputs), outputs)


def test_order_holds_where_the_grid_has_two_axes(backend):
    b = GraphBuilder()
    outputs = cancelling_chains(b, 701)
    try:
        got = on_gpu(b, outputs, register_limited(backend, "narrowgrid", max_work_groups=4))
    finally:
        unregister_backend("narrowgrid")
    assert_each_close(got, on_host(b, outputs), outputs)


def random_arithmetic(b):
    """Operators that every device rounds exactly, on values that stay clear of denormals."""
    x = b.input(np.concatenate([b.random(17), [NAN, INF, -INF, 0, 1, 3e38, ROUNDER]]))
    values = [x]
    for _ in range(12):
        name = str(b.rng.choice(["ADD", "ADD", "SUB", "SUB", "MUL", "MAXIMUM", "MINIMUM", "NEG", "RELU", "RELU6"]))
        # Now and then an infinity or a NaN, which would soon swamp all else.
        constants = [1e30, 4097, -3, ROUNDER, ROUNDER] * 3 + [0, INF, -INF, NAN] + [1e-8] * 3 * (name != "MUL")
        earlier = x if name == "MUL" else values[b.rng.integers(len(values))]
        operands = [values[-1], earlier if b.rng.random() < 0.4 else float(b.rng.choice(constants))]
        values.append(
            b.op(name, *(operands[:1] if name in ("NEG", "RELU", "RELU6") else operands[:: b.rng.choice([1, -1])]))
        )
    return values[4::4]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(3, 60))])
def test_random_arithmetic_with_extreme_constants(seed, backend):
    b = GraphBuilder(seed)
    outputs = [output for _ in range(5) for output in random_arithmetic(b)]
    assert_each_close(on_gpu(b, outputs, backend), on_host(b, outputs), outputs)


def test_identities_of_real_numbers_are_not_used(backend):
    b = GraphBuilder()
    x = b.input([NAN, INF, -INF, 0, 1, -2, 3e38, 5])
    outputs = []
    for y in (x, b.op("NEG", x)):
        outputs += [b.op("MUL", y, 0.0), b.op("DIV", 0.0, y), b.op("SUB", y, y), b.op("ADD", y, x)]
        outputs += [b.op("NOT_EQUAL", y, y, dtype=bool), b.op("LEAKY_RELU", y, alpha=0.0)]
    outputs.append(b.op("MUL", b.op("MUL", x, 4.0), 0.25))
    assert_each_close(on_gpu(b, outputs, backend), on_host(b, outputs), outputs)


def test_division_by_zero_stops_at_the_largest_float(backend):
    b = GraphBuilder()
    x = b.input([1.0, -1, 0, NAN])
    outputs = [b.op("DIV", x, 0.0), b.op("DIV", x, b.input(np.zeros(4)))]
    for results in (on_gpu(b, outputs, backend), on_host(b, outputs), run_litert(b.build(*outputs), b.samples)):
        assert_each_close(results, [[LARGEST, -LARGEST, NAN, NAN]] * 2, outputs)


def test_the_judge_takes_the_largest_float_for_infinity():
    want = np.float32([INF, -INF, 1])
    assert relative_error(np.float32([LARGEST, -LARGEST, 1]), want) == 0
    assert np.isnan([relative_error(np.float32(got), want) for got in ([LARGEST, LARGEST, 1], [3e38, -INF, 1])]).all()


SPECIAL = np.float32([NAN, -NAN, INF, -INF, 0, -0.0, 1, -1, 2.5, -0.25, 1e10, -1e10])
UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG LOGISTIC RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN
    SIN SQRT TANH"""
BINARY = "ADD ATAN2 DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW PRELU SQUARED_DIFFERENCE SUB"
COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"


def overflowed(arrays):
    return [np.where(np.abs(x) == LARGEST, np.copysign(INF, x), x) for x in arrays]


def assert_as_litert(b, outputs, backend):
    want = overflowed(run_litert(b.build(*outputs), b.samples))
    assert_each_close(overflowed(on_gpu(b, outputs, backend)), want, outputs, 1e-5, 1e-5)


def test_special_values_go_as_in_litert(backend):
    b = GraphBuilder()
    x, y = (b.input(each) for each in np.meshgrid(SPECIAL, SPECIAL))
    outputs = [b.op(name, x) for name in UNARY.split()] + [b.op(name, x, y) for name in BINARY.split()]
    outputs += [b.op(name, x, y, dtype=bool) for name in COMPARISONS.split()]
    outputs += [b.op("POW", x, exponent) for exponent in (0.5, -0.5, 0.25, -1.0)]
    assert_as_litert(b, outputs, backend)


def test_the_host_treats_special_values_as_litert_does():
    b = GraphBuilder()
    x, y = (b.input(each) for each in np.meshgrid(SPECIAL, SPECIAL))
    outputs = [b.op("MAXIMUM", x, y), b.op("MINIMUM", x, y), b.op("POW", x, 0.5)]
    assert_each_close(on_host(b, outputs), run_litert(b.build(*outputs), b.samples), outputs)


def test_an_index_of_an_extreme_skips_nans(backend):
    b = GraphBuilder()
    x = b.input(b.rng.choice(SPECIAL, (40, 37)))
    outputs = [
        b.op(name, x, axis, dtype=np.int32, output_type=np.int32) for name in ("ARG_MAX", "ARG_MIN") for axis in (0, 1)
    ]
    want = run_litert(b.build(*outputs), b.samples)
    for got in (on_gpu(b, outputs, backend), on_host(b, outputs)):
        np.testing.assert_equal(got, want)


def image_with_a_nan(b, channels):
    image = b.random(1, 5, 6, channels)
    image[0, 0, 0, 0] = image[0, 3, 2, -1] = NAN
    return b.input(image)


@pytest.mark.parametrize("channels", [3, 4])
def test_a_nan_reaches_all_that_is_computed_from_it(channels, backend):
    b = GraphBuilder()
    x, bias = image_with_a_nan(b, channels), b.random(channels)
    outputs = [
        b.op("L2_NORMALIZATION", x),
        b.op("SOFTMAX", x),
        b.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=channels, bias=1.0, alpha=0.5, beta=0.75),
        b.op("CONV_2D", x, b.random(channels, 3, 3, channels), bias, fused_activation_function="RELU"),
        b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, channels), bias, fused_activation_function="RELU6"),
        b.op("AVERAGE_POOL_2D", x, filter_height=2, filter_width=3),
    ]
    assert_as_litert(b, outputs, backend)


@pytest.mark.parametrize("channels", [3, 4])
def test_a_nan_reaches_nothing_else(channels, backend):
    b = GraphBuilder()
    x, spread = image_with_a_nan(b, channels), {"stride_h": 2, "stride_w": 3}
    volume, dilated = b.op("RESHAPE", x, [1, 1, 5, 6, channels]), {"dilation_h_factor": 2, "padding": "VALID"}
    outputs = [
        b.op("TRANSPOSE_CONV", [1, 10, 18, 2], b.random(2, 3, 2, channels), x, **spread),
        b.op("CONV_3D_TRANSPOSE", [1, 1, 7, 6, 2], b.random(1, 2, 1, 2, channels), volume, **dilated),
        b.op("RESIZE_BILINEAR", x, [20, 24]),
    ]
    assert_as_litert(b, outputs, backend)


def test_a_loop_to_a_tolerance_ends_where_precision_may_be_lost(backend, monkeypatch):
    def is_far(b, roots, squares):
        gaps = b.op("ABS", b.op("SUB", b.op("MUL", roots, roots), squares))
        return b.op("GREATER", b.op("REDUCE_MAX", gaps, [0]), 1e-5, dtype=bool)

    def closer(b, roots, squares):
        twice = b.op("FULLY_CONNECTED", b.op("ADD", roots, b.op("DIV", squares, roots)), np.eye(8, dtype="f"), None)
        return [b.op("MUL", b.op("RESHAPE", twice, [8]), 0.5), squares]

    monkeypatch.setattr("litegpu.runtime.steps.MAX_LOOP_TRIPS", 50)
    b = GraphBuilder()
    squares = b.input(np.abs(b.random(8)) + 1)
    data = b.build(call(b, "WHILE", [is_far, closer], squares, squares)[0])
    with litegpu.load(data, backend=backend, precision_loss_allowed=True) as model:
        np.testing.assert_allclose(model(*b.samples)[0], np.sqrt(b.samples[0]), 1e-4)
