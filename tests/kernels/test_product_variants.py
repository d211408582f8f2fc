"""Every kind of variant of the product kernels, also those that only a big GPU would choose."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import BACKENDS
from reference import run_litert
from support.lanes import emulated_lanes
from support.variants import KINDS, SEEDS, use_variants

import litegpu
from litegpu.api.inspection import dispatches
from litegpu.compiler import fusion
from litegpu.kernels import convolution
from litegpu.kernels.product import dense
from litegpu.kernels.product.costs import Size
from litegpu.kernels.product.lanes import Lanes
from litegpu.kernels.product.variants import for_processors, ranked
from litegpu.plugin import GpuInfo, unregister_backend
from litegpu.testing import GraphBuilder, assert_close, quantization, register_limited, resizable
from litegpu.testing.poison import run_poisoned


def conv(b):
    x = b.input(b.random(2, 9, 7, 24))
    y = b.op("CONV_2D", x, b.random(40, 3, 3, 24), b.random(40), padding="SAME", fused_activation_function="RELU")
    return b.op("ADD", y, b.input(b.random(2, 9, 7, 40)))


def odd_conv(b):
    x = b.input(b.random(1, 15, 13, 6))
    return b.op("CONV_2D", x, b.random(34, 5, 5, 3), b.random(34), padding="SAME", stride_h=2, stride_w=2)


def separable(b):
    x = b.input(b.random(1, 7, 9, 136))
    y = b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, 136), b.random(136), padding="SAME", depth_multiplier=1)
    y = b.op("PRELU", y, b.random(1, 1, 136))
    return b.op("CONV_2D", y, b.random(36, 1, 1, 136), b.random(36), padding="SAME")


def transposed(b):
    x = b.input(b.random(1, 6, 5, 48))
    return b.op("TRANSPOSE_CONV", [1, 12, 10, 36], b.random(36, 3, 3, 48), x, padding="SAME", stride_h=2, stride_w=2)


def scores(b):
    return b.op("BATCH_MATMUL", b.input(b.random(3, 37, 132)), b.input(b.random(3, 33, 132)), adj_y=True)


def odd_matmul(b):
    return b.op("BATCH_MATMUL", b.input(b.random(2, 131, 35)), b.input(b.random(2, 131, 39)), adj_x=True)


def constant_matmul(b):
    return b.op("BATCH_MATMUL", b.input(b.random(2, 19, 28)), b.random(28, 20))


PROBLEMS = [conv, odd_conv, separable, transposed, scores, odd_matmul]
PAIRS = [(problem, kind) for problem in PROBLEMS for kind in ("direct", "tiled", "split")]
PAIRS += [(separable, kind) for kind in KINDS if "staged" in kind]


def run_variant(monkeypatch, problem, kind, seed, **options):
    use_variants(monkeypatch, kind, seed)
    b = GraphBuilder()
    data = b.build(problem(b))
    with litegpu.load(data, cpu_fallback=False, **options) as model:
        return run_poisoned(model, b.samples), run_litert(data, b.samples), model.report


@pytest.mark.in_turn
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("problem", "kind"), PAIRS, ids=lambda value: getattr(value, "__name__", value))
def test_variant_gives_litert_result(monkeypatch, backend, problem, kind, seed):
    got, want, report = run_variant(monkeypatch, problem, kind, seed, backend=backend)
    assert_close(got, want)
    assert report.dispatches == 1 + (kind == "split") + (problem is separable and "staged" not in kind)


@pytest.mark.parametrize("kind", ["direct", "tiled"])
def test_an_infinity_at_the_end_of_the_depth_stays_one(monkeypatch, backend, kind):
    def overflowing(b):
        right = b.random(132, 36)
        right[-1] = np.inf
        return b.op("BATCH_MATMUL", b.input(b.random(37, 132)), b.input(right))

    (got,), (want,), _ = run_variant(monkeypatch, overflowing, kind, 0, backend=backend)
    assert np.array_equal(got, np.copysign(np.inf, want))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("problem", [conv, odd_conv, separable, transposed, constant_matmul])
def test_matrix_units(monkeypatch, matrix_device, problem, seed):
    got, want, _ = run_variant(monkeypatch, problem, "matrix", seed, device=matrix_device, precision_loss_allowed=True)
    assert_close(got, want, 3e-3)


def long_dense(b):
    return b.op("GELU", b.op("FULLY_CONNECTED", b.input(b.random(21, 1040)), b.random(70, 1040) / 32, b.random(70)))


def one_matrix_twice(b):
    x, weights = b.input(b.random(19, 136)), b.constant(b.random(136, 136) / 12)
    return b.op("FULLY_CONNECTED", b.op("FULLY_CONNECTED", x, weights, None), weights, None)


IN_LANES = [(conv, "lanes"), (odd_conv, "deep lanes"), (transposed, "deep lanes"), (constant_matmul, "lanes")]
IN_LANES += [(long_dense, "deep lanes"), (long_dense, "split lanes"), (one_matrix_twice, "lanes")]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("problem", "kind"), IN_LANES, ids=lambda value: getattr(value, "__name__", value))
def test_matrix_units_in_known_lanes(monkeypatch, lanes_backend, problem, kind, seed):
    options = {"backend": lanes_backend, "precision_loss_allowed": True, "cache_dir": False}
    got, want, report = run_variant(monkeypatch, problem, kind, seed, **options)
    assert_close(got, want, 3e-3)
    assert problem is not one_matrix_twice or report.weight_bytes < 1.1 * 2 * 136 * 136


def test_known_lanes_take_sizes_at_run_time(monkeypatch, lanes_backend):
    def lanes_first(size, info):
        variants = ranked(size, replace(info, kind="discrete"), 1000)
        return [each for each in variants if isinstance(each, Lanes)][:1] or for_processors(size, info)

    monkeypatch.setattr(fusion, "ranked", lanes_first)
    data, compiled = resizable.encoder(length=40), []
    with litegpu.load(data, backend=lanes_backend, precision_loss_allowed=True, cache_dir=False) as model:
        for length in (41, 37, 50, 33):
            inputs = [np.arange(length, dtype=np.int32)[None] % 7, np.float32([np.arange(length) < length - 3])]
            assert_close(model(*inputs), run_litert(data, inputs), 3e-3)
            compiled.append(model.report.programs_compiled)
        assert {each.name for each in dispatches(model) if "lanes_mad" in each.source} == {"dense", "attention"}
    assert compiled[1] == compiled[-1]


@pytest.mark.skipif("vk" not in BACKENDS, reason="the lanes are emulated for Vulkan alone")
@pytest.mark.parametrize(("result", "used"), [("c", True), ("c.xzyw", False), ("undeclared", False)])
def test_lanes_are_used_only_if_they_multiply_rightly(monkeypatch, result, used):
    def lanes_if_offered(size, info):
        return [Lanes(2, 1, 1, 2, 1, 1, 1, 1)] if info.matrix_lanes else for_processors(size, info)

    monkeypatch.setattr(fusion, "ranked", lanes_if_offered)
    b = GraphBuilder()
    data = b.build(constant_matmul(b))
    with (
        emulated_lanes(result, "tried") as backend,
        litegpu.load(data, backend=backend, precision_loss_allowed=True, cache_dir=False) as model,
    ):
        assert_close(model(*b.samples), run_litert(data, b.samples), 3e-3)
        assert any("lanes_mad" in each.source for each in dispatches(model)) == used


def assert_nans_stay_in_their_rows(**where):
    b = GraphBuilder()
    values = b.random(32, 32)
    values[[3, 20], [5, 31]] = np.nan
    x = b.input(values)
    for _ in range(3):
        x = b.op("FULLY_CONNECTED", x, b.random(32, 32) / 6, None)
    with litegpu.load(b.build(x), precision_loss_allowed=True, **where) as model:
        assert np.array_equal(np.isnan(model(values)[0]), np.isnan(values).any(1, keepdims=True).repeat(32, 1))


def test_a_nan_survives_being_stored_as_a_half(backend):
    assert_nans_stay_in_their_rows(backend=backend, inference_priority="min_memory_usage")


def test_a_nan_survives_matrix_units(monkeypatch, matrix_device):
    use_variants(monkeypatch, "matrix", 0)
    assert_nans_stay_in_their_rows(device=matrix_device)


@pytest.mark.parametrize(("worth_a_copy", "count"), [(0, 2), (1 << 17, 1)])
def test_a_large_image_with_channels_first_is_gathered_once(monkeypatch, backend, worth_a_copy, count):
    monkeypatch.setattr(dense, "_WORTH_A_COPY", worth_a_copy)
    b = GraphBuilder()
    x = b.op("TRANSPOSE", b.input(b.random(1, 8, 5, 6)), [0, 2, 3, 1])
    data = b.build(b.op("CONV_2D", x, b.random(36, 1, 3, 8), b.random(36), padding="SAME"))
    with litegpu.load(data, backend=backend, cpu_fallback=False, cache_dir=False) as model:
        assert_close(run_poisoned(model, b.samples), run_litert(data, b.samples))
        assert model.report.dispatches == count


def test_large_int8_weights_stay_bytes(backend):
    b = GraphBuilder()
    weights = b.rng.integers(-127, 128, (1026, 1028), np.int8)
    scales = b.rng.uniform(0.01, 0.02, 1026).astype(np.float32)
    x, bias = b.input(b.random(3, 1028)), b.random(1026)
    data = b.build(b.op("FULLY_CONNECTED", x, b.constant(weights, quantization(scales)), bias))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), [(b.samples[0] @ (weights * scales[:, None]).T + bias).astype(np.float32)])
        assert model.report.weight_bytes < 1.05 * weights.size


@pytest.mark.parametrize(
    ("size", "padding", "half"), [(7, "SAME", False), (7, "SAME", True), (4, "SAME", True), (3, "VALID", True)]
)
def test_first_layer_with_widened_channels(monkeypatch, backend, size, padding, half):
    monkeypatch.setattr(convolution, "_WORTH_WIDENING", 0)
    b = GraphBuilder()
    x = b.input(b.random(2, 13, 14, 3))
    y = b.op("CONV_2D", x, b.random(10, size, size, 3), b.random(10), padding=padding, stride_h=2, stride_w=2)
    data = b.build(y)
    with litegpu.load(data, backend=backend, cpu_fallback=False, precision_loss_allowed=half) as model:
        assert_close(run_poisoned(model, b.samples), run_litert(data, b.samples), 3e-3 if half else 1e-4)
        assert model.report.dispatches == 2


@pytest.mark.parametrize(("problem", "kind"), [(separable, "staged early"), (conv, "direct"), (odd_conv, "tiled")])
def test_weights_that_halves_hold_exactly(monkeypatch, backend, problem, kind):
    random = GraphBuilder.random
    monkeypatch.setattr(GraphBuilder, "random", lambda *args: random(*args).astype(np.float16).astype(np.float32))
    got, want, _ = run_variant(monkeypatch, problem, kind, 0, backend=backend)
    assert_close(got, want)


def test_a_small_depthwise_layer_waits_for_many_taps_at_once(backend):
    b = GraphBuilder()
    x = b.input(b.random(1, 6, 7, 12))
    data = b.build(
        b.op("DEPTHWISE_CONV_2D", x, b.random(1, 5, 5, 12), b.random(12), padding="SAME", depth_multiplier=1)
    )
    register_limited(backend, "card", kind="discrete", thread_registers=0)
    try:
        with litegpu.load(data, backend="card") as model:
            assert_close(run_poisoned(model, b.samples), run_litert(data, b.samples))
            assert "arrived" in dispatches(model)[0].source
    finally:
        unregister_backend("card")


@pytest.mark.parametrize(("registers", "offered"), [(0, True), (256, False), (64, False)])
def test_weights_are_fetched_early_only_where_registers_are_no_concern(registers, offered):
    info = GpuInfo(name="card", kind="discrete", driver_version="1", thread_registers=registers)
    variants = ranked(Size(1, 196, 96, 24, 1, 18, 4, 2, False), info, 100_000)
    assert any(each.early for each in variants) == offered


def test_a_long_product_is_split_even_where_the_host_launches_its_join():
    info = GpuInfo(name="card", kind="discrete", driver_version="1", compute_units=132, max_work_group_size=1024)
    assert ranked(Size(1, 49, 4608, 512, 3, 0, 4, 4, False), replace(info, shared_memory_bytes=49152))[0].split > 1
