"""The small models that run beside a decoder, so that neither its masks nor its logits cross the bus."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec
from ..graph import ModelDef, Tensor
from ..passes.sketch import Sketch
from ..tflite import write_model

# Far enough down that its exponential is 0, and with room left in a half for the score that is added to it.
_MASKED = -30000.0


class _Sketch(Sketch):
    def __call__(self, op: str, *operands: Any, dtype: Any = None, **attrs: Any) -> Tensor:
        return self.ops(op, operands, [dtype], **attrs)[0]

    def model(self, *outputs: Tensor) -> bytes:
        return write_model(ModelDef([self.graph(*outputs)]))


def mask_model(spec: TensorSpec, length: int, ring: int = 0, window: int = 0) -> bytes:
    """From the position of the first of `length` tokens, the mask of which keys each of them sees.

    With a `window`, the keys lie in a ring of slots, and the tokens' own keys either in it or after it.
    """
    g, width = _Sketch(), spec.shape[-1]
    start = g.input("start", (1,), np.int32)
    queries = g("ADD", start, np.arange(length).reshape(length, 1))
    if not window:
        seen = g("GREATER_EQUAL", queries, np.arange(width), dtype=bool)
    else:
        newest = g("ADD", start, length - 1 if width == ring else -1)
        keys = g("SUB", newest, g("FLOOR_MOD", g("ADD", newest, ring - np.arange(ring)), ring))
        if width > ring:
            keys = g("CONCATENATION", keys, g("ADD", start, np.arange(width - ring)), axis=0)
        oldest = g("MAXIMUM", g("SUB", queries, window - 1), 0)
        ends = [g("GREATER_EQUAL", queries, keys, dtype=bool), g("LESS_EQUAL", oldest, keys, dtype=bool)]
        seen = g("LOGICAL_AND", *ends)
    mask = seen if spec.dtype == bool else g("SELECT_V2", seen, 0.0, _MASKED, dtype=np.float32)
    mask = mask if mask.dtype == spec.dtype else g("CAST", mask, dtype=spec.dtype)
    return g.model(g("RESHAPE", mask, spec.shape))


def _scores(g: _Sketch, logits: TensorSpec, suppressed: Sequence[int]) -> Tensor:
    scores = g("RESHAPE", g.input("logits", logits.shape, logits.dtype), [-1])
    scores = scores if scores.dtype == np.float32 else g("CAST", scores, dtype=np.float32)
    if not suppressed:
        return scores
    penalties = np.zeros(scores.size, np.float32)
    penalties[list(suppressed)] = -np.inf
    return g("ADD", scores, penalties)


def _first_largest(g: _Sketch, values: Tensor) -> Tensor:
    return g("RESHAPE", g("ARG_MAX", values, 0, dtype=np.int32, output_type=np.dtype(np.int32)), [1])


def _with_token(g: _Sketch, token: Tensor, *numbers: Tensor) -> bytes:
    return g.model(
        g("CONCATENATION", g("CAST", token, dtype=np.float32), *numbers, axis=0), g("RESHAPE", token, [1, 1])
    )


def greedy_model(logits: TensorSpec, suppressed: Sequence[int]) -> bytes:
    """From logits, [the best token, its logit], and the token as a step takes it. A float holds any id exactly."""
    g = _Sketch()
    scores = _scores(g, logits, suppressed)
    best = _first_largest(g, scores)
    return _with_token(g, best, g("GATHER", scores, best))


def draw_model(logits: TensorSpec, suppressed: Sequence[int], top_k: int) -> bytes:
    """Draws among the `top_k` best tokens, or all if that is 0, leaving out those whose logit is not above a floor.

    From logits and [1 / temperature, floor, a uniform number], [the token, its logit, the share of better tokens], and
    the token as a step takes it.
    """
    g = _Sketch()
    scores, ids = _scores(g, logits, suppressed), None
    settings = g.input("settings", (3,), np.float32)
    coldness, floor, uniform = (g("SLICE", settings, [at], [1]) for at in range(3))
    if top_k:
        scores, ids = g.ops("TOPK_V2", [scores, top_k], [None, np.int32])

    def folded(op: str, values: Tensor) -> Tensor:
        return g(op, values, [0], keep_dims=True)

    def where(condition: Tensor, values: Any, otherwise: float) -> Tensor:
        return g("SELECT_V2", condition, values, otherwise, dtype=np.float32)

    weights = g("EXP", g("MUL", g("SUB", scores, folded("REDUCE_MAX", scores)), coldness))
    allowed = where(g("GREATER", scores, floor, dtype=bool), weights, 0.0)
    # A parallel running sum may waver, so a token without weight is ruled out by name.
    running = where(g("GREATER", allowed, 0.0, dtype=bool), g("CUMSUM", allowed, 0), -1.0)
    reached = g("GREATER_EQUAL", running, g("MUL", folded("REDUCE_MAX", running), uniform), dtype=bool)
    drawn = _first_largest(g, where(reached, 1.0, 0.0))
    score = g("GATHER", scores, drawn)
    better = folded("SUM", where(g("GREATER", scores, score, dtype=bool), weights, 0.0))
    return _with_token(g, g("GATHER", ids, drawn) if ids else drawn, score, g("DIV", better, folded("SUM", weights)))
