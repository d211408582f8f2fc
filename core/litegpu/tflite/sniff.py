"""Says what a file is when it is no .tflite model."""

from __future__ import annotations

from ..errors import ModelError
from .schema import IDENTIFIER

_CONVERT = "convert it to .tflite first"
_ARCHIVE = "unpack it and load the .tflite file inside"
_PICTURE = "a picture; give the model first, then its inputs"
_MAGIC = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model itself",
    b"\x1f\x8b": f"a gzip archive; {_ARCHIVE}",
    b"\x89HDF": f"a Keras HDF5 model; {_CONVERT}",
    b"GGUF": f"a GGUF model; {_CONVERT}",
    b"\x93NUMPY": "a NumPy array; give the model first, then its inputs",
    b"\x89PNG": _PICTURE,
    b"\xff\xd8\xff": _PICTURE,
}


def _describe(head: bytes) -> str | None:
    for magic, description in _MAGIC.items():
        if head.startswith(magic):
            return description
    # MediaPipe puts padding before the archive.
    if b"PK\x03\x04" in head[:8]:
        return f"a zip archive; give a MediaPipe .task bundle to litegpu.vision.load or `litegpu run`, or {_ARCHIVE}"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "an HTML or XML page; download the raw file, not the page that shows it"
    # A protobuf that opens with a small version number and then a string or a message.
    if len(head) > 2 and head[0] == 0x08 and head[1] < 0x20 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42":
        return f"an ONNX model or a TensorFlow SavedModel, by its look; {_CONVERT}"
    return None


def check_is_tflite(data: bytes) -> None:
    """`data` is the start of the file."""
    if data[4:8] == IDENTIFIER:
        return
    if not data:
        raise ModelError("not a .tflite model: the file is empty")
    if description := _describe(data):
        raise ModelError(f"not a .tflite model: it is {description}")
    raise ModelError(f"not a .tflite model: it lacks the identifier TFL3, and starts with {data[:12]!r}")
