"""Which way a pixel's place goes when it lies exactly between two 32nds, as a sixth of them may for a whole frame.

MediaPipe gets its places from OpenCV, which solves for a perspective matrix in doubles and inverts it. So the last bit
of that arithmetic settles each tie, and a score near a threshold follows. The same steps here give the same bytes.
"""

from __future__ import annotations

import numpy as np

from ..ops.frames import SUBPIXELS

# A row is worked out in stretches of this many pixels, each from its own start.
_STRETCH = 64


def parities(region: np.ndarray, width: int, height: int) -> np.ndarray:
    """For an upright region seen at that size: the lowest bit of each column's place and then each row's, in words."""
    (left, top), (right, bottom) = region[:2] - region[2:4] / 2, region[:2] + region[2:4] / 2
    edges = [(left, bottom, 0, height), (left, top, 0, 0), (right, top, width, 0), (right, bottom, width, height)]
    corners = np.array(edges, np.float32)
    across = [(x, y, 1, 0, 0, 0, -x * u, -y * u, u) for x, y, u, _ in corners]
    down = [(0, 0, 0, x, y, 1, -x * v, -y * v, v) for x, y, _, v in corners]
    matrix = _inverse(np.append(_solved(np.array(across + down, np.float64)), 1).reshape(3, 3))
    columns = _places(matrix, np.arange(width), np.array([height // 2]))[0]
    rows = _places(matrix, np.array([width // 2]), np.arange(height))[1]
    bits = np.concatenate([columns, rows]) % 2 == 1
    return np.packbits(np.pad(bits, (0, -bits.size % 32)), bitorder="little").view(np.int32)


def _solved(rows: np.ndarray) -> np.ndarray:
    """By plain elimination, since LAPACK would round otherwise. A row ends with its right-hand side."""
    for i in range(len(rows)):
        pivot = i + int(abs(rows[i:, i]).argmax())
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i + 1 :] += (rows[i + 1 :, i] * (-1 / rows[i, i]))[:, None] * rows[i]
    found = rows[:, -1]
    for i in reversed(range(len(rows))):
        for k in range(i + 1, len(rows)):
            found[i] -= rows[i, k] * found[k]
        found[i] /= rows[i, i]
    return found


def _inverse(matrix: np.ndarray) -> np.ndarray:
    cofactors = np.cross(matrix[[1, 2, 0]], matrix[[2, 0, 1]])
    first, second, third = matrix[0] * cofactors[0]
    return cofactors.T * (1 / (first + second + third))


def _places(matrix: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    by_x, by_y, offset = matrix.T[..., None]
    points = by_x * (x - x % _STRETCH) + by_y * y + offset + by_x * (x % _STRETCH)
    return np.rint(points[:2] * (SUBPIXELS / points[2]))
