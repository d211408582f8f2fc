"""The models that the benchmarks time, and the accuracy rule that every timed result must meet."""

from __future__ import annotations

import sys
from functools import cache
from pathlib import Path

from batching import with_batch

from litegpu.testing import networks

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from accuracy import check_outputs, truth_of  # noqa: E402

__all__ = ["CLASSIFIERS", "ENCODERS", "GENERAL", "SUITE", "check_outputs", "default_folder", "model_bytes", "truth_of"]

SUITE = (
    "mp_face_detection_short_range",
    "mp_face_landmark",
    "mp_iris_landmark",
    "mp_palm_detection_full",
    "mp_hand_landmark_full",
    "mp_pose_landmark_full",
    "mp_selfie_segmentation",
    "deeplabv3_257_f32",
    "mobilenet_v2",
    "resnet50",
)
GENERAL = (
    "torch_vit",
    "torch_convnext",
    "torch_whisper_encoder",
    "torch_yolov8",
    "mobilenet_v2_int8",
    "ssd_mobilenet_v1_uint8",
)
# Compared with PyTorch, in fp16. The first signature of Whisper's file is its encoder.
ENCODERS = ("minilm_128", "vit_base", "whisper_tiny_f32", "resnet50", "vit_base@16")
CLASSIFIERS = ("mobilenet_v2", "resnet50")


def default_folder() -> Path:
    return ROOT.parent / "shared"


@cache
def _built(network: str, batch: int) -> bytes:
    return getattr(networks, network)(batch)


def model_bytes(name: str, folder: Path, large: Path | None = None) -> bytes:
    """A built network, or a file under `folder`/models or in `large`. A batch may follow its name after an @."""
    name, _, batch = name.partition("@")
    if name in CLASSIFIERS:
        return _built(name, int(batch or 1))
    for path in [*folder.glob(f"models/*/{name}.tflite"), *(large.glob(f"{name}.tflite") if large else ())]:
        return with_batch(path.read_bytes(), int(batch)) if batch else path.read_bytes()
    raise FileNotFoundError(f"no {name}.tflite in a subfolder of {folder / 'models'}; see --data and --large")
