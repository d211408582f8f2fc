"""Runs MediaPipe's own Tasks for the vision benchmarks. It imports nothing of litegpu, so it may have its own Python.

python benchmarks/mediapipe_tasks.py JOB.pickle ANSWERS.pickle
"""

import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mediapipe as mp
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision

COUNTS = {"FaceLandmarker": "num_faces", "HandLandmarker": "num_hands", "PoseLandmarker": "num_poses"}
METHODS = {"ImageClassifier": "classify", "ImageEmbedder": "embed", "ImageSegmenter": "segment"}


def start(job: dict[str, Any]) -> tuple[Any, Callable[..., Any]]:
    name = job["task"]
    options: dict[str, Any] = {COUNTS[name]: job["most"]} if name in COUNTS else {}
    if name == "ImageSegmenter":
        options = {"output_category_mask": True, "output_confidence_masks": False}
    elif name == "ImageClassifier":
        options = {"max_results": 5}
    delegate = BaseOptions.Delegate.GPU if job.get("gpu") else BaseOptions.Delegate.CPU
    options["base_options"] = BaseOptions(model_asset_buffer=job["model"], delegate=delegate)
    options["running_mode"] = vision.RunningMode.VIDEO if job.get("video") else vision.RunningMode.IMAGE
    task = getattr(vision, name).create_from_options(getattr(vision, f"{name}Options")(**options))
    return task, getattr(task, METHODS.get(name, "detect") + "_for_video" * bool(job.get("video")))


def plain(result: Any, frame: np.ndarray) -> Any:
    """In the frame's pixels."""
    size = np.array([frame.shape[1], frame.shape[0], frame.shape[1]])
    if hasattr(result, "classifications"):
        return [(each.index, each.score) for each in result.classifications[0].categories]
    if hasattr(result, "embeddings"):
        return np.array(result.embeddings[0].embedding)
    if hasattr(result, "category_mask"):
        return result.category_mask.numpy_view().reshape(frame.shape[:2]).copy()
    if hasattr(result, "detections"):
        return [
            {
                "label": each.categories[0].category_name,
                "score": each.categories[0].score,
                "box": [getattr(each.bounding_box, name) for name in ("origin_x", "origin_y", "width", "height")],
                "points": np.array([(p.x, p.y) for p in each.keypoints or []]).reshape(-1, 2) * size[:2],
            }
            for each in result.detections
        ]
    subjects = next(value for name, value in vars(result).items() if name.endswith("landmarks"))
    hands = [each[0].category_name for each in getattr(result, "handedness", [])] or [None] * len(subjects)
    points = [np.array([(p.x, p.y, p.z) for p in each]) * size for each in subjects]
    return [{"label": label, "points": each} for label, each in zip(hands, points, strict=True)]


def answer(job: dict[str, Any]) -> tuple[list[Any], list[float]]:
    """The answer for each frame, and the seconds from the NumPy frame to MediaPipe's result."""
    task, call = start(job)
    answers, seconds = [], []
    with task:
        for number, frame in enumerate(job["frames"]):
            began = time.perf_counter()
            image = mp.Image(mp.ImageFormat.SRGB, frame)
            result = call(image, 40 * (number + 1)) if job.get("video") else call(image)
            seconds.append(time.perf_counter() - began)
            answers.append(plain(result, frame) if number == 0 or not job.get("timed") else None)
    return answers, seconds


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(answer(pickle.loads(Path(sys.argv[1]).read_bytes()))))
