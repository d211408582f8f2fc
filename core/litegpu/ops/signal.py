"""The Fourier transform, and the parts of complex numbers, and the Hadamard rotation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from flatbuffers import flexbuffers

from ..graph import CUSTOM, Node, Shape
from .operands import FLOAT, common_type, ints, keeps_type, returns, static_shape
from .registry import InvalidNode, op, require

HADAMARD = CUSTOM + "aeq.hadamard_rotation"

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


def hadamard_size(node: Node) -> int:
    """The options also hold a vector of signs, which LiteRT ignores."""
    try:
        return int(flexbuffers.GetRoot(node.attrs["custom_options"]).AsMap["hadamard_size"].AsInt)
    except Exception as error:  # The parser raises all sorts on damaged bytes.
        raise InvalidNode("its options lack hadamard_size") from error


def _infer_rotation(node: Node) -> list[Shape]:
    x, size = keeps_type(node, FLOAT), hadamard_size(node)
    fits = size > 0 and size.bit_count() == 1 and x.rank and x.shape[-1] % size == 0
    require(fits, f"hadamard_size {size} must be a power of two that divides the last axis")
    return [x.shape]


def hadamard_rotated(x: np.ndarray, size: int) -> np.ndarray:
    """Each `size` consecutive values times the orthonormal Hadamard matrix."""
    result = x
    for bit in range(size.bit_length() - 1):
        first, second = result.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        result = np.stack([first + second, first - second], 1)
    return result.reshape(x.shape) * np.float32(size**-0.5)


@op(HADAMARD, infer=_infer_rotation, inputs=1)
def _rotation(node: Node, x: np.ndarray) -> np.ndarray:
    return hadamard_rotated(x, hadamard_size(node))
