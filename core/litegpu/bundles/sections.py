"""The two containers of language models, `.litertlm` and `.task`, as lists of sections."""

from __future__ import annotations

import importlib
import struct
from dataclasses import dataclass
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

from ..errors import ModelError, UnsupportedError
from .archive import MAX_FILES, Archive, is_archive

# A model's section has the name of its part in the whole.
MAIN, EMBEDDER, PER_LAYER_EMBEDDER = "tf_lite_prefill_decode", "tf_lite_embedder", "tf_lite_per_layer_embedder"
SENTENCEPIECE, TOKENIZER_JSON = "SP_Tokenizer", "HF_Tokenizer_Zlib"
LLM_METADATA, EXECUTOR_METADATA, TASK_METADATA = "LlmMetadataProto", "ExecutorMetadataProto", "METADATA"

_MAGIC = b"LITERTLM"
_MAJOR_VERSION = 1
# The magic, three numbers of version, and where the header ends.
_PREAMBLE = struct.Struct("<8s3I4xQ")
_TASK_NAMES = {"TOKENIZER_MODEL": SENTENCEPIECE, "METADATA": TASK_METADATA}


@dataclass(frozen=True)
class Section:
    name: str
    data: memoryview


def from_extra(module: str) -> ModuleType:
    """Imports one of the libraries of the extra `llm`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = "in a clone of litegpu, run: pip install '.[llm]'"
        raise UnsupportedError(f"language models need the extra `llm` ({error}); {remedy}") from error


def damaged_bundle(problem: str) -> ModelError:
    return ModelError(f"the bundle is damaged: {problem}. Download or convert it again")


def read_sections(data: memoryview) -> list[Section] | None:
    """Slices of `data`, or None if it is no bundle of a language model."""
    if data[: len(_MAGIC)] == _MAGIC:
        return _of_litertlm(data)
    return _of_task(data) if is_archive(data) else None


def find(sections: list[Section], name: str) -> memoryview | None:
    return next((section.data for section in sections if section.name == name), None)


def model_named(sections: list[Section], name: str) -> memoryview:
    if find(sections, f"weights of {name}") is not None:
        raise UnsupportedError("the bundle keeps its weights apart from its model; export it with the weights inside")
    if (data := find(sections, name)) is None:
        held = ", ".join(dict.fromkeys(section.name for section in sections)) or "nothing"
        raise ModelError(f"the bundle has no section {name}, the model itself; it holds {held}")
    return data


def _of_litertlm(data: memoryview) -> list[Section]:
    if len(data) < _PREAMBLE.size:
        raise damaged_bundle("it is cut short in its header")
    _, major, minor, patch, header_end = _PREAMBLE.unpack_from(data)
    if major != _MAJOR_VERSION:
        remedy = "update litegpu" if major > _MAJOR_VERSION else "export the model again"
        raise UnsupportedError(
            f"the bundle has format version {major}.{minor}.{patch}, and litegpu reads {_MAJOR_VERSION}.x; {remedy}"
        )
    if header_end > len(data):
        raise damaged_bundle("it is cut short in its header")
    schema = from_extra("litert_lm_builder.litertlm_header_schema_py_generated")
    try:
        listed = schema.LiteRTLMMetaData.GetRootAs(data[_PREAMBLE.size : header_end]).SectionMetadata()
        entries = map(listed.Objects, _up_to(listed.ObjectsLength()))
        places = [(_name(schema, entry), entry.BeginOffset(), entry.EndOffset()) for entry in entries]
    except (struct.error, AttributeError, IndexError, TypeError, ValueError) as error:
        raise damaged_bundle("its list of sections cannot be read") from error
    for name, begin, end in places:
        if not header_end <= begin <= end:
            raise damaged_bundle(f"its section {name} lies at bytes {begin:,} to {end:,}")
        if end > len(data):
            raise damaged_bundle(f"it is cut short: it has {len(data):,} bytes, but its section {name} ends at {end:,}")
    return [Section(name, data[begin:end]) for name, begin, end in places]


def _up_to(count: int) -> range:
    if count > MAX_FILES:
        raise ValueError("too many entries")
    return range(count)


def _name(schema: Any, entry: Any) -> str:
    kinds = {number: kind for kind, number in vars(schema.AnySectionDataType).items() if isinstance(number, int)}
    kind, part = kinds.get(entry.DataType(), f"of kind {entry.DataType()}"), MAIN
    for pair in map(entry.Items, _up_to(entry.ItemsLength())):
        if pair.Key() == b"model_type" and pair.ValueType() == schema.VData.StringValue:
            text = schema.StringValue()
            text.Init(pair.Value().Bytes, pair.Value().Pos)
            part = text.Value().decode().lower()
    if kind == "TFLiteModel":
        return part
    if kind == "TFLiteWeights":
        return f"weights of {part}"
    return kind if part == MAIN else f"{kind} of {part}"


def _of_task(data: memoryview) -> list[Section] | None:
    archive = Archive(data)
    paths = {PurePosixPath(path).name: path for path in archive}
    if not any(name.lower() == MAIN or name == "TOKENIZER_MODEL" for name in paths):
        return None
    return [Section(_TASK_NAMES.get(name, name.lower()), archive.view(path)) for name, path in paths.items()]
