"""Tiny models whose right answers can be worked out by hand. Their inputs run from 0 to 1."""

import numpy as np

from litegpu.testing import GraphBuilder
from litegpu.testing.describing import labelled_output, picture_input, with_metadata, zipped

SIDE = 64
UNIT = picture_input(0, 255)
# In the pixels of the landmark model's input. It has the size and the level eyes that leave a tracked crop as it is.
_TURNS = (np.arange(468) - 263) * 2 * np.pi / 468
RING = np.stack([32 / 3 * np.cos(_TURNS), 32 / 3 * np.sin(_TURNS), np.full(468, 2)], axis=1)
RING[[29, 33]] = RING[[33, 29]]


def mirror(shape=(1, 6, 8, 3), dtype=np.float32, quant=None):
    """Its output is what it was given."""
    b = GraphBuilder()
    return b.build(b.op("RESHAPE", b.input(np.zeros(shape, dtype), quant), [1, -1]))


def _mix(b, x, weights, bias):
    weights = np.array(weights, np.float32).reshape(len(bias), 1, 1, 3)
    return b.op("CONV_2D", x, weights, np.array(bias, np.float32), padding="SAME")


def colours():
    """Each class scores the mean of its channel."""
    b = GraphBuilder()
    return b.build(b.op("MEAN", b.input(b.random(1, 16, 16, 3)), [1, 2]))


def labelled_colours(labels="red\ngreen\nblue\n"):
    return with_metadata(colours(), UNIT, [labelled_output()], {"labels.txt": labels})


def colour_map(planar=False):
    """Background, red or green for each pixel."""
    b = GraphBuilder()
    x = b.input(b.random(1, 3, 32, 32) if planar else b.random(1, 32, 32, 3))
    y = _mix(b, b.op("TRANSPOSE", x, [0, 2, 3, 1]) if planar else x, [[0, 0, 0], [8, 0, 0], [0, 8, 0]], [4, 0, 0])
    data = b.build(b.op("TRANSPOSE", y, [0, 3, 1, 2]) if planar else y)
    return with_metadata(data, UNIT, [labelled_output()], {"labels.txt": "background\nred\ngreen"})


def redness():
    b = GraphBuilder()
    return with_metadata(b.build(_mix(b, b.input(b.random(1, 32, 32, 3)), [1, 0, 0], [0])), UNIT)


def red_finder(keypoints=((-4, 0), (4, 0), *[(0, 0)] * 4)):
    """A detector of MediaPipe's kind. Each red cell of 4 x 4 pixels has a box of 16 x 16 around it."""
    b = GraphBuilder()
    pool = {"filter_width": 4, "filter_height": 4, "stride_w": 4, "stride_h": 4, "padding": "VALID"}
    cells = b.op("AVERAGE_POOL_2D", b.input(b.random(1, SIDE, SIDE, 3)), **pool)
    row = [0, 0, 16, 16, *np.ravel(keypoints)]
    boxes = b.op("RESHAPE", _mix(b, cells, np.zeros((len(row), 3)), row), [1, -1, len(row)])
    return with_metadata(b.build(boxes, b.op("RESHAPE", _mix(b, cells, [10, 0, 0], [-7]), [1, -1, 1])), UNIT)


def spot_marker(batched=True, described=True):
    """A face's landmarks: RING, around the centre of whatever is red or green in the crop."""
    b = GraphBuilder()
    light = b.op("RESHAPE", _mix(b, b.input(b.random(1, 32, 32, 3)), [1, 1, 0], [0]), [-1 if batched else 1, 32 * 32])
    total = b.op("SUM", light, [1], keep_dims=True)
    places = np.indices((32, 32)).reshape(2, -1)[::-1].astype(np.float32)
    centre = b.op("DIV", b.op("FULLY_CONNECTED", light, places, None), b.op("ADD", total, 1e-3))
    points = b.op("FULLY_CONNECTED", centre, np.tile(np.eye(3, 2), (len(RING), 1)), RING.ravel())
    data = b.build(points, b.op("SUB", total, 5.0))
    return with_metadata(data, UNIT) if described else data


def face_bundle(**keywords):
    return zipped({"face_detector.tflite": red_finder(), "face_landmarks_detector.tflite": spot_marker(**keywords)})


def spots(*corners, size=(128, 96), side=8, colour=(255, 0, 0)):
    """A black frame with a square at each corner."""
    frame = np.zeros((size[1], size[0], 3), np.uint8)
    for x, y in corners:
        frame[y : y + side, x : x + side] = colour
    return frame


def fixed(*outputs, shape=(1, 32, 32, 3)):
    """It gives `outputs` whatever it sees, but not as constants, which would leave the device nothing to do."""
    b = GraphBuilder()
    nothing = b.op("RELU", b.op("SUB", b.op("REDUCE_MAX", b.input(b.random(*shape)), [0, 1, 2, 3]), 1000.0))
    return b.build(*(b.op("ADD", nothing, np.array(each, np.float32)) for each in outputs))
