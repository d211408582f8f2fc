"""The tasks and frames of the vision benchmarks, and how litegpu's answers are held to MediaPipe's."""

import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from litegpu import vision
from litegpu.graph import Node, Tensor, constant
from litegpu.testing.describing import picture_input, with_metadata, zipped
from litegpu.tflite import read_model, write_model

LIMIT = 0.03
# Scores this near a cut, or each other, may fall either way.
CLOSE_SCORES = 0.05


class Case(NamedTuple):
    task: str
    files: tuple[str, ...]
    most: int = 4

    def model(self, folder: Path, regrouped: bool = False) -> bytes:
        """A file's bytes, or a bundle of two files. `regrouped` changes the order of their sums."""
        data = [(Path(folder) / f"{name}.tflite").read_bytes() for name in self.files]
        data = [_summing_backwards(each) if regrouped else each for each in data]
        if len(data) == 1:
            return data[0]
        subject = self.task.removesuffix("Landmarker").lower()
        if subject == "pose":  # MediaPipe's Tasks need the metadata that this file lacks.
            data[1] = with_metadata(data[1], picture_input(0, 255))
        if subject == "face":
            data[1] = _with_478_points(data[1])
        return zipped({f"{subject}_detector.tflite": data[0], f"{subject}_landmarks_detector.tflite": data[1]})

    @property
    def keywords(self) -> dict[str, Any]:
        if self.task == "ImageEmbedder":
            return {"kind": "embedding"}
        return {"max_results": self.most} if len(self.files) > 1 else {}


def _summing_backwards(data: bytes) -> bytes:
    """The same function, but each 1x1 convolution meets its input channels in the opposite order."""
    definition = read_model(data)
    graph = definition.subgraphs[0]
    nodes: list[Node] = []
    unpacked: dict[Tensor | None, Tensor] = {}
    for node in graph.nodes:
        node.inputs[:] = [unpacked.get(tensor, tensor) for tensor in node.inputs]
        if node.op in ("DENSIFY", "DEQUANTIZE"):
            unpacked[node.output] = constant(node.input(0).known.array(), np.float32)
            continue
        if node.op == "CONV_2D" and node.input(1).shape[1:3] == (1, 1):
            image, weights = node.input(0), node.input(1).known.array()
            node.inputs[:2] = image.like(name=f"reversed {len(nodes)}"), constant(weights[..., ::-1])
            nodes.append(Node("REVERSE_V2", [image, constant([3], np.int32)], [node.input(0)], {}))
        nodes.append(node)
    graph.nodes[:] = nodes
    return write_model(definition)


def _with_478_points(data: bytes) -> bytes:
    """MediaPipe's Tasks misread a face of 468 points, so the first ten are repeated where the irises would be."""
    definition = read_model(data)
    graph = definition.subgraphs[0]
    points = graph.outputs[0]
    graph.outputs[0] = points.like(name="478 points", shape=(1, 1, 1, 478 * 3))
    picks = constant(np.arange(478 * 3) % points.size, np.int32)
    graph.nodes.append(Node("GATHER", [points, picks], graph.outputs[:1], {"axis": 3, "batch_dims": 0}))
    return write_model(definition)


CASES = {
    "classes": Case("ImageClassifier", ("mobilenet_v1_025_f32",)),
    "classes, int8": Case("ImageClassifier", ("mobilenet_v2_int8",)),
    "embedding": Case("ImageEmbedder", ("mobilenet_v1_025_f32",)),
    "SSD": Case("ObjectDetector", ("ssd_mobilenet_v1_uint8",)),
    "faces": Case("FaceDetector", ("mp_face_detection_short_range",)),
    "faces, full range": Case("FaceDetector", ("mp_face_detection_full_range_sparse",)),
    "face landmarks": Case("FaceLandmarker", ("mp_face_detection_short_range", "mp_face_landmark")),
    "hands": Case("HandLandmarker", ("mp_palm_detection_full", "mp_hand_landmark_full")),
    "poses": Case("PoseLandmarker", ("mp_pose_detection", "mp_pose_landmark_full")),
    "selfie mask": Case("ImageSegmenter", ("mp_selfie_segmentation",)),
    "DeepLab mask": Case("ImageSegmenter", ("deeplabv3_257_f32",)),
}


def photos(folder: Path) -> dict[str, Image.Image]:
    names = ("astronaut.png", "pilots.jpg", "chelsea.png", "coffee.png")
    return {name.partition(".")[0]: Image.open(Path(folder) / name).convert("RGB") for name in names}


def stills(folder: Path) -> dict[str, np.ndarray]:
    """Turned, mirrored and letterboxed frames, with several subjects, one or none."""
    found = photos(folder)
    for name in ("astronaut", "pilots"):
        photo = found[name]
        found[f"{name}, mirrored"] = ImageOps.mirror(photo)
        for angle in (15, -30, 90, 180):
            found[f"{name}, turned {angle}"] = photo.rotate(angle, Image.Resampling.BILINEAR, expand=True)
        found[f"{name}, 1080p"] = ImageOps.pad(photo, (1920, 1080))
        found[f"{name}, tall"] = ImageOps.pad(photo, (481, 853), color="grey")
    face, row = found["astronaut"].crop((100, 0, 356, 256)), Image.new("RGB", (512, 512))
    for place, tile in enumerate((face, ImageOps.mirror(face), face.rotate(20), face.rotate(-10))):
        row.paste(tile, (place % 2 * 256, place // 2 * 256))
    found |= {"four faces": row, "hands, close": found["pilots"].crop((200, 240, 480, 470)).resize((840, 690))}
    found |= {"cat, mirrored": ImageOps.mirror(found["chelsea"]), "blank": Image.new("RGB", (320, 240), "grey")}
    return {name: np.asarray(picture) for name, picture in found.items()}


def video(photo: Image.Image, count: int = 16) -> list[np.ndarray]:
    """The photo drifts and turns, leaves for one frame, and comes back."""
    frames = [photo.rotate(1.5 * i, Image.Resampling.BILINEAR, translate=(3 * i, -2 * i)) for i in range(count)]
    frames[count * 2 // 3] = Image.new("RGB", photo.size)
    return [np.asarray(frame) for frame in frames]


def ask_mediapipe(
    python: str, case: Case, model: bytes, frames: list[np.ndarray], seconds: float = 900, **more: bool
) -> tuple[list[Any], list[float]]:
    """Its answers, and the seconds that each took."""
    with tempfile.TemporaryDirectory() as folder:
        job, answers = Path(folder, "job"), Path(folder, "answers")
        job.write_bytes(pickle.dumps({"task": case.task, "most": case.most, "model": model, "frames": frames} | more))
        script = Path(__file__).with_name("mediapipe_tasks.py")
        done = subprocess.run([python, script, job, answers], capture_output=True, text=True, timeout=seconds)
        if done.returncode:
            raise RuntimeError(f"MediaPipe failed: {done.stderr.strip()[-300:]}")
        return pickle.loads(answers.read_bytes())


def differences(case: Case, result: vision.Result, want: Any, frame: np.ndarray) -> list[float]:
    """A figure for each thing compared, of which none may pass LIMIT. One that has no partner is infinite.

    Places count by the subject's longer side, masks by the share of pixels, and embeddings by 1 - cosine.
    """
    if case.task == "ImageClassifier":
        tied = {index for index, score in want if score >= want[0][1] - CLOSE_SCORES}
        best = result.classes[0].index
        return [0.0 if best == want[0][0] else 1e-9 if best in tied else np.inf]
    if case.task == "ImageEmbedder":
        assert result.embedding is not None
        return [1 - result.embedding @ want / np.linalg.norm(result.embedding) / np.linalg.norm(want)]
    if case.task == "ImageSegmenter":
        # Of one class, MediaPipe writes 0 where it is, and 255 elsewhere.
        return [np.mean(result.mask != (want == 0 if len(result.mask_labels) == 2 else want))]
    if len(case.files) > 1:
        table = [
            [_apart(found.label, points, other) for other in want]
            for found, points in zip(result.detections, result.landmarks, strict=True)
        ]
        ours, theirs = [True] * len(result.landmarks), [True] * len(want)
    else:
        table = [[_box_apart(found, other, frame) for other in want] for found in result.detections]
        # Either side's confident detections need a partner.
        ours, theirs = [each.score >= 0.5 for each in result.detections], [each["score"] >= 0.5 for each in want]
    gaps = np.array(table).reshape(len(ours), len(theirs))
    return [*gaps.min(1, initial=np.inf)[np.array(ours, bool)], *gaps.min(0, initial=np.inf)[np.array(theirs, bool)]]


def _apart(label: str, points: np.ndarray, want: dict[str, Any]) -> float:
    if want["label"] not in (None, label):
        return np.inf
    return np.linalg.norm((points - want["points"])[:, :2], axis=1).max() / np.ptp(want["points"][:, :2], axis=0).max()


def _box_apart(found: vision.Detection, want: dict[str, Any], frame: np.ndarray) -> float:
    if want["label"] not in (None, found.label) or abs(found.score - want["score"]) > CLOSE_SCORES:
        return np.inf
    left, top, width, height = want["box"]
    # MediaPipe rounds a box's corner and its size down, so the true edges lie half a pixel and one pixel further on.
    middle = np.array([left + 0.5, top + 0.5, left + width + 1, top + height + 1])
    edges = np.abs(np.minimum(middle, frame.shape[1::-1] * 2) - np.minimum(found.box, frame.shape[1::-1] * 2))
    points = np.linalg.norm(found.keypoints - want["points"], axis=1)
    return max(edges.max(), points.max(initial=0)) / max(width, height)
