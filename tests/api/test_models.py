"""Whole models on each backend, against LiteRT. Most take too long on software drivers for the default run."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from accuracy import check_model, expose_state
from ai_edge_litert.interpreter import Interpreter
from conftest import BACKENDS, SHARED

import litegpu
from litegpu.backend.choice import find_devices
from litegpu.compiler import Settings, compile_graph
from litegpu.passes import lower
from litegpu.testing import assert_close, networks
from litegpu.tflite import read_model
from litegpu.verify.reference import LiteRT
from litegpu.verify.subject import Subject
from litegpu.verify.twin import rounds_activations

BUILT = {"built_mobilenet_v2": networks.mobilenet_v2, "built_resnet50": networks.resnet50}
SUITE = [
    "mp_face_detection_short_range",
    "mp_face_landmark",
    "mp_iris_landmark",
    "mp_palm_detection_full",
    "mp_hand_landmark_full",
    "mp_pose_landmark_full",
    "mp_selfie_segmentation",
    "deeplabv3_257_f32",
    *BUILT,
]
FILES = {path.stem: path for kind in ("published", "converted") for path in (SHARED / "models" / kind).glob("*.tflite")}
MODELS = sorted({*SUITE, *FILES})
# Each kernel costs up to a second on PoCL, so by default every backend runs these, and only Vulkan the whole suite.
QUICK = ("mp_face_detection_short_range", "tiny_resnet8_int8", "tflm_mnist_lstm_f32")


def models(names, quick=()):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.sweep] * (n not in quick)) for n in names]
    )


@cache
def _built(name):
    return BUILT[name]()


@pytest.fixture
def data(name, request):
    if name in BUILT:
        return _built(name)
    return next(request.getfixturevalue("shared").glob(f"models/*/{name}.tflite")).read_bytes()


def check(name, data, backend, half=False):
    with litegpu.load(data, backend=backend, cpu_fallback=False, precision_loss_allowed=half) as model:
        check_model(name, data, lambda inputs: model(*inputs), SHARED if SHARED.is_dir() else None, fp16=half)
        assert [op.op for op in model.report.cpu_ops] == []


@pytest.mark.in_turn
@models(MODELS, QUICK)
def test_model(name, data, backend):
    check(name, data, backend)


@models(MODELS)
def test_model_in_half_precision(name, data, backend):
    check(name, data, backend, half=True)


@pytest.mark.parametrize("backend", ["vk"] if "vk" in BACKENDS else [], indirect=True)
@pytest.mark.parametrize(("name", "half"), [*((n, False) for n in SUITE if n not in QUICK), (SUITE[0], True)])
def test_suite(name, half, data, backend):
    check(name, data, backend, half)


@pytest.mark.parametrize("name", SUITE)
def test_dispatches_and_arena(name, data, backend):
    """Planned but not compiled: for this device, and as for a large card."""
    graph = lower(read_model(data).subgraphs[0])
    own = find_devices(backend)[0].info
    for info in (own, replace(own, kind="discrete", compute_units=128)):
        plan = compile_graph(graph, info, Settings())
        (batch,) = plan.steps
        alignment = max(info.offset_alignment, 16)
        peak = max(
            sum(-(-block.size // alignment) * alignment for block in plan.blocks if block.first <= step <= block.last)
            for step in {block.first for block in plan.blocks}
        )
        assert sum(plan.arena) <= 1.15 * peak
        assert name != "mp_face_detection_short_range" or len(batch.launches) <= 45


@models(["mww_okay_nabu_int8"])
def test_streaming_state_and_its_reset(name, data, backend, shared):
    data = expose_state(data)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for _ in range(2):
            check_model(name, data, lambda inputs: model(*inputs), shared)
            model.reset()


def has_integer_activations(name):
    return name in FILES and any(map(rounds_activations, read_model(FILES[name].read_bytes()).subgraphs[0].walk()))


def check_bits(data, backend, calls=32):
    """On noise, with the state on show. A detector's boxes are floats, which are judged elsewhere."""
    data, rng = expose_state(data), np.random.default_rng(0)
    graph = read_model(data).subgraphs[0]

    def noise(tensor):
        if tensor.dtype.kind == "f":
            return rng.uniform(-1, 1, tensor.shape).astype(tensor.dtype)
        return rng.integers(0, 256, tensor.shape).astype(tensor.dtype)

    boxes = Subject(data).detection_outputs[:1]
    reference = LiteRT(data, reference=True)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for _ in range(calls):
            inputs = list(map(noise, graph.inputs))
            for position, (got, want) in enumerate(zip(model(*inputs), reference(inputs), strict=True)):
                assert_close(got, want, 1e-5 if position in boxes else 0, name=f"output {position}")


@models(filter(has_integer_activations, MODELS), ["tflm_micro_speech_int8", "mww_okay_nabu_int8"])
def test_integer_model_gives_the_reference_bits(name, data, backend):
    check_bits(data, backend)


@pytest.mark.sweep
def test_resnet50_gives_the_reference_bits(backend, shared, tmp_path):
    fill, skeleton = shared / "large" / "fill", shared / "large" / "resnet50_int8.tflite.npz"
    subprocess.run([sys.executable, fill, "--seeded", tmp_path, skeleton], check=True)
    check_bits((tmp_path / "resnet50_int8.tflite").read_bytes(), backend)


def varies(name):
    inputs = read_model(FILES[name].read_bytes()).subgraphs[0].inputs
    return any(-1 in (tensor.shape_signature or ()) for tensor in inputs)


@models(filter(varies, sorted(FILES)))
def test_three_shapes(name, data, backend, shared):
    inputs = read_model(data).subgraphs[0].inputs
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for factor in (2, 1, 3):
            axes = [zip(tensor.shape, tensor.shape_signature or tensor.shape, strict=True) for tensor in inputs]
            shapes = [[size * factor if declared == -1 else size for size, declared in pairs] for pairs in axes]
            model.reset()
            check_model(name, data, lambda arrays: model(*arrays), shared, shapes=shapes)


@models(["keras_two_signatures", "lyra_quantizer", "toy_llm_kv_cache"], quick=["keras_two_signatures"])
def test_every_signature(name, data, backend):
    judge, rng = Interpreter(model_content=data), np.random.default_rng(0)

    def sample(tensor):
        values = rng.normal(size=tensor.shape) if tensor.dtype.kind == "f" else rng.integers(2, 16, tensor.shape)
        return np.asarray(values, tensor.dtype)

    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert len(model.signatures) == 2
        for key, signature in read_model(data).signatures.items():
            inputs = {label: sample(tensor) for label, tensor in signature.inputs.items()}
            want = judge.get_signature_runner(key)(**inputs)
            got = dict(zip(signature.graph.outputs, model.signature(key)(**inputs), strict=True))
            for label, tensor in signature.outputs.items():
                assert_close(got[tensor], want[label], name=f"{key}: {label}")


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("keras_lstm_dynamic_batch_flex", "FlexTensorListReserve FlexTensorListSetItem FlexTensorListStack"),
    ],
)
def test_one_error_lists_every_missing_operator(data, missing):
    with pytest.raises(litegpu.UnsupportedError, match=r"Reconvert|register_op") as refusal:
        litegpu.load(data)
    assert [op for op in missing.split() if op not in str(refusal.value)] == []
