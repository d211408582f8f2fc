"""Random numbers, from the counter-based generators of Salmon and others (2011). With a seed they are LiteRT's.

Once lowered, the operators that draw take their generator's state as a last input, and give the next as a last output.
That state is the key and the counter's two halves, as uint64; all zero if the seed is yet to be drawn.
"""

from __future__ import annotations

import os

import numpy as np

from ..graph import Node, Shape
from .control import as_declared
from .operands import FLOAT, INTEGER, common_type, returns, static_shape
from .registry import op, require

DRAWING = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")

_UINT64 = np.dtype(np.uint64)
_WORD = (1 << 32) - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _counters(first: int, count: int) -> list[np.ndarray]:
    """The low and high words of `count` consecutive numbers."""
    numbers = np.arange(count, dtype=np.uint64) + np.uint64(first)
    return [numbers & _WORD, numbers >> 32]


def _philox(key: int, first: int, upper: int, count: int) -> np.ndarray:
    """Four words for each of `count` counters, whose upper half is the same."""
    (a, b), (c, d) = _counters(first, count), _counters(upper, 1)
    for step in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        keys = (key + step * 0x9E3779B9) & _WORD, ((key >> 32) + step * 0xBB67AE85) & _WORD
        a, b, c, d = (right >> 32) ^ b ^ keys[0], right & _WORD, (left >> 32) ^ d ^ keys[1], left & _WORD
    return np.stack([a, b, c, d], -1).astype(np.uint32).ravel()


def _threefry(key: int, first: int, count: int) -> np.ndarray:
    """Two words for each of `count` counters."""
    keys = [key & _WORD, key >> 32, (key ^ (key >> 32) ^ 0x1BD11BDA) & _WORD]
    a, b = (word.astype(np.uint32) + np.uint32(each) for word, each in zip(_counters(first, count), keys, strict=False))
    for step in range(1, 6):
        for bits in _ROTATIONS[1 - step % 2]:
            a = a + b
            b = ((b << np.uint32(bits)) | (b >> np.uint32(32 - bits))) ^ a
        a, b = a + np.uint32(keys[step % 3]), b + np.uint32((keys[(step + 1) % 3] + step) & _WORD)
    return np.stack([a, b], -1).ravel()


def _advanced(state: np.ndarray, count: int) -> np.ndarray:
    after = state.copy()
    after[1:2] += np.uint64(count)
    return after


def _infer_bits(node: Node) -> list[Shape]:
    state = node.input(0)
    returns(node, _UINT64, INTEGER)
    shapes = [(2,)] if node.attrs["algorithm"] == "THREEFRY" else [(2,), (3,)]
    require(state.dtype == _UINT64 and state.shape in shapes, "its state does not fit the algorithm")
    require(node.outputs[1].dtype.itemsize >= 4, "it makes integers of 32 or 64 bits")
    return [state.shape, as_declared(node)[1]]


@op("STABLEHLO_RNG_BIT_GENERATOR", infer=_infer_bits, inputs=1)
def _bits(node: Node, state: np.ndarray) -> list[np.ndarray]:
    output, (key, first, *upper) = node.outputs[1], state.tolist()
    words = output.size * output.dtype.itemsize // 4
    if node.attrs["algorithm"] == "THREEFRY":
        made = _threefry(key, first, count := -(-words // 2))
    else:
        made = _philox(key, first, (*upper, key)[0], count := -(-words // 4))
    return [_advanced(state, count), made[:words].view(output.dtype).reshape(output.shape)]


def first_state(node: Node) -> np.ndarray:
    return np.array([node.attrs["seed"], 0, node.attrs["seed2"]], np.int64).view(_UINT64)


def _draw(state: np.ndarray, words: int, skip: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """At least `words` words, and the state after them or after `skip` counters."""
    if not state.any():
        state = np.frombuffer(os.urandom(state.nbytes), _UINT64)
    key, first, upper = state.tolist()
    count = -(-words // 4)
    return _philox(key, first, upper, count), _advanced(state, count if skip is None else skip)


def _with_state(node: Node, shape: Shape, kinds: str) -> list[Shape]:
    types: list[np.dtype | str] = [kinds, _UINT64]
    returns(node, *types[: len(node.outputs)])
    return [shape, (3,)][: len(node.outputs)]


def _infer_floats(node: Node) -> list[Shape]:
    return _with_state(node, static_shape(node, 0), FLOAT)


@op("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", infer=_infer_floats, inputs=1)
def _floats(node: Node, shape: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
    words, state = _draw(state, node.output.size)
    values = (words & 0x7FFFFF).astype(np.float32) * np.float32(2.0**-23)
    if node.op == "RANDOM_STANDARD_NORMAL":
        # Box and Muller's transform.
        radius, angle = np.sqrt(-2 * np.log(np.maximum(values[::2], 1e-7))), np.float32(2 * np.pi) * values[1::2]
        values = np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).ravel()
    return [values[: node.output.size].reshape(node.output.shape), state]


def _infer_multinomial(node: Node) -> list[Shape]:
    logits = node.input(0)
    common_type(FLOAT, logits)
    require(logits.rank == 2 and logits.shape[1], "its logits must be a matrix with at least one column")
    return _with_state(node, logits.shape[:1] + static_shape(node, 1, 1), INTEGER)


@op("MULTINOMIAL", infer=_infer_multinomial, inputs=2)
def _multinomial(node: Node, logits: np.ndarray, count: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
    """A logit that is not finite is never drawn."""
    (rows, samples), size = node.output.shape, node.output.size
    words, state = _draw(state, 2 * size, skip=rows * -(-samples // 4) * 2048)
    high, low = words[: 2 * size].astype(_UINT64).reshape(rows, samples, 2).transpose(2, 0, 1)
    fractions = ((high & 0xFFFFF) << 32 | low) * 2.0**-52
    usable = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    totals = np.exp(usable - usable.max(1, keepdims=True, initial=np.finfo(np.float32).min)).cumsum(1)
    drawn = [np.searchsorted(total, each * total[-1], "right") for total, each in zip(totals, fractions, strict=True)]
    return [np.array(drawn).reshape(rows, samples), state]
