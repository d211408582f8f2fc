"""Times variants of the product kernels inside real models, and fits the weights that rank them.

    python benchmarks/fit_costs.py collect samples.jsonl --seconds 120     on a GPU
    python benchmarks/fit_costs.py fit samples.jsonl                       anywhere; needs SciPy

`fit` prints the contents of core/litegpu/kernels/product/weights.py.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from models import GENERAL, SUITE, default_folder, model_bytes

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.kernels import winograd
from litegpu.kernels.product import emit
from litegpu.kernels.product.chains import Chained, timed_chains
from litegpu.kernels.product.variants import TERMS, Size, Variant, ranked
from litegpu.passes import lower, specialize
from litegpu.runtime.engine import Engine
from litegpu.runtime.tuning import time_choices
from litegpu.tflite import read_model

JOBS = [*SUITE, *GENERAL, "resnet50@8", "resnet50+fp16", "resnet50@32+fp16", "mobilenet_v2+fp16"]


def _sample(job: str, args: argparse.Namespace, lock: Any) -> None:
    """Loads one model again and again, each time with other variants, mostly from among the likelier."""
    name, half = job.removesuffix("+fp16"), job.endswith("+fp16")
    graph = read_model(model_bytes(name, args.data)).subgraphs[0]
    engine = Engine(litegpu.Options(backend=args.backend, precision_loss_allowed=half, cache_dir=False))
    assert engine.context is not None
    graph = engine.prepare(specialize(lower(graph), [tensor.shape for tensor in graph.inputs], {}))
    tried: dict[str, set[int]] = defaultdict(set)
    picks: dict[str, tuple[int, Variant | Chained]] = {}
    counts: Counter[str] = Counter()

    def choose(key: str, variants: Sequence[Any]) -> int:
        if key.startswith("product") and key not in picks:
            left = [i for i in range(len(variants)) if i not in tried[key]] or [0]
            position = left[int(len(left) ** random.random()) - 1]
            tried[key].add(position)
            picks[key] = position, variants[position]
        counts[key] += 1
        return picks.get(key, (0,))[0]

    def chains(first: Size, second: Size, info: GpuInfo) -> list[Chained]:
        return [chain for _, chain in timed_chains(first, second, info, args.among)] if random.random() < 0.4 else []

    end = time.monotonic() + args.seconds
    while time.monotonic() < end:
        picks.clear()
        counts.clear()
        with (
            mock.patch.multiple(emit, ranked=partial(ranked, count=args.among), ranked_pairs=chains),
            mock.patch.object(winograd, "ranked_forms", return_value=[]),
        ):
            executable = engine._load(graph, {}, choose)
        with lock, args.samples.open("a") as file:
            dispatched = Counter(dispatch.choice for replay in executable.replays for dispatch in replay.dispatches)
            for key, seconds in time_choices([executable], 5, 0.08)[0].items():
                variant = picks[key][1] if key in picks else None
                if variant and (not isinstance(variant, Chained) or dispatched[key] == counts[key]):
                    size = json.loads(key.partition(" ")[2])
                    print(json.dumps([size, type(variant).__name__, variant, seconds / counts[key] * 1e6]), file=file)
        executable.close()


def collect(args: argparse.Namespace) -> None:
    device = next(device for device in litegpu.devices() if device.backend == args.backend)
    args.samples.write_text(json.dumps(vars(device.info)) + "\n")
    context = multiprocessing.get_context("spawn")
    lock = context.Lock()
    workers = [context.Process(target=_sample, args=(job, args, lock)) for job in args.models]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def fit(args: argparse.Namespace) -> None:
    """Least squares on relative error, with no negative weight; variants near their problem's best count most."""
    from scipy.optimize import nnls

    header, *lines = (json.loads(line) for line in args.samples.read_text().splitlines())
    info = GpuInfo(**{**header, "matrix_shape": header["matrix_shape"] and tuple(header["matrix_shape"])})
    timed: dict[Size, dict[tuple[str, tuple[int, ...]], float]] = defaultdict(dict)
    for size, kind, variant, micros in lines:
        key = kind, tuple(variant)
        timed[Size(*size)][key] = min(micros, timed[Size(*size)].get(key, micros))

    print('"""Microseconds for a unit of each term in variants.py, as benchmarks/fit_costs.py fits them."""\n')
    print("WEIGHTS: dict[str, dict[str, float]] = {")
    predicted: dict[Size, list[tuple[float, float]]] = defaultdict(list)
    for kind, terms_of in TERMS.items():
        samples, names = [], []
        for size, times in timed.items():
            if any(name == kind.__name__ for name, _ in times):
                table, terms = terms_of(size, info)
                names, values, best = list(terms), np.array(list(terms.values()), float).T, min(times.values())
                for column, row in zip(table.T.astype(int).tolist(), values, strict=True):
                    if micros := times.get((kind.__name__, tuple(column))):
                        samples.append((size, row, micros, (best / micros) / micros))
        if not samples:
            continue
        matrix = np.array([row * emphasis for _, row, _, emphasis in samples])
        scale = np.maximum(np.linalg.norm(matrix, axis=0), 1e-12)
        target = np.array([micros * emphasis for _, _, micros, emphasis in samples])
        # A sample far above the fit was mostly taken at an idle clock.
        sound = np.ones(len(samples), bool)
        for _ in range(4):
            weights = nnls(matrix[sound] / scale, target[sound])[0] / scale
            sound = target < 2.2 * (matrix @ weights)
        print(f'    "{kind.__name__}": {{')
        print("".join(f'        "{n}": {w:.3g},\n' for n, w in zip(names, weights, strict=True) if w), end="    },\n")
        for size, row, micros, _ in itertools.compress(samples, sound):
            predicted[size].append((row @ weights, micros))
    print("}")
    regrets = [min(pairs)[1] / min(micros for _, micros in pairs) for pairs in predicted.values()]
    print(f"{len(regrets)} problems; the first choice takes {np.mean(regrets):.3f} times the best", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["collect", "fit"])
    parser.add_argument("samples", type=Path)
    parser.add_argument("--data", type=Path, default=default_folder())
    parser.add_argument("--backend", default="vk")
    parser.add_argument("--models", nargs="+", default=JOBS, help="a process for each; repeat one to sample it more")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--among", type=int, default=400, help="how many of the likeliest variants to draw from")
    args = parser.parse_args()
    os.environ["__GL_SHADER_DISK_CACHE"] = "0"
    (collect if args.step == "collect" else fit)(args)


if __name__ == "__main__":
    main()
