import sys

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from support.vision_models import labelled_colours

from litegpu import InputError, vision
from litegpu.vision.photos import read_picture

SECONDS = [0.04, 0.2, 0.12]
FRAMES = [
    (np.full((33, 49, 3), colour, np.uint8), seconds) for colour, seconds in zip(255 * np.eye(3), SECONDS, strict=True)
]


@pytest.mark.parametrize("suffix", [".gif", ".mp4", ".webm", ".mkv", ".MOV"])
def test_frames_keep_their_order_and_times(tmp_path, suffix):
    vision.write_video(tmp_path / f"out{suffix}", FRAMES)
    frames, seconds = zip(*vision.read_video(tmp_path / f"out{suffix}"), strict=True)
    assert [frame[9, 9].argmax() for frame in frames] == [0, 1, 2]
    assert seconds == pytest.approx(SECONDS, abs=2e-3)


@pytest.mark.parametrize(("fps", "total"), [(30, 1), (24, 1.25), (60, 0.6)])
def test_a_gif_keeps_the_pace_that_browsers_can_show(tmp_path, fps, total):
    vision.write_video(tmp_path / "a.gif", [(frame, 1 / fps) for frame, _ in FRAMES * 10])
    seconds = [each for _, each in vision.read_video(tmp_path / "a.gif")]
    assert (len(seconds), sum(seconds)) == (30, pytest.approx(total))


@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
def test_an_empty_file_is_called_so(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="the file is empty"):
        list(vision.read_video(tmp_path / name))


def test_a_task_maps_what_is_read_and_refuses_the_file(load, tmp_path):
    task = load(labelled_colours())
    vision.write_video(tmp_path / "a.mp4", FRAMES)
    results = task.map(vision.read_video(tmp_path / "a.mp4"))
    assert [result.classes[0].label for result in results] == ["red", "green", "blue"]
    with pytest.raises(InputError, match="is a video"):
        task(tmp_path / "a.mp4")


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    for name, (frame, _) in zip(("1.png", "2.png", "10.png"), FRAMES, strict=True):
        Image.fromarray(frame).save(tmp_path / name)
    assert [frame[0, 0].argmax() for frame, _ in vision.read_video(tmp_path)] == [0, 1, 2]


def test_nothing_is_replaced_and_nothing_half_written_stays(tmp_path):
    (tmp_path / "mine.mp4").write_text("mine")
    with pytest.raises(InputError, match="already there"):
        vision.write_video(tmp_path / "mine.mp4", FRAMES)
    for name, frames, words in [
        ("a.mp4", [*FRAMES, (None, 1)], "a frame is"),
        ("a.gif", [], "no frames"),
        ("a.mp4", [frame for frame, _ in FRAMES], "comes with the seconds"),
        ("a.gif", [(FRAMES[0][0], 700)], "at most 655 seconds"),
        ("a.txt", FRAMES, "ends in"),
    ]:
        with pytest.raises(InputError, match=words):
            vision.write_video(tmp_path / name, frames)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("suffix", [".gif", ".mp4", ".mkv"])
def test_a_video_that_is_cut_short(tmp_path, suffix):
    noise, path = np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), np.uint8), tmp_path / f"cut{suffix}"
    vision.write_video(path, [(frame, 0.04) for frame in noise])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"cannot read .*cut{suffix}"):
        list(vision.read_video(path))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="`media` extra"):
        list(vision.read_video(tmp_path / "a.mp4"))
    vision.write_video(tmp_path / "a.gif", FRAMES)
    assert len(list(vision.read_video(tmp_path / "a.gif"))) == 3


def test_every_page_of_a_tiff_is_read_and_no_preview(tmp_path):
    path, pages = tmp_path / "scan.tiff", [Image.new("L", (8 + shade // 10, 6), shade) for shade in (10, 20, 30, 40)]
    with TiffImagePlugin.AppendingTiffWriter(path, True) as file:
        for page, kind in zip(pages, (1, 2, 1, 0), strict=True):
            page.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    for source in path, tmp_path:
        assert [(frame.shape[1], frame.max()) for frame, _ in vision.read_video(source)] == [(10, 20), (12, 40)]
    with pytest.warns(UserWarning, match="scan.tiff has 2 pages"):
        assert np.asarray(read_picture(path)).max() == 20
