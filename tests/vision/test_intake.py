"""What a model gets to see."""

import re

import numpy as np
import pytest
from PIL import Image
from support.vision_models import UNIT, mirror

from litegpu import InputError, UnsupportedError, vision
from litegpu.testing.builder import quantization
from litegpu.testing.describing import picture_input, with_metadata

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
AS_IS = {"kind": "embedding", "mean": 0, "scale": 1}


def seen(task, frame, shape=PIXELS.shape, **keywords):
    return task(frame, **keywords).embedding.reshape(shape)


def test_each_format_gives_its_pixels(load_on_each):
    task, grey = load_on_each(mirror(), **AS_IS), PIXELS[..., 0]
    assert np.array_equal(seen(task, PIXELS), PIXELS)
    assert np.array_equal(seen(task, PIXELS[..., ::-1], format="bgr"), PIXELS)
    assert np.array_equal(seen(task, np.dstack([PIXELS, grey])), PIXELS)
    assert np.array_equal(seen(task, grey), np.dstack([grey] * 3))
    assert np.array_equal(seen(task, Image.fromarray(PIXELS), format="bgr"), PIXELS)
    # BT.601's red on the left, and its blue on the right.
    nv12 = np.array([[81] * 4 + [41] * 4] * 6 + [[90, 240] * 2 + [240, 110] * 2] * 3, np.uint8)
    want = np.array([[(255, 0, 0)] * 4 + [(0, 0, 255)] * 4] * 6)
    assert np.abs(seen(task, nv12, format="nv12") - want).max() <= 1


def test_resizing_cropping_and_turning(load_on_each):
    task, large = load_on_each(mirror(), **AS_IS), PIXELS.repeat(3, 0).repeat(2, 1)
    assert np.array_equal(seen(task, large), PIXELS)
    assert np.array_equal(seen(task, np.pad(PIXELS, ((3, 1), (5, 2), (0, 0))), crop=(5, 3, 13, 9)), PIXELS)
    ramp = np.tile(np.array([0, 40, 80, 120], np.uint8), (6, 1))
    assert seen(task, ramp)[0, :, 0].tolist() == [0, 20, 40, 60, 80, 100, 120, 120]
    # Each pixel is a block, so that its middle stands for it whichever corner the region starts at.
    blocks = np.pad(PIXELS.repeat(4, 0).repeat(4, 1), ((4, 4), (4, 4), (0, 0)))
    for quarters, (dx, dy) in {1: (2, -2), 2: (-2, -2), 3: (-2, 2)}.items():
        frame = np.rot90(blocks, quarters)
        crop = (4 + dx, 4 + dy, frame.shape[1] - 4 + dx, frame.shape[0] - 4 + dy)
        assert np.array_equal(seen(task, frame, crop=crop, rotation=90 * quarters), PIXELS)


def test_fits(load):
    strip = PIXELS[:2]
    assert np.array_equal(
        seen(load(mirror(), fit="letterbox", **AS_IS), strip), np.pad(strip, ((2, 2), (0, 0), (0, 0)))
    )
    assert np.array_equal(seen(load(mirror(), fit="cover", **AS_IS), np.pad(PIXELS, ((0, 0), (5, 5), (0, 0)))), PIXELS)


@pytest.mark.parametrize(
    ("shape", "want"),
    [
        ((1, 3, 6, 8), PIXELS.transpose(2, 0, 1)),
        ((6, 8, 3), PIXELS),
        ((1, 6, 8, 4), np.dstack([PIXELS, np.zeros((6, 8))])),
        ((1, 6, 8), np.asarray(Image.fromarray(PIXELS).convert("L"))),
    ],
)
def test_layouts(load, shape, want):
    assert np.array_equal(seen(load(mirror(shape), **AS_IS), PIXELS, want.shape), want)


def test_scaling_comes_from_the_file_or_from_keywords(load):
    described = with_metadata(mirror(), picture_input([10, 20, 30], [2, 4, 8]))
    assert np.array_equal(
        seen(load(described, kind="embedding"), PIXELS), (PIXELS - np.array([10, 20, 30])) / [2, 4, 8]
    )
    assert np.array_equal(seen(load(described, **AS_IS), PIXELS), PIXELS)


def test_quantised_inputs(load_on_each):
    def real(dtype, step, zero_point, **keywords):
        model = mirror(dtype=dtype, quant=quantization(step, zero_point))
        return seen(load_on_each(model, kind="embedding", **keywords), PIXELS)

    assert np.allclose(real(np.uint8, 1 / 128, 128), (PIXELS - 128.0) / 128)
    assert np.allclose(real(np.int8, 1 / 255, -128), PIXELS / 255)
    want = ((PIXELS - 100.0) / 30).clip(-118 * 0.03, 137 * 0.03)
    assert np.abs(real(np.int8, 0.03, -10, mean=100, scale=30) - want).max() <= 0.0151
    assert np.abs(real(np.int16, 2**-15, 0, mean=128, scale=128) - (PIXELS - 128.0) / 128).max() < 1e-6


@pytest.mark.parametrize(
    "model",
    [
        mirror(),
        mirror(dtype=np.int8, quant=quantization(0.0186, -14)),
        mirror(dtype=np.int16, quant=quantization(1e-4)),
    ],
)
def test_a_scaling_is_never_guessed(model):
    with pytest.raises(InputError, match="mean= and scale="):
        vision.load(model)
    with pytest.raises(InputError, match="scale= is missing"):
        vision.load(model, mean=0)


def test_an_input_of_any_size_needs_one(load):
    from litegpu.testing import GraphBuilder

    b = GraphBuilder()
    model = b.build(b.op("RESHAPE", b.input(b.random(1, 1, 1, 3), signature=(1, -1, -1, 3)), [1, -1]))
    with pytest.raises(InputError, match="size="):
        load(model, **AS_IS)
    assert np.array_equal(seen(load(model, size=(8, 6), **AS_IS), PIXELS), PIXELS)


def test_bad_frames_are_refused_and_the_task_goes_on(load, tmp_path):
    task = load(mirror(), **AS_IS)
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n")
    refused = [
        (np.zeros((0, 8, 3), np.uint8), {}, "empty"),
        (Image.new("RGB", (0, 0)), {}, "empty"),
        (None, {}, "not NoneType"),
        (PIXELS / 255, {}, "uint8"),
        (PIXELS[None], {}, "map()"),
        (PIXELS.transpose(2, 0, 1), {}, "channels last"),
        (np.broadcast_to(np.uint8(0), (30000, 30000)), {}, "limit"),
        (tmp_path / "cut.png", {}, "cut.png"),
        (PIXELS, {"format": "nv12"}, "NV12"),
        (PIXELS, {"format": "yuv"}, "unknown format"),
        (PIXELS, {"crop": (4, 4, 4, 5)}, "some area"),
        (PIXELS, {"crop": (8, 0, 12, 5)}, "outside"),
        (PIXELS, {"rotation": np.nan}, "rotation"),
    ]
    for frame, keywords, words in refused:
        with pytest.raises(InputError, match=re.escape(words)):
            task(frame, **keywords)
    assert np.array_equal(seen(task, PIXELS), PIXELS)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"kind": "pose"}, "unknown kind"),
        ({"max_results": 0}, "max_results"),
        ({"threshold": "high"}, "threshold"),
        ({"overlap": 2}, "overlap"),
        ({"mean": 0, "scale": 0}, "cannot be 0"),
        ({"mean": (1, 2), "scale": 1}, "1 or 3"),
        ({"labels": 3}, "list of names"),
        ({"output": "nothing"}, "output='nothing'"),
        ({"num_hands": 2}, "unknown keyword 'num_hands'"),
        ({"kind": "detection"}, "no detector"),
        ({"kind": "segmentation"}, "each pixel"),
        ({"kind": "landmarks"}, "landmarks"),
    ],
)
def test_bad_keywords(keywords, words):
    with pytest.raises(InputError, match=words):
        vision.load(with_metadata(mirror(), UNIT), **keywords)


def test_a_model_that_takes_no_picture():
    with pytest.raises(UnsupportedError, match="not one picture"):
        vision.load(mirror((1, 640)))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_of_arrays_is_a_frame(load):
    task, grey = load(mirror(), kind="embedding", mean=0, scale=1), np.arange(48, dtype=np.uint8).reshape(6, 8)
    assert np.array_equal(task(np.matrix(grey)).embedding[::3], grey.ravel())


# Up or down, for the first such rows at 192 x 192, as MediaPipe 1.5 fed them to a model that returns its input.
MEDIAPIPE_TIES = {(471, 600): "d" * 12, (853, 481): "u" * 12, (611, 702): "uuuduuuduuuu", (333, 500): "ud" * 6}


def test_a_place_between_two_32nds_goes_the_way_that_mediapipe_takes(load_on_each):
    task = load_on_each(mirror((1, 192, 192, 3)), **AS_IS)
    assert {size: ties_taken(task, *size) for size in MEDIAPIPE_TIES} == MEDIAPIPE_TIES


def ties_taken(task, height, width):
    """The rows are black and white in turn, so a pixel tells its place."""
    frame = np.tile(np.arange(height, dtype=np.uint8)[:, None] % 2 * 255, width)
    column = seen(task, frame, (192, 192, 3))[:, 96, 0]
    places = np.arange(192) * height * 32 / 192
    ties = np.flatnonzero(places % 1 == 0.5)[:12]
    went_up = np.rint(column[ties] * 32 / 255) == 32 - abs(np.ceil(places[ties]) % 64 - 32)
    return "".join("du"[int(each)] for each in went_up)
