"""Classifies a photo, and draws the five best classes beside it.

    python examples/classify.py mobilenet_v2.tflite photo.png imagenet_labels.txt classes.png

The model takes one picture, as integers or as floats from -1 to 1 like the MobileNets, and scores each class.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import litegpu
from litegpu.cli.labels import read_labels
from litegpu.cli.pictures import Scaling, read_picture, to_input

SIDE = 400


def classify(model: litegpu.Model, photo: Image.Image) -> np.ndarray:
    """The probability of each class."""
    source, result = model.inputs[0], model.outputs[0]
    scaling = Scaling(mean=[127.5], scale=[127.5]) if source.dtype.kind == "f" else None
    scores = model(to_input(photo, source, scaling))[0].ravel().astype(float)
    if result.scale is not None:
        scores = (scores - result.zero_point) * result.scale
    if scores.min() < 0 or scores.max() > 1:  # These are logits.
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return scores


def draw(photo: Image.Image, best: list[tuple[str, float]]) -> Image.Image:
    sheet = Image.new("RGB", (2 * SIDE, SIDE), "white")
    sheet.paste(ImageOps.pad(photo, (SIDE, SIDE), color="white"))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for row, (name, score) in enumerate(best):
        left, top = SIDE + 20, 35 + 70 * row
        pen.text((left, top), f"{name} {score:.0%}", "black", font)
        pen.rectangle((left, top + 28, left + (SIDE - 40) * score, top + 44), "steelblue")
    return sheet


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "photo", "labels", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args(argv)
    if args.output.exists():
        sys.exit(f"{args.output} is already there; choose another name")

    photo, labels = read_picture(args.photo), read_labels(args.labels)
    with litegpu.load(args.model) as model:
        scores = classify(model, photo)
    names = labels.for_classes(len(scores))
    if names is None:
        sys.exit(f"{args.labels} has {len(labels)} labels, but the model scores {len(scores)} classes")
    best = [(names[index], scores[index]) for index in np.argsort(-scores)[:5]]
    for name, score in best:
        print(f"{score:4.0%} {name!r}")
    draw(photo, best).save(args.output)


if __name__ == "__main__":
    try:
        main()
    except (litegpu.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
