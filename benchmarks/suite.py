"""Times models on each backend beside their rivals, NumPy in to NumPy out.

    python benchmarks/suite.py                                  the ten suite models, in fp32
    python benchmarks/suite.py --parts encoders --large DIR     full-size encoders in fp16, against PyTorch
    python benchmarks/suite.py --full --large DIR --json results.json --chart chart.svg

Each contender has a process of its own. They take turns for three rounds, and each one's best median counts.
The results of every round are held to the accuracy rule.
PyTorch's compiled settings take minutes to get ready.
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
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contenders import RIVALS, Loaded, load, rival_of
from models import CLASSIFIERS, ENCODERS, GENERAL, SUITE, check_outputs, default_folder, model_bytes, truth_of
from tables import Results, draw_chart, render

Arrays = list[np.ndarray]
Row = dict[str, Any]

WARM_UP = 1.5
# Contenders, and the models that they run.
PARTS = {
    "suite": (("litert", "xnnpack", "vk", "cl", "gl"), SUITE),
    "encoders": (("torch", "vk+fp16"), ENCODERS),
    "classifiers": (("torch", "ncnn", "vk+fp16", "cl+fp16"), CLASSIFIERS),
    "general": (("litert", "xnnpack", "vk"), GENERAL),
    "options": (("vk+fp16", "vk+tuned", "cl+tuned", "gl+tuned", "vk+delegate"), SUITE),
}
# In a contender's process: each model that it has loaded, with the inputs of its calls.
_ready: dict[str, tuple[Loaded, list[Arrays]]] = {}
# And one that it has compiled before its inputs were known, or why it could not.
_kept: list[Loaded | Exception] = []


def median_ms(call: Callable[[], object], seconds: float, warm_up: float = 0.0) -> float:
    for length in (warm_up or seconds / 4, seconds):
        times: list[float] = []
        end = time.perf_counter() + length
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return median(times) * 1e3


def keep(contender: str, path: Path) -> None:
    try:
        _kept.append(load(contender, path.read_bytes(), []))
    except Exception as error:
        _kept.append(error)


def prepare(contender: str, path: Path, calls: list[Arrays]) -> Row:
    try:
        loaded = _kept.pop() if _kept else load(contender, path.read_bytes(), calls[0])
        if isinstance(loaded, Exception):
            raise loaded
        calls = [loaded.arrange(inputs) for inputs in calls]
        loaded.run(calls[0])
    except Exception as error:
        return {"failed": f"{type(error).__name__}: {error}"}
    _ready[path.name] = loaded, calls
    return loaded.row


def one_round(seconds: float, warm_up: float) -> dict[str, tuple[Row, list[Arrays]]]:
    """For each model, its times and its outputs for each call. The first call is timed, and gives its last result.

    The models are timed back to back after a long warm-up, since an idle card drops its clock.
    """
    found: dict[str, tuple[Row, list[Arrays]]] = {}
    for name, (loaded, calls) in reversed(_ready.items()):
        last: list[Arrays] = []
        times = {"ms": median_ms(partial(_keeping, last, loaded, calls[0]), seconds, 0 if found else warm_up)}
        outputs = [[np.array(output) for output in each] for each in chain(last, map(loaded.run, calls[1:]))]
        times |= {key: median_ms(extra, seconds / 2) for key, extra in loaded.extras.items()}
        found[name] = times, outputs
    return found


def _keeping(last: list[Arrays], loaded: Loaded, inputs: Arrays) -> None:
    last[:] = [loaded.run(inputs)]


def stage(name: str, folder: Path, large: Path | None, scratch: Path) -> None:
    """Writes the model where the contenders read it."""
    (scratch / name).write_bytes(model_bytes(name, folder, large))


def expected(name: str, folder: Path, scratch: Path) -> Any:
    """The inputs that a model is judged on, and LiteRT's results for them."""
    return truth_of(name, (scratch / name).read_bytes(), folder)


def warm(contender: str, path: Path) -> None:
    """Fills the caches of compiled kernels."""
    load(contender, path.read_bytes(), [])


def judge(name: str, contender: str, outputs: list[Arrays], truth: Any) -> Row:
    try:
        return {"error": check_outputs(name, outputs, truth, "fp16" in contender)}
    except AssertionError as problem:
        return {"wrong": str(problem)}


def _quiet() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _quiet)


def run_all(plan: dict[str, Sequence[str]], args: argparse.Namespace, scratch: Path) -> Iterator[Results]:
    """The results so far after each turn, so that a run that is cut short loses nothing."""
    start = time.monotonic()

    def tell(news: str) -> None:
        print(f"{time.monotonic() - start:.0f} s: {news}", file=sys.stderr, flush=True)

    names = list(dict.fromkeys(name for each in plan.values() for name in each))
    # PyTorch takes minutes to compile, so each of its models has a process.
    turns: list[tuple[str, tuple[str, ...]]] = [(c, (name,)) for c in plan if "compiled" in c for name in plan[c]]
    turns += [(c, tuple(plan[c])) for c in plan if "compiled" not in c]
    # Our tuner needs the card to itself.
    tuning = [turn for turn in turns if "tuned" in turn[0] and not rival_of(turn[0])]
    others = [turn for turn in turns if turn not in tuning]
    results: Results = {name: {c: {} for c in plan if name in plan[c]} for name in names}
    with ExitStack() as stack:
        homes = {turn: stack.enter_context(_pool(1)) for turn in turns}
        with _pool(args.jobs) as pool:
            list(pool.map(partial(stage, folder=args.data, large=args.large, scratch=scratch), names))
            judging = {name: pool.submit(expected, name, args.data, scratch) for name in reversed(names)}
            compiling = [_submit(homes[c, own], keep, c, scratch / own[0]) for c, own in others if "compiled" in c]
            for contender, own in (turn for turn in others if not rival_of(turn[0])):
                for name in own:
                    pool.submit(warm, contender, scratch / name)
        truths = {name: future.result() for name, future in judging.items()}
        for done, wait in enumerate(compiling, 1):
            wait()
            tell(f"compiled {done} of {len(compiling)}")

        for group in [others, *([turn] for turn in tuning)]:
            jobs = [(homes[c, own], c, name) for c, own in group for name in own]
            pending = [_submit(home, prepare, c, scratch / name, truths[name].inputs) for home, c, name in jobs]
            for (_, contender, name), outcome in zip(jobs, pending, strict=True):
                results[name][contender] = outcome() or {}
        tell("loaded")
        for contender, own in turns * args.rounds:
            measured = _submit(homes[contender, own], one_round, args.seconds, args.warm_up)()
            rows = [results[name][contender] for name in own]
            for name, row in zip(own, rows, strict=True):
                if measured and name in measured:
                    times, outputs = measured[name]
                    row |= {key: min(ms, row.get(key, ms)) for key, ms in times.items()}
                    row |= judge(name, contender, outputs, truths[name])
                    row.setdefault("rounds", []).append(times["ms"])
                else:
                    row.setdefault("failed", "its process died")
            tell(f"{contender}: " + " ".join(f"{r.get('ms', math.nan):.3f}{' (wrong)' * ('wrong' in r)}" for r in rows))
            yield results


def _submit(home: ProcessPoolExecutor, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Gives a function that waits for the result, which is None if the process has died."""
    try:
        future = home.submit(function, *args)
    except BrokenProcessPool:
        return lambda: None
    return lambda: None if isinstance(future.exception(), BrokenProcessPool) else future.result()


def plan_of(args: argparse.Namespace) -> dict[str, Sequence[str]]:
    """The models of each contender. A rival's bare name stands for all its settings."""
    plan: dict[str, Sequence[str]] = {}
    for entries, names in (PARTS[part] for part in (PARTS if args.full else args.parts)):
        for contender in (each for entry in args.contenders or entries for each in RIVALS.get(entry, [entry])):
            plan[contender] = list(dict.fromkeys([*plan.get(contender, ()), *(args.models or names)]))
    return plan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/ and images/")
    parser.add_argument("--large", type=Path, help="a folder with the full-size encoders")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["suite"])
    parser.add_argument("--full", action="store_true", help="all parts")
    parser.add_argument("--models", nargs="+", help="in place of the parts' own")
    parser.add_argument("--contenders", nargs="+", help="in place of the parts' own, such as torch vk+fp16+tuned")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing")
    parser.add_argument("--warm-up", type=float, default=WARM_UP, help="seconds, before each turn")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) - 2, 1), help="for compiling")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        for results in run_all(plan_of(args), args, Path(scratch)):
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    print(render(results))
    if args.chart:
        draw_chart(results, args.chart)
    ours = [row for by_contender in results.values() for c, row in by_contender.items() if not rival_of(c)]
    return int(any("wrong" in row or "failed" in row for row in ours))


if __name__ == "__main__":
    sys.exit(main())
