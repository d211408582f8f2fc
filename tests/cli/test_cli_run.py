import shutil
from pathlib import Path

import numpy as np
import pytest
from reference import run_litert

from litegpu.testing import GraphBuilder, assert_close


def test_a_picture_gets_its_label_and_the_device_is_named(cli, classifier, photos, one_backend):
    done = cli("run", classifier, photos / "green.png", "--labels", "labels.txt", "--top", 1)
    assert done.code == 0
    assert "green" in done.out and "blue" not in done.out
    assert f"Ran on {one_backend}:" in done.out and "(pixel - 0) / 255" in done.out


def test_a_folder_goes_on_past_unreadable_files(cli, classifier, photos):
    (photos / "deep").mkdir()
    (photos / "blue.png").rename(photos / "deep" / "BLUE.PNG")
    (photos / "cut.png").write_bytes((photos / "red.png").read_bytes()[:50])
    for name in ("empty.jpg", "phone.HEIC", "notes.txt", "._red.png"):
        (photos / name).touch()
    done = cli("run", classifier, photos, "--labels", "labels.txt", "-o", "out", "--json")
    assert done.code == 1
    best = {Path(each["input"]).name: each["top"][0]["label"] for each in done.json["results"]}
    assert best == {"BLUE.PNG": "blue", "green.png": "green", "red.png": "red"}
    assert [Path(each["input"]).name for each in done.json["failed"]] == ["cut.png", "empty.jpg", "phone.HEIC"]
    assert "3 of 6 files" in done.err and "cut.png" in done.err
    assert np.load("out/deep/BLUE.PNG.npz")["output_0"].argmax() == 2


def test_outputs_are_not_overwritten_unasked(cli, classifier, photos):
    Path("out").mkdir()
    Path("out/red.png.npz").write_text("mine")
    cli("run", classifier, photos, "-o", "out").assert_refused("red.png.npz", "--overwrite")
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
    assert cli("run", classifier, photos, "-o", "out", "--overwrite").code == 0
    assert np.load("out/red.png.npz")["output_0"].argmax() == 0


def test_results_that_would_meet_are_refused(cli, classifier, photos):
    shutil.copy(photos / "blue.png", "red.png")
    cli("run", classifier, "red.png", photos / "red.png", "-o", "out", "--overwrite").assert_refused("both")
    cli("run", classifier, photos, "-o", "all.npz").assert_refused("name a folder")


@pytest.mark.parametrize("output", ["photos", "photos/results"])
def test_earlier_results_are_not_taken_for_inputs(cli, classifier, photos, output):
    for _ in range(2):
        done = cli("run", classifier, photos, "-o", output, "--overwrite", "--json")
        assert (done.code, len(done.json["results"])) == (0, 3)


def test_several_inputs_come_as_files_or_as_one_archive(cli, save):
    b = GraphBuilder()
    x, y = b.random(2, 3), b.random(2, 3)
    model = save(b, b.op("SUB", b.input(x, name="x"), b.input(y, name="y")))
    np.save("x.npy", x.astype(np.float64))
    np.save("y.npy", y)
    np.savez("named.npz", y=y, x=x)
    np.savez("numbered.npz", input_1=y, input_0=x, expected_0=x)
    np.savez("plain.npz", x, y)
    for number, files in enumerate([["x.npy", "y.npy"], ["named.npz"], ["numbered.npz"], ["plain.npz"]]):
        assert cli("run", model, *files, "-o", f"{number}.npy").code == 0
        assert_close(np.load(f"{number}.npy"), run_litert(Path(model).read_bytes(), [x, y])[0])
    np.savez("wrong.npz", x=x, z=y)
    cli("run", model, "wrong.npz").assert_refused("'y'", "x, z")
    cli("run", model, "x.npy").assert_refused("one file for each")


def test_bad_requests_get_one_message(cli, classifier, photos, save):
    red = photos / "red.png"
    np.save("shape.npy", np.zeros((16, 16, 3), np.float32))
    np.save("type.npy", np.zeros((1, 16, 16, 3), np.uint8))
    np.save("pickled.npy", np.array([{}]))
    Path("text.npy").write_text("1 2 3")
    Path("two.txt").write_text("a\nb\n")
    cli("run", "nowhere.tflite", red).assert_refused("nowhere.tflite")
    cli("run", red, red).assert_refused("red.png")
    cli("run", classifier, "nowhere.png").assert_refused("nowhere.png")
    cli("run", classifier).assert_refused("give a picture")
    cli("run", classifier, "shape.npy").assert_refused("[1, 16, 16, 3]", "batch")
    cli("run", classifier, "type.npy").assert_refused("float32", "uint8")
    cli("run", classifier, "pickled.npy").assert_refused("pickled.npy")
    cli("run", classifier, "text.npy").assert_refused("no NumPy file")
    cli("run", classifier, red, "--backend", "metal").assert_refused("unknown backend 'metal'")
    cli("run", classifier, red, "--labels", "two.txt").assert_refused("2 labels", "3 classes")
    cli("run", classifier, red, "--mean", "1,2").assert_refused("--mean")
    cli("run", classifier, red, "--scale", "0").assert_refused("--scale")
    cli("run", classifier, red, "--signature", "encode").assert_refused("no signature 'encode'")
    cli("run", classifier, red, "-o", "two.txt/out.npz").assert_refused("not a folder")
    b = GraphBuilder()
    unknown = save(b, b.op("CUSTOM:Mystery", b.input(b.random(1, 16, 16, 3)), shape=(1,)), name="unknown.tflite")
    cli("run", unknown, red).assert_refused("Mystery")


def test_each_file_starts_from_fresh_state(cli, shared):
    np.save("a.npy", np.random.default_rng(0).random((1, 28, 28), np.float32))
    shutil.copy("a.npy", "b.npy")
    done = cli("run", shared / "models/published/tflm_mnist_lstm_f32.tflite", "a.npy", "b.npy", "--json")
    first, second = (each["outputs"][0]["values"] for each in done.json["results"])
    assert first == second


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["mobilenet_v2_int8", "mobilenet_v2_uint8", "mobilenet_v1_025_f32"])
def test_published_classifiers(cli, shared, name):
    images = shared / "images"
    arguments = [images / "chelsea.png", images / "coffee.png", "--labels", images / "imagenet_labels.txt", "--json"]
    cat, coffee = cli("run", shared / f"models/published/{name}.tflite", *arguments).json["results"]
    assert cat["top"][0]["label"] in ("Egyptian cat", "tabby", "tiger cat")
    assert coffee["top"][0]["label"] == "espresso"
