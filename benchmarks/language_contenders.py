"""litegpu and LiteRT-LM as `language.py` times them: each loads a bundle, and returns what then measures it."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

Row = dict[str, Any]
Measure = Callable[[], Row]


@dataclass(frozen=True)
class Work:
    # Tokens: of the prompt whose prefill is timed, of that which comes before decoding, and those decoded.
    prefill: int
    depth: int
    decode: int
    # For each figure, and before the first of them.
    seconds: float
    warm_up: float


def _rates(work: Work, decode: Callable[[], float], prefill: Callable[[], float]) -> Row:
    def repeated(once: Callable[[], float], seconds: float) -> list[float]:
        end, rates = time.perf_counter() + seconds, [once()]
        while time.perf_counter() < end:
            rates.append(once())
        return rates

    repeated(prefill, work.warm_up)
    prefills, decodes = repeated(prefill, work.seconds), repeated(decode, work.seconds)
    return {"decode": median(decodes), "prefill": median(prefills), "decodes": decodes, "prefills": prefills}


def litegpu_on(backend: str, bundle: Path, work: Work) -> Measure:
    from litegpu import llm

    lm, turns = llm.load(bundle, backend=backend, precision_loss_allowed=True), itertools.count()

    def prompt(length: int) -> list[int]:
        """Starts with another token than the last one did, so that none of it is in the cache."""
        turn = next(turns)
        return [(turn + 31 * position) % lm.vocabulary_size for position in range(length)]

    def prefill() -> float:
        ids = prompt(work.prefill)
        begun = time.perf_counter()
        (_,) = lm.generate_ids(ids, max_tokens=1, stop_ids=())
        seconds = time.perf_counter() - begun
        assert not lm.usage.cached_tokens
        return len(ids) / seconds

    def decode() -> float:
        tokens = lm.generate_ids(prompt(work.depth), max_tokens=work.decode + 1, stop_ids=())
        next(tokens)
        begun = time.perf_counter()
        return len(list(tokens)) / (time.perf_counter() - begun)

    prefill()
    decode()

    def measure() -> Row:
        row, report = _rates(work, decode, prefill), lm.report
        device, cpu_ops = report.device and report.device.name, [op.op for op in report.cpu_ops]
        return row | {"device": device, "dispatches": report.dispatches, "cpu_ops": cpu_ops}

    return measure


def litert_lm_on(trait: str, bundle: Path, work: Work, scratch: Path) -> Measure:
    """By its own clock, on a warm engine: its `Benchmark` times a new one's first run, which is the slowest."""
    import litert_lm

    kinds = litert_lm.ActivationDataType
    backend, activations = {
        "": (litert_lm.Backend.GPU(), kinds.FLOAT16),
        "fp32": (litert_lm.Backend.GPU(), kinds.FLOAT32),
        "cpu": (litert_lm.Backend.CPU(thread_count=min(os.cpu_count() or 1, 8)), None),
    }[trait]
    settings = {"cache_dir": str(scratch), "activation_data_type": activations}
    engine = litert_lm.Engine(str(bundle), backend, enable_benchmark=True, **settings)
    letters = itertools.cycle("abcdefgh")

    def timed(length: int, count: int) -> Any:
        # In every vocabulary, " a" is one token. The session puts the start token first, if there is one.
        start = next(letters)
        text = start + " a" * (length - len(engine.tokenize(start)) - (engine.bos_token_id is not None))
        with engine.create_session(apply_prompt_template=False, max_output_tokens=count) as session:
            session.run_prefill([text])
            session.run_decode()
            info = session.get_benchmark_info()
        if info.last_prefill_token_count != length:
            raise RuntimeError(f"the prompt came to {info.last_prefill_token_count} tokens, not {length}")
        return info

    def prefill() -> float:
        return timed(work.prefill, 1).last_prefill_tokens_per_second

    def decode() -> float:
        info = timed(work.depth, work.decode)
        if info.last_decode_token_count < work.decode:
            # Only this goes on past a stop token.
            info = litert_lm.Benchmark(str(bundle), backend, work.depth, work.decode, **settings).run()
        return info.last_decode_tokens_per_second

    prefill()
    decode()
    return lambda: _rates(work, decode, prefill)


def first_token(backend: str, bundle: Path, cache: Path) -> Measure:
    """From the path to the first token of a chat's answer, opening the device included."""
    # The drivers' own caches are as empty, or as full, as litegpu's.
    os.environ.update(
        dict.fromkeys(("__GL_SHADER_DISK_CACHE_PATH", "CUDA_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), str(cache))
    )
    from litegpu import llm

    def measure() -> Row:
        begun = time.perf_counter()
        with llm.load(bundle, backend=backend, precision_loss_allowed=True, cache_dir=cache / "litegpu") as lm:
            loaded = time.perf_counter()
            list(lm.chat().send("What is the capital of France?", max_tokens=1, stop_ids=()))
            return {"seconds": time.perf_counter() - begun, "load_seconds": loaded - begun}

    return measure
