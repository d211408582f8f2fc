"""Operators that no file holds: each stands for a pattern that an optional pass has recognised."""

from __future__ import annotations

import math

import numpy as np

from ..graph import Node, Shape
from .elementwise import activated
from .registry import op, same_shape


@op("NORMALIZE", infer=same_shape, inputs=1)
def _normalize(node: Node, x: np.ndarray) -> np.ndarray:
    """x / sqrt(gain * mean(x^2) + epsilon) over `axes`; if `centred`, x first loses its mean."""
    attrs, wide = node.attrs, x.astype(np.float64)
    if attrs["centred"]:
        wide -= wide.mean(attrs["axes"], keepdims=True)
    return wide / np.sqrt(attrs["gain"] * np.square(wide).mean(attrs["axes"], keepdims=True) + attrs["epsilon"])


def _infer_squeeze_excite(node: Node) -> list[Shape]:
    x, first, second = node.input(0), node.input(1), node.input(3)
    pooled = x.size // math.prod(x.shape[axis] for axis in node.attrs["axes"])
    return [(pooled // first.shape[0], second.shape[1])]


@op("SQUEEZE_EXCITE", infer=_infer_squeeze_excite, inputs=5)
def _squeeze_excite(node: Node, x: np.ndarray, *layers: np.ndarray) -> np.ndarray:
    """The mean over `axes`, through two dense layers, each a (depth, units) matrix and a bias.

    Between them is the operator `activation`, if any; if `gated`, its result multiplies its input.
    """
    first, first_bias, second, second_bias = layers
    hidden = x.mean(node.attrs["axes"], np.float64).reshape(-1, len(first)) @ first + first_bias
    if name := node.attrs["activation"]:
        hidden = activated(name, hidden) * (hidden if node.attrs["gated"] else 1)
    return hidden @ second + second_bias


def _rms_scaled(node: Node, x: np.ndarray, gains: np.ndarray | None) -> np.ndarray:
    """NORMALIZE along the last axis, and then times `gains`."""
    wide = x.astype(np.float64)
    wide /= np.sqrt(node.attrs["gain"] * np.square(wide).mean(-1, keepdims=True) + node.attrs["epsilon"])
    return wide if gains is None else wide * gains.reshape(-1)


@op("ROTARY", infer=same_shape, inputs=(3, 4))
def _rotary(node: Node, x: np.ndarray, cos: np.ndarray, sin: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
    """Of a row's first `turned`, turns each in the first half with its partner in the second, and keeps the rest.

    The tables cover those that are turned, or half of them.
    With an `epsilon`, the rows are first normalised as NORMALIZE does without centring, and multiplied by `gains`.
    """
    x = x if node.attrs["epsilon"] is None else _rms_scaled(node, x, gains)
    x, rest = np.split(x, [node.attrs["turned"]], -1)
    (low, high), times = np.split(x, 2, -1), x.shape[-1] // cos.shape[-1]
    return np.concatenate([x * np.tile(cos, times) + np.concatenate([-high, low], -1) * np.tile(sin, times), rest], -1)


@op("NORMALIZED_DENSE", infer=lambda node: [(node.input(1).shape[0],)], inputs=(2, 4))
def _normalized_dense(node: Node, x: np.ndarray, weights: np.ndarray, *vectors: np.ndarray | None) -> np.ndarray:
    """FULLY_CONNECTED of one row, which is first normalised as in ROTARY. The gains come after the bias."""
    bias, gains = (*vectors, None, None)[:2]
    return weights @ _rms_scaled(node, x.reshape(-1), gains).astype(np.float32) + (0 if bias is None else bias)


def _infer_scaled_dense(node: Node) -> list[Shape]:
    units, depth = node.input(1).shape
    return [(node.input(0).size // depth, units)]


@op("SCALED_DENSE", infer=_infer_scaled_dense, inputs=3)
def _scaled_dense(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """NORMALIZE along the last axis, and FULLY_CONNECTED. If it is `centred`, each unit's weights sum to zero."""
    return _normalize(node, x).astype(np.float32).reshape(-1, weights.shape[1]) @ weights.T + bias
