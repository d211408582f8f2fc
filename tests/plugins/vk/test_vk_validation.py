"""The other tests of this folder, under Khronos's validation layer."""

import os
from pathlib import Path

import pytest
from support.child import python


def test_clean_under_validation(adapter):
    from litegpu_vk.api import fetch_all, text, version, vk

    name = "VK_LAYER_KHRONOS_validation"
    layers = fetch_all("LayerProperties", vk.vkEnumerateInstanceLayerProperties)
    versions = [layer.specVersion for layer in layers if text(layer.layerName) == name]
    if not versions:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the validation layer is not installed")
    # A layer older than cooperative matrices can judge neither their shaders nor their feature struct.
    old = versions[0] < version(1, 3) + 255
    chosen = "not validation and not quiet and not glsl" + (" and not matrix" if old else "")
    done = python(
        *("-m", "pytest", "-qs", Path(__file__).parent, "-k", chosen),
        VK_INSTANCE_LAYERS=name,
        VK_LAYER_ENABLES="VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT" if old else "",
        VK_KHRONOS_VALIDATION_VALIDATE_SYNC="true",
        VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC="true",
    )
    reports = [line for line in (done.stdout + done.stderr).splitlines() if "Validation" in line]
    assert [line for line in reports if not (old and "VkStructureType (1000506000)" in line)] == []
    assert done.returncode == 0, done.stdout
