"""Finds objects in a photo, and draws a box around each.

    python examples/detect.py ssd_mobilenet_v1.tflite photo.png coco_labels.txt boxes.png

The model is an SSD with its post-processing: its outputs are boxes, classes, scores and their count.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import litegpu
from litegpu.cli.labels import read_labels
from litegpu.cli.pictures import Scaling, read_picture, to_input

COLOURS = ("crimson", "seagreen", "royalblue", "darkorange", "purple")


def detect(model: litegpu.Model, photo: Image.Image, threshold: float) -> list[tuple[list[int], int, float]]:
    """The box (left, top, right and bottom, in pixels), class and score of each object."""
    source = model.inputs[0]
    scaling = Scaling(mean=[127.5], scale=[127.5]) if source.dtype.kind == "f" else None
    outputs = model(to_input(photo, source, scaling))
    if [output.ndim for output in outputs] != [3, 2, 2, 1]:
        raise litegpu.InputError("this example needs a model whose outputs are boxes, classes, scores and a count")
    boxes, classes, scores, count = (output[0] for output in outputs)
    corners = np.rint(boxes[:, [1, 0, 3, 2]].clip(0, 1) * (photo.size * 2)).astype(int).tolist()
    return [(corners[i], int(classes[i]), float(scores[i])) for i in range(int(count)) if scores[i] >= threshold]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "photo", "labels", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threshold", type=float, default=0.6, help="the lowest score to show")
    args = parser.parse_args(argv)
    if args.output.exists():
        sys.exit(f"{args.output} is already there; choose another name")

    photo, labels = read_picture(args.photo), read_labels(args.labels)
    with litegpu.load(args.model) as model:
        found = detect(model, photo, args.threshold)
    line = max(2, photo.width // 250)
    pen, font = ImageDraw.Draw(photo), ImageFont.load_default(7 * line)
    for number, (box, index, score) in enumerate(found):
        print(f"{score:4.0%} {labels.name(index)!r} at {box}")
        colour, caption = COLOURS[number % len(COLOURS)], f"{labels.name(index)} {score:.0%}"
        corner = (box[0] + line, box[1])
        pen.rectangle(box, outline=colour, width=line)
        pen.rectangle(pen.textbbox(corner, caption, font, stroke_width=line), colour)
        pen.text(corner, caption, "white", font)
    photo.save(args.output)


if __name__ == "__main__":
    try:
        main()
    except (litegpu.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
