"""What `bench` and `profile` say of a language model's bundle: prefill and decode, as `litegpu.llm` runs them."""

from __future__ import annotations

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import llm
from ..api import inspection
from ..backend.discovery import DeviceEntry
from ..bundles.sections import read_sections
from ..errors import DeviceError, Error, FallbackWarning, InputError, UnsupportedError
from ..llm.language_model import decoder_of
from ..options import Options
from ..verify.subject import device_json, device_text
from . import terminal

# As llama.cpp's and LiteRT-LM's benchmarks, where the cache has room.
_PREFILL_TOKENS, _TOKENS_BEFORE_DECODE, _DECODE_TOKENS = 1024, 128, 32


def is_bundle(path: Path) -> bool:
    """Whatever is wrong with a file is for its reader to say."""
    try:
        return path.is_file() and read_sections(np.memmap(path, np.uint8, "r").data) is not None
    except (Error, OSError, ValueError):
        return False


@dataclass
class Speeds:
    device: str
    name: str
    kind: str
    precision: str
    # From the file to the first token.
    load_ms: float | None = None
    prefill_tokens: int = 0
    prefill_tokens_per_second: float | None = None
    tokens_before_decode: int = 0
    decode_tokens_per_second: float | None = None
    cpu_ops: int = 0
    error: str | None = None


def _prompt(model: llm.LanguageModel, length: int, turn: int) -> list[int]:
    """Each turn's starts with another token than the last one's, so that none of it is cached."""
    return [(turn + 31 * position) % model.vocabulary_size for position in range(length)]


def _median(once: Callable[[int], float], seconds: float, runs: int | None) -> float:
    """The first run compiles, and does not count."""
    once(0)
    found, end = [once(1)], time.perf_counter() + seconds
    while len(found) < runs if runs else time.perf_counter() < end:
        found.append(once(len(found) + 1))
    return float(np.median(found))


def _fill(row: Speeds, path: Path, options: Options, seconds: float, runs: int | None) -> None:
    begun = time.perf_counter()
    with llm.load(path, options) as model:
        before = row.tokens_before_decode = min(_TOKENS_BEFORE_DECODE, model.context_length // 2)
        next(model.generate_ids(_prompt(model, before, -1), stop_ids=()))
        row.load_ms = (time.perf_counter() - begun) * 1e3
        row.prefill_tokens = min(_PREFILL_TOKENS, model.context_length)

        def prefill(turn: int) -> float:
            next(model.generate_ids(_prompt(model, row.prefill_tokens, turn), stop_ids=()))
            return row.prefill_tokens / model.usage.prefill_seconds

        def decode(turn: int) -> float:
            tokens = list(model.generate_ids(_prompt(model, before, 0), min(_DECODE_TOKENS, before) + 1, stop_ids=()))
            return (len(tokens) - 1) / model.usage.decode_seconds

        row.prefill_tokens_per_second = _median(prefill, seconds / 2, runs)
        row.decode_tokens_per_second = _median(decode, seconds / 2, runs)
        row.cpu_ops = len(model.report.cpu_ops)


def bench(
    path: Path, entries: Sequence[DeviceEntry], options: Options, seconds: float, runs: int | None, as_json: bool
) -> None:
    if not entries:
        raise DeviceError("there is no device to time the model on; see `litegpu devices`")
    halves = options.inference_priority != "max_precision"
    rows = [
        Speeds(entry.id, entry.name, entry.kind, precision)
        for entry in entries
        for precision in (("fp32", "fp16") if halves and entry.info.fp16_storage else ("fp32",))
    ]
    with terminal.progress(len(rows)) as steps, warnings.catch_warnings():
        # The table says which drivers are software.
        warnings.simplefilter("ignore", FallbackWarning)
        for row in rows:
            steps.begin(f"timing {row.device} ({row.name}) in {row.precision}")
            own = replace(options, device=row.device, precision_loss_allowed=row.precision == "fp16")
            try:
                _fill(row, path, own, seconds, runs)
            except (DeviceError, UnsupportedError) as error:
                row.error = str(error)
    timed = [row for row in rows if row.error is None]
    if not timed:
        raise DeviceError(f"the model ran on no device: {rows[0].error}")
    if as_json:
        terminal.print_json({"model": str(path), "results": [asdict(row) for row in rows]})
        return
    figures = ["prefill tokens/s", "decode tokens/s", "first token ms"]
    terminal.table(["device", "name", "precision", *figures, "notes"], map(_cells, rows), right=figures)
    terminal.say(
        f"Prefill is of {timed[0].prefill_tokens:,} tokens, and decode follows {timed[0].tokens_before_decode}. "
        "The first token's time includes loading."
    )


def _cells(row: Speeds) -> list[str]:
    if row.error is not None:
        return [row.device, row.name, row.precision, "", "", "", f"failed: {row.error}"]
    notes = [f"{terminal.counted(row.cpu_ops, 'operator')} on the CPU"] * bool(row.cpu_ops)
    notes += ["software"] * (row.kind == "software")
    figures = [f"{row.prefill_tokens_per_second:,.0f}", f"{row.decode_tokens_per_second:,.1f}", f"{row.load_ms:.0f}"]
    return [row.device, row.name, row.precision, *figures, "; ".join(notes)]


def profile(path: Path, options: Options, runs: int, top: int, wants_files: bool, as_json: bool) -> None:
    if wants_files:
        raise InputError("--trace and --html show one graph; add --signature decode, or that of a prefill")
    with terminal.progress() as steps:
        steps.begin(f"loading {path}")
        with llm.load(path, options) as model:
            device = model.report.device
            if device is None:
                raise DeviceError("there is no device whose kernels could be timed; see `litegpu devices`")
            decoder, phases = decoder_of(model), []
            for step in (*decoder.layout.prefills, decoder.layout.decode):
                steps.begin(f"timing {step.key}")
                decoder.rehearse(step)
                phases.append({"signature": step.key, "tokens": step.length, **_kernels(decoder.function(step), runs)})
    precision = "fp16" if options.precision_loss_allowed else "fp32"
    if as_json:
        terminal.print_json(
            {"model": path.name, "device": device_json(device), "precision": precision, "steps": phases}
        )
        return
    for phase in phases:
        _show(phase, top or len(phase["kernels"]))
    terminal.say(f"{device_text(device)} in {precision}")


def _kernels(function: Any, runs: int) -> dict[str, Any]:
    """The layers repeat, so kernels of one name are added up. The slowest come first."""
    times = np.median([inspection.device_seconds(function) for _ in range(runs)], axis=0) * 1e6
    by_name = defaultdict(list)
    for dispatch, us in zip(inspection.dispatches(function), times.tolist(), strict=True):
        by_name[dispatch.name].append(us)
    slowest = sorted(by_name.items(), key=lambda item: -sum(item[1]))
    kernels = [{"name": name, "count": len(each), "us": sum(each)} for name, each in slowest]
    cpu_ops = [asdict(op) for op in function.report.cpu_ops]
    return {"dispatches": len(times), "device_us": float(times.sum()), "kernels": kernels, "cpu_ops": cpu_ops}


def _show(phase: dict[str, Any], top: int) -> None:
    us = phase["device_us"] or np.nan
    kernels = terminal.counted(phase["dispatches"], "kernel")
    rate = f"{phase['tokens'] / us * 1e6:,.1f} tokens a second"
    terminal.say(f"{phase['signature']}: {kernels}, run one at a time, take {us / 1e3:.3f} ms: {rate}.", "bold")
    rows = [[f"{k['us']:.1f}", f"{k['us'] / us:.1%}", k["count"], k["name"]] for k in phase["kernels"][:top]]
    terminal.table(["us", "share", "count", "kernel"], rows, right=["us", "share", "count"])
    if names := ", ".join(dict.fromkeys(op["op"] for op in phase["cpu_ops"])):
        terminal.say(f"On the CPU, and not in the table: {names}.", "yellow")
