"""Cuts the person out of a photo with MediaPipe's selfie segmentation model, and draws the result."""

from __future__ import annotations

import argparse
import hashlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import litegpu
from litegpu import vision
from litegpu.device.cache import cache_folder

FOLDER = Path(__file__).resolve().parents[1] / "build" / "demo"
SIDE = 512
CALLS = 20


class Download(NamedTuple):
    """A file inside a published wheel. The wheel is only unzipped, never installed."""

    requirement: str
    sha256: str
    member: str


# Apache-2.0, by Google.
MODEL = Download(
    "mediapipe==0.10.14",
    "a807328339e7356fda0bb14df12fedbf1d33bdf81649c5f8666b0026b1cc30b4",
    "mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite",
)
# NASA's portrait of Eileen Collins, in the public domain.
PORTRAIT = Download(
    "scikit-image==0.24.0",
    "fa27b3a0dbad807b966b8db2d78da734cb812ca4787f7fbb143764800ce2fa9c",
    "skimage/data/astronaut.png",
)
# Every machine asks for the same wheel, so that one hash serves.
_WHEEL = ("--only-binary=:all:", "--python-version=3.11", "--implementation=cp", "--platform=manylinux2014_x86_64")


def fetch(download: Download, cache: Path) -> Path:
    wheel = cache / f"{download.sha256}.whl"
    if not wheel.is_file() or hashlib.sha256(wheel.read_bytes()).hexdigest() != download.sha256:
        print(f"Downloading the wheel of {download.requirement} into {cache}", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            pinned = Path(folder, "requirements.txt")
            pinned.write_text(f"{download.requirement} --hash=sha256:{download.sha256}\n")
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--require-hashes", *_WHEEL]
            done = subprocess.run([*pip, "-r", str(pinned), "--dest", folder], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{done.stderr}error: pip could not download {download.requirement}")
            next(Path(folder).glob("*.whl")).replace(wheel)
    target = FOLDER / Path(download.member).name
    with zipfile.ZipFile(wheel) as archive:
        target.write_bytes(archive.read(download.member))
    return target


def draw(frame: np.ndarray, person: np.ndarray, caption: str) -> Image.Image:
    """The photo beside its person, on a plain background."""
    photo, mask = (ImageOps.contain(Image.fromarray(each), (SIDE, SIDE)) for each in (frame, person))
    picture = Image.new("RGB", (2 * SIDE, photo.height + 40), "white")
    picture.paste(photo, (SIDE - photo.width, 0))
    picture.paste(Image.composite(photo, Image.new("RGB", photo.size, "teal"), mask), (SIDE, 0))
    ImageDraw.Draw(picture).text((SIDE, photo.height + 20), caption, "black", ImageFont.load_default(16), anchor="mm")
    return picture


def median_ms(task: vision.Task, frame: np.ndarray) -> float:
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        task(frame)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="your own picture, instead of the portrait")
    parser.add_argument("--backend", help="vk, cl or gl; without it, the best device")
    args = parser.parse_args()
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)

    options = litegpu.Options(backend=args.backend)
    cache = (cache_folder(options) or FOLDER) / "downloads"
    FOLDER.mkdir(parents=True, exist_ok=True)
    photo, _ = next(vision.read_video(args.photo or fetch(PORTRAIT, cache)))
    path = fetch(MODEL, cache)

    print(f"Compiling {path}", flush=True)
    start = time.perf_counter()
    with vision.load(path, options, soft=True) as task:
        person = task(photo).mask
        first = time.perf_counter() - start
        each, report = median_ms(task, photo), task.report
    assert person is not None

    device = report.device
    where = f"{device.name} ({device.id}, {device.kind})" if device else "the CPU, through NumPy"
    target = FOLDER / "result.png"
    draw(photo, person, f"{each:.2f} ms on {where}").save(target)
    print(f"Device:    {where}")
    print(f"Operators: {len(report.gpu_ops)} on it, in {report.dispatches} dispatches; {len(report.cpu_ops)} in NumPy")
    print(f"Time:      {each:.2f} ms a photo (median of {CALLS}), {first:.1f} s from loading to the first result")
    print(f"Picture:   {target}")


if __name__ == "__main__":
    try:
        main()
    except (litegpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
