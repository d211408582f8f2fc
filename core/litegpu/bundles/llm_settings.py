"""What a language model's bundle says of its tokens, its chat format and its cache."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import UnsupportedError
from .sections import EXECUTOR_METADATA, LLM_METADATA, TASK_METADATA, Section, damaged_bundle, find, from_extra

# By its text, or by its ids.
Token = str | tuple[int, ...]
_BYTES_TO_UNICODE = 1


class Affixes(NamedTuple):
    prefix: str = ""
    suffix: str = ""


@dataclass
class TextSettings:
    start: Token = ()
    stops: list[Token] = field(default_factory=list)
    # Ids that are never to be generated.
    suppressed: tuple[int, ...] = ()
    template: str = ""
    # What older bundles have instead of a template, by role.
    affixes: dict[str, Affixes] = field(default_factory=dict)
    # The tokenizer's pieces spell bytes, each as one character, the way GPT-2 does.
    spells_bytes: bool = False


@dataclass
class CacheSettings:
    # For "prefill" and "decode": the input and the output of each buffer. Empty if they have the same names.
    names: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    # How many tokens a sliding window sees.
    window: int = 0
    # How many tokens each buffer has a row for, where that is stated. State that sums up the past has none.
    lengths: list[int] = field(default_factory=list)


def _message(module: str, name: str, data: memoryview | bytes) -> Any:
    try:
        return getattr(from_extra(module), name).FromString(bytes(data))
    except from_extra("google.protobuf.message").DecodeError as error:
        raise damaged_bundle("its metadata cannot be read") from error


def text_settings(sections: list[Section]) -> TextSettings | None:
    if (data := find(sections, TASK_METADATA)) is not None:
        try:
            return _of_task(_fields(data))
        except (AttributeError, TypeError, ValueError) as error:
            raise damaged_bundle("its metadata cannot be read") from error
    if (data := find(sections, LLM_METADATA)) is None:
        return None
    metadata = _message("litert_lm_builder.runtime.proto.llm_metadata_pb2", "LlmMetadata", data)
    if metadata.kv_cache_init_value:
        raise UnsupportedError("the bundle wants a cache that does not start as zeros")
    start, *stops = (t.token_str or tuple(t.token_ids.ids) for t in (metadata.start_token, *metadata.stop_tokens))
    affixes = {role.name: Affixes(each.prefix, each.suffix) for role, each in metadata.prompt_templates.ListFields()}
    return TextSettings(start, stops, tuple(metadata.suppress_tokens.ids), metadata.jinja_prompt_template, affixes)


def _fields(data: memoryview | bytes) -> dict[int, list[Any]]:
    """By number, since MediaPipe's schemas come only with the whole of MediaPipe."""
    found = defaultdict(list)
    message = _message("google.protobuf.empty_pb2", "Empty", data)
    for each in from_extra("google.protobuf.unknown_fields").UnknownFieldSet(message):
        found[each.field_number].append(each.data)
    return found


def _of_task(fields: dict[int, list[Any]]) -> TextSettings:
    """`fields` are those of MediaPipe's LlmParameters."""

    def affixes(messages: list[bytes]) -> Affixes:
        template = _fields(b"".join(messages))
        return Affixes(*(b"".join(template[number]).decode() for number in (2, 3)))

    start_ids, stops, start_texts, normalizations, for_user, by_role = (fields[n] for n in (4, 5, 6, 7, 8, 17))
    settings = TextSettings(b"".join(start_texts).decode() or tuple(map(int, start_ids)), [s.decode() for s in stops])
    settings.spells_bytes = any(_BYTES_TO_UNICODE in (n if isinstance(n, bytes) else [n]) for n in normalizations)
    roles = _fields(b"".join(by_role))
    settings.affixes = {role: affixes(roles[n]) for n, role in enumerate(("user", "model", "system"), 1) if roles[n]}
    if for_user and not settings.affixes:
        # The user's suffix opens the model's turn, and nothing but a stop token closes that.
        settings.affixes = {"user": affixes(for_user), "model": Affixes("", b"".join(stops[:1]).decode())}
    return settings


def cache_settings(sections: list[Section]) -> CacheSettings:
    if (data := find(sections, EXECUTOR_METADATA)) is None:
        return CacheSettings()
    module = "litert_lm_builder.runtime.proto.executor_metadata_pb2"
    metadata = _message(module, "ExecutorMetadata", data).llm_executor_metadata
    buffers, masks = metadata.state_buffers, metadata.attention_mask_settings
    if masks.attention_mask_type == from_extra(module).ATTENTION_MASK_TYPE_BIDIRECTIONAL:
        raise UnsupportedError("the model attends to later tokens too, and litegpu generates only left to right")
    names = {
        "prefill": [(each.prefill_input_name, each.prefill_output_name) for each in buffers],
        "decode": [(each.decode_input_name, each.decode_output_name) for each in buffers],
    }
    local = [each.minimum_sequence_length for each in buffers if each.type == each.TYPE_LOCAL_KEY_CACHE]
    lengths = [each.maximum_sequence_length for each in buffers if each.maximum_sequence_length > 0]
    lengths += [0 for each in buffers if each.type == each.TYPE_LINEAR_ATTENTION]
    return CacheSettings(names if buffers else {}, masks.sliding_window_size or max(local, default=0), lengths)
