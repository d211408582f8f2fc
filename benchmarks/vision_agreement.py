"""Holds litegpu.vision's answers to those of MediaPipe's Tasks, on the same files and frames.

python benchmarks/vision_agreement.py MODELS PHOTOS --mediapipe venv/bin/python

Two backends are MediaPipe itself, and show how steady the judge is: "mediapipe" gets frames with a trace of noise, and
"regrouped" the same frames, and models that add the same terms in another order.
"""

import argparse
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from vision_cases import CASES, LIMIT, Case, ask_mediapipe, differences, photos, stills, video

from litegpu import vision

CONTROLS = ("mediapipe", "regrouped")
# A task, its photo, and the subjects that it looks for. With room to spare, the detector runs on every frame.
VIDEOS = [
    *[("face landmarks", "astronaut", most) for most in (1, 4)],
    *[("hands", "pilots", most) for most in (2, 4)],
    *[("poses", "astronaut", most) for most in (1, 4)],
]


def trials(folder: Path) -> Iterator[tuple[str, Case, dict[str, np.ndarray], bool]]:
    frames = stills(folder)
    for name, case in CASES.items():
        yield name, case, frames, False
    for name, photo, most in VIDEOS:
        clip = {f"frame {i}": frame for i, frame in enumerate(video(photos(folder)[photo]))}
        yield f"{name}, video of up to {most}", CASES[name]._replace(most=most), clip, True


def nudged(frame: np.ndarray, share: float) -> np.ndarray:
    """That share of its values changes by one level."""
    return frame ^ (np.random.default_rng(0).random(frame.shape) < share)


def as_result(answer: list[dict[str, Any]]) -> vision.Result:
    """One of MediaPipe's answers with boxes or landmarks."""
    result = vision.Result(landmarks=[each["points"] for each in answer if "box" not in each])
    for each in answer:
        left, top, width, height = each.get("box", [0] * 4)
        box = (left + 0.5, top + 0.5, left + width + 1, top + height + 1)
        result.detections.append(vision.Detection(box, each["label"], each.get("score", 1), 0, each["points"]))
    return result


def answers(
    args: argparse.Namespace, backend: str, case: Case, model: bytes, frames: list[np.ndarray], is_video: bool
) -> list[vision.Result]:
    if backend in CONTROLS:
        if backend == "regrouped":
            model = case.model(args.models, regrouped=True)
        else:
            frames = [nudged(frame, args.noise) for frame in frames]
        found, _ = ask_mediapipe(args.mediapipe, case, model, frames, video=is_video)
        return [as_result(answer) for answer in found]
    with vision.load(model, backend=backend, precision_loss_allowed=args.fp16, **case.keywords) as task:
        return list(task.map(frames, fps=25) if is_video else map(task, frames))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--mediapipe", default=sys.executable, help="a Python that has MediaPipe")
    parser.add_argument("--keep", type=Path, help="a folder that keeps MediaPipe's answers for later runs")
    parser.add_argument("--backends", default="vk,cl,gl")
    parser.add_argument("--only", default="", help="tasks whose name holds this")
    parser.add_argument("--noise", type=float, default=1e-4, help="the share of values that change for mediapipe")
    parser.add_argument("--fp16", action="store_true")
    args, failed = parser.parse_args(), False
    print("| task | backend | frames | compared | median | worst | over the limit |\n" + "| --- " * 7 + "|")
    for name, case, frames, is_video in trials(args.photos):
        if args.only not in name:
            continue
        model, kept = case.model(args.models), args.keep and args.keep / f"{name}.pickle"
        if kept and kept.exists():
            wanted = pickle.loads(kept.read_bytes())
        else:
            wanted, _ = ask_mediapipe(args.mediapipe, case, model, list(frames.values()), video=is_video)
            if kept:
                args.keep.mkdir(exist_ok=True)
                kept.write_bytes(pickle.dumps(wanted))
        for backend in filter(None, args.backends.split(",")):
            if backend == "mediapipe" and case.task.startswith("Image"):
                continue
            if backend == "regrouped" and len(case.files) == 1:
                continue
            results = answers(args, backend, case, model, list(frames.values()), is_video)
            found = {
                title: differences(case, result, want, frame)
                for (title, frame), result, want in zip(frames.items(), results, wanted, strict=True)
            }
            figures = [figure for each in found.values() for figure in each]
            over = [f"{title} ({max(each):.1%})" for title, each in found.items() if max(each, default=0) > LIMIT]
            cells = [name, backend, len(frames), len(figures), f"{np.median(figures):.3%}", f"{max(figures):.3%}"]
            print("|", " | ".join(map(str, cells)), "|", "; ".join(over) or "none", "|", flush=True)
            failed |= bool(over) and backend not in CONTROLS
    sys.exit(failed)


if __name__ == "__main__":
    main()
