import ast
import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.vision_models import UNIT, face_bundle, fixed, redness, spots

import litegpu
from litegpu import vision
from litegpu.testing.describing import with_metadata

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FIRST, SECOND = "GPU-5fd4f087-86f3-7a43-b711-4771313afc50", "GPU-5f00aa11-0000-1111-2222-333344445555"


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run


@pytest.mark.parametrize(
    "path", sorted([*EXAMPLES.glob("*.py"), *EXAMPLES.glob("ray_parts/*.py")]), ids=lambda p: p.name
)
def test_examples_are_short_and_use_public_names(path):
    text = path.read_text()
    nodes = list(ast.walk(ast.parse(text)))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name and name.startswith("litegpu")} <= {"litegpu", "litegpu.testing"}
    assert len(text.splitlines()) < 40


def test_the_names_that_released_examples_import(photos):
    from litegpu.cli.inputs import files_in
    from litegpu.cli.labels import read_labels
    from litegpu.cli.pictures import Scaling, picture_suffixes, read_picture, to_input

    blue, *_ = (file for file in files_in(photos) if file.suffix in picture_suffixes())
    spec = SimpleNamespace(name="x", shape=(1, 2, 2, 3), dtype=np.dtype(np.float32), scale=None, zero_point=0)
    pixel = to_input(read_picture(blue), spec, Scaling(mean=[127.5], scale=[127.5]))[0, 0, 0]
    assert (pixel.tolist(), read_labels("labels.txt").for_classes(3)[2]) == ([-1, -1, 1], "blue")


def test_classify(example, classifier, photos, capsys):
    Image.new("RGB", (300, 200), "blue").save("blue.png")
    example("classify", classifier, "blue.png", "labels.txt", "out.png")
    assert capsys.readouterr().out.startswith("1.00 'blue'")
    assert [Image.open("out.png").getpixel(place) for place in ((0, 0), (200, 100))] == [(40, 44, 52), (0, 0, 255)]
    with pytest.raises(SystemExit, match="already there"):
        example("classify", classifier, "blue.png", "labels.txt", "out.png")


def test_detect_draws_the_confident_boxes(example, photos, capsys):
    found = [[[[0.1, 0.2, 0.9, 0.7], [0, 0, 1, 1]]], [[2, 1]], [[0.9, 0.2]], [2]]
    Path("model.tflite").write_bytes(with_metadata(fixed(*found), UNIT))
    Image.new("RGB", (200, 100)).save("dark.png")
    example("detect", "model.tflite", "dark.png", "labels.txt", "out.png")
    assert capsys.readouterr().out == " 90% 'blue' at [40, 10, 140, 90]\n"
    assert [Image.open("out.png").getpixel((x, 60)) for x in (0, 41, 90)] == [(0, 0, 0), (40, 100, 225), (0, 0, 0)]


def test_track_landmarks(example):
    Path("faces.task").write_bytes(face_bundle())
    vision.write_video("in.gif", [(spots((40, 24)), 0.1), (spots(), 0.1)])
    example("track_landmarks", "faces.task", "in.gif", "out.gif")
    assert [frame[..., 1].max() for frame, _ in vision.read_video("out.gif")] == [255, 0]


@pytest.mark.parametrize("video", ["out.gif", "out.mp4"])
def test_replace_background(example, photos, video):
    """The model takes whatever is red for a person, and the new background is blue."""
    Path("model.tflite").write_bytes(redness())
    Path("frames").mkdir()
    for number, edge in ((1, 16), (2, 32), (10, 48)):
        frame = Image.new("RGB", (65, 49), "lime")
        frame.paste("red", (0, 0, edge, 49))
        frame.save(f"frames/{number}.png")
    example("replace_background", "model.tflite", "frames", video, "--background", "photos/blue.png")
    strongest = [frame[24, [8, 24, 40, 58]].argmax(1).tolist() for frame, _ in vision.read_video(video)]
    assert strongest == [[0, 2, 2, 2], [0, 0, 2, 2], [0, 0, 0, 2]]
    example("replace_background", "model.tflite", video, "blurred.gif")
    assert [frame[24, 4].argmax() for frame, _ in vision.read_video("blurred.gif")] == [0] * 3


@pytest.fixture
def assigned(monkeypatch, tmp_path):
    """Two cards, which the graphics APIs number the other way round from NVIDIA's tool."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho '0, {FIRST}'\necho '1, {SECOND}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    cards = {"vk:0": SECOND, "vk:1": FIRST, "cl:0": FIRST, "cl:1": SECOND, "gl:0": ""}
    devices = [SimpleNamespace(id=k, info=SimpleNamespace(uuid=v[4:].replace("-", ""))) for k, v in cards.items()]
    return lambda visible: importlib.import_module("ray_parts.cards").assigned_device(visible, devices)


@pytest.mark.parametrize(
    ("visible", "want"), [("0", "vk:1"), ("1", "vk:0"), ("1,0", "vk:0"), (FIRST, "vk:1"), ("GPU-5F00", "vk:0")]
)
def test_rays_gpu_is_matched_by_uuid(assigned, visible, want):
    assert assigned(visible) == want


@pytest.mark.parametrize("visible", ["", "2", "-1", "GPU-5f", "GPU-abcdef"])
def test_no_other_card_is_taken_instead(assigned, visible):
    with pytest.raises(litegpu.DeviceError, match="does not pick one card"):
        assigned(visible)


def test_the_actor_keeps_to_its_assignment(assigned, classifier, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(litegpu.DeviceError, match="does not pick one card"):
        importlib.import_module("ray_parts.actor").Classifier(Path(classifier).read_bytes(), has_gpu=True)


def test_the_folder_example_in_one_process(example, classifier, photos):
    (photos / "bad.jpg").touch()
    with pytest.raises(SystemExit, match=r"bad\.jpg"):
        example("ray_folder", classifier, "photos", "out.json", "--no-ray")
    assert [row["class"] for row in json.loads(Path("out.json").read_text())] == [-1, 2, 1, 0]


@pytest.mark.sweep
def test_a_local_cluster_gives_the_single_process_results(example, classifier, photos, monkeypatch):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    example("ray_folder", classifier, "photos", "alone.json", "--no-ray")
    subprocess.run(
        [sys.executable, EXAMPLES / "ray_folder.py", classifier, "photos", "ray.json"], check=True, timeout=600
    )
    alone, cluster = (json.loads(Path(name).read_text()) for name in ("alone.json", "ray.json"))
    assert [(row["path"], row["class"], row["score"]) for row in cluster] == [
        (row["path"], row["class"], row["score"]) for row in alone
    ]


@pytest.mark.parametrize("name", ["mobilenet_v2_int8", "mobilenet_v2_uint8"])
def test_a_cat_and_an_espresso(example, shared, name, capsys):
    model, images = shared / f"models/published/{name}.tflite", shared / "images"
    for photo, best in (("chelsea.png", "'Egyptian cat'"), ("coffee.png", "'espresso'")):
        example("classify", model, images / photo, images / "imagenet_labels.txt", photo)
        assert capsys.readouterr().out.splitlines()[0].endswith(best)


@pytest.mark.sweep
def test_three_pilots(example, shared, capsys):
    files = ["models/published/ssd_mobilenet_v1_uint8.tflite", "images/pilots.jpg", "images/coco_labels.txt"]
    example("detect", *(shared / file for file in files), "out.png")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["'person'"] * 3
