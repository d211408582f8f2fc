"""Puts the people of a video, a GIF or a folder of frames before another background. Sound is not carried over.

python examples/replace_background.py selfie_segmentation.tflite in.mp4 out.mp4 --background beach.jpg
"""

import argparse
import itertools
import sys

import numpy as np
from PIL import Image, ImageOps

import litegpu
from litegpu import vision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "video", "output"):
    parser.add_argument(name)
parser.add_argument("--background", help="a picture; without one, the background is blurred")
args = parser.parse_args()
backgrounds: dict[tuple[int, ...], Image.Image] = {}


def replaced(frame: np.ndarray, result: vision.Result) -> Image.Image:
    picture, size = Image.fromarray(frame), frame.shape[1::-1]
    if args.background and size not in backgrounds:
        backgrounds[size] = ImageOps.fit(Image.fromarray(next(vision.read_video(args.background))[0]), size)
    behind = backgrounds[size] if args.background else picture.reduce(32).resize(size)
    return Image.composite(picture, behind, Image.fromarray(np.asarray(result.mask)))


try:
    with vision.load(args.model, kind="segmentation", soft=True) as task:
        frames, ahead = itertools.tee(vision.read_video(args.video))
        results = zip(frames, task.map(ahead), strict=True)
        vision.write_video(args.output, ((replaced(frame, result), seconds) for (frame, seconds), result in results))
except litegpu.Error as error:
    sys.exit(f"error: {error}")
