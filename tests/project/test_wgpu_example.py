"""The example backend, registered in process. scripts/check_wgpu_example tests it as an installed package."""

import importlib
import os
from pathlib import Path

import pytest
from accuracy import check_model

import litegpu
from litegpu.plugin import register_backend, unregister_backend
from litegpu.testing import networks
from litegpu.testing.conformance import run_conformance

QUICK = "mp_face_detection_short_range"
OTHERS = [
    *("mp_face_landmark", "mp_iris_landmark", "mp_palm_detection_full", "mp_hand_landmark_full"),
    *("mp_pose_landmark_full", "mp_selfie_segmentation", "deeplabv3_257_f32", "mobilenet_v2", "resnet50"),
]


@pytest.fixture(scope="module")
def wgpu():
    pytest.importorskip("wgpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[2] / "examples" / "litegpu-wgpu")
        name = register_backend(importlib.import_module("litegpu_wgpu.plugin"))
        try:
            if not any(device.backend == name for device in litegpu.devices()):
                (pytest.fail if os.environ.get("CI") else pytest.skip)("no wgpu device")
            yield name
        finally:
            unregister_backend(name)


def test_the_words_that_it_lowers_itself(wgpu):
    checks = run_conformance(wgpu, select=["language/integers", "language/nan_and_infinity"]).checks
    assert [(check.status, check.detail) for check in checks] == [("passed", "")] * 2


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (QUICK, {}),
        # It cannot time kernels, so there is nothing to tune by.
        (QUICK, {"inference_priority": "min_latency", "precision_loss_allowed": True}),
        *(pytest.param(name, {}, marks=pytest.mark.sweep) for name in OTHERS),
    ],
)
def test_suite_model(name, fields, wgpu, shared):
    built = getattr(networks, name, None)
    data = built() if built else (shared / "models" / "published" / f"{name}.tflite").read_bytes()
    with litegpu.load(data, backend=wgpu, cpu_fallback=False, **fields) as model:
        half = model.options.precision_loss_allowed
        check_model(name, data, lambda inputs: model(*inputs), shared, fp16=half)
