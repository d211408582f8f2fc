"""Between a camera's frame and a model's tensors. No file holds these operators: `litegpu.vision` adds them.

A frame is plain bytes. Its size and format are values, in a *layout*, so that one kernel serves every frame.
A *region* is a turned rectangle in the frame's pixels: centre x and y, width, height, and the cosine and sine of its
clockwise angle. One without width is an empty place in a batch.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..graph import Node, Shape
from .registry import op

REGION_FIELDS = 6
SUBPIXELS = 32
LUMA = (0.299, 0.587, 0.114)
# BT.601 with limited range: red, green and blue from Y - 16, U - 128 and V - 128.
YUV_TO_RGB = ((1.164, 0.0, 1.596), (1.164, -0.391, -0.813), (1.164, 2.018, 0.0))


class FrameLayout(NamedTuple):
    width: int
    height: int
    # Bytes from one pixel to the next, and where each colour lies among them.
    step: int = 3
    red: int = 0
    green: int = 1
    blue: int = 2
    # Those bytes are Y, and a plane of half the height follows with a U and a V for each square of four.
    nv12: int = 0


# A layout tensor may go on with a word that is 1 if more follow: a bit for each sampled column and then each row, which
# says whether its place is an odd number of `SUBPIXELS`.
LAYOUT_FIELDS = len(FrameLayout._fields)


def colours_at(frame: np.ndarray, layout: FrameLayout, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Red, green and blue along a new last axis."""
    data, first = frame.reshape(-1), (y * layout.width + x) * layout.step
    if not layout.nv12:
        return data[first[..., None] + [layout.red, layout.green, layout.blue]].astype(np.float32)
    chroma = (layout.height + y // 2) * layout.width + x // 2 * 2
    yuv = np.stack([data[first], data[chroma], data[chroma + 1]], -1) - np.array([16, 128, 128], np.float32)
    return (yuv @ np.array(YUV_TO_RGB, np.float32).T).clip(0, 255)


def _taps(x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The four neighbours of each place, and their weights."""
    left, top = np.floor(x), np.floor(y)
    across, down = ((left, 1 - (x - left)), (left + 1, x - left)), ((top, 1 - (y - top)), (top + 1, y - top))
    return [(i.astype(int), j.astype(int), (a * b)[..., None]) for j, b in down for i, a in across]


def _infer_sample(node: Node) -> list[Shape]:
    (height, width), channels = node.attrs["size"], len(node.attrs["gain"])
    batch = node.input(2).shape[0]
    return [(batch, channels, height, width) if node.attrs["planar"] else (batch, height, width, channels)]


@op("SAMPLE_FRAME", infer=_infer_sample, inputs=3, keeps_quantization=True)
def _sample(node: Node, frame: np.ndarray, fields: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Each region at `size`, as pixel * `gain` + `bias`. Outside the frame lies `border`, or else its nearest edge.

    One channel is grey, and a fourth is only its bias. As in MediaPipe, a region's corner is the first pixel's own
    place, places are rounded to `SUBPIXELS`, and pixels to whole numbers. So a model gets the same input from both.
    With `settled`, the layout's bits decide which way a place is rounded.
    """
    layout, attrs, (height, width) = FrameLayout(*fields[:LAYOUT_FIELDS].tolist()), node.attrs, node.attrs["size"]
    centre_x, centre_y, wide, high, cos, sin = np.nan_to_num(regions).T[..., None, None]
    u = (np.arange(width, dtype=np.float32) / width - 0.5) * wide
    v = (np.arange(height, dtype=np.float32)[:, None] / height - 0.5) * high
    x = (centre_x + u * cos - v * sin).clip(-2, layout.width + 1) * SUBPIXELS
    y = (centre_y + u * sin + v * cos).clip(-2, layout.height + 1) * SUBPIXELS
    if attrs.get("settled") and fields[LAYOUT_FIELDS]:
        odd = np.unpackbits(fields[LAYOUT_FIELDS + 1 :].view(np.uint8), bitorder="little").astype(np.float32)
        x, y = (np.rint((at - bit) / 2) * 2 + bit for at, bit in ((x, odd[:width]), (y, odd[width:][:height, None])))
    pixels = np.zeros((*x.shape, 3), np.float32)
    for i, j, weight in _taps(np.rint(x) / SUBPIXELS, np.rint(y) / SUBPIXELS):
        column, row = i.clip(0, layout.width - 1), j.clip(0, layout.height - 1)
        colours = colours_at(frame, layout, column, row)
        if attrs["border"] is not None:
            colours[(column != i) | (row != j)] = attrs["border"]
        pixels += weight * colours
    channels = len(attrs["gain"])
    pixels = pixels @ np.array(LUMA, np.float32)[:, None] if channels == 1 else pixels
    pixels = np.pad(np.floor(pixels + 0.5), [(0, 0)] * 3 + [(0, int(channels == 4))])
    values = scale_pixels(pixels, attrs["gain"], attrs["bias"], node.output.dtype)
    return values.transpose(0, 3, 1, 2) if attrs["planar"] else values


def scale_pixels(pixels: np.ndarray, gain: tuple[float, ...], bias: tuple[float, ...], dtype: np.dtype) -> np.ndarray:
    values = pixels * np.array(gain) + np.array(bias)
    if dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


@op("FRAME_MASK", infer=lambda node: [(-(-node.input(1).size // 4),)], inputs=4)
def _mask(node: Node, scores: np.ndarray, frame: np.ndarray, fields: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Spreads the [height, width, channels] scores of a region over the frame: a byte a pixel, four to a word.

    The frame only says how many words there is room for; those past its pixels hold nothing. By `rule`, a byte is the
    "best" channel, whether the score is "above" `threshold`, a "soft" 255 times the score, or the "nearest" score.
    """
    layout, rule, (height, width, _) = FrameLayout(*fields[:LAYOUT_FIELDS].tolist()), node.attrs["rule"], scores.shape
    centre_x, centre_y, wide, high, cos, sin = region[0]
    mask = np.zeros(node.output.size * 4, np.uint8)
    dx = np.arange(layout.width, dtype=np.float32) - centre_x
    for row, pixels in enumerate(mask[: layout.width * layout.height].reshape(layout.height, -1)):
        u, v = dx * cos + (row - centre_y) * sin, (row - centre_y) * cos - dx * sin
        inside = (abs(u + (cos + sin) / 2) <= wide / 2) & (abs(v + (cos - sin) / 2) <= high / 2)
        x = ((u + wide / 2) * ((width - 1) / max(wide - 1, 1))).clip(0, width - 1)
        y = ((v + high / 2) * ((height - 1) / max(high - 1, 1))).clip(0, height - 1)
        if rule == "nearest":
            x, y = np.floor(x + 0.5), np.floor(y + 0.5)
        mixed = np.sum([w * scores[j.clip(max=height - 1), i.clip(max=width - 1)] for i, j, w in _taps(x, y)], 0)
        if rule in ("best", "above"):
            found = mixed.argmax(1) if rule == "best" else mixed[:, 0] > node.attrs["threshold"]
        else:
            found = np.floor(mixed[:, 0] * (255 if rule == "soft" else 1) + 0.5).clip(0, 255)
        pixels[:] = found * inside
    return mask.view(np.int32)
