"""MediaPipe's operators that crop around landmarks and map points back, in their second versions, and its Resampler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from ..graph import CUSTOM, Node, Shape, Tensor
from .operands import FLOAT, common_type, returns
from .registry import InvalidNode, op, require

CROP_MATRIX = CUSTOM + "Landmarks2TransformMatrix"
TRANSFORM_POINTS = CUSTOM + "TransformLandmarks"
TRANSFORM_IMAGE = CUSTOM + "TransformTensorBilinear"
RESAMPLER = CUSTOM + "Resampler"


def _option(node: Node, name: str, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(flexbuffers.GetRoot(node.attrs["custom_options"]).AsMap[name].Value)
    except Exception as error:  # The parser raises all sorts on damaged bytes.
        raise InvalidNode(f"its option {name} is missing or damaged; litegpu has only the second version") from error


def _output_size(node: Node) -> Shape:
    size = _option(node, "output_height", int), _option(node, "output_width", int)
    require(min(size) > 0, "its output's size must be positive")
    return size


def _floats(node: Node) -> list[Tensor]:
    returns(node, common_type(FLOAT, *node.inputs))
    return node.present_inputs


class Crop(NamedTuple):
    """The box around the landmarks `subset`, once turned so that the line from `left` to `right` has `angle`."""

    left: int
    right: int
    angle: float
    subset: list[int]
    # Height first, as is the size of the crop.
    scale: tuple[float, float]
    size: Shape


def crop_of(node: Node) -> Crop:
    left, right = (_option(node, f"{side}_rotation_idx", int) for side in ("left", "right"))
    subset = _option(node, "subset_idxs", lambda values: [int(value) for value in values])
    scale = _option(node, "scale_y", float), _option(node, "scale_x", float)
    return Crop(left, right, _option(node, "target_rotation_radians", float), subset, scale, _output_size(node))


def _infer_matrix(node: Node) -> list[Shape]:
    (points,), crop = _floats(node), crop_of(node)
    require(points.rank == 3 and points.shape[2] == 3, "its landmarks must have the shape [batch, count, 3]")
    named = [crop.left, crop.right, *crop.subset]
    require(crop.subset and min(named) >= 0 and max(named) < points.shape[1], "it names no landmarks, or absent ones")
    return [(points.shape[0], 4, 4)]


@op(CROP_MATRIX, infer=_infer_matrix, inputs=1)
def _matrix(node: Node, landmarks: np.ndarray) -> np.ndarray:
    """From the crop's pixels to the landmarks' space. Points are complex numbers here."""
    crop, points = crop_of(node), landmarks[..., 0] + 1j * landmarks[..., 1].astype(np.float64)
    back = np.exp(1j * (np.angle(points[:, crop.right] - points[:, crop.left]) - crop.angle))
    turned = points[:, crop.subset] / back[:, None]
    low, high = (extreme(turned.real, 1) + 1j * extreme(turned.imag, 1) for extreme in (np.min, np.max))
    down, across = back * 1j * (high - low).imag * crop.scale[0], back * (high - low).real * crop.scale[1]
    corner = back * (low + high) / 2 - (down + across) / 2
    columns = np.stack([across / crop.size[1], down / crop.size[0], 0 * corner, corner], -1)
    matrix = np.tile(np.eye(4), (len(points), 1, 1))
    matrix[:, 0], matrix[:, 1] = columns.real, columns.imag
    return matrix


def _with_matrix(node: Node, rank: int) -> Tensor:
    x, matrix = _floats(node)
    require(x.rank == rank, f"its first input must have rank {rank}")
    require(matrix.size == 16 * x.shape[0], "it needs a 4 by 4 matrix for each item of the batch")
    return x


def _mapped(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    rows = matrix.reshape(-1, 4, 4)[:, :2]
    return points @ rows[..., :2].swapaxes(1, 2) + rows[:, None, :, 3]


def _infer_points(node: Node) -> list[Shape]:
    points = _with_matrix(node, 3)
    require(points.shape[2] in (2, 3), "a landmark must have 2 or 3 coordinates")
    return [points.shape]


@op(TRANSFORM_POINTS, infer=_infer_points, inputs=2)
def _points(node: Node, points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.concatenate([_mapped(points[..., :2], matrix), points[..., 2:]], -1)


def _sampled(image: np.ndarray, places: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Bilinear, at [batch, count] places of (x, y), with zeros around the image."""
    places = np.where(inside[..., None], places, 0) + 1
    (x, y), weights = np.moveaxis(np.floor(places).astype(np.intp), -1, 0), places - np.floor(places)
    padded, batch = np.pad(image, [(0, 0), (1, 2), (1, 2), (0, 0)]), np.arange(len(image))[:, None]
    across, down = weights[..., :1], weights[..., 1:]
    upper, lower = (padded[batch, row, x] * (1 - across) + padded[batch, row, x + 1] * across for row in (y, y + 1))
    return np.where(inside[..., None], upper * (1 - down) + lower * down, 0)


def _infer_image(node: Node) -> list[Shape]:
    image = _with_matrix(node, 4)
    return [(image.shape[0], *_output_size(node), image.shape[3])]


@op(TRANSFORM_IMAGE, infer=_infer_image, inputs=2)
def _image(node: Node, image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The matrix maps pixels' centres. What falls outside the outermost of those is zero."""
    shape = node.output.shape
    places = _mapped(np.indices(shape[1:3])[::-1].reshape(2, -1).T + 0.5, matrix) - 0.5
    inside = ((places >= 0) & (places <= np.array(image.shape[2:0:-1]) - 1)).all(-1)
    return _sampled(image, places, inside).reshape(shape)


def _infer_resampled(node: Node) -> list[Shape]:
    image, places = _floats(node)
    fits = image.rank == places.rank == 4 and (places.shape[0], places.shape[3]) == (image.shape[0], 2)
    require(fits, "it needs images, and for each a grid of (x, y) places")
    return [(*places.shape[:3], image.shape[3])]


@op(RESAMPLER, infer=_infer_resampled, inputs=2)
def _resampled(node: Node, image: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = places.reshape(len(image), -1, 2).astype(np.float64)
    inside = np.asarray(((places > -1) & (places < np.array(image.shape[2:0:-1]))).all(-1))
    return _sampled(image, places, inside).reshape(node.output.shape)
