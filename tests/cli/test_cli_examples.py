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
from PIL import Image, ImageSequence

import litegpu
from litegpu.testing import GraphBuilder

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FIRST, SECOND = "GPU-5fd4f087-86f3-7a43-b711-4771313afc50", "GPU-5f00aa11-0000-1111-2222-333344445555"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_classify(classifier, photos, capsys):
    arguments = [classifier, "photos/blue.png", "labels.txt", "out.png"]
    example("classify").main(arguments)
    assert capsys.readouterr().out.startswith("100% 'blue'")
    drawn = Image.open("out.png")
    assert (drawn.getpixel((200, 200)), drawn.getpixel((750, 70))) == ((0, 0, 255), (70, 130, 180))
    with pytest.raises(SystemExit, match="already there"):
        example("classify").main(arguments)


def test_detect_draws_the_confident_boxes(save, photos, capsys):
    b = GraphBuilder()
    b.input(np.zeros((1, 16, 16, 3), np.uint8))
    found = [[[[0.1, 0.2, 0.9, 0.7], [0, 0, 1, 1]]], [[2, 1]], [[0.9, 0.2]], [2]]
    model = save(b, *(b.constant(np.array(each, np.float32)) for each in found))
    Image.new("RGB", (200, 100)).save("dark.png")
    example("detect").main([model, "dark.png", "labels.txt", "out.png"])
    assert capsys.readouterr().out == " 90% 'blue' at [40, 10, 140, 90]\n"
    assert [Image.open("out.png").getpixel((x, 60)) for x in (0, 40, 90)] == [(0, 0, 0), (220, 20, 60), (0, 0, 0)]


@pytest.fixture
def replace_background(save, photos):
    """The model takes whatever is red for a person, and the new background is blue."""
    b = GraphBuilder()
    weights, bias = np.float32([40, 0, 0]).reshape(1, 1, 1, 3), np.float32([-20])
    model = save(b, b.op("LOGISTIC", b.op("CONV_2D", b.input(b.random(1, 16, 16, 3)), weights, bias, padding="SAME")))
    Path("frames").mkdir()
    for number, edge in ((1, 16), (2, 32), (10, 48)):
        frame = Image.new("RGB", (65, 49), "lime")
        frame.paste("red", (0, 0, edge, 49))
        frame.save(f"frames/{number}.png")
    main = example("replace_background").main
    return lambda source, target: main([model, source, target, "--background", "photos/blue.png"])


def strongest_channels(frames):
    return [[int(np.argmax(frame.convert("RGB").getpixel((x, 24)))) for x in (8, 24, 40, 58)] for frame in frames]


GROWING = [[0, 2, 2, 2], [0, 0, 2, 2], [0, 0, 0, 2]]


def test_backgrounds_of_folders_and_gifs(replace_background):
    replace_background("frames", "out.gif")
    assert strongest_channels(ImageSequence.Iterator(Image.open("out.gif"))) == GROWING
    replace_background("out.gif", "again")
    assert strongest_channels(map(Image.open, sorted(Path("again").iterdir()))) == GROWING


@pytest.mark.parametrize("video", ["out.mp4", "out.webm"])
def test_backgrounds_of_videos(replace_background, video):
    pytest.importorskip("av")
    replace_background("frames", video)
    replace_background(video, "out.gif")
    assert strongest_channels(ImageSequence.Iterator(Image.open("out.gif"))) == GROWING
    assert [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("out.gif"))] == [40] * 3


@pytest.fixture
def assigned(monkeypatch, tmp_path):
    """Two cards, which the graphics APIs number the other way round from NVIDIA's tool."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho '0, {FIRST}'\necho '1, {SECOND}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    cards = {"vk:0": SECOND, "vk:1": FIRST, "cl:0": FIRST, "cl:1": SECOND, "gl:0": ""}
    devices = [SimpleNamespace(id=k, info=SimpleNamespace(uuid=v[4:].replace("-", ""))) for k, v in cards.items()]
    return lambda visible: example("ray_folder").assigned_device(visible, devices)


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
        example("ray_folder").Classifier(Path(classifier).read_bytes(), has_gpu=True)


def test_the_folder_example_in_one_process(classifier, photos):
    (photos / "bad.jpg").touch()
    with pytest.raises(SystemExit, match=r"bad\.jpg"):
        example("ray_folder").main([classifier, "photos", "out.json", "--no-ray"])
    assert [row["class"] for row in json.loads(Path("out.json").read_text())] == [-1, 2, 1, 0]


@pytest.mark.sweep
def test_a_local_cluster_gives_the_single_process_results(classifier, photos, monkeypatch):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    example("ray_folder").main([classifier, "photos", "alone.json", "--no-ray"])
    subprocess.run(
        [sys.executable, EXAMPLES / "ray_folder.py", classifier, "photos", "ray.json"], check=True, timeout=600
    )
    alone, cluster = (json.loads(Path(name).read_text()) for name in ("alone.json", "ray.json"))
    assert [(row["path"], row["class"], row["score"]) for row in cluster] == [
        (row["path"], row["class"], row["score"]) for row in alone
    ]


@pytest.mark.parametrize("name", ["mobilenet_v2_int8", "mobilenet_v2_uint8"])
def test_a_cat_and_an_espresso(shared, name):
    classify, images = example("classify"), shared / "images"
    names = classify.read_labels(images / "imagenet_labels.txt").for_classes(1001)
    with litegpu.load(shared / f"models/published/{name}.tflite") as model:
        scores = [classify.classify(model, classify.read_picture(images / f)) for f in ("chelsea.png", "coffee.png")]
    assert [names[each.argmax()] for each in scores] == ["Egyptian cat", "espresso"]


@pytest.mark.sweep
def test_three_pilots(shared, capsys):
    files = ["models/published/ssd_mobilenet_v1_uint8.tflite", "images/pilots.jpg", "images/coco_labels.txt"]
    example("detect").main([*(str(shared / file) for file in files), "out.png"])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["'person'"] * 3
