import io
import zipfile

import pytest

from litegpu import ModelError, UnsupportedError
from litegpu.bundles import archive
from litegpu.bundles.task_file import landmark_models
from litegpu.testing.describing import zipped

HANDS = {"hand_detector.tflite": b"first" * 999, "hand_landmarks_detector.tflite": b"second"}


def packed(method):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        for name, content in HANDS.items():
            file.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        zipped(HANDS),
        b"\0\0" + zipped(HANDS),
        packed(zipfile.ZIP_DEFLATED),
        zipped({f"hands/{name}": content for name, content in HANDS.items()} | {"__MACOSX/._hand_detector.tflite": ""}),
    ],
    ids=["plain", "padded", "deflated", "in a folder"],
)
def test_bundles_as_they_come(data):
    assert archive.is_archive(data) and landmark_models(data) == tuple(HANDS.values())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (zipped({"holiday.jpg": ""}), "no bundle .* holds 'holiday.jpg'"),
        (zipped({}), "holds nothing"),
        (zipped(HANDS)[:-30], "cut short"),
        (zipped(HANDS).replace(b"second", b"secund"), "cannot unpack"),
    ],
    ids=["other files", "empty", "cut", "changed"],
)
def test_zips_that_are_no_bundle(data, words):
    with pytest.raises(ModelError, match=words):
        landmark_models(data)


def test_limits(monkeypatch):
    with pytest.raises(UnsupportedError, match="1,001 files"):
        landmark_models(zipped({str(number): "" for number in range(1001)}))
    with pytest.raises(UnsupportedError, match="stored or deflated"):
        landmark_models(packed(zipfile.ZIP_BZIP2))
    monkeypatch.setattr(archive, "MAX_GROWTH_BYTES", 1000)
    assert landmark_models(zipped(HANDS))
    with pytest.raises(UnsupportedError, match="unpacks to 5,001 bytes"):
        landmark_models(packed(zipfile.ZIP_DEFLATED))
