"""llama.cpp as `language.py` times it: `llama-bench` on seeded weights with a bundle's shapes and bits."""

from __future__ import annotations

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from language_contenders import Measure, Row, Work


class Twin(NamedTuple):
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    weights: str


# By the bundle's name. All share their embedding with the last product.
TWINS = {
    "smollm2_135m_int8": Twin("llama", 30, 576, 1536, 9, 3, 64, 49152, "Q8_0"),
    "smollm2_135m_gpu_int8": Twin("llama", 30, 576, 1536, 9, 3, 64, 49152, "Q8_0"),
    "smollm2_135m_int4": Twin("llama", 30, 576, 1536, 9, 3, 64, 49152, "Q4_0"),
    "qwen3_490m_int4": Twin("qwen3", 28, 1024, 3072, 16, 8, 128, 49152, "Q4_0"),
}


def _shapes(twin: Twin) -> dict[str, tuple[int, ...]]:
    queries, keys = twin.heads * twin.head_size, twin.kv_heads * twin.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (twin.width,),
        "attn_q": (queries, twin.width),
        "attn_k": (keys, twin.width),
        "attn_v": (keys, twin.width),
        "attn_output": (twin.width, queries),
        "ffn_norm": (twin.width,),
        "ffn_gate": (twin.hidden, twin.width),
        "ffn_up": (twin.hidden, twin.width),
        "ffn_down": (twin.width, twin.hidden),
    }
    if twin.architecture == "qwen3":
        layer |= {"attn_q_norm": (twin.head_size,), "attn_k_norm": (twin.head_size,)}
    layers = {f"blk.{number}.{name}": shape for number in range(twin.layers) for name, shape in layer.items()}
    return {"token_embd": (twin.vocabulary, twin.width), "output_norm": (twin.width,), **layers}


def write_gguf(twin: Twin, path: Path) -> None:
    import gguf

    writer, kind = gguf.GGUFWriter(path, twin.architecture), gguf.GGMLQuantizationType[twin.weights]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{twin.weights}"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(twin.vocabulary)
    writer.add_context_length(8192)
    writer.add_block_count(twin.layers)
    writer.add_embedding_length(twin.width)
    writer.add_feed_forward_length(twin.hidden)
    writer.add_head_count(twin.heads)
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_key_length(twin.head_size)
    writer.add_value_length(twin.head_size)
    writer.add_rope_dimension_count(twin.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    rng = np.random.default_rng(0)
    # Every block of 32 weights is one of these, since quantising them all would take longer than the benchmark.
    blocks = gguf.quantize(rng.standard_normal((4096, 32), np.float32) * 0.02, kind)
    for name, shape in _shapes(twin).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            chosen = blocks.take(rng.integers(len(blocks), size=(shape[0], shape[1] // 32)), axis=0)
            writer.add_tensor(f"{name}.weight", chosen.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Setting(NamedTuple):
    figure: str
    arguments: str
    environment: dict[str, str]


def _settings(work: Work) -> list[Setting]:
    decode = f"-p 0 -n {work.decode} -d {work.depth}"
    return [
        # In its default steps, and in one.
        Setting("prefill", f"-p {work.prefill} -n 0 -ub {','.join(map(str, {512, work.prefill}))}", {}),
        Setting("decode", decode, {}),
        # Runs Q, K and V side by side.
        Setting("decode", decode, {"GGML_CUDA_GRAPH_OPT": "1"}),
    ]


def llama_cpp(program: str, twin: Twin, work: Work, scratch: Path) -> Measure:
    """By its own clock, which leaves sampling out. Each figure is that of its best setting."""
    write_gguf(twin, scratch / "twin.gguf")

    def tests(setting: Setting, repeats: int) -> list[Row]:
        command = [program, "-m", str(scratch / "twin.gguf"), "-fa", "1", "-o", "json", "-r", str(repeats)]
        printed = subprocess.check_output([*command, *setting.arguments.split()], env=os.environ | setting.environment)
        return json.loads(printed)

    # A build without code for this card has the driver compile its kernels, once.
    with ThreadPoolExecutor() as pool:
        list(pool.map(tests, _settings(work)[:2], (1, 1)))

    def measure() -> Row:
        row: Row = {"prefill": 0.0, "decode": 0.0, "tried": []}
        for setting in _settings(work):
            for test in tests(setting, {"prefill": 11, "decode": 3}[setting.figure]):
                rate = median(test["samples_ts"])
                row[setting.figure] = max(row[setting.figure], rate)
                row["tried"].append({setting.figure: rate, "step": test["n_ubatch"], **setting.environment})
                row["device"] = f"{test['gpu_info'] or test['cpu_info']} ({test['backends']})"
                row["weights"] = test["model_n_params"]
        return row

    return measure
