import json

import numpy as np
import pytest
from support.vision_models import colours, labelled_colours

import litegpu
from litegpu.bundles.metadata import described_by, read_metadata
from litegpu.testing.describing import labelled_output, picture_input, sound_input, with_metadata, zipped
from litegpu.tflite import read_model


def metadata_of(data):
    return read_metadata(data, described_by(read_model(data)))


def test_a_model_shows_its_metadata():
    with litegpu.load(labelled_colours("\ufeffred\r\n\r\nblue \r\n")) as model:
        found = model.metadata
    assert (found.labels, found.mean, found.scale) == (("red", "", "blue"), (0,), (255,))
    assert found.files["labels.txt"].endswith(b"blue \r\n")
    with litegpu.load(colours()) as model:
        assert (model.metadata.labels, model.metadata.mean, dict(model.metadata.files)) == ((), None, {})


def test_the_advice_for_integer_pixels_follows_the_metadata():
    pixels = np.zeros((1, 16, 16, 3), np.uint8)
    with litegpu.load(with_metadata(colours(), picture_input(127.5, [58.5, 57, 57]))) as model:
        with pytest.raises(litegpu.InputError) as raised:
            model(pixels)
        assert "(x.astype('float32') - 127.5) / [58.5, 57, 57]" in str(raised.value) and "255" not in str(raised.value)
    with litegpu.load(colours()) as model, pytest.raises(litegpu.InputError, match="does not say how"):
        model(pixels)


def test_the_labels_are_those_that_the_metadata_names():
    files = {"notes.txt": "no labels", "names": "a\nb\nc"}
    found = metadata_of(with_metadata(colours(), sound_input(16000, 2), [labelled_output("names")], files))
    assert (found.labels, found.sample_rate, found.channels, found.mean) == (("a", "b", "c"), 16000, 2, None)


def test_files_without_metadata():
    assert metadata_of(zipped({"labels.txt": "a\nb"}, colours())).labels == ("a", "b")
    assert metadata_of(zipped({"metadata.json": json.dumps({"names": {1: "b", 0: "a"}})}, colours())).labels == (
        "a",
        "b",
    )


def test_damaged_metadata_raises_nothing():
    data, rng = labelled_colours(), np.random.default_rng(0)
    whole = described_by(read_model(data))
    for length in range(len(whole)):
        assert read_metadata(data, whole[:length]).scale in (None, (255,))
        changed = whole[:length] + rng.bytes(1) + whole[length + 1 :]
        assert read_metadata(data, changed).labels in ((), ("red", "green", "blue"))


def test_published_files(shared):
    found = metadata_of((shared / "models/published/mobilenet_v1_025_f32.tflite").read_bytes())
    assert (found.mean, found.scale, found.labels[1], len(found.labels)) == ((127.5,), (127.5,), "tench", 1001)
    found = metadata_of((shared / "models/published/yamnet.tflite").read_bytes())
    assert (found.sample_rate, found.channels, found.labels[0]) == (16000, 1, "Speech")
    found = metadata_of((shared / "models/published/ssd_mobilenet_v1_uint8.tflite").read_bytes())
    assert (found.output(0).box_order, found.labels[0]) == ((1, 0, 3, 2), "person")
