"""Keeps a decoder's cache, and brings it to any context by the fewest steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..api.model import Function
from ..bundles.llm_settings import CacheSettings
from ..bundles.sections import EMBEDDER, MAIN, PER_LAYER_EMBEDDER
from ..errors import ModelError
from ..runtime.report import Report
from .graphs import mask_model
from .layout import EMBEDDINGS, LOCAL_MASK, MASK, PER_LAYER_EMBEDDINGS, POSITIONS, TOKENS, Layout, Step
from .running import Programs

_EMBEDDERS = {EMBEDDINGS: EMBEDDER, PER_LAYER_EMBEDDINGS: PER_LAYER_EMBEDDER}
# Beside its tokens, a step costs about as much as this many more: it reads all the weights.
_STEP_COST = 64

# From logits, and what to do meanwhile: as `Sampler.choose`.
Choose = Callable[[Any, Callable[[Any], None] | None], tuple[int, bool]]


def cover(count: int, lengths: Sequence[int], padded: bool) -> list[int]:
    """The lengths of the steps for `count` tokens. `lengths` fall, and end with 1. Only the last may be padded."""
    if not count:
        return []
    whole, rest = divmod(count, lengths[0])
    endings = [cover(rest, lengths[1:], padded), *([[lengths[0]]] if rest and padded else [])]
    return [lengths[0]] * whole + min(endings, key=lambda steps: sum(steps) + _STEP_COST * len(steps))


class Decoder:
    def __init__(self, programs: Programs, settings: CacheSettings) -> None:
        self._programs = programs
        self.layout = Layout(programs.signatures(MAIN), settings)
        self._steps = {step.length: step for step in (*self.layout.prefills, self.layout.decode)}
        for role in self.layout.decode.specs.keys() & _EMBEDDERS.keys():
            if not programs.has(_EMBEDDERS[role]):
                raise ModelError(f"the model takes `{role}`, but there is no section {_EMBEDDERS[role]} to make them")
        self._cache: dict[int | None, Any] = {}
        # The tokens that the cache stands for, or None if it stands for none and must be cleared.
        self._held: list[int] | None = None
        # After all of them, if they are known.
        self._logits: Any = None
        # How many tokens of the last context were in the cache.
        self.reused = 0
        self.function(self.layout.decode)

    def function(self, step: Step) -> Function:
        return self._programs.function(MAIN, step.key)

    @property
    def report(self) -> Report:
        return self._programs.report(MAIN, self.layout.decode.key)

    def logits(self, ids: list[int]) -> Any:
        """On the device. Whatever interrupts this leaves the cache true to `_held`."""
        self._programs.check_open()
        if ids == self._held and self._logits is not None:
            self.reused = len(ids)
            return self._logits
        self._logits = None
        done = self.reused = self._rewind(ids[:-1])
        # Prefill's logits, where it has any, are those of its last row, which may be padding.
        for length in cover(len(ids) - 1 - done, list(self._steps), padded=self.layout.rewinds):
            # A step that ran past the cache's end would be written elsewhere, so it starts earlier.
            start, done = min(done, self.layout.capacity - length), min(done + length, len(ids) - 1)
            self._advance(self._steps[length], start, ids[start:done])
        self._logits = self._advance(self.layout.decode, done, ids[done:])[self.layout.logits_at]
        return self._logits

    def next_token(self, ids: list[int], choose: Choose, goes_on: bool) -> int:
        """If more will be asked for, the token's own step starts before the host knows it: the device never waits."""
        logits, ahead = self.logits(ids), list[Any]()

        def run_ahead(token: Any) -> None:
            ahead.append(self._run(self.layout.decode, len(ids), token)[self.layout.logits_at])

        # A row that was written for nothing must be one that the next step simply writes again.
        may = goes_on and self.layout.rewinds and len(ids) < self.layout.capacity
        token, is_first = choose(logits, run_ahead if may else None)
        if ahead and is_first:
            self._held, self._logits = [*ids, token], ahead[0]
        return token

    def rehearse(self, step: Step) -> None:
        """Runs a step once, at the start of the cache."""
        self._logits = None
        self._advance(step, self._rewind([]), [0] * step.length)

    def _rewind(self, ids: list[int]) -> int:
        """Keeps the longest start of `ids` that it can, and says how long that is."""
        held = self._held
        if held is not None and held == ids[: len(held)]:
            return len(held)
        if held is not None and self.layout.rewinds:
            return next((at for at, (a, b) in enumerate(zip(held, ids, strict=False)) if a != b), len(ids))
        self._cache, self._held = {}, []
        return 0

    def _advance(self, step: Step, start: int, ids: list[int]) -> list[Any]:
        assert self._held is not None
        held = self._held
        del held[start:]
        self._held = held if self.layout.rewinds else None
        # Padding is ordinary tokens. No earlier one sees them, and later ones are written over them.
        results = self._run(step, start, np.array([ids + ids[-1:] * (step.length - len(ids))], np.int32))
        held += ids
        self._held = held
        return results

    def _run(self, step: Step, start: int, tokens: Any) -> list[Any]:
        function, cache = self.function(step), self._cache
        for position, number in enumerate(step.inputs) if not cache.keys() >= step.buffers.keys() else ():
            if isinstance(number, int) and number not in cache:
                cache[number] = self._programs.zeros(function, position)
        inputs = [cache[x] if isinstance(x, int) else self._input(step, x, start, tokens) for x in step.inputs]
        results = self._programs.call(function, inputs, list(map(cache.get, step.outputs)))
        cache |= {n: each for n, each in zip(step.outputs, results, strict=True) if n is not None}
        return results

    def _input(self, step: Step, role: str, start: int, tokens: Any) -> Any:
        spec, end, programs = step.specs[role], start + step.length, self._programs
        if role in (MASK, LOCAL_MASK):
            ring, window = (self.layout.ring, self.layout.window) if role == LOCAL_MASK else (0, 0)
            maker = programs.beside(f"{role} {step.key}", lambda: mask_model(spec, step.length, ring, window))
            return programs.call(maker, [np.array([start], np.int32)])[0]
        if role in _EMBEDDERS:
            return self._embedded(_EMBEDDERS[role], tokens)
        if role == TOKENS:
            fits = (spec.shape, spec.dtype) == (tokens.shape, tokens.dtype)
            return tokens if fits else np.asarray(tokens).astype(spec.dtype).reshape(spec.shape)
        values = np.zeros(spec.shape, spec.dtype)
        numbers = np.arange(start, end) if role == POSITIONS else np.array([start, end, end])
        values.flat[: len(numbers)] = numbers
        return values

    def _embedded(self, part: str, tokens: Any) -> Any:
        programs = self._programs
        keys = {tuple(spec.shape for spec in inputs): key for key, (inputs, _) in programs.signatures(part).items()}
        if (tokens.shape,) in keys:
            return programs.call(programs.function(part, keys[tokens.shape,]), [tokens])[0]
        if tokens.shape == (1, 1):
            raise ModelError(f"the bundle's {part} has no signature that takes one token")
        return np.concatenate([programs.fetch(self._embedded(part, each)) for each in tokens.reshape(-1, 1, 1)], 1)

    def reset(self) -> None:
        self._programs.check_open()
        self.forget()

    def forget(self) -> None:
        self._cache, self._held, self._logits = {}, None, None
