"""The accuracy rule passes LiteRT's other CPU path, and fails planted faults."""

import accuracy
import numpy as np
import pytest
from reference import LiteRT

from litegpu.testing import GraphBuilder
from litegpu.tflite import read_model, write_model

KINDS = [
    "tiny_resnet8_f32",
    "torch_mobilenet_v3",
    "keras_lstm",
    "recommendation_rnn",
    "tiny_resnet8_int8",
    "keras_mobilenet_v2_dynamic_range",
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
    assert accuracy.check_model(name, data, LiteRT(data, xnnpack=True), shared) == 0
    accuracy.check_model(name, data, LiteRT(data), shared)
    with pytest.raises(AssertionError, match=name):
        accuracy.check_model(name, data, LiteRT(with_reversed_weights(data), xnnpack=True), shared)


@pytest.mark.parametrize("name", ["tflm_mnist_lstm_f32", "mww_okay_nabu_int8"])
def test_fails_lost_state(shared, name):
    data = load(shared, name)
    with pytest.raises(AssertionError, match="error"):
        accuracy.check_model(name, data, lambda inputs: LiteRT(data)(inputs), shared)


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
        accuracy.check_model(name, data, run, shared)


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
