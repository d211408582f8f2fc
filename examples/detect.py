"""Finds objects in a photo, and draws a box around each.

python examples/detect.py ssd_mobilenet_v1.tflite photo.png coco_labels.txt boxes.png
"""

import argparse
import sys
from pathlib import Path

import litegpu
from litegpu import vision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "photo", "labels", "output"):
    parser.add_argument(name, type=Path)
parser.add_argument("--threshold", type=float, default=0.6, help="the lowest score to show")
args = parser.parse_args()
if args.output.exists():
    sys.exit(f"{args.output} is already there; choose another name")

try:
    with vision.load(args.model, kind="detection", labels=args.labels, threshold=args.threshold) as task:
        result = task(args.photo)
    for each in result.detections:
        print(f"{each.score:4.0%} {each.label!r} at {[round(edge) for edge in each.box]}")
    result.draw(args.photo).save(args.output)
except (litegpu.Error, OSError, ValueError) as error:
    sys.exit(f"error: {error}")
