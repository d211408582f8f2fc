import numpy as np
import pytest
from PIL import Image

from litegpu import InputError
from litegpu.api.conversion import TensorSpec
from litegpu.cli.pictures import Scaling, parse_scaling, read_picture, to_input

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREYS = COLOURS[..., 0]


def spec(shape, dtype=np.float32, scale=None, zero_point=0):
    return TensorSpec("x", shape, np.dtype(dtype), scale, zero_point)


def reread(picture, name="picture.png", **options):
    picture.save(name, **options)
    return np.asarray(read_picture(name))


@pytest.mark.parametrize("name", ["a.PNG", "a.bmp", "a.TIFF"])
def test_formats_and_alpha(name):
    assert np.array_equal(reread(Image.fromarray(COLOURS).convert("RGBA"), name), COLOURS)


def test_palette():
    picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    picture.putpalette(COLOURS.tobytes())
    assert np.array_equal(reread(picture), COLOURS)
    assert reread(picture, transparency=0)[0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GREYS, "8.png"),
        (np.dstack([GREYS, np.full_like(GREYS, 255)]), "alpha.png"),
        (GREYS.astype(np.uint16) * 257, "16.png"),
        (GREYS.astype(np.uint16) * 257, "16.pgm"),
        ((GREYS.astype(np.uint16) * 257).astype(">u2"), "16.tif"),
        (GREYS.astype(np.float32) / 255, "float.tif"),
    ],
)
def test_grey_at_any_depth(values, name):
    assert np.array_equal(reread(Image.fromarray(values), name), np.dstack([GREYS] * 3))


@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, COLOURS[:, ::-1]), (3, COLOURS[::-1, ::-1]), (6, np.rot90(COLOURS))]
)
def test_exif_orientation(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(reread(Image.fromarray(stored), exif=exif), COLOURS)


@pytest.mark.parametrize(
    ("shape", "want"),
    [
        ((1, 6, 8, 3), COLOURS[None]),
        ((-1, -1, -1, 3), COLOURS[None]),
        ((2, 6, 8, 3), np.stack([COLOURS] * 2)),
        ((1, 3, 6, 8), COLOURS.transpose(2, 0, 1)[None]),
        ((6, 8, 3), COLOURS),
        ((3, 6, 8), COLOURS.transpose(2, 0, 1)),
        ((1, 6, 8, 4), np.dstack([COLOURS, 0 * GREYS])[None]),
    ],
)
def test_layouts(shape, want):
    assert np.array_equal(to_input(Image.fromarray(COLOURS), spec(shape)), want / np.float32(255))


@pytest.mark.parametrize("shape", [(1, 6, 8, 1), (1, 1, 6, 8), (1, 6, 8)])
def test_grey_inputs(shape):
    got = to_input(Image.fromarray(GREYS).convert("RGB"), spec(shape, np.uint8))
    assert np.array_equal(got, GREYS.reshape(shape))


def test_mean_scale_and_quantisation():
    picture, shape = Image.new("RGB", (4, 4), (0, 100, 255)), (1, 2, 2, 3)

    def pixel(*args, scaling=None):
        return to_input(picture, spec(shape, *args), scaling)[0, 0, 0].tolist()

    assert pixel(scaling=parse_scaling("10,20,55", "2, 4, 100")) == [-5, 20, 2]
    assert pixel(scaling=parse_scaling("100", None)) == [-100, 0, 155]
    assert pixel(np.uint8, 0.5, 3) == [0, 100, 255]
    assert pixel(np.int8, 0.5, 3) == [-128, -28, 127]
    assert pixel(np.int8, 0.01, -20, scaling=Scaling([100], [100])) == [-120, -20, 127]
    with pytest.raises(InputError, match="--mean"):
        pixel(np.int16, 1 / 32768)
    with pytest.raises(InputError, match="no picture fits"):
        to_input(picture, spec((1, 640)))
