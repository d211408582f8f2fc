"""`llm.load` and the LanguageModel that it returns."""

from __future__ import annotations

import numbers
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError
from ..options import Options
from ..runtime.collecting import uncollected
from ..runtime.engine import open_likeliest, resolve_options
from ..runtime.report import Report
from ..tflite.source import ModelSource
from .contents import Contents, TokenizerSource, read_contents
from .conversation import Chat
from .decoder import Decoder
from .prompts import Prompts
from .running import Programs
from .sampler import Sampler, Sampling
from .streaming import as_text, until


@dataclass
class Usage:
    """What one answer has taken so far. The time that its reader takes is left out."""

    prompt_tokens: int = 0
    # How many of them were in the cache.
    cached_tokens: int = 0
    tokens: int = 0
    # Until the first token, and for the others.
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


class LanguageModel:
    """Ids are always the whole context. Whatever start of them is in the cache is not computed again."""

    def __init__(self, contents: Contents, options: Options) -> None:
        self.options = options
        self.usage = Usage()
        self._tokenizer = contents.tokenizer
        self._notes = [f"the bundle's {name} is unused" for name in contents.unused]
        # Held for the whole of a token, so that generators and threads may take turns.
        self._lock = threading.RLock()
        self._programs = Programs(contents.models, options)
        try:
            self._decoder = Decoder(self._programs, contents.cache)
            self.context_length, self.vocabulary_size = self._decoder.layout.capacity, self._decoder.layout.vocabulary
            self._prompts = Prompts(contents.tokenizer, contents.text, self.vocabulary_size)
            self._sampler = Sampler(self._programs, self._decoder.layout.logits, contents.text.suppressed)
        except BaseException:
            self._programs.close()
            raise

    @property
    def report(self) -> Report:
        """Of a decode step. The bytes moved are all those of the last token, or of the last call of `logits`."""
        report = self._decoder.report
        return replace(report, notes=report.notes + self._notes)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [vocabulary], for the token after `ids`."""
        context = self._context(ids)
        with self._lock:
            self._programs.start_counting()
            return self._programs.fetch(self._decoder.logits(context)).astype(np.float32).ravel()

    def generate_ids(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        temperature: float = 0,
        stop_ids: Iterable[int] | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the tokens after `ids`, up to but without the first of `stop_ids`: the model's own, if None."""
        if max_tokens is not None and not (isinstance(max_tokens, numbers.Integral) and max_tokens >= 0):
            raise InputError(f"max_tokens must be a whole number from 0 up, or None; not {max_tokens!r}")
        stops = self._prompts.stop_ids if stop_ids is None else frozenset(self._checked(stop_ids, "stop_ids"))
        return self._tokens(self._context(ids), max_tokens, stops, Sampling(temperature, top_k, top_p, seed))

    def _tokens(self, context: list[int], most: int | None, stops: frozenset[int], how: Sampling) -> Iterator[int]:
        given, choose = len(context), partial(self._sampler.choose, how)
        usage = self.usage = Usage(given)
        while usage.tokens != most:
            if len(context) > self.context_length:
                raise InputError(
                    f"the cache is full: it holds {self.context_length:,} tokens, of which the prompt took {given:,}. "
                    "Start a new chat, shorten the prompt, or export the model with a longer cache"
                )
            with self._lock:
                self._programs.start_counting()
                begun = time.perf_counter()
                token = self._decoder.next_token(context, choose, goes_on=usage.tokens + 1 != most)
                seconds = time.perf_counter() - begun
                if not usage.tokens:
                    usage.cached_tokens, usage.prefill_seconds = self._decoder.reused, seconds
            if token in stops:
                return
            usage.decode_seconds += seconds if usage.tokens else 0
            usage.tokens += 1
            context.append(token)
            yield token

    def generate(self, prompt: str, **settings: Any) -> Iterator[str]:
        """Yields the text that continues `prompt`, in pieces. The keywords are those of `generate_ids`."""
        ids = self._prompts.of_text(prompt)
        return self._text(ids, ids, **settings)

    def chat(self, system: str | None = None) -> Chat:
        """A new conversation, laid out by the model's own template."""
        return Chat(self._prompts, lambda ids, **settings: self._text(ids, (), **settings), system)

    def _text(self, ids: list[int], before: Sequence[int], /, **settings: Any) -> Iterator[str]:
        stops = self._prompts.stop_texts if settings.get("stop_ids") is None else []
        return until(stops, as_text(self._tokenizer, self.generate_ids(ids, **settings), before))

    def _checked(self, ids: Iterable[int], what: str) -> list[int]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InputError(f"{what} must be a sequence of token ids, not {type(ids).__name__}")
        listed = list(ids)
        for position, each in enumerate(listed):
            if not isinstance(each, int | np.integer):
                raise InputError(f"{what} must be a flat sequence of whole numbers, but has {each!r} at {position}")
            if not 0 <= each < self.vocabulary_size:
                raise InputError(
                    f"id {each}, at {position} in {what}, is outside the vocabulary: 0 to {self.vocabulary_size - 1}"
                )
        return list(map(int, listed))

    def _context(self, ids: Iterable[int]) -> list[int]:
        context = self._checked(ids, "the prompt")
        if not context:
            raise InputError("the prompt is empty; it needs at least one token")
        if len(context) > self.context_length:
            raise InputError(
                f"the prompt is too long: it has {len(context):,} tokens, any earlier turns included, "
                f"and the model's cache holds {self.context_length:,}"
            )
        return context

    def reset(self) -> None:
        """Empties the cache. Chats keep their messages."""
        with self._lock:
            self._decoder.reset()

    def close(self) -> None:
        with self._lock:
            self._decoder.forget()
            self._programs.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def decoder_of(model: LanguageModel) -> Decoder:
    """For the tools, which time its steps."""
    return model._decoder


def load(
    model: ModelSource, options: Options | None = None, *, tokenizer: TokenizerSource | None = None, **fields: Any
) -> LanguageModel:
    """Loads a bundle, or a bare .tflite file with `tokenizer`. Other keywords set fields of `Options`."""
    resolved = resolve_options(options, fields)
    # A driver takes as long to start as the bundle and its tokenizer take to read.
    with ThreadPoolExecutor(1, "litegpu-open") as pool, uncollected():
        pool.submit(open_likeliest, resolved)
        return LanguageModel(read_contents(model, tokenizer), resolved)
