"""Attention as one operator, which no file holds: an optional pass recognises it."""

from __future__ import annotations

import numpy as np

from ..graph import Node, Shape
from .registry import op

# A key whose mask is this far below the best of its row is skipped: no sane score makes up for that.
MASK_GAP = 8192.0


def _infer_attention(node: Node) -> list[Shape]:
    (batches, queries, _), heads, length = node.input(0).shape, node.attrs["heads"], node.attrs["length"]
    return [(batches * queries // (heads * length), length, heads, node.input(2).shape[2])]


@op("ATTENTION", infer=_infer_attention, inputs=(3, 5))
def _attention(node: Node, q: np.ndarray, k: np.ndarray, v: np.ndarray, *masking: np.ndarray | None) -> np.ndarray:
    """softmax(scale * q k' + mask) v, for operands of shape (batches, rows, depth).

    With a `cap`, the scaled products first become cap * tanh(product). The mask's elements meet the scores as the
    (size, stride) pairs of `mask_runs` say. With a `masked_score`, that replaces the scores where the mask is zero.
    A fifth input is the mask's MASK_SPANS. The result's rows are `heads` runs of `length`, which it puts side by side.
    """
    attrs, mask = node.attrs, masking[0] if masking else None
    scores = q @ k.swapaxes(1, 2) * np.float32(attrs["scale"])
    if attrs["cap"]:
        scores = np.tanh(scores) * np.float32(attrs["cap"])
    if mask is not None:
        flat, runs = np.ascontiguousarray(mask).reshape(-1), attrs["mask_runs"]
        sizes, strides = [size for size, _ in runs], [stride * flat.itemsize for _, stride in runs]
        mask = np.lib.stride_tricks.as_strided(flat, sizes, strides).reshape(scores.shape)
        masked = attrs["masked_score"]
        scores = scores + mask if masked is None else np.where(mask != 0, scores, np.float32(masked))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    result = weights @ v / weights.sum(-1, keepdims=True)
    return result.reshape(-1, attrs["heads"], attrs["length"], result.shape[2]).swapaxes(1, 2)


@op("MASK_SPANS", infer=lambda node: [(node.input(0).size // node.attrs["keys"], 2)], inputs=1)
def _mask_spans(node: Node, mask: np.ndarray) -> np.ndarray:
    """For each row of `keys`, the first key that counts and the one after the last."""
    keys, masked = node.attrs["keys"], node.attrs["masked_score"]
    rows = mask.reshape(-1, keys)
    added = rows if masked is None else np.where(rows != 0, np.float32(0), np.float32(masked))
    counts = ~(added < added.max(1, keepdims=True) - np.float32(MASK_GAP))
    return np.stack([counts.argmax(1), keys - counts[:, ::-1].argmax(1)], 1)
