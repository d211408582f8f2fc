"""`litegpu run` with drawings, tables, videos and sound."""

import csv
import json
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.vision_models import colour_map, face_bundle, labelled_colours, red_finder, spot_marker, spots

from litegpu import vision
from litegpu.testing import GraphBuilder
from litegpu.testing.describing import labelled_output, sound_input, with_metadata, zipped

MOVING = [spots((40, 24)), spots((44, 24)), spots()]


@pytest.fixture(autouse=True)
def files(one_backend):
    models = {"faces.task": face_bundle(), "finder.tflite": red_finder(), "map.tflite": colour_map()}
    for name, data in models.items():
        Path(name).write_bytes(data)
    Image.fromarray(spots((40, 24))).save("one.png")
    Image.fromarray(spots()).save("none.png")


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_boxes_masks_and_landmarks_are_drawn(cli):
    done = cli("run", "finder.tflite", "one.png", "-o", "boxes.png")
    assert done.code == 0 and "28, 12, 60, 44" in done.out
    assert [Image.open("boxes.png").getpixel((x, 40)) for x in (20, 28, 40, 60)] == [(0, 0, 0), (220, 20, 60)] * 2
    Image.fromarray(spots((60, 40), side=40)).save("large.png")
    assert "red" in cli("run", "map.tflite", "large.png", "-o", "mask.png").out
    assert [Image.open("mask.png").getpixel(place) for place in ((80, 60), (20, 80))] == [(115, 77, 49), (0, 0, 0)]
    assert cli("run", "faces.task", "one.png", "none.png", "-o", "drawn/{}.png").code == 0
    assert (0, 255, 127) in [Image.open("drawn/one.png.png").getpixel((43, y)) for y in range(42, 46)]
    assert not np.asarray(Image.open("drawn/none.png.png")).any()


def test_tables(cli):
    assert cli("run", "faces.task", "one.png", "none.png", "-o", "r.csv").code == 0
    found, nothing = rows_of("r.csv")
    assert (found["input"], found["label"], round(float(found["x0"]) - float(found["left"]))) == ("one.png", "face", 1)
    assert (nothing["input"], nothing["label"]) == ("none.png", "")
    done = cli("run", "finder.tflite", "one.png", "-o", "r.json", "--json")
    (result,) = json.loads(Path("r.json").read_text())["results"]
    assert result == done.json["results"][0] and result["detections"][0]["box"] == pytest.approx([28, 12, 60, 44])
    assert result["top"][0]["box"] == pytest.approx([12 / 96, 28 / 128, 44 / 96, 60 / 128])
    assert cli("run", "faces.task", "one.png", "-o", "r.npz").code == 0
    assert np.load("r.npz")["points"].shape == (1, 468, 3)


def test_what_looks_like_a_formula_stays_text(cli):
    Path("model.tflite").write_bytes(labelled_colours('=HYPERLINK("a","b")\n-2+3\n@x,"y"'))
    Image.new("RGB", (4, 4), (255, 99, 0)).save("+1.png")
    assert cli("run", "model.tflite", "+1.png", "--mean", 510, "--scale", 255, "-o", "r.csv").code == 0
    rows = rows_of("r.csv")
    assert [row["label"] for row in rows] == ['\'=HYPERLINK("a","b")', "'-2+3", '\'@x,"y"']
    assert (rows[0]["input"], rows[0]["score"]) == ("'+1.png", "-1")


@pytest.mark.parametrize(("source", "target"), [("in.gif", "out.mp4"), ("in.mkv", "out.gif")])
def test_every_frame_of_a_video_is_run(cli, source, target):
    vision.write_video(source, [(frame, 0.1) for frame in MOVING])
    done = cli("run", "faces.task", source, "-o", target)
    assert done.code == 0 and "0.20 0.30 nothing found" in " ".join(done.out.split())
    assert [frame[..., 1].max() > 100 for frame, _ in vision.read_video(target)] == [True, True, False]
    cli("run", "faces.task", source, "-o", "r.csv")
    assert [(row["time"], row["label"]) for row in rows_of("r.csv")] == [("0", "face"), ("0.1", "face"), ("0.2", "")]
    cli("run", "finder.tflite", source, "-o", "r.npz")
    assert np.load("r.npz")["output_1"].shape == (3, 1, 256, 1)
    cli("run", "faces.task", source, "-o", "r.png").assert_refused("several frames")


def write_tone(path, rate, seconds):
    """A second of silence, and then 1 kHz on the left channel alone."""
    left = (
        np.sin(2 * np.pi * 1000 * np.arange(int(rate * seconds)) / rate)
        * 32000
        * (np.arange(int(rate * seconds)) >= rate)
    )
    with wave.open(path, "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(np.stack([left, 0 * left], 1).astype("<i2").tobytes())


def test_sound_is_resampled_and_windowed(cli):
    """The model measures a second's 1 kHz and 2 kHz, if it gets 8,000 samples a second."""
    b = GraphBuilder()
    waves = np.sin(2 * np.pi * np.outer([1000, 2000], np.arange(8000)) / 8000) / 4000
    model = b.build(b.op("FULLY_CONNECTED", b.input(b.random(1, 8000)), waves, None))
    Path("bare.tflite").write_bytes(model)
    Path("tones.tflite").write_bytes(
        with_metadata(model, sound_input(8000), [labelled_output()], {"labels.txt": "low\nhigh"})
    )
    write_tone("tone.wav", 44100, 2.5)
    (result,) = cli("run", "tones.tflite", "tone.wav", "--json").json["results"]
    assert [each["time"] for each in result["frames"]] == [0, 1, 2] and result["top"][0]["label"] == "low"
    assert [each["outputs"][0]["values"][0] for each in result["frames"]] == pytest.approx([0, 0.488, 0.244], abs=0.01)
    cli("run", "bare.tflite", "tone.wav").assert_refused("--sample-rate")
    assert cli("run", "bare.tflite", "tone.wav", "--sample-rate", 8000, "-o", "r.npy").code == 0
    assert np.load("r.npy").shape == (3, 1, 2)
    whole = Path("tone.wav").read_bytes()
    Path("cut.wav").write_bytes(whole[: len(whole) // 2])
    cli("run", "tones.tflite", "cut.wav").assert_refused("cut short")
    Path("piped.wav").write_bytes(whole[:4] + bytes([255] * 4) + whole[8:40] + bytes([255] * 4) + whole[44:])
    assert cli("run", "tones.tflite", "piped.wav", "--json").json["results"][0]["top"] == result["top"]
    cli("run", "finder.tflite", "tone.wav").assert_refused("sound", "takes pictures")
    cli("run", "tones.tflite", "tone.wav", "-o", "r.png").assert_refused("nothing can be drawn", ".csv")
    b = GraphBuilder()
    Path("batched.tflite").write_bytes(b.build(b.op("ABS", b.input(b.random(1, 8000, 1), signature=(-1, 8000, 1)))))
    (result,) = cli("run", "batched.tflite", "tone.wav", "--sample-rate", 8000, "--json").json["results"]
    assert [each["seconds"] for each in result["frames"]] == [1, 1, 0.5]
    write_tone("empty.wav", 8000, 0)
    cli("run", "tones.tflite", "empty.wav").assert_refused("empty.wav")


def test_a_folder_names_what_it_skips_and_goes_on_past_damage(cli):
    Path("in").mkdir()
    Path("one.png").rename("in/one.png")
    vision.write_video("in/clip.mp4", [(frame, 0.1) for frame in MOVING])
    Path("in/cut.mp4").write_bytes(Path("in/clip.mp4").read_bytes()[:600])
    for name in ("notes.txt", "empty.webm"):
        Path("in", name).touch()
    done = cli("run", "faces.task", "in", "--json")
    assert done.code == 1 and "skipped 1 file" in done.err and done.json["skipped"] == [str(Path("in/notes.txt"))]
    names = [[Path(each["input"]).name for each in done.json[part]] for part in ("results", "failed")]
    assert names == [["clip.mp4", "one.png"], ["cut.mp4", "empty.webm"]]


def test_bad_requests(cli):
    Path("holiday.zip").write_bytes(zipped({"beach.jpg": ""}))
    Path("bare.tflite").write_bytes(spot_marker(described=False))
    Path("cut.mp4").write_text("no video")
    Path("mine.mp4").write_text("mine")
    cli("run", "holiday.zip", "one.png").assert_refused("holiday.zip", "no bundle")
    cli("run", "bare.tflite", "one.png", "--detector", "finder.tflite").assert_refused("--mean and --scale")
    cli("run", "finder.tflite", "one.png", "none.png", "-o", "r.png").assert_refused("drawn/{}.png")
    cli("run", "finder.tflite", "one.png", "-o", "one.png", "--overwrite").assert_refused("is an input")
    cli("run", "finder.tflite", "one.png", "-o", "none.png").assert_refused("--overwrite")
    cli("run", "finder.tflite", "one.png", "-o", "r.avi").assert_refused(".mp4")
    cli("run", "finder.tflite", "one.png", "--kind", "cats").assert_refused("unknown kind")
    cli("run", "finder.tflite", "cut.mp4", "-o", "mine.mp4", "--overwrite").assert_refused("cut.mp4")
    assert Path("mine.mp4").read_text() == "mine"


def test_every_page_of_a_tiff_is_run_or_the_rest_are_named(cli):
    first, *rest = map(Image.fromarray, MOVING)
    first.save("scan.tif", save_all=True, append_images=rest)
    cli("run", "faces.task", "scan.tif", "-o", "r.csv")
    assert [row["label"] for row in rows_of("r.csv")] == ["face", "face", ""]
    assert "scan.tif has 3 pages" in cli("verify", "finder.tflite", "scan.tif").err
