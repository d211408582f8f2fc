"""Times litegpu.vision beside MediaPipe's Tasks, from a 1080p NumPy frame to the answer.

    python benchmarks/vision_speed.py MODELS PHOTOS --mediapipe venv/bin/python

A row is marked where its answer is not MediaPipe's.
"""

import argparse
import itertools
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps
from suite import WARM_UP
from vision_cases import CASES, LIMIT, Case, ask_mediapipe, differences, photos

from litegpu import vision

# Each task's photo, and its target in ms on Vulkan.
ROWS = {
    "face landmarks": ("astronaut", 0.9),
    "SSD": ("pilots", 0.9),
    "hands": ("pilots", 1.4),
    "selfie mask": ("astronaut", 1.1),
    "poses": ("astronaut", None),
}


def median_ms(answers: Iterator[object], count: int) -> float:
    times, start = [], time.perf_counter()
    for _ in itertools.islice(answers, count + count // 5):
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    return 1000 * statistics.median(times[count // 5 :])


def time_mediapipe(
    python: str, case: Case, model: Any, frame: np.ndarray, count: int, gpu_seconds: int
) -> tuple[Any, list[str]]:
    """Its answer on the CPU, and a cell for each of its ways to run."""
    cells, answer = [], None
    for gpu, video in itertools.product((False, True) if gpu_seconds else (False,), (False, True)):
        try:
            answers, seconds = ask_mediapipe(
                python,
                case,
                model,
                [frame] * count,
                gpu=gpu,
                video=video,
                timed=True,
                seconds=gpu_seconds if gpu else 900,
            )
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            if not gpu:
                raise
            print(f"<!-- {' '.join(str(error).split())} -->", flush=True)
            cells.append("failed")
            continue
        answer = answers[0] if answer is None else answer
        cells.append(f"{1000 * statistics.median(seconds[count // 5 :]):.2f}")
    return answer, cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--mediapipe", help="a Python that has MediaPipe; without it, litegpu is timed alone")
    parser.add_argument("--backends", default="vk,cl,gl")
    parser.add_argument("--only", default=",".join(ROWS), help="these tasks")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument(
        "--frames", type=int, default=1, help="copies of the frame to take in turn, past the CPU's cache"
    )
    parser.add_argument("--gpu-seconds", type=int, default=20, help="patience with MediaPipe's GPU path; 0 skips it")
    args = parser.parse_args()
    backends = args.backends.split(",")
    columns = ["median ms", "found", "target", *(f"{b}{way}" for b in backends for way in ("", ", map"))]
    if args.mediapipe:
        columns += [
            f"MediaPipe {unit}{way}" for unit in ("CPU", "GPU")[: 1 + bool(args.gpu_seconds)] for way in ("", ", video")
        ]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name in args.only.split(","):
        case, (photo, target) = CASES[name], ROWS[name]
        model, frame = case.model(args.models), np.asarray(ImageOps.pad(photos(args.photos)[photo], (1920, 1080)))
        rival: list[str] = []
        want, cells = None, []
        if args.mediapipe:
            want, rival = time_mediapipe(args.mediapipe, case, model, frame, max(args.calls // 10, 2), args.gpu_seconds)
        frames = [frame.copy() for _ in range(args.frames)]
        for backend in backends:
            with vision.load(model, backend=backend, cpu_fallback=False, **case.keywords) as task:
                result, end = task(frame), time.perf_counter() + WARM_UP
                while time.perf_counter() < end:
                    task(frame)
                apart = 0 if want is None else max(differences(case, result, want, frame), default=0)
                for answers in (map(task, itertools.cycle(frames)), task.map(itertools.cycle(frames))):
                    cells.append(f"{median_ms(answers, args.calls):.2f}" + f" ({apart:.0%} off)" * int(apart > LIMIT))
        found = len(result.detections) or ""
        print("|", " | ".join(map(str, [name, found, target or "", *cells, *rival])), "|", flush=True)


if __name__ == "__main__":
    main()
