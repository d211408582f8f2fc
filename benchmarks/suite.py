"""Times models on each backend beside LiteRT's GPU accelerator and XNNPACK, NumPy in to NumPy out.

    python benchmarks/suite.py                  the ten suite models, in fp32
    python benchmarks/suite.py --full --json results.json --chart chart.svg

Each contender runs in a process of its own, one at a time, and each result is held to the accuracy rule.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import contenders
import numpy as np
from models import GENERAL, SUITE, check_model, default_folder, model_bytes, sample_inputs
from tables import Results, draw_chart, render

import litegpu

Arrays = list[np.ndarray]
Row = dict[str, Any]

WARM_UP = 1.5
RIVALS = ("litert", "litert+fp16", "xnnpack")
AGAINST_CUDNN = ("mobilenet_v2", "resnet50", "resnet50@32")


def median_ms(call: Callable[[], object], seconds: float, warm_up: float = 0.0) -> float:
    for length in (warm_up or seconds / 4, seconds):
        times: list[float] = []
        end = time.perf_counter() + length
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return median(times) * 1e3


@dataclass
class Loaded:
    run: contenders.Run
    row: Row = field(default_factory=dict)
    # Other things to time, by their key in the row.
    extras: dict[str, Callable[[], object]] = field(default_factory=dict)


def load(contender: str, data: bytes, inputs: Arrays) -> Loaded:
    traits = contender.split("+")
    if traits[0] == "litert":
        return Loaded(contenders.litert_gpu(data, "fp16" in traits))
    if traits[0] == "xnnpack":
        return Loaded(contenders.interpreter(data, num_threads=8)[0])
    if traits[0] == "cudnn":
        from cudnn import cudnn

        return Loaded(cudnn(data))
    if "delegate" in traits:
        delegate = litegpu.Delegate(contenders.options_for(contender))
        run, invoke = contenders.interpreter(data, experimental_delegates=[delegate])
        alone = litegpu.load(data, contenders.options_for(contender))
        return Loaded(run, extras={"invoke_ms": invoke, "alone_ms": partial(alone, *inputs)})
    model = litegpu.load(data, contenders.options_for(contender))
    report = model.report
    row = {"dispatches": report.dispatches, "device": report.device and report.device.name}
    row["cpu_ops"] = [op.op for op in report.cpu_ops]
    floor = contenders.floor_of(model) if contender == "vk" else None
    return Loaded(lambda inputs: model(*inputs), row, {"floor_ms": floor} if floor else {})


def measure(contender: str, calls: dict[Path, list[Arrays]], seconds: float) -> list[tuple[Row, list[Arrays]]]:
    """For each model, its figures and its outputs for each of its calls, of which the first is timed.

    All are loaded first and then timed back to back after a long warm-up, since an idle card drops its clock.
    """
    ready: dict[Path, Loaded] = {}
    results: dict[Path, tuple[Row, list[Arrays]]] = {}
    for path, inputs in calls.items():
        try:
            loaded = load(contender, path.read_bytes(), inputs[0])
            results[path] = loaded.row, [[np.array(output) for output in loaded.run(each)] for each in inputs]
            ready[path] = loaded
        except Exception as error:
            results[path] = {"failed": f"{type(error).__name__}: {error}"}, []
    for position, path in enumerate(reversed(ready)):
        ready[path].row["ms"] = median_ms(partial(ready[path].run, calls[path][0]), seconds, 0 if position else WARM_UP)
        ready[path].row.update({key: median_ms(extra, seconds / 2) for key, extra in ready[path].extras.items()})
    return list(results.values())


def stage(name: str, folder: Path, scratch: Path) -> list[Arrays]:
    """Writes the model where the contenders read it, and returns the inputs that it is judged on."""
    data = model_bytes(name, folder)
    (scratch / name).write_bytes(data)
    return sample_inputs(name, data, folder)


def warm(contender: str, path: Path) -> None:
    """Fills the kernel cache, and tunes."""
    litegpu.load(path, contenders.options_for(contender)).close()


def judge(name: str, path: Path, folder: Path, outputs: dict[str, list[Arrays]]) -> dict[str, dict[str, Any]]:
    verdicts: dict[str, dict[str, Any]] = {}
    for contender, results in outputs.items():
        try:
            error = check_model(
                name, path.read_bytes(), lambda _, left=results: left.pop(0), folder, "fp16" in contender
            )
            verdicts[contender] = {"error": error}
        except AssertionError as problem:
            verdicts[contender] = {"wrong": str(problem)}
    return verdicts


def _quiet() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _quiet)


def run_all(plan: dict[str, Sequence[str]], folder: Path, scratch: Path, seconds: float, jobs: int) -> Results:
    start = time.monotonic()
    names = list(dict.fromkeys(name for each in plan.values() for name in each))
    ours = [(c, name) for c, each in plan.items() for name in each if c.split("+")[0] not in (*RIVALS, "cudnn")]
    with _pool(jobs) as pool:
        calls = dict(zip(names, pool.map(partial(stage, folder=folder, scratch=scratch), names), strict=True))
        for contender, name in sorted(ours, key=lambda job: ("tuned" not in job[0], "resnet" not in job[1])):
            pool.submit(warm, contender, scratch / name)
    print(f"{time.monotonic() - start:.0f} s: compiled", file=sys.stderr, flush=True)

    results: Results = {name: {} for name in names}
    outputs: dict[str, dict[str, list[Arrays]]] = {name: {} for name in names}
    for contender, each in plan.items():
        with _pool(1) as pool:
            try:
                measured = pool.submit(measure, contender, {scratch / n: calls[n] for n in each}, seconds).result()
            except BrokenProcessPool:
                measured = [({"failed": "its process died"}, []) for _ in each]
        for name, (row, arrays) in zip(each, measured, strict=True):
            results[name][contender] = row
            if arrays:
                outputs[name][contender] = arrays
        times = " ".join(f"{results[name][contender].get('ms', math.nan):.3f}" for name in each)
        print(f"{time.monotonic() - start:.0f} s: {contender}: {times}", file=sys.stderr, flush=True)

    with _pool(jobs) as pool:
        verdicts = {name: pool.submit(judge, name, scratch / name, folder, outputs[name]) for name in names}
    for name, verdict in verdicts.items():
        for contender, found in verdict.result().items():
            results[name][contender].update(found)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/ and images/")
    parser.add_argument("--models", nargs="+", default=SUITE)
    parser.add_argument("--contenders", nargs="+", default=[*RIVALS, "vk", "cl", "gl"], help="such as vk+fp16+tuned")
    parser.add_argument("--full", action="store_true", help="add tuning, fp16, the delegate, six more models and cuDNN")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) - 2, 1), help="for compiling")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    args = parser.parse_args()

    plan: dict[str, Sequence[str]] = dict.fromkeys(args.contenders, args.models)
    if args.full:
        plan |= dict.fromkeys(["vk+tuned", "cl+tuned", "gl+tuned", "vk+delegate"], SUITE)
        plan |= dict.fromkeys([*RIVALS, "vk", "vk+tuned"], SUITE + GENERAL)
        plan["vk+fp16"] = (*SUITE, "resnet50@32")
        plan |= dict.fromkeys(["vk+fp16+tuned", "cl+fp16", "cudnn+fp16"], AGAINST_CUDNN)
    with tempfile.TemporaryDirectory() as scratch:
        results = run_all(plan, args.data, Path(scratch), args.seconds, args.jobs)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    print(render(results))
    if args.chart:
        draw_chart(results, args.chart)
    rows = [row for by_contender in results.values() for c, row in by_contender.items() if c not in RIVALS]
    return int(any("wrong" in row or "failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
