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

RIVALS = ("litert", "litert+fp16", "xnnpack")
AGAINST_CUDNN = ("mobilenet_v2", "resnet50", "resnet50@32")


def median_ms(call: Callable[[], object], seconds: float) -> float:
    """After a warm-up a third as long, which also lets the device's clock rise."""
    for length in (seconds / 3, seconds):
        times: list[float] = []
        end = time.perf_counter() + length
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return median(times) * 1e3


def measure(contender: str, path: Path, calls: list[Arrays], seconds: float) -> tuple[dict[str, Any], list[Arrays]]:
    """The figures, and the outputs for each of `calls`, of which the first is timed."""
    data, traits, inputs = path.read_bytes(), contender.split("+"), calls[0]
    row: dict[str, Any] = {}
    model = invoke = None
    if traits[0] == "litert":
        run = contenders.litert_gpu(data, "fp16" in traits)
    elif traits[0] == "xnnpack":
        run, _ = contenders.interpreter(data, num_threads=8)
    elif traits[0] == "cudnn":
        from cudnn import cudnn

        run = cudnn(data)
    elif "delegate" in traits:
        delegate = litegpu.Delegate(contenders.options_for(contender))
        run, invoke = contenders.interpreter(data, experimental_delegates=[delegate])
    else:
        model = litegpu.load(data, contenders.options_for(contender))
        run = lambda inputs: model(*inputs)  # noqa: E731
        row.update(dispatches=model.report.dispatches, device=model.report.device and model.report.device.name)
        row["cpu_ops"] = [op.op for op in model.report.cpu_ops]

    row["ms"] = median_ms(lambda: run(inputs), seconds)
    if invoke is not None:
        row["invoke_ms"] = median_ms(invoke, seconds)
    outputs = [[np.array(output) for output in run(each)] for each in calls]
    if model is not None:
        if floor := contenders.floor_of(model):
            row["floor_ms"] = median_ms(floor, seconds / 3)
        model.close()
    return row, outputs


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
        pool = _pool(1)
        for name in each:
            try:
                job = pool.submit(measure, contender, scratch / name, calls[name], seconds)
                results[name][contender], outputs[name][contender] = job.result()
            except Exception as error:
                results[name][contender] = {"failed": f"{type(error).__name__}: {error}"}
                if isinstance(error, BrokenProcessPool):
                    pool = _pool(1)
        pool.shutdown()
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
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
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
