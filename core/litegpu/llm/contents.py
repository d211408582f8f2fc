"""Gathers a language model's parts: from its bundle, or from a bare model and its checkpoint's files."""

from __future__ import annotations

import json
import os
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..bundles import sections as names
from ..bundles.llm_settings import CacheSettings, TextSettings, cache_settings, text_settings
from ..bundles.sections import Section, damaged_bundle, find, read_sections
from ..errors import InputError, ModelError
from ..tflite.sniff import check_is_tflite
from ..tflite.source import ModelSource, Snapshot, Source
from .tokenizer import JsonTokenizer, PieceTokenizer, Tokenizer

TokenizerSource = str | os.PathLike[str]

_MODELS = (names.MAIN, names.EMBEDDER, names.PER_LAYER_EMBEDDER)
_MOST_TOKENIZER_BYTES = 2**28


@dataclass
class Contents:
    # By section name.
    models: dict[str, Snapshot]
    tokenizer: Tokenizer
    text: TextSettings
    cache: CacheSettings
    # The models that text needs none of, such as those for vision and audio.
    unused: list[str]


def read_contents(source: ModelSource, tokenizer: TokenizerSource | None) -> Contents:
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise InputError(f"tokenizer= takes the path of a file or a folder, not {type(tokenizer).__name__}")
    file = Source(source).whole_file()
    path = None if tokenizer is None else _tokenizer_file(Path(tokenizer))
    with file.named_in_errors():
        sections = read_sections(file.data)
        if sections is None:
            check_is_tflite(bytes(file.data[:256]))
            if path is None:
                raise InputError(
                    "a bare .tflite file has no tokenizer; give tokenizer= (--tokenizer) a tokenizer.json, "
                    "a SentencePiece model, or the checkpoint's folder"
                )
            text = _checkpoint_settings(path.parent)
            return Contents({names.MAIN: file}, _tokenizer_at(path, text), text, CacheSettings(), [])
        present = [name for name in _MODELS if name == names.MAIN or find(sections, name) is not None]
        models = {name: file.part(sections, name) for name in present}
        stated = text_settings(sections)
        if stated is None and path is None:
            raise ModelError(
                "the bundle has no section of metadata, which names its stop tokens and its chat format; "
                "convert it again, or give tokenizer= the checkpoint's folder"
            )
        text = stated or _checkpoint_settings(Path(path or "").parent)
        chosen = _tokenizer_in(sections, text) if path is None else _tokenizer_at(path, text)
        unused = [each.name for each in sections if each.name.startswith("tf_lite_") and each.name not in _MODELS]
        if unused:
            warnings.warn(f"litegpu.llm works on text alone, so these are unused: {', '.join(unused)}", stacklevel=3)
        return Contents(models, chosen, text, cache_settings(sections), unused)


def _tokenizer_in(sections: list[Section], text: TextSettings) -> Tokenizer:
    if (data := find(sections, names.SENTENCEPIECE)) is not None:
        return PieceTokenizer(bytes(data), text)
    if (data := find(sections, names.TOKENIZER_JSON)) is None:
        raise ModelError("the bundle has no section with a tokenizer; give one as tokenizer= (--tokenizer)")
    unpacker = zlib.decompressobj()
    try:
        # The unpacked size comes first.
        unpacked = unpacker.decompress(data[8:], _MOST_TOKENIZER_BYTES)
    except zlib.error as error:
        raise damaged_bundle(f"its tokenizer cannot be unpacked ({error})") from error
    if not unpacker.eof:
        raise damaged_bundle(f"its tokenizer is cut short, or larger than {_MOST_TOKENIZER_BYTES >> 20} MiB")
    return JsonTokenizer(unpacked, text)


def _tokenizer_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in ("tokenizer.json", "tokenizer.model"):
        if (path / name).exists():
            return path / name
    raise ModelError(f"{path} holds neither tokenizer.json nor tokenizer.model")


def _tokenizer_at(path: Path, text: TextSettings) -> Tokenizer:
    file = Source(path).whole_file()
    with file.named_in_errors():
        return (JsonTokenizer if path.suffix.lower() == ".json" else PieceTokenizer)(bytes(file.data), text)


def _checkpoint_settings(folder: Path) -> TextSettings:
    """From the files that Hugging Face keeps beside a tokenizer, where they are there."""

    def read(name: str, parse: Any, absent: Any) -> Any:
        try:
            return parse((folder / name).read_text("utf-8-sig")) if (folder / name).exists() else absent
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {folder / name}: {error}") from error

    def token(value: Any) -> str:
        return str((value["content"] if isinstance(value, dict) else value) or "")

    config, generation = (read(f"{name}_config.json", json.loads, {}) for name in ("tokenizer", "generation"))
    template = read("chat_template.jinja", str, "")
    try:
        template = template or config.get("chat_template") or ""
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
        ends = generation.get("eos_token_id")
        end_ids = [(int(each),) for each in (ends if isinstance(ends, list) else [ends]) if each is not None]
        starts = config.get("add_bos_token") or "bos_token" in template
        start, end = token(starts and config.get("bos_token")), token(config.get("eos_token"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the settings in {folder} are not those of a tokenizer: {error!r}") from error
    return TextSettings(start, [*filter(None, [end]), *end_ids], template=str(template))
