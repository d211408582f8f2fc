"""The Fourier transform, and the parts of complex numbers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..graph import Node, Shape
from .operands import FLOAT, common_type, ints, returns, static_shape
from .registry import op, require

_PARTS: dict[str, Callable[..., np.ndarray]] = {"COMPLEX_ABS": np.abs, "REAL": np.real, "IMAG": np.imag}


def fft_lengths(node: Node) -> Shape:
    """The height and width to which RFFT2D crops its input, or pads it with zeros."""
    lengths = static_shape(node, 1, 2)
    require(all(n.bit_count() == 1 for n in lengths), f"lengths {lengths} must be powers of two")
    return lengths


def _infer_rfft(node: Node) -> list[Shape]:
    x = node.input(0)
    common_type(FLOAT, x)
    returns(node, np.dtype(np.complex64))
    require(x.rank >= 2, "the input must have rank 2 or more")
    height, width = fft_lengths(node)
    return [(*x.shape[:-2], height, width // 2 + 1)]


@op("RFFT2D", infer=_infer_rfft, inputs=2)
def _rfft(node: Node, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.fft.rfft2(x.astype(np.float64), ints(lengths))


def _infer_part(node: Node) -> list[Shape]:
    returns(node, np.finfo(common_type("c", node.input(0))).dtype)
    return [node.input(0).shape]


@op(*_PARTS, infer=_infer_part, inputs=1)
def _part(node: Node, x: np.ndarray) -> np.ndarray:
    return _PARTS[node.op](x)
