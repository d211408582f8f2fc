"""The accuracy rule passes LiteRT's other CPU path, and fails planted faults."""

import accuracy
import numpy as np
import pytest
from reference import LiteRT

from litegpu.testing import GraphBuilder, quantization
from litegpu.tflite import read_model, write_model
from litegpu.verify import answers
from litegpu.verify.measures import Distance, relative_error
from litegpu.verify.reference import NumPy, cpu_results

KINDS = [
    "tiny_resnet8_f32",
    "torch_mobilenet_v3",
    "keras_lstm",
    "recommendation_rnn",
    "tiny_resnet8_int8",
    "ssd_mobilenet_v1_uint8",
    "movenet_lightning_int8",
    "mww_okay_nabu_int8",
]


def load(shared, name):
    data = next(shared.glob(f"models/*/{name}.tflite")).read_bytes()
    return accuracy.expose_state(data) if name.startswith("mww") else data


def with_reversed_weights(data):
    model = read_model(data)
    nodes = [node for node in model.subgraphs[0].nodes if node.op in ("CONV_2D", "FULLY_CONNECTED")]
    weights = nodes[0].input(1)
    weights.data = weights.data[::-1]
    return write_model(model)


@pytest.mark.parametrize("name", KINDS)
def test_passes_litert_and_fails_wrong_weights(shared, name):
    data = load(shared, name)
    is_quantized = accuracy.truth_of(name, data, shared).is_quantized
    assert accuracy.check_model(name, data, LiteRT(data, xnnpack=True, reference=is_quantized), shared) == 0
    accuracy.check_model(name, data, LiteRT(data), shared, fp16=is_quantized)
    with pytest.raises(AssertionError, match=name):
        accuracy.check_model(name, data, LiteRT(with_reversed_weights(data), xnnpack=True), shared)


@pytest.mark.parametrize("name", ["tflm_mnist_lstm_f32", "mww_okay_nabu_int8"])
def test_fails_lost_state(shared, name):
    data = load(shared, name)
    with pytest.raises(AssertionError, match="error"):
        accuracy.check_model(name, data, lambda inputs: LiteRT(data)(inputs), shared, fp16="int8" in name)


def test_integers_must_be_equal_unless_precision_may_be_lost():
    b = GraphBuilder()
    x = b.input(np.zeros((50, 20), np.int8), quantization(0.1))
    real = b.op("EXP", b.op("DEQUANTIZE", x, dtype=np.float32))
    data = b.build(b.op("ADD", x, x, quant=quantization(0.3)), b.op("QUANTIZE", real, dtype=np.int8, quant=x.quant))

    def with_one_step_off(position):
        def run(inputs):
            outputs = LiteRT(data, reference=True)(inputs)
            outputs[position][0, 0] ^= 1
            return outputs

        return run

    with pytest.raises(AssertionError, match=r"output 0 has share of wrong elements 0\.001, limit 0"):
        accuracy.check_model("sum", data, with_one_step_off(0), None)
    accuracy.check_model("sum", data, with_one_step_off(0), None, fp16=True)
    # Float arithmetic leads to the other.
    accuracy.check_model("sum", data, with_one_step_off(1), None)


def test_survives_a_softmax_on_which_the_reference_aborts():
    b = GraphBuilder()
    data = b.build(
        b.op("SOFTMAX", b.input(np.zeros((1, 2000), np.int8), quantization(1e-3)), quant=quantization(2**-8, -128))
    )
    assert accuracy.truth_of("flat", data, None).cpu.defining is None


def test_fails_another_top_class(shared):
    name = "mobilenet_v2_uint8"
    data = load(shared, name)
    judge = LiteRT(data, xnnpack=True)

    def run(inputs):
        (scores,) = judge(inputs)
        runner_up = np.argsort(scores[0])[-3]
        scores[0, runner_up] = scores.max() + 1
        return [scores]

    with pytest.raises(AssertionError, match="top class"):
        accuracy.check_model(name, data, run, shared, fp16=True)


def test_float_limits():
    b = GraphBuilder()
    data = b.build(b.op("ABS", b.input(b.random(1, 9)), shape=(1, 9)))

    def check(factor, name="small", **options):
        def run(inputs):
            return [np.abs(inputs[0]) * np.float32(factor)]

        return accuracy.check_model(name, data, run, None, **options)

    assert check(1.00005, shapes=[(3, 9)]) == pytest.approx(5e-5, rel=0.05)
    check(1.0005, "mp_pose_landmark_lite")
    check(1.01, fp16=True)
    for factor, fp16 in [(1.0002, False), (1.03, True), (np.nan, True)]:
        with pytest.raises(AssertionError):
            check(factor, fp16=fp16)


def test_photos_fill_either_layout(shared):
    def first(name, shape):
        return accuracy.sample_inputs(name, load(shared, name), shared, [shape])[0][0]

    last, planar = first("tiny_resnet8_f32", (2, 32, 48, 3)), first("torch_mobilenet_v3", (2, 3, 32, 48))
    np.testing.assert_array_equal(planar.transpose(0, 2, 3, 1), last)
    assert 0 <= last.min() < 0.1 < 0.9 < last.max() <= 1
    assert not np.array_equal(last[0], last[1])


def hybrid(b, x):
    weights = b.rng.integers(-127, 128, (24, x.shape[-1]), np.int8)
    return b.op("FULLY_CONNECTED", x, b.constant(weights, quantization(b.rng.uniform(0.001, 0.01, 24))), None)


def test_quantised_weights_are_judged_as_floats_on_a_twin():
    b = GraphBuilder()
    table = b.constant(b.rng.integers(-127, 128, (16, 32), np.int8), quantization(0.01))
    rows = b.op("EMBEDDING_LOOKUP", b.input([1, 2, 3]), table, dtype=np.float32, shape=(3, 32))
    data = b.build(hybrid(b, b.op("TANH", hybrid(b, rows))))
    truth = accuracy.truth_of("hybrid", data, None)
    assert truth.cpu.on_twin and not truth.is_quantized
    assert accuracy.check_model("hybrid", data, NumPy(read_model(data).subgraphs[0]), None) < 1e-6
    # On the file itself LiteRT rounds the activations.
    with pytest.raises(AssertionError, match=r"limit 0\.0001"):
        accuracy.check_model("hybrid", data, LiteRT(data), None)


def test_the_twin_of_a_layer_in_float16_rounds_only_its_result():
    b = GraphBuilder()
    x, stored = b.random(3, 32).astype(np.float16), b.rng.integers(-127, 128, (16, 32), np.int8)
    data = b.build(b.op("FULLY_CONNECTED", b.input(x), b.constant(stored, quantization(2**-6)), None))
    cpu = cpu_results(read_model(data).subgraphs[0], [[x]], data=data)
    assert cpu.on_twin
    for ((got,),) in cpu.paths.values():
        np.testing.assert_allclose(got, x.astype(np.float64) @ stored.T / 64, rtol=2**-10)


@pytest.mark.parametrize(
    ("error", "spread", "limit", "verdict"),
    [
        (2e-4, 0, 1e-4, "wrong"),
        (0.02, 0.01, 0.03, "ok"),
        (0.04, 0.01, 0.03, "wrong"),
        (0.14, 0.3, 0.15, "ok"),
        (0.19, 0.3, 0.15, "cannot_tell"),
        (0.95, 0.3, 0.15, "wrong"),
        (0.19, np.inf, 1e-4, "wrong"),
        (np.nan, 0.3, 0.15, "wrong"),
    ],
)
def test_a_limit_widens_only_so_far(error, spread, limit, verdict):
    distance = Distance.widened(error, 1e-4, spread)
    assert distance.limit == pytest.approx(limit)
    assert [name for name in ("ok", "cannot_tell", "wrong") if getattr(distance, name)] == [verdict]


def test_infinities_must_stand_where_the_judges_do():
    want = np.array([1, np.inf, np.nan])
    assert relative_error([1.5, np.inf, np.nan], want) == 0.5
    assert np.isnan([relative_error(got, want) for got in ([1, -np.inf, np.nan], [1, np.inf, 0], [np.inf] * 3)]).all()


def test_faint_detections_are_compared_by_rank():
    def found(score):
        return [[np.array([[[0, 0, 1, 1.0]]]), np.zeros((1, 1)), np.full((1, 1), score), np.ones(1)]]

    assert answers.score_gap(found(0.1), found(0.4), range(4)) == pytest.approx(0.3)
