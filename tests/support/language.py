"""A language model of two attention layers in each form that exporters write, with NumPy's answers for it."""

import io
import json
import tempfile
import zipfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import litert_lm_builder as makers
import numpy as np
import sentencepiece
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata, StateBuffer
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from litegpu.graph import ModelDef, Signature
from litegpu.testing import GraphBuilder
from litegpu.tflite import write_model

VOCABULARY, WIDTH, RING, WINDOW = 320, 8, 6, 5
START, USER, END, BOT = 256, 257, 258, 259
CONTROLS = {"<s>": START, "<|user|>": USER, "<|end|>": END, "<bot>": BOT}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<|user|>' }}"
    "{{ m.content | trim }}<|end|>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def tokenizer_json():
    """A byte's id is its value. `<bot>` is not flagged as special, as `<think>` is not in Qwen's."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    letters = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(others)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": text, "special": n != BOT, **flags} for text, n in CONTROLS.items()],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }


@cache
def piece_model():
    words = ["the cat sat on the mat", "a dog ran to the cat", "hello there <|user|> hi <|end|>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words * 10), model_writer=(model := io.BytesIO()), vocab_size=300, model_type="bpe",
        byte_fallback=True, control_symbols=["<|user|>"], user_defined_symbols=["<|end|>", "<bot>", "<b>"],
        minloglevel=2, normalization_rule_name="identity", remove_extra_whitespaces=False,
    )  # fmt: skip
    return model.getvalue()


@dataclass(frozen=True)
class Toy:
    capacity: int = 43
    prefills: tuple = (4, 16)
    # "float", "bool", or "" for a graph that makes its own.
    mask: str = "float"
    # "every" has a signature for each length, "single" only one for a token.
    embedder: str = ""
    # The first layer has a sliding window, over a ring of slots.
    ring: bool = False
    # Each of these tokens is followed by the next, whatever came before.
    script: tuple = ()
    # Every signature is there for each of these capacities too.
    shorter: tuple = ()

    @cached_property
    def weights(self):
        b = GraphBuilder()
        table = b.random(VOCABULARY, VOCABULARY)
        table[self.script[:-1], self.script[1:]] = 100
        # The table is added through the embedding, of which it is the second part.
        rows = np.concatenate([b.random(VOCABULARY, WIDTH), table], 1)
        return rows, b.random(self.capacity, WIDTH), b.random(2, 2, WIDTH, WIDTH) / 3, b.random(VOCABULARY, WIDTH) / 3

    def logits(self, ids):
        rows, places, layers, head = self.weights
        x, behind = rows[ids, :WIDTH] + places[: len(ids)], np.subtract.outer(*[np.arange(len(ids))] * 2)
        for layer, (keys, values) in enumerate(layers.astype(np.float64)):
            seen = (behind >= 0) & (behind < (WINDOW if self.ring and layer == 0 else len(ids)))
            weights = np.exp(x @ (x @ keys.T).T / 4) * seen
            x = x + weights / weights.sum(1, keepdims=True) @ (x @ values.T)
        return head @ x[-1] + rows[ids[-1], WIDTH:]

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids).argmax()))
        return ids[-count:]

    def _signature(self, n):
        (rows, places, layers, head), b, ins, outs = self.weights, GraphBuilder(), {}, {}

        def given(name, shape, dtype=np.float32):
            ins[name] = b.input(np.zeros(shape, dtype), name=f"step{n}_{name}")
            return ins[name]

        def masked(scores, mask):
            if mask.dtype == bool:
                return b.op("SELECT_V2", mask, scores, -1e4)
            return b.op("ADD", scores, mask)

        if self.embedder:
            whole = given("embeddings", (1, n, WIDTH + VOCABULARY))
        else:
            whole = b.op("GATHER", rows, given("tokens", (1, n), np.int32))
        at, kind = given("input_pos", (n,), np.int32), bool if self.mask == "bool" else np.float32
        x = b.op("ADD", b.op("SLICE", whole, [0, 0, 0], [1, n, WIDTH]), b.op("GATHER", places, at))
        x, start = b.op("RESHAPE", x, [1, 1, n, WIDTH]), b.op("SLICE", at, [0], [1])
        if self.mask:
            mask = given("mask", (1, 1, n, self.capacity), kind)
        else:
            mask = b.op("GREATER_EQUAL", b.op("RESHAPE", at, [n, 1]), list(range(self.capacity)), dtype=bool)
        if self.mask == "bool":
            start = b.op("SLICE", b.op("RESHAPE", given("param_tensor", (1, 1, 1, 7), np.int32), [7]), [0], [1])

        def stored(name, new, order):
            """The cache's axes are in this order. Returns it as [1, 1, position, channel]."""
            shape = np.array([1, 1, self.capacity, WIDTH])[order]
            corner = b.op("MUL", start, [int(axis == 2) for axis in order])
            outs[name] = b.op("DYNAMIC_UPDATE_SLICE", given(name, shape), b.op("TRANSPOSE", new, order), corner)
            return b.op("TRANSPOSE", outs[name], order)

        def in_ring(name, new):
            old = given(name, (1, 1, RING, WIDTH))
            slots = b.op("EQUAL", [[slot] for slot in range(RING)], b.op("FLOOR_MOD", at, RING), dtype=bool)
            slots = b.op("CAST", slots, dtype=np.float32)
            kept = b.op("MUL", old, b.op("SUB", 1.0, b.op("SUM", slots, [1], keep_dims=True)))
            outs[name] = b.op("ADD", kept, b.op("BATCH_MATMUL", slots, new))
            return outs[name] if n == 1 else b.op("CONCATENATION", old, new, axis=2)

        for layer, matrices in enumerate(layers):
            k, v = (b.op("FULLY_CONNECTED", x, matrix, None, keep_num_dims=True) for matrix in matrices)
            own = mask
            if self.ring and layer == 0:
                k, v = in_ring("kv_cache_k_0", k), in_ring("kv_cache_v_0", v)
                own = given("local_mask", (1, 1, n, k.shape[2]), kind)
            else:
                k = stored(f"kv_cache_k_{layer}", k, [0, 1, 2, 3] if self.mask else [0, 2, 1, 3])
                v = stored(f"kv_cache_v_{layer}", v, [0, 1, 3, 2] if self.mask else [0, 2, 1, 3])
            scores = masked(b.op("MUL", b.op("BATCH_MATMUL", x, k, adj_y=True), 0.25), own)
            x = b.op("ADD", x, b.op("BATCH_MATMUL", b.op("SOFTMAX", scores), v))
        if n == 1:
            table = b.op("SLICE", whole, [0, 0, WIDTH], [1, 1, VOCABULARY])
            outs["logits"] = b.op("ADD", table, b.op("FULLY_CONNECTED", x, head, None))
        return Signature(b.graph(*reversed(outs.values())), ins, outs)

    @cached_property
    def tflite(self):
        signatures = {}
        for toy in (*(replace(self, capacity=capacity) for capacity in self.shorter), self):
            ending = f"_cache_{toy.capacity}" if self.shorter else ""
            signatures |= {f"prefill_{n}{ending}": toy._signature(n) for n in self.prefills}
            signatures[f"decode{ending}"] = toy._signature(1)
        return _model(signatures)

    @cached_property
    def embedder_tflite(self):
        signatures = {}
        for n in (1, *(self.prefills if self.embedder == "every" else ())):
            b = GraphBuilder()
            rows = b.op("GATHER", self.weights[0], tokens := b.input(np.zeros((1, n), np.int32)))
            signatures[f"embedder_{n}"] = Signature(b.graph(rows), {"token_ids": tokens}, {"embeddings": rows})
        return _model(signatures)

    def litertlm(self, without=(), more=(), pieces=False, **metadata):
        """Written by the format's makers' own builder."""
        metadata = {"jinja_prompt_template": TEMPLATE, "start_token": {"token_str": "<s>"}} | metadata
        metadata.setdefault("stop_tokens", [{"token_str": ".<|end|>\n"}])
        names = [f"kv_cache_{kind}_{layer}" for layer in (0, 1) for kind in "kv"]
        buffers = [
            StateBuffer(**{f"{s}_{e}put_name": n for s in ("prefill", "decode") for e in ("in", "out")}) for n in names
        ]
        executor = {"state_buffers": buffers, "attention_mask_settings": {"sliding_window_size": WINDOW}}
        with tempfile.TemporaryDirectory() as folder:

            def saved(name, data):
                Path(folder, name).write_bytes(data)
                return str(Path(folder, name))

            builder = makers.LitertLmFileBuilder()
            if "metadata" not in without:
                builder.add_llm_metadata(saved("llm.pb", LlmMetadata(**metadata).SerializeToString()))
            if "executor" not in without:
                stated = ExecutorMetadata(llm_executor_metadata=executor)
                builder.add_executor_metadata(saved("executor.pb", stated.SerializeToString()))
            if pieces:
                builder.add_sentencepiece_tokenizer(saved("tokenizer.model", piece_model()))
            elif "tokenizer" not in without:
                builder.add_hf_tokenizer(saved("tokenizer.json", json.dumps(tokenizer_json()).encode()))
            models = {"PREFILL_DECODE": self.tflite, **dict.fromkeys(more, self.tflite)}
            models |= {"EMBEDDER": self.embedder_tflite} if self.embedder else {}
            for name in models.keys() - without:
                builder.add_tflite_model(saved(f"{name}.tflite", models[name]), makers.TfLiteModelType[name])
            builder.build(file := io.BytesIO())
        return file.getvalue()

    def task(self, compression=zipfile.ZIP_STORED):
        """With MediaPipe's LlmParameters: a start token, a stop token, and the user's prefix and suffix."""

        def field(number, data):
            return bytes([number << 3 | 2, len(data)]) + data

        template = field(2, b"<|user|>") + field(3, b"<|end|><bot>")
        with zipfile.ZipFile(file := io.BytesIO(b"\0\0"), "a", compression) as archive:
            archive.writestr("TF_LITE_PREFILL_DECODE", self.tflite)
            archive.writestr("TOKENIZER_MODEL", piece_model())
            archive.writestr("METADATA", field(5, b"<|end|>") + field(6, b"<s>") + field(8, template))
        return file.getvalue()


def _model(signatures):
    return write_model(ModelDef([signature.graph for signature in signatures.values()], signatures))


PLAIN = Toy()
# It answers "né€!" in a chat, and goes on with "xyz" if it is not stopped.
ANSWER = "né€!"
TALKER = Toy(script=(BOT, *ANSWER.encode(), END, *b"xyz"))
