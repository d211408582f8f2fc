"""MediaPipe's models, against what its Tasks answer in 1.5. benchmarks/vision_agreement.py compares in full."""

import os

import numpy as np
import pytest
from vision_cases import CASES

BACKENDS = os.environ.get("LITEGPU_TEST_BACKENDS", "gl,cl,vk").split(",")
# Each kernel costs up to a second on PoCL, so by default only Vulkan runs these.
pytestmark = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "vk")) for name in BACKENDS], indirect=True
)

LANDMARKS = {
    "face landmarks": ("astronaut.png", [1, 33, 152], [[224.1, 131.2, -23.3, 194.6, 100.9, 3.9, 221.3, 175.5, 8.7]]),
    "poses": ("astronaut.png", [0, 11], [[222.7, 127.9, -425.1, 306.3, 256.5, -84.8]]),
    "hands": (
        "pilots.jpg",
        [0, 8],
        [
            [119.7, 412.9, 0.0, 171.3, 428.8, 0.9],
            [277.3, 297.2, 0.0, 251.7, 283.3, -6.4],
            [362.0, 404.5, 0.0, 386.7, 446.6, -15.3],
            [442.6, 428.5, 0.0, 409.5, 452.3, -1.4],
        ],
    ),
}


@pytest.mark.parametrize("name", LANDMARKS)
def test_landmarks(load_on_each, shared, name):
    photo, points, want = LANDMARKS[name]
    task = load_on_each(CASES[name].model(shared / "models/published"), max_results=len(want))
    result = task(shared / "images" / photo)
    found = np.array([subject[points].ravel() for subject in result.landmarks])
    apart = np.abs(found - want).reshape(-1, 3).max(0)
    assert (apart < [0.5, 0.5, 2]).all(), apart
    if name == "hands":
        assert [each.label for each in result.detections] == ["Right", "Left"] * 2


def test_a_mask_a_class_and_boxes(load_on_each, shared):
    def answer(model, photo):
        return load_on_each(shared / f"models/published/{model}.tflite")(shared / "images" / photo)

    assert answer("mp_selfie_segmentation", "astronaut.png").mask.sum() == pytest.approx(143046, rel=1e-3)
    assert answer("mobilenet_v1_025_f32", "coffee.png").classes[0].label == "espresso"
    found = [each for each in answer("ssd_mobilenet_v1_uint8", "pilots.jpg").detections if each.score > 0.6]
    assert [each.label for each in found] == ["person"] * 3
    assert sorted(each.box[0] for each in found) == pytest.approx([32, 179, 346], abs=6)
