"""Text to ids and back, through `tokenizers` or `sentencepiece`. Text never becomes a control token by itself."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from ..bundles.llm_settings import TextSettings
from ..bundles.sections import from_extra
from ..errors import InputError, ModelError

# Half of a surrogate pair, which no text holds. Before a control token's spelling, it keeps that as text.
_SHIELD = "\ud800"
_TAG = re.compile(r"<.+>|\[.+\]")


def check_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode at character {error.start}; was it read as UTF-8?") from error
    return text


def _markup_among(tokens: Iterable[str], settings: TextSettings) -> set[str]:
    """A vocabulary does not flag all its control tokens, so the chat format says which others are."""
    affixes = (text for pair in settings.affixes.values() for text in pair)
    used = "\n".join([settings.template, *affixes, *map(str, [settings.start, *settings.stops])])
    return {t for t in tokens if _TAG.fullmatch(t) and (t in used or (t.startswith("<|") and t.endswith("|>")))}


class Tokenizer(ABC):
    def __init__(self, size: int, controls: dict[str, int], hidden: set[int], start: list[int], end: list[int]) -> None:
        self.size = size
        self.controls = controls
        # Those that stand for no text.
        self.hidden = hidden
        # What the tokenizer itself puts before a text, and after it.
        self.start, self.end = start, end
        spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        self._before_spelling = re.compile(f"(?={spellings})")
        self._control = re.compile(f"(?<!{_SHIELD})({spellings})")

    def shield(self, text: str) -> str:
        """What `encode_markup` takes for the plain text, whatever it spells."""
        return self._before_spelling.sub(_SHIELD, text)

    def encode_markup(self, markup: str) -> list[int]:
        # Text and control tokens take turns.
        parts, ids = ["", *self._control.split(markup), ""], []
        for before, text, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            ids += self.encode(text.replace(_SHIELD, ""), before, after) if text else []
            ids += [self.controls[after]] if after else []
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """A model may have more rows than its tokenizer has tokens. Those give no text."""
        return self._decode([each for each in ids if each < self.size and each not in self.hidden])

    @abstractmethod
    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        """Plain text, as it is encoded between these two control tokens."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class JsonTokenizer(Tokenizer):
    """Hugging Face's tokenizer.json."""

    def __init__(self, data: bytes, settings: TextSettings) -> None:
        library = from_extra("tokenizers")
        try:
            editable = library.Tokenizer.from_str(data.decode("utf-8-sig"))
            # Version 1 of the library, which needs Python 3.11, parts editing from use.
            self._compiles = hasattr(editable, "compile")
            self._library = editable.compile() if self._compiles else editable
            added = self._library.added_tokens if self._compiles else editable.get_added_tokens_decoder()
            markup = _markup_among((token.content for token in added.values() if not token.special), settings)
            editable.add_special_tokens([token for token in added.values() if token.content in markup])
            self._library = editable.compile() if self._compiles and markup else self._library
        except Exception as error:  # The library raises plain Exception.
            raise ModelError(f"the tokenizer is damaged, or is no tokenizer.json: {error}") from error
        if not self._compiles:
            editable.no_padding()
            editable.no_truncation()
        hidden = {number for number, token in added.items() if token.special and token.content not in markup}
        controls = {token.content: n for n, token in added.items() if n in hidden or token.content in markup}
        # The token for an unknown character is the only control token that text may become.
        self._barred = set(controls.values()).difference(self._ids("\U0010fffd"))
        bare, framed = self._ids("a"), self._ids("a", framed=True)
        super().__init__(self._library.get_vocab_size(), controls, hidden, framed[: framed.index(bare[0])], [])

    def _ids(self, text: str, plain: bool = True, framed: bool = False) -> list[int]:
        if self._compiles:
            whole = {"padding": None, "truncation": None}
            return self._library.encode(text, add_special_tokens=framed, encode_special_tokens=plain, **whole).ids
        self._library.encode_special_tokens = plain
        return self._library.encode(text, add_special_tokens=framed).ids

    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        # A control token may swallow the spaces beside it, and only a whole text's start may get one more.
        ids = self._ids(before + text + after, plain=False)
        inner = ids[bool(before) : len(ids) - bool(after)]
        opening, closing = ([self.controls[token]] if token else [] for token in (before, after))
        framed = ids == opening + inner + closing
        if framed and self._barred.isdisjoint(inner) and not self._control.search(text):
            return inner
        ids = self._ids(text)
        if self._barred.isdisjoint(ids) or len(text) == 1:
            return ids
        # Some vocabularies also have their control tokens as ordinary pieces.
        cuts = [found.start() + 1 for found in self._control.finditer(text) if len(found[0]) > 1]
        parts = pairwise([0, *(cuts or [len(text) // 2]), len(text)])
        return [each for begin, end in parts for each in self.encode(text[begin:end])]

    def _decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)


# GPT-2 spells a byte that is a visible character as itself, and the others as the characters from 256 on.
_INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
_SPELLINGS = {byte: 256 + number for number, byte in enumerate(_INVISIBLE_BYTES)}
_SPELLED = {letter: byte for byte, letter in _SPELLINGS.items()}


class PieceTokenizer(Tokenizer):
    """A SentencePiece model."""

    def __init__(self, data: bytes, settings: TextSettings) -> None:
        processor = from_extra("sentencepiece").SentencePieceProcessor
        schema = from_extra("sentencepiece.sentencepiece_model_pb2").ModelProto
        kind, self._spells_bytes = schema.SentencePiece, settings.spells_bytes
        try:
            model = schema.FromString(data)
            self._decoder = self._encoder = processor(model_proto=data)
            special = {n: each for n, each in enumerate(model.pieces) if each.type in (kind.CONTROL, kind.USER_DEFINED)}
            hidden = {number for number, each in special.items() if each.type == kind.CONTROL}
            markup = _markup_among((each.piece for each in special.values()), settings)
            controls = {each.piece: n for n, each in special.items() if n in hidden or each.piece in markup}
            if len(controls) > len(hidden):
                for number in controls.values():
                    model.pieces[number].type = kind.CONTROL
                self._encoder = processor(model_proto=model.SerializeToString())
            start, end = ([n] if n >= 0 else [] for n in (self._decoder.bos_id(), self._decoder.eos_id()))
        except Exception as error:  # The two libraries raise errors of many kinds.
            raise ModelError(f"the tokenizer is damaged, or is no SentencePiece model: {error}") from error
        if not model.pieces:
            raise ModelError("the tokenizer is empty")
        super().__init__(len(model.pieces), controls, hidden, start, end)

    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        spelled = text.encode().decode("latin-1").translate(_SPELLINGS) if self._spells_bytes else text
        return self._encoder.encode(spelled)

    def _decode(self, ids: list[int]) -> str:
        text = self._decoder.decode(ids)
        if self._spells_bytes:
            return text.translate(_SPELLED).encode("latin-1", "replace").decode(errors="replace")
        return text
