"""Whole models and every operator case, through LiteRT's interpreter with the delegate."""

import numpy as np
import pytest
from accuracy import check_model, expose_state
from ai_edge_litert.interpreter import Interpreter
from delegated import Delegated
from ops.test_host_models import files
from ops.test_host_ops import judge

import litegpu
from litegpu.testing import assert_close, networks
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model

SUITE = [
    "mp_face_detection_short_range",
    "mp_selfie_segmentation",
    "mp_face_landmark",
    "mp_iris_landmark",
    "mp_palm_detection_full",
    "mp_hand_landmark_full",
    "mp_pose_landmark_full",
    "deeplabv3_257_f32",
]
QUICK = [(SUITE[0], False), (SUITE[0], True), (SUITE[1], False)]


def check_whole(name, data, shared, backend, fp16):
    model = Delegated(data, backend=backend, precision_loss_allowed=fp16, cpu_fallback=False)
    check_model(name, data, model, shared, fp16)
    report = model.delegate.report
    assert report.device.backend == backend
    assert report.dispatches and not report.cpu_ops
    assert [op["op_name"] for op in model.interpreter._get_ops_details()].count("DELEGATE") == 1


@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("name", "fp16"),
    [
        pytest.param(name, fp16, marks=() if (name, fp16) in QUICK else pytest.mark.sweep)
        for name in SUITE
        for fp16 in (False, True)
    ],
)
def test_suite_model(name, fp16, backend, shared):
    check_whole(name, (shared / "models/published" / f"{name}.tflite").read_bytes(), shared, backend, fp16)


@pytest.mark.sweep
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50"])
def test_built_suite_model(name, fp16, backend):
    check_whole(name, getattr(networks, name)(), None, backend, fp16)


@pytest.mark.sweep
@pytest.mark.parametrize("path", files("models/published", "models/converted"))
def test_every_model(path, backend, shared):
    data = (shared / path).read_bytes()
    model = Delegated(data, backend=backend)
    check_model(path, data, model, shared)
    assert not model.left


@pytest.mark.sweep
def test_streaming_state(backend, shared):
    name = "models/published/mww_okay_nabu_int8.tflite"
    data = expose_state((shared / name).read_bytes())
    check_model(name, data, Delegated(data, backend=backend, cpu_fallback=False), shared)


@pytest.mark.sweep
def test_dynamic_batch(backend, shared):
    name = "models/converted/keras_unet_dynamic_batch.tflite"
    data = (shared / name).read_bytes()
    (image,) = read_model(data).subgraphs[0].inputs
    model = Delegated(data, backend=backend, cpu_fallback=False)
    for batch in (2, 3, 1):
        check_model(name, data, model, shared, shapes=[(batch, *image.shape[1:])])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "path", ["converted/keras_two_signatures", "published/lyra_quantizer", "published/toy_llm_kv_cache"]
)
def test_every_signature(path, backend, shared):
    data = (shared / "models" / f"{path}.tflite").read_bytes()
    ours, theirs = Delegated(data, backend=backend, cpu_fallback=False).interpreter, Interpreter(model_content=data)
    rng = np.random.default_rng(0)
    for key, signature in read_model(data).signatures.items():
        inputs = {
            name: np.asarray(rng.normal(size=t.shape) if t.dtype.kind == "f" else rng.integers(2, 16, t.shape), t.dtype)
            for name, t in signature.inputs.items()
        }
        got, want = (interpreter.get_signature_runner(key)(**inputs) for interpreter in (ours, theirs))
        for name in want:
            assert_close(got[name], want[name], name=f"{key}: {name}")


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_case(name, backend):
    data, inputs = CASES[name].make()
    quantized = [tensor.quant is not None for tensor in read_model(data).subgraphs[0].outputs]
    model = Delegated(data, backend=backend)
    for want in judge(data, inputs, 3):
        assert_close(model(inputs), want, quantized=quantized)
    with litegpu.load(data, backend=backend) as alone:
        alone(*inputs)
        # What runs on the device alone does so here.
        assert {op.index for op in alone.report.gpu_ops if not op.subgraph}.isdisjoint(
            op.index for op in model.delegate.report.cpu_ops if not op.subgraph and "LiteRT keeps" not in op.reason
        )
