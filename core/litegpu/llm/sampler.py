"""Chooses the next token, from logits that stay on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..api.conversion import TensorSpec
from ..errors import InputError, ModelError
from .graphs import draw_model, greedy_model
from .running import Programs

_FLOAT = np.finfo(np.float32)
# Any colder, and only the best token has weight in a float.
_COLDEST = 1e-20


class Sampling:
    """One answer's settings, and its random numbers."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        if not (isinstance(temperature, Real) and 0 <= float(temperature) <= float(_FLOAT.max)):
            raise InputError(f"temperature must be a finite number from 0 up, not {temperature!r}")
        for name, value in (("top_k", top_k), ("seed", seed)):
            if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise InputError(f"{name} must be a whole number from 0 up, or None; not {value!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 <= float(top_p) <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, or None; not {top_p!r}")
        self.temperature, self.top_k = float(temperature), int(top_k or 0)
        self.top_p = 1.0 if top_p is None else float(top_p)
        self.greedy = self.temperature < _COLDEST or self.top_k == 1 or self.top_p == 0
        self.random = np.random.default_rng(seed)


class Sampler:
    def __init__(self, programs: Programs, logits: TensorSpec, suppressed: Sequence[int]) -> None:
        self._programs, self._logits, self._suppressed = programs, logits, suppressed

    def choose(self, how: Sampling, logits: Any, meanwhile: Callable[[Any], None] | None = None) -> tuple[int, bool]:
        """Also says whether it is the first token drawn, which `meanwhile` gets on the device before it is known."""
        if how.greedy:
            best = self._programs.beside("greedy", lambda: greedy_model(self._logits, self._suppressed))
            return int(self._result(best, [logits], meanwhile)[0]), True
        top_k = how.top_k if how.top_k < self._logits.shape[-1] else 0
        draw = self._programs.beside(f"draw {top_k}", lambda: draw_model(self._logits, self._suppressed, top_k))
        # Top-p needs no sort: a token outside it is drawn again, among the better ones. That is exact, and rare.
        floor, is_first = -math.inf, True
        while True:
            settings = np.array([1 / how.temperature, floor, how.random.random(dtype=np.float32)], np.float32)
            token, floor, better = self._result(draw, [logits, settings], meanwhile if is_first else None)
            if better < how.top_p or how.top_p == 1:
                return int(token), is_first
            is_first = False

    def _result(self, function: Any, inputs: Sequence[Any], meanwhile: Callable[[Any], None] | None) -> list[float]:
        drawn, token = self._programs.call(function, inputs)
        if meanwhile:
            meanwhile(token)
        numbers = self._programs.fetch(drawn)
        if not np.isfinite(numbers).all():
            remedy = "load it without precision_loss_allowed" if self._programs.half else "its weights may be damaged"
            raise ModelError(f"the model's logits are not finite; {remedy}")
        return numbers.tolist()
