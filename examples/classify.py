"""Classifies a photo, and writes the five best classes on it.

python examples/classify.py mobilenet_v2.tflite photo.png imagenet_labels.txt classes.png
"""

import argparse
import sys
from pathlib import Path

import litegpu
from litegpu import vision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "photo", "labels", "output"):
    parser.add_argument(name, type=Path)
parser.add_argument("--logits", action="store_true", help="the model lacks its softmax")
args = parser.parse_args()
if args.output.exists():
    sys.exit(f"{args.output} is already there; choose another name")

try:
    # The MobileNets take values from -1 to 1. A model with metadata needs neither that nor the labels.
    activation = "softmax" if args.logits else None
    with vision.load(args.model, labels=args.labels, mean=127.5, scale=127.5, activation=activation) as task:
        result = task(args.photo)
    for each in result.classes:
        print(f"{each.score:.2f} {each.label!r}")
    result.draw(args.photo).save(args.output)
except (litegpu.Error, OSError, ValueError) as error:
    sys.exit(f"error: {error}")
