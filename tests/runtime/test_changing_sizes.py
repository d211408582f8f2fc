"""Models whose sizes change: a few programs serve all sizes, and every result is right."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from delegated import Delegated, one_backend
from random_graph_sizes import check_other_sizes
from reference import LiteRT, run_litert
from support.models import add_to_total, dense, is_right, layer, sample, shift

import litegpu
from litegpu.compiler import Settings, compile_graph
from litegpu.compiler.binding import Binder
from litegpu.graph import ModelDef, Signature
from litegpu.passes import lower
from litegpu.plugin import GpuInfo, hookimpl, register_backend, unregister_backend
from litegpu.runtime import fitting
from litegpu.runtime.engine import start_device
from litegpu.testing import GraphBuilder, assert_close, quantization, resizable
from litegpu.testing.cases import CASES
from litegpu.tflite import write_model


def tokens(length, batch=1):
    rng = np.random.default_rng(length)
    mask = np.arange(length) <= rng.integers(length // 2, length, (batch, 1))
    return rng.integers(resizable.VOCABULARY, size=(batch, length), dtype=np.int32), mask.astype(np.float32)


@pytest.fixture
def compiled():
    """The settings of each plan that is made, and the shaders of all."""
    seen, real = mock.Mock(plans=[], shaders=set()), fitting.compile_graph

    def spy(graph, info, settings):
        plan = real(graph, info, settings)
        seen.plans.append(settings)
        seen.shaders |= set(plan.shaders)
        return plan

    with mock.patch.object(fitting, "compile_graph", spy):
        yield seen


def check_calls(data, calls, backend, compiled):
    judge = LiteRT(data)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        one = len(compiled.shaders)
        for inputs in calls:
            assert_close(model(*inputs), judge(inputs), name=f"at {inputs[0].shape}: output")
        assert model.report.programs_compiled <= len(compiled.shaders) <= 4 * one
        assert not model.report.notes


@one_backend
@pytest.mark.parametrize(
    ("name", "most"), [("published/tiny_resnet8_f32", 40), ("converted/keras_unet_dynamic_batch", 20)]
)
def test_batches(backend, shared, compiled, name, most):
    data, b = (shared / "models" / f"{name}.tflite").read_bytes(), GraphBuilder()
    side = 32 if "resnet" in name else 64
    check_calls(data, [[b.random(n, side, side, 3)] for n in range(1, most + 1)], backend, compiled)
    assert len(compiled.plans) == 3


@one_backend
def test_quantised_batches_are_exact(backend, shared):
    data, rng = (shared / "models/published/tiny_kws_int8.tflite").read_bytes(), np.random.default_rng(0)
    with litegpu.load(data, backend=backend) as model:
        samples = rng.integers(-128, 128, (10, 49, 10, 1), np.int8)
        alone = np.concatenate([model(sample[None])[0] for sample in samples])
        for batch in (3, 4, 10):
            assert_close(model(samples[:batch]), [alone[:batch]], 0)
        assert not model.report.notes


@one_backend
def test_the_delegate_follows_shape_arithmetic(backend, compiled):
    data = resizable.encoder()
    delegated, judge = Delegated(data, backend=backend), LiteRT(data)
    for inputs in map(tokens, range(20, 30)):
        assert_close(delegated(inputs), judge(inputs))
    assert len(compiled.plans) <= 3 and not delegated.left


@pytest.mark.in_turn
def test_a_hundred_lengths(backend, compiled):
    lengths = np.random.default_rng(0).permutation(100) + 1
    check_calls(resizable.encoder(), map(tokens, lengths.tolist()), backend, compiled)
    assert len(compiled.plans) <= 20


def _bag_of_words(b, x):
    return layer(b, b.op("MEAN", b.op("GATHER", b.random(50, 16), b.op("ARG_MAX", x, 2, dtype=np.int32)), [1]))


def _products_of_lengths(b, x):
    return b.op("BATCH_MATMUL", b.op("RELU", b.op("BATCH_MATMUL", x, x, adj_y=True)), x)


def _along_the_length(b, x):
    return b.op("SOFTMAX", b.op("TRANSPOSE", b.op("CUMSUM", x, 1), [0, 2, 1]))


def _summed(b, x):
    return b.op("TANH", b.op("SUM", b.op("MUL", x, x), [1]))


def _last_step(b, x):
    return layer(b, b.op("STRIDED_SLICE", x, [0, -1], [1, 0], [1, 1], shrink_axis_mask=2))


def _lengths(b, x):
    return b.op("SHAPE", x, dtype=np.int32, out_type=np.int32)


def _joined_as_by_einsum(b, x):
    return b.op("TANH", b.op("RESHAPE", x, b.op("UNSORTED_SEGMENT_PROD", _lengths(b, x), [0, 0, 1], 2), shape=(8, 16)))


def _padded_to_a_multiple(b, x):
    missing = b.op("RESHAPE", b.op("FLOOR_MOD", b.op("NEG", _lengths(b, x)), [1, 64, 1]), [3, 1])
    return b.op("PAD", x, b.op("MUL", missing, [[0, 1]]), shape=(1, 64, 16))


def _divided_by_the_length(b, x):
    return b.op("FLOOR_DIV", b.op("CAST", x, dtype=np.int32), b.op("GATHER", _lengths(b, x), 1))


def _bytes(b, x):
    return b.op("QUANTIZE", x, dtype=np.int8, quant=quantization(0.02, 5))


def _bytes_with_positions(b, x):
    table = b.constant(b.rng.integers(-128, 128, (1, 100, 16), np.int8), quantization(0.01))
    positions = b.op("SLICE", table, [0, 0, 0], _lengths(b, x), shape=x.shape)
    positions.shape_signature = (1, -1, 16)
    return b.op("ADD", _bytes(b, x), positions)


def _dilated_bytes(b, x):
    paddings = b.op("MUL", b.op("RESHAPE", b.op("GATHER", _lengths(b, x), 1), [1, 1]), [[0, 1]])
    return b.op("SPACE_TO_BATCH_ND", _bytes(b, x), [2], paddings, shape=(2, 8, 16))


def _scattered(b, x):
    rows = b.op("ARG_MAX", x, 2, dtype=np.int32, output_type=np.int32)
    return b.op("UNSORTED_SEGMENT_SUM", x, rows, 16)


def test_fusion_leaves_a_buffer_for_the_sizes():
    b, info = GraphBuilder(), GpuInfo(name="any", kind="discrete", driver_version="")
    x, *others = inputs = [b.input(b.random(20, 16)) for _ in range(10)]
    chain = functools.reduce(functools.partial(b.op, "MAXIMUM"), others, x)
    graph = lower(b.graph(chain, *(b.op("TANH", each) for each in inputs)))
    plan = compile_graph(graph, info, Settings(((20, 16),) * 10, varying=((1, 0),) * 10))
    assert Binder(plan).bind(((24, 16),) * 10)


_OVER_LENGTHS = [_bag_of_words, _products_of_lengths, _along_the_length, _summed, _last_step, _joined_as_by_einsum]
_OVER_LENGTHS += [_padded_to_a_multiple, _divided_by_the_length, _bytes_with_positions, _dilated_bytes, _scattered]


@one_backend
@pytest.mark.parametrize("define", _OVER_LENGTHS[5:])
def test_what_a_model_works_out_from_its_length(define, backend):
    b = GraphBuilder()
    data = b.build(define(b, b.input(b.random(1, 8, 16), signature=(1, -1, 16))))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for inputs in ([b.random(1, length, 16) * 40] for length in (21, 30, 19)):
            assert_close(model(*inputs), run_litert(data, inputs))
        assert not model.report.notes


@one_backend
def test_a_quantised_mean_over_any_length(backend, compiled):
    b = GraphBuilder()
    data = b.build(b.op("MEAN", _bytes(b, b.input(b.random(1, 8, 16), signature=(1, -1, 16))), [1]))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for inputs in ([b.random(1, length, 16)] for length in range(17, 32)):
            assert_close(model(*inputs), run_litert(data, inputs), 0)
    assert len(compiled.plans) <= 3


@pytest.mark.parametrize("kind", ["software", "discrete"])
@pytest.mark.parametrize("define", _OVER_LENGTHS)
def test_few_plans_serve_a_hundred_lengths(define, kind):
    b, info = GraphBuilder(), GpuInfo(name="any", kind=kind, driver_version="", subgroup_size=32)
    graph = lower(b.graph(define(b, b.input(b.random(1, 8, 16)))))
    one, plans = compile_graph(graph, info, Settings()), []
    for shapes in (((1, length, 16),) for length in range(1, 101)):
        if not any(Binder(plan).bind(shapes) for plan in plans):
            plans.append(compile_graph(graph, info, Settings(shapes, varying=((0, 1, 0),))))
    assert len(plans) <= 6
    assert len({shader for plan in (one, *plans) for shader in plan.shaders}) <= 4 * len(one.shaders)


@one_backend
def test_heights_and_widths(backend, compiled):
    b = GraphBuilder()
    sides = b.rng.integers(17, 49, (20, 2)).tolist()
    check_calls(resizable.segmenter(), [[b.random(1, *each, 3)] for each in sides], backend, compiled)
    assert len(compiled.plans) <= 5


@one_backend
def test_batch_and_length_at_once_in_half_precision(backend):
    data = resizable.encoder()
    with litegpu.load(data, backend=backend, precision_loss_allowed=True) as model:
        for inputs in (tokens(3, 3), tokens(7, 2), tokens(9, 5)):
            assert_close(model(*inputs), LiteRT(data)(inputs), 2e-2)
        assert not model.report.notes


@one_backend
def test_only_axes_that_change_are_run_time_sizes(backend, compiled):
    with litegpu.load(resizable.encoder(), backend=backend) as model:
        model(*tokens(16))
        model(*tokens(5))
    first, second = compiled.plans
    assert not first.varying and second.varying == ((0, 2), (0, 2))


@one_backend
def test_sizes_that_the_model_cannot_take_get_the_usual_error(backend):
    with litegpu.load(resizable.encoder(), backend=backend) as model:
        want = model(*tokens(200))
        with pytest.raises(
            litegpu.InputError, match=r"cannot run on inputs of shapes \[\(1, 200\), \(1, 201\)\].*\b201\b"
        ):
            model(tokens(200)[0], tokens(201)[1])
        with pytest.raises(litegpu.Error, match="GATHER"):
            model(*tokens(resizable.POSITIONS + 1))
        assert_close(model(*tokens(200)), want, 0)
        assert not model.report.notes


@one_backend
def test_a_kernels_complaint_names_the_size_of_its_call(backend):
    b = GraphBuilder()
    data = b.build(b.op("GATHER", b.input(b.random(4, 3), signature=(-1, 3)), b.input([0])))
    with litegpu.load(data, backend=backend) as model:
        for rows in (5, 9):
            with pytest.raises(litegpu.InputError, match=f"outside 0 to {rows - 1};"):
                model(b.random(rows, 3), np.array([rows], np.int32))


def test_every_way_in_shares_one_plan(backend, compiled):
    b = GraphBuilder()
    x = b.input(sample(), signature=(-1, 16))
    graph = b.graph(layer(b, x))
    data = write_model(ModelDef([graph], {"run": Signature(graph, {"x": x}, {"y": graph.outputs[0]})}))
    model, delegated = litegpu.load(data, backend=backend), Delegated(data, backend=backend)
    interpreter = litegpu.Interpreter(model_content=data, options=litegpu.Options(backend=backend))
    interpreter.allocate_tensors()

    def resized(x):
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        return [interpreter.get_tensor(interpreter.get_output_details()[0]["index"])]

    ways = [
        model,
        lambda x: model.signature("run")(x=x),
        lambda x: [y.numpy() for y in model.on_device(litegpu.to_device(x, model.report.device.id))],
        lambda x: next(model.map([x])),
        resized,
        lambda x: delegated([x]),
    ]
    for way, batch in itertools.product(ways, (2, 9)):
        assert is_right(way(sample(batch=batch)), sample(batch=batch))
    before = len(compiled.plans)
    for batch, way in enumerate(ways * 2, 10):
        assert is_right(way(sample(batch=batch)), sample(batch=batch))
    assert len(compiled.plans) == before
    model.close()


@one_backend
def test_a_cache_that_grows_is_updated_in_place(backend):
    b = GraphBuilder()
    cache = b.input(b.random(4, 8), signature=(-1, 8))
    data = b.build(b.op("DYNAMIC_UPDATE_SLICE", cache, b.input(b.random(1, 8)), b.input([0, 0])))
    with litegpu.load(data, backend=backend) as model:
        for rows in (300, 500):
            want, row = b.random(rows, 8), b.random(1, 8)
            held = litegpu.to_device(want, model.report.device.id)
            model.on_device(held, row, np.array([rows - 2, 0], np.int32), out=[held])
            want[-2] = row
            assert model.report.bytes_up < 100 and model.report.dispatches == 1
            assert_close([held.numpy()], [want], 0)


@one_backend
def test_a_count_that_depends_on_the_data_is_a_run_time_size_too(backend, compiled):
    b = GraphBuilder()
    x, scores = b.input(b.random(20, 16), signature=(-1, 16)), b.input(b.random(20), signature=(-1,))
    kept = b.op("WHERE", b.op("GREATER", scores, 0.0, dtype=bool), dtype=np.int64, shape=(1, 1))
    data = b.build(b.op("SOFTMAX", layer(b, b.op("GATHER_ND", x, kept))))
    judge = LiteRT(data)
    with litegpu.load(data, backend=backend) as model:
        programs = []
        for rows, count in [(21, 9), (22, 10), (23, 11), *zip(range(24, 64, 4), range(12, 22), strict=True), (30, 0)]:
            inputs = [b.random(rows, 16), b.rng.permutation(count - 0.5 - np.arange(rows)).astype(np.float32)]
            assert_close(model(*inputs), judge(inputs))
            programs.append(len(compiled.shaders))
        assert programs[-1] <= 4 * programs[0]


@one_backend
def test_state_outlasts_a_change_of_size(backend):
    b = GraphBuilder()
    x = b.input(sample(), signature=(-1, 16))
    data = b.build(add_to_total(b, b.op("SUM", x, [0], keep_dims=True)))
    calls = [sample(batch, batch) for batch in (2, 5, 7, 5)]
    with litegpu.load(data, backend=backend) as model:
        totals = [model(x)[0] for x in calls]
        assert not model.report.notes
    with litegpu.load(dense(dynamic=True), backend=backend) as plain:
        assert_close(totals, list(1 + np.cumsum([plain(x)[0].sum(0, keepdims=True) for x in calls], 0)))


@one_backend
@pytest.mark.parametrize(
    "limits",
    [{"max_storage_buffers": 3}, {"max_work_groups": 5}, {"max_submission_work": 3000}, {"max_buffer_bytes": 4096}],
)
def test_at_a_devices_limits(backend, limits):
    context, b = start_device(litegpu.Options(backend=backend)), GraphBuilder()
    x, y = (b.input(b.random(2, 16), signature=(-1, 16)) for _ in "xy")
    data = b.build(b.op("SOFTMAX", layer(b, b.op("MUL", x, y))), b.op("SUB", x, y))
    with (
        mock.patch.object(context, "info", replace(context.info, **limits)),
        litegpu.load(data, backend=backend) as model,
    ):
        for batch in (17, 30, 64, 50):
            inputs = [b.random(batch, 16) for _ in "xy"]
            assert_close(model(*inputs), LiteRT(data)(inputs))
            assert not model.report.cpu_ops and not model.report.notes


@one_backend
@pytest.mark.parametrize("hook", ["litegpu_passes", "litegpu_kernels"])
def test_a_plugins_passes_and_kernels_get_known_shapes(backend, hook):
    shapes = []

    def own_pass(graph):
        shapes.append(graph.inputs[0].shape)
        return graph

    def own_kernel(emitter, node):
        shapes.append(node.input(0).shape)
        raise litegpu.plugin.Unsupported("it only looks")

    given = [own_pass] if hook == "litegpu_passes" else {"FULLY_CONNECTED": own_kernel}
    name = register_backend(type("Looking", (), {hook: staticmethod(hookimpl(lambda: given))}))
    try:
        with litegpu.load(dense(dynamic=True), backend=backend) as model:
            for batch in (3, 4):
                assert is_right(model(sample(batch=batch)), sample(batch=batch))
            assert any("needs known shapes" in note or "need known shapes" in note for note in model.report.notes)
    finally:
        unregister_backend(name)
    assert shapes == [(2, 16), (3, 16), (4, 16)] and {type(n) for shape in shapes for n in shape} == {int}


@one_backend
def test_a_registered_operator_gets_known_shapes(backend):
    b = GraphBuilder()
    with litegpu.load(b.build(shift(b, b.input(sample(), signature=(-1, 16)), 1)), backend=backend) as model:
        assert_close(model(sample(batch=5)), [sample(batch=5) + 1], 0)
        assert model.report.notes == ["each size is compiled anew, since a registered operator needs known shapes"]


@one_backend
def test_programs_outlast_the_sizes_that_are_dropped_but_not_the_model(backend, monkeypatch, nothing_left_over):
    monkeypatch.setattr("litegpu.runtime.runner._MOST_SHAPES_KEPT", 1)
    context = start_device(litegpu.Options(backend=backend))
    alive = len(context.alive)
    with litegpu.load(dense(dynamic=True), backend=backend, cache_dir=False) as model:
        for batch in (3, 20):
            model(sample(batch=batch))
        count = model.report.programs_compiled
        for batch in (4, 21, 5, 22):
            assert is_right(model(sample(batch=batch)), sample(batch=batch))
        assert model.report.programs_compiled == count
    assert len(context.alive) == alive


@one_backend
@pytest.mark.cached_plans
def test_a_cached_plan_serves_other_sizes_too(backend, compiled, tmp_path):
    data, counts = resizable.encoder(), []
    for lengths in ([21], [21, 23]):
        with litegpu.load(data, backend=backend, cache_dir=tmp_path) as model:
            for inputs in map(tokens, lengths):
                assert_close(model(*inputs), LiteRT(data)(inputs))
        counts.append(len(compiled.plans))
    assert counts == [2, 2]


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_operator_cases_at_other_sizes(backend, name):
    data, inputs = CASES[name].make()
    check_other_sizes(data, inputs, litegpu.Options(backend=backend), 0, 1e-4, count=3)
