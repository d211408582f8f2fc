"""A model's conventions for text: how a prompt starts, how a chat is laid out, and what ends an answer."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from ..bundles.llm_settings import Affixes, TextSettings, Token
from ..bundles.sections import damaged_bundle, from_extra
from ..errors import Error, InputError, ModelError, UnsupportedError
from .tokenizer import Tokenizer, check_text

Message = dict[str, str]

# A template may add this much to the messages' own text.
_MOST_ADDED_CHARACTERS = 2**22
# Hugging Face's marks for training, which stand for no text.
_GENERATION_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


class Prompts:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings, vocabulary: int) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._spellings = {number: text for text, number in tokenizer.controls.items()}
        self._start = self._ids(settings.start) or tokenizer.start
        stops = [ids for ids in map(self._ids, settings.stops) if ids]
        for each in (*self._start, *settings.suppressed, *(each for ids in stops for each in ids)):
            if not 0 <= each < vocabulary:
                raise damaged_bundle(f"it names the token {each}, outside the model's vocabulary of {vocabulary:,}")
        # A stop such as ".<|end|>\n" has come once its control token has.
        marks = [ids if len(ids) == 1 else [each for each in ids if each in self._spellings] for ids in stops]
        self._ends = [ids[0] for ids in marks if ids] if stops else tokenizer.end or sorted(tokenizer.hidden)
        self.stop_ids = frozenset(self._ends)
        plain = [stop for stop, ids in zip(stops, marks, strict=True) if not ids]
        self.stop_texts = [text for text in map(tokenizer.decode, plain) if text]

    def _ids(self, token: Token) -> list[int]:
        return self._tokenizer.encode_markup(token) if isinstance(token, str) else list(token)

    def of_text(self, text: str) -> list[int]:
        return self._start + self._tokenizer.encode(check_text(text, "the prompt"))

    def of_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the model's answer begins."""
        shielded = [message | {"content": self._tokenizer.shield(message["content"])} for message in messages]
        markup = self._rendered(shielded) if self._settings.template else _framed(shielded, self._settings.affixes)
        ids = self._tokenizer.encode_markup(markup)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def check_can_chat(self) -> None:
        if not (self._settings.template or self._settings.affixes):
            raise UnsupportedError(
                "the model has no chat template, so it can only continue a text: use generate() or `chat --raw`. "
                "For a bare .tflite file, give tokenizer= the checkpoint's folder, which has the template"
            )

    @cached_property
    def _template(self) -> Any:
        sandbox = from_extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Templates are written for Hugging Face's environment.
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        return sandbox.from_string(_GENERATION_TAG.sub(r"\1 \2with \3", self._settings.template))

    def _rendered(self, messages: list[Message]) -> str:
        bos, eos = ("".join(self._spellings.get(each, "") for each in ids) for ids in (self._start, self._ends[:1]))
        room, pieces = _MOST_ADDED_CHARACTERS + sum(len(message["content"]) for message in messages), []
        try:
            for piece in self._template.generate(
                messages=messages, add_generation_prompt=True, bos_token=bos, eos_token=eos
            ):
                pieces.append(piece)
                if (room := room - len(piece)) < 0:
                    raise ValueError("its text has no end")
        except Error:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(f"the model's chat template fails: {error}") from error
        return "".join(pieces)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")


def _framed(messages: list[Message], affixes: Mapping[str, Affixes]) -> str:
    if messages[0]["role"] == "system" and "system" not in affixes:
        system, first, *rest = messages
        messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
    model = affixes.get("model", Affixes())
    frames = [model if m["role"] == "assistant" else affixes.get(m["role"], Affixes()) for m in messages]
    return "".join(f.prefix + m["content"] + f.suffix for f, m in zip(frames, messages, strict=True)) + model.prefix
