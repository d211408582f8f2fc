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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import contenders
import numpy as np
from models import GENERAL, SUITE, check_outputs, default_folder, model_bytes, truth_of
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
    row: dict[str, Any] = {"dispatches": report.dispatches, "device": report.device and report.device.name}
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


def stage(name: str, folder: Path, scratch: Path) -> None:
    """Writes the model where the contenders read it."""
    (scratch / name).write_bytes(model_bytes(name, folder))


def expected(name: str, folder: Path, scratch: Path) -> Any:
    """The inputs that a model is judged on, and LiteRT's results for them."""
    return truth_of(name, (scratch / name).read_bytes(), folder)


def warm(contender: str, path: Path) -> None:
    """Fills the kernel cache, and tunes."""
    litegpu.load(path, contenders.options_for(contender)).close()


def judge(name: str, contender: str, outputs: list[Arrays], truth: Any) -> Row:
    try:
        return {"error": check_outputs(name, outputs, truth, "fp16" in contender)}
    except AssertionError as problem:
        return {"wrong": str(problem)}


def _quiet() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _quiet)


def run_all(
    plan: dict[str, Sequence[str]], folder: Path, scratch: Path, seconds: float, jobs: int
) -> Iterator[Results]:
    """The results so far after each contender, so that a run that is cut short loses nothing."""
    start = time.monotonic()
    names = list(dict.fromkeys(name for each in plan.values() for name in each))
    ours = [(c, name) for c, each in plan.items() for name in each if c.split("+")[0] not in (*RIVALS, "cudnn")]
    with _pool(jobs) as pool:
        list(pool.map(partial(stage, folder=folder, scratch=scratch), names))
        pending = {name: pool.submit(expected, name, folder, scratch) for name in reversed(names)}
        for contender, name in sorted(ours, key=lambda job: "tuned" not in job[0]):
            pool.submit(warm, contender, scratch / name)
    truths = {name: future.result() for name, future in pending.items()}
    print(f"{time.monotonic() - start:.0f} s: compiled", file=sys.stderr, flush=True)

    results: Results = {name: {} for name in names}
    for contender, each in plan.items():
        calls = {scratch / name: truths[name].inputs for name in each}
        with _pool(1) as pool:
            try:
                measured = pool.submit(measure, contender, calls, seconds).result()
            except BrokenProcessPool:
                measured = [({"failed": "its process died"}, []) for _ in each]
        for name, (row, outputs) in zip(each, measured, strict=True):
            results[name][contender] = row | judge(name, contender, outputs, truths[name]) if outputs else row
        rows = [results[name][contender] for name in each]
        times = " ".join(f"{row.get('ms', math.nan):.3f}{' (wrong)' * ('wrong' in row)}" for row in rows)
        print(f"{time.monotonic() - start:.0f} s: {contender}: {times}", file=sys.stderr, flush=True)
        yield results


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
        # What the headline figures need comes first, in case the run is cut short.
        plan |= dict.fromkeys([*RIVALS, "vk"], SUITE + GENERAL)
        plan |= {"cudnn+fp16": AGAINST_CUDNN, "vk+fp16": (*SUITE, "resnet50@32")}
        plan |= dict.fromkeys(["vk+tuned", "cl+tuned", "gl+tuned", "vk+delegate"], SUITE)
        plan["cl+fp16"] = AGAINST_CUDNN
    with tempfile.TemporaryDirectory() as scratch:
        for results in run_all(plan, args.data, Path(scratch), args.seconds, args.jobs):
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
            if args.chart:
                draw_chart(results, args.chart)
    print(render(results))
    rows = [row for by_contender in results.values() for c, row in by_contender.items() if c not in RIVALS]
    return int(any("wrong" in row or "failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
