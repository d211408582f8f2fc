"""What each input and output of an exported decoder is for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..api.conversion import TensorSpec
from ..bundles.llm_settings import CacheSettings
from ..errors import ModelError, UnsupportedError

TOKENS, EMBEDDINGS, PER_LAYER_EMBEDDINGS = "tokens", "embeddings", "per_layer_embeddings"
POSITIONS, MASK, LOCAL_MASK, SPAN = "input_pos", "mask", "local_mask", "param_tensor"

# Exporters differ in their names.
_ROLES = {role: role for role in (TOKENS, EMBEDDINGS, PER_LAYER_EMBEDDINGS, POSITIONS, MASK, LOCAL_MASK, SPAN)} | {
    "token_ids": TOKENS,
    "positions": POSITIONS,
    "attn_mask": MASK,
    "mask_global": MASK,
    "mask_local": LOCAL_MASK,
}

Ends = tuple[Sequence[TensorSpec], Sequence[TensorSpec]]


@dataclass(frozen=True)
class Step:
    """A signature that takes `length` tokens. A buffer of the cache goes by its number."""

    key: str
    length: int
    # For each input, its role or its buffer.
    inputs: tuple[str | int, ...]
    # For each output, its buffer, if it is one.
    outputs: tuple[int | None, ...]
    # By role.
    specs: Mapping[str, TensorSpec]
    buffers: Mapping[int, TensorSpec]


class Layout:
    def __init__(self, signatures: Mapping[str, Ends], settings: CacheSettings) -> None:
        ending = _ending_of_longest_cache(signatures)
        decode = f"decode{ending}"
        if decode not in signatures:
            held = ", ".join(signatures) or "none"
            raise ModelError(f"this is no language model: it has no signature `decode` (it has: {held})")
        inputs, outputs = signatures[decode]
        returned = {spec.key for spec in outputs}
        alike = [(spec.key, spec.key) for spec in inputs if spec.key in returned and spec.key not in _ROLES]
        self.decode = _step(decode, signatures[decode], settings.names.get("decode", alike))
        names = settings.names.get("prefill", alike)
        keys = [key for key in signatures if key.startswith("prefill") and key.endswith(ending)]
        prefills = [_step(key, signatures[key], names) for key in keys]

        self.logits_at = next((at for at, spec in enumerate(outputs) if spec.key == "logits"), -1)
        if self.logits_at < 0 or not self.decode.buffers or self.decode.length != 1:
            raise ModelError(
                "the signature `decode` must take one token and a cache, and return `logits` and the cache"
            )
        self.logits = outputs[self.logits_at]
        self.vocabulary = self.logits.shape[-1]
        self.buffers = {number: spec for step in (*prefills, self.decode) for number, spec in step.buffers.items()}
        for step in prefills:
            if any(spec.shape != self.buffers[number].shape for number, spec in step.buffers.items()):
                raise UnsupportedError(f"the signatures `{step.key}` and `decode` lay the cache out differently")

        mask = self.decode.specs.get(MASK)
        self.capacity = mask.shape[-1] if mask else _positions_in(list(self.buffers.values()))
        # The longest comes first.
        self.prefills = sorted((s for s in prefills if 1 < s.length <= self.capacity), key=lambda step: -step.length)
        # With a row for each position, a cache can go back to any of them. A ring or a running sum cannot.
        rows = [self.capacity in spec.shape for spec in self.buffers.values()]
        self.rewinds = all(rows) and all(length >= self.capacity for length in settings.lengths)
        local = self.decode.specs.get(LOCAL_MASK)
        self.window, self.ring = settings.window, local.shape[-1] if local else 0
        if local and not self.window:
            raise ModelError("the model takes a local mask, but no ExecutorMetadata gives its sliding window's size")


def _ending_of_longest_cache(keys: Iterable[str]) -> str:
    """An export may repeat its signatures for several lengths of cache. Our work follows the filled length anyway."""
    lengths = [int(found[1]) for key in keys if (found := re.fullmatch(r"decode_cache_(\d{1,9})", key))]
    return f"_cache_{max(lengths)}" if lengths else ""


def _positions_in(buffers: Sequence[TensorSpec]) -> int:
    """Exports that make their own mask lay the cache out as [batch, position, head, channel]."""
    if any(len(spec.shape) != 4 for spec in buffers):
        raise UnsupportedError("the model takes no mask, and the shape of its cache does not say how long that is")
    return max(spec.shape[1] for spec in buffers)


def _step(key: str, ends: Ends, names: Sequence[tuple[str, str]]) -> Step:
    inputs, outputs = ends
    read, written = ({pair[side]: number for number, pair in enumerate(names)} for side in (0, 1))
    if unknown := [spec.key for spec in inputs if spec.key not in read and spec.key not in _ROLES]:
        raise UnsupportedError(f"the signature `{key}` has inputs that litegpu.llm cannot supply: {', '.join(unknown)}")
    if any(-1 in spec.shape for spec in inputs):
        raise UnsupportedError(
            f"the signature `{key}` has sizes that vary; export with fixed prefill and cache lengths"
        )
    specs = {_ROLES[spec.key]: spec for spec in inputs if spec.key not in read}
    given = specs.get(TOKENS) or specs.get(EMBEDDINGS)
    if given is None or len(given.shape) < 2 or given.shape[0] != 1:
        raise UnsupportedError(f"the signature `{key}` must take `tokens` or `embeddings`, in a batch of one")
    return Step(
        key,
        given.shape[1],
        tuple(read[spec.key] if spec.key in read else _ROLES[spec.key] for spec in inputs),
        tuple(written.get(spec.key) for spec in outputs),
        specs,
        {read[spec.key]: spec for spec in inputs if spec.key in read},
    )
