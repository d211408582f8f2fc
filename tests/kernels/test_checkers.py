"""Whole models under the tools that hold a program to each API's specification."""

import os
import shutil

import pytest
from support.child import ROOT, python

from litegpu.testing.cases import CASES

# Each kernel family, and each way of reusing memory.
SAMPLE = [
    "arg_extremes_with_ties",
    "batch_matmul_adjoint_both",
    "cast_narrow_integers",
    "chains_of_layout_changes",
    "concatenation",
    "conv_2d_int8",
    "conv_3x3_odd_channels",
    "cumsum",
    "depthwise_odd_channels",
    "fully_connected_one_long_row",
    "gather",
    "inverted_residuals",
    "l2_normalization",
    "local_response_normalization",
    "lstm_sequence",
    "max_unpooling",
    "mediapipe_transpose_conv",
    "prelu",
    "reduce_long_rows",
    "resize_bilinear",
    "scatter_nd",
    "slice_at_run_time",
    "softmax",
    "spectrogram",
    "svdf",
    "top_k_with_ties",
    "variable_in_loop",
]
SAMPLE += [name for name, case in CASES.items() if case.family == "fused"][::4]
# For the slower checkers.
FEW = ["conv_3x3_odd_channels", "gather", "max_unpooling", "rnn_one_step", "softmax"]
CHECKED_RUN = ROOT / "tests/support/checked_run.py"


def only(name):
    return pytest.mark.parametrize("backend", [name], indirect=True)


def runs(sample):
    """A sample with the kernels of a real GPU. The sweep adds every case, for each kind of device."""
    shapes = ("software", "discrete", "small")
    swept = [pytest.param(shape, list(CASES), id=shape, marks=pytest.mark.sweep) for shape in shapes]
    return pytest.mark.parametrize("shape, names", [pytest.param("discrete", sample, id="sample"), *swept])


def missing(tool):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")


def checked(backend, shape, names, *flags, **keywords):
    """All that was printed beside the script's own lines."""
    done = python(CHECKED_RUN, backend, shape, *names, *flags, timeout=3600, **keywords)
    lines = (done.stdout + done.stderr).splitlines()
    others = [line for line in lines if line and not line.startswith("ran ")]
    assert (done.returncode, sum(line.startswith("ran ") for line in lines)) == (0, len(names)), others
    return others


@pytest.fixture
def validated(backend):
    from litegpu_vk.api import fetch_all, text, version, vk

    name = "VK_LAYER_KHRONOS_validation"
    layers = fetch_all("LayerProperties", vk.vkEnumerateInstanceLayerProperties)
    versions = [layer.specVersion for layer in layers if text(layer.layerName) == name] or missing(name)
    old = versions[0] < version(1, 3) + 255
    environment = {
        "VK_INSTANCE_LAYERS": name,
        "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT" if old else "",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
    }

    def reports(*arguments):
        lines = [line for line in checked(backend, *arguments, **environment) if "Validation" in line]
        # An old layer does not know the feature struct of cooperative matrices.
        return [line for line in lines if not (old and "VkStructureType (1000506000)" in line)]

    return reports


@only("vk")
@runs(SAMPLE)
def test_cases_pass_vulkan_validation(validated, shape, names):
    assert validated(shape, names) == []


@only("vk")
def test_a_real_model_passes_vulkan_validation(validated, shared):
    assert validated("software", [shared / "models/published/mp_face_detection_short_range.tflite"]) == []


@only("vk")
def test_vulkan_validation_sees_a_missing_barrier(validated):
    assert any(
        "SYNC-HAZARD" in line for line in validated("discrete", ["quantized_inverted_residual"], "--without-barriers")
    )


@only("gl")
@pytest.mark.parametrize("api", ["desktop", pytest.param("es", marks=pytest.mark.sweep)])
@runs(FEW)
def test_cases_raise_no_gl_error(backend, api, shape, names):
    # The plugin raises on any error that it finds, and Mesa prints even those that it would not.
    assert checked(backend, shape, names, MESA_DEBUG="1", LITEGPU_GL_API=api) == []


@pytest.fixture
def oclgrind():
    return [shutil.which("oclgrind") or missing("Oclgrind"), "--data-races", "--check-api"]


@only("cl")
@runs(FEW)
def test_cases_pass_oclgrinds_bounds_and_race_checks(backend, oclgrind, shape, names):
    assert checked(backend, shape, names, "--once", through=oclgrind) == []


@only("cl")
def test_an_index_out_of_range_reads_nothing_outside_its_tensor(backend, oclgrind):
    source = """
import litegpu, numpy as np
from litegpu.testing.cases import CASES
for name in ("gather", "gather_nd", "embedding_lookup", "scatter_nd"):
    data, inputs = CASES[name].make()
    model = litegpu.load(data, backend="cl", cpu_fallback=False)
    for index in (-(2**31), -5, 1000, 2**31 - 1):
        try:
            model(*(np.full_like(x, index) if x.dtype.name in ("int32", "int64") else x for x in inputs))
        except litegpu.InputError:
            print(model.report.device.name)
"""
    done = python("-c", source, through=oclgrind)
    assert (done.stdout.splitlines(), done.stderr) == (["Oclgrind Simulator"] * 16, "")


@pytest.mark.sweep
@only("cl")
def test_product_variants_pass_oclgrind(backend, oclgrind, tmp_path):
    log = tmp_path / "log"
    tests = [ROOT / "tests/kernels", "-k", "gives_litert_result"]
    done = python("-m", "pytest", *tests, through=[*oclgrind, "--log", log], timeout=3600, LITEGPU_TEST_BACKENDS="cl")
    assert (done.returncode, log.read_text()) == (0, ""), done.stdout
