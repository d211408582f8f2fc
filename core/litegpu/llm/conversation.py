"""A chat: the messages so far, and the next turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .prompts import Message, Prompts
from .tokenizer import check_text


class Chat:
    """Made by `LanguageModel.chat`. Several may share a model, though only the latest one's past is in the cache."""

    def __init__(self, prompts: Prompts, answer: Callable[..., Iterator[str]], system: str | None) -> None:
        prompts.check_can_chat()
        self._prompts, self._answer = prompts, answer
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": check_text(system, "the system message")})

    def send(self, text: str, **settings: Any) -> Iterator[str]:
        """Yields the answer in pieces. The keywords are those of `LanguageModel.generate_ids`."""
        question = {"role": "user", "content": check_text(text, "the message")}
        return self._recorded(question, self._answer(self._prompts.of_chat([*self.messages, question]), **settings))

    def _recorded(self, question: Message, pieces: Iterator[str]) -> Iterator[str]:
        """A turn counts from its first piece, and holds as much of the answer as was taken."""
        answer = {"role": "assistant", "content": next(pieces, "")}
        self.messages += [question, answer]
        if answer["content"]:
            yield answer["content"]
        for piece in pieces:
            answer["content"] += piece
            yield piece
