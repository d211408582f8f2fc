"""Times variants of the product kernels inside real models, and fits the weights that rank them.

    python benchmarks/fit_costs.py collect samples.jsonl --seconds 120     on a GPU
    python benchmarks/fit_costs.py fit samples.jsonl                       anywhere; needs SciPy

An idle card drops its clock and spoils the samples; a CUDA or OpenCL program that merely stays open prevents that.
`fit` prints the contents of core/litegpu/kernels/product/coefficients.py, for `ruff format` to finish.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from models import GENERAL, SUITE, default_folder, model_bytes

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.compiler import fusion, merging
from litegpu.graph import Graph
from litegpu.kernels.product import winograd
from litegpu.kernels.product.chains import Chained, tail_terms, timed_chains
from litegpu.kernels.product.coefficients import WEIGHTS
from litegpu.kernels.product.costs import Size, Terms, blocking_terms
from litegpu.kernels.product.variants import TERMS, Variant, launch_micros, ranked
from litegpu.kernels.toolkit.context import Lowering
from litegpu.passes import lower
from litegpu.runtime.engine import Engine
from litegpu.runtime.tuning import time_choices
from litegpu.testing import GraphBuilder
from litegpu.tflite import read_model

TermsOf = Callable[[Size, GpuInfo], tuple[np.ndarray, Terms]]

# The suite's layers are too small to fill a card, so larger ones are made up.
JOBS = [*SUITE, *GENERAL, "resnet50@8", "resnet50+fp16", "resnet50@32+fp16", "mobilenet_v2+fp16"]
JOBS += [*(f"layers{seed}" for seed in range(8)), "layers8+fp16", "layers9+fp16"]
_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 768, 1024, 2048)
# An error that all variants of a problem share spoils no ranking, so this much of it is forgiven.
_COMMON_ERROR = 0.6
# Their weights should still be more than the card's cache holds.
_FIRST_NODES = 700


def _large_layers(seed: int) -> bytes:
    """Runs of convolutions at three resolutions, and one of batched products like those of Winograd's form."""
    b, rng = GraphBuilder(seed), random.Random(seed)

    def width(work_for_each: int) -> int:
        return rng.choice([n for n in _WIDTHS if 3e7 < n * work_for_each < 3e9] or _WIDTHS[:1])

    ends = []
    for side in (rng.randint(14, 40), rng.randint(41, 120), rng.randint(121, 260)):
        x = b.input(b.random(1, side, side, 32))
        for kind in rng.choices(["plain", "window", "separable"], [3, 2, 2], k=7):
            size, depth = 3 if kind == "window" else 1, x.shape[-1]
            if kind == "separable":
                x = b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, depth), None, padding="SAME", depth_multiplier=1)
            units = min(width(side * side * size * size * depth), 1 << (23 - (side * side).bit_length()))
            x = b.op("CONV_2D", x, b.random(units, size, size, depth), b.random(units), padding="SAME")
        ends.append(x)
    x = b.input(b.random(rng.choice([16, 36]), int(2 ** rng.uniform(4, 10)), 64))
    for _ in range(4):
        x = b.op("BATCH_MATMUL", x, b.random(x.shape[0], x.shape[2], rng.choice(_WIDTHS[2:9])))
    return b.build(*ends, x)


def _graph(name: str, folder: Path) -> Graph:
    """Of a FILE.tflite, with perhaps :SIGNATURE, only the first layers, since the others are alike."""
    if ".tflite" not in name:
        data = _large_layers(int(name[6:])) if name.startswith("layers") else model_bytes(name, folder)
        return lower(read_model(data).subgraphs[0])
    path, _, key = name.partition(":")
    model = read_model(Path(path).read_bytes())
    graph = lower(model.signatures[key].graph if key else model.subgraphs[0])
    nodes = graph.nodes[:_FIRST_NODES]
    last = [node for node in nodes if node.op == "FULLY_CONNECTED"][-1]
    return Graph(nodes, graph.inputs, last.outputs)


def _sample(job: str, args: argparse.Namespace, lock: Any) -> None:
    """Loads one model again and again, each time with other variants, mostly from among the likelier."""
    name, half = job.removesuffix("+fp16"), job.endswith("+fp16")
    graph = _graph(name, args.data)
    engine = Engine(litegpu.Options(backend=args.backend, precision_loss_allowed=half, cache_dir=False))
    tried: dict[str, set[int]] = defaultdict(set)
    picks: dict[str, tuple[int, Variant | Chained]] = {}
    counts: Counter[str] = Counter()

    def choose(_: Lowering, key: str, variants: Sequence[Any]) -> Any:
        if key.startswith(("product", "attention")) and key not in picks:
            left = [i for i in range(len(variants)) if i not in tried[key]] or [0]
            position = left[int(len(left) ** random.random()) - 1]
            tried[key].add(position)
            picks[key] = position, variants[position]
        counts[key] += 1
        return variants[picks.get(key, (0,))[0]]

    def chains(first: Size, second: Size, info: GpuInfo) -> list[Chained]:
        return [chain for _, chain in timed_chains(first, second, info, args.among)] if random.random() < 0.4 else []

    end = time.monotonic() + args.seconds
    while time.monotonic() < end:
        picks.clear()
        counts.clear()
        with (
            mock.patch.multiple(fusion, ranked=partial(ranked, count=args.among), ranked_pairs=chains),
            mock.patch.object(winograd, "ranked_forms", return_value=[]),
            mock.patch.object(Lowering, "choose", choose),
            # What shares a dispatch with other work would go untimed.
            mock.patch.object(merging, "_MOST_MEMBERS", 1),
            mock.patch.object(fusion, "_MOST_HELD_READS", 0),
        ):
            executable = engine.compile(graph)
        with lock, args.samples.open("a") as file:
            dispatched = Counter(dispatch.choice for replay in executable.replays for dispatch in replay.dispatches)
            for key, seconds in time_choices([executable], 5, 0.08)[0].items():
                variant = picks[key][1] if key in picks else None
                if variant and (not isinstance(variant, Chained) or dispatched[key] == counts[key]):
                    size = json.loads(key.partition(" ")[2])
                    # The weights are for the time between timestamps, to which the tuner adds each launch.
                    micros = seconds * 1e6 - dispatched[key] * launch_micros(engine.context.info)
                    print(json.dumps([size, type(variant).__name__, variant, micros / counts[key]]), file=file)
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


class _Sample(NamedTuple):
    problem: str
    terms: dict[str, float]
    micros: float
    # What the terms need not account for: the estimate for the first product of a chain.
    known: float = 0.0


@cache
def _terms(terms_of: TermsOf, size: Size, info: GpuInfo) -> tuple[dict[tuple[int, ...], int], Terms]:
    table, terms = terms_of(size, info)
    return {tuple(column): position for position, column in enumerate(table.T.astype(int).tolist())}, terms


def _terms_for(terms_of: TermsOf, size: Sequence[Any], variant: Sequence[int], info: GpuInfo) -> dict[str, float]:
    """Empty for a variant that is no longer offered."""
    positions, terms = _terms(terms_of, Size(*size), info)
    position = positions.get(tuple(variant))
    return {} if position is None else {name: float(values[position]) for name, values in terms.items()}


def _estimate(terms: dict[str, float], weights: dict[str, float]) -> float:
    return sum(weight * terms[name] for name, weight in weights.items())


def _fit(samples: list[_Sample]) -> dict[str, float]:
    """Least squares on logarithms, with no negative weight; variants near their problem's best count most."""
    from scipy.optimize import nnls

    problems = np.unique([each.problem for each in samples], return_inverse=True)[1]
    micros, known = np.array([(each.micros, each.known) for each in samples]).T
    matrix = np.array([list(each.terms.values()) for each in samples])
    best = np.array([micros[problems == problem].min() for problem in range(problems.max() + 1)])
    scale = np.maximum(np.linalg.norm(matrix / micros[:, None], axis=0), 1e-12)
    estimates, sound = micros, np.ones(len(samples), bool)
    for _ in range(6):
        # Gauss and Newton's step; the last column is the target.
        rows = np.column_stack([matrix / estimates[:, None], np.log(micros / estimates) + 1 - known / estimates])
        emphasis = sound * np.sqrt(best[problems] / micros) + 1e-9
        means = np.array([np.bincount(problems, emphasis * each) for each in rows.T]) / np.bincount(problems, emphasis)
        centred = (rows - _COMMON_ERROR * means.T[problems]) * emphasis[:, None]
        weights = nnls(centred[:, :-1] / scale, centred[:, -1], maxiter=10_000)[0] / scale
        estimates = known + matrix @ weights
        # A sample far above the fit was mostly taken at an idle clock.
        sound = micros < 3 * estimates
    first = {problems[at]: micros[at] for at in np.argsort(-estimates) if sound[at]}
    regret = np.mean([time / best[problem] for problem, time in first.items()])
    print(f"{len(first)} problems; the first choice takes {regret:.3f} times the best", file=sys.stderr)
    return {name: float(f"{weight:.3g}") for name, weight in zip(samples[0].terms, weights, strict=True) if weight}


def fit(args: argparse.Namespace) -> None:
    header, *lines = (json.loads(line) for line in args.samples.read_text().splitlines())
    info = GpuInfo(**{**header, **{name: tuple(value) for name, value in header.items() if isinstance(value, list)}})
    weights = dict(WEIGHTS)
    for name, terms_of in {**{kind.__name__: each for kind, each in TERMS.items()}, "Chained": tail_terms}.items():
        samples = []
        for size, _, variant, micros in (line for line in lines if line[1] == name):
            if name != "Chained":
                samples.append(_Sample(str(size), _terms_for(terms_of, size, variant, info), micros))
            elif head := _terms_for(blocking_terms, size[0], variant[0], info):
                terms = _terms_for(terms_of, size[1], variant[1], info)
                samples.append(_Sample(str(size), terms, micros, _estimate(head, weights["Blocking"])))
        if samples := [each for each in samples if each.terms]:
            weights[name] = _fit(samples)
    print('"""Microseconds for a unit of each term in costs.py, as benchmarks/fit_costs.py fits them."""\n')
    print("WEIGHTS: dict[str, dict[str, float]] =", json.dumps(weights, indent=4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["collect", "fit"])
    parser.add_argument("samples", type=Path)
    parser.add_argument("--data", type=Path, default=default_folder())
    parser.add_argument("--backend", default="vk")
    parser.add_argument(
        "--models", nargs="+", default=JOBS, help="a process for each, or FILE.tflite[:SIGNATURE]; +fp16 may follow"
    )
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--among", type=int, default=400, help="how many of the likeliest variants to draw from")
    args = parser.parse_args()
    os.environ["__GL_SHADER_DISK_CACHE"] = "0"
    (collect if args.step == "collect" else fit)(args)


if __name__ == "__main__":
    main()
