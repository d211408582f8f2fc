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
from typing import Any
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
from litegpu.kernels.product.costs import Size, Terms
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
# As logarithms: how much samples scatter, and the most that a poor choice counts.
_NOISE, _MOST_REGRET = 0.06, 0.4
# A variant's chance of being picked falls with this power of its estimate.
_SHARPNESS = 40
# One that was never timed counts as this many times the best, or else the fit would drift toward such.
_UNTIMED = 1.25
_TERMS_OF: dict[str, TermsOf] = {**{kind.__name__: each for kind, each in TERMS.items()}, "Chained": tail_terms}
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
            for key, seconds in time_choices([executable], 3, 0.004)[0].items():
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


@cache
def _terms(terms_of: TermsOf, size: Size, info: GpuInfo) -> tuple[dict[tuple[int, ...], int], Terms]:
    table, terms = terms_of(size, info)
    return {tuple(column): position for position, column in enumerate(table.T.astype(int).tolist())}, terms


def _terms_for(terms_of: TermsOf, size: Sequence[Any], variant: Sequence[int], info: GpuInfo) -> dict[str, float]:
    """Empty for a variant that is no longer offered."""
    positions, terms = _terms(terms_of, Size(*size), info)
    position = positions.get(tuple(variant))
    return {} if position is None else {name: float(values[position]) for name, values in terms.items()}


def _row(size: Any, kind: str, variant: Any, info: GpuInfo) -> dict[tuple[str, str], float]:
    """A sample's terms, by kind and name. A chain has those of both its products."""
    parts = [(kind, size, variant)] if kind != "Chained" else zip(("Blocking", "Chained"), size, variant, strict=True)
    found = {name: _terms_for(_TERMS_OF[name], each, chosen, info) for name, each, chosen in parts}
    row = {(name, term): value for name, terms in found.items() for term, value in terms.items()}
    return row if all(found.values()) else {}


def _likely(size: Any, info: GpuInfo, count: int) -> Sequence[Variant | Chained]:
    if isinstance(size[0], list):
        return [chain for _, chain in timed_chains(Size(*size[0]), Size(*size[1]), info, count)]
    return ranked(Size(*size), info, count)


def _fit(matrix: np.ndarray, micros: np.ndarray, problems: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Weights, none negative, that both pick quick variants and estimate their times. Untimed ones have infinity."""
    from scipy.optimize import minimize

    best, timed = np.full(problems.max() + 1, np.inf), np.isfinite(micros)
    np.minimum.at(best, problems, micros)
    least = best[problems]
    emphasis = (least / micros) ** 2 / np.sum((least / micros) ** 2)
    micros = np.where(timed, micros, least * _UNTIMED)
    regret = np.minimum(np.log(micros / least), _MOST_REGRET)
    scale = np.maximum(np.sqrt(np.mean((matrix / micros[:, None]) ** 2, axis=0)), 1e-9)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        estimates = matrix @ (weights / scale)
        chances = (least / estimates) ** _SHARPNESS
        chances /= np.bincount(problems, chances)[problems]
        expected = np.bincount(problems, chances * regret)
        errors = np.log(estimates / micros)
        misses = np.hypot(errors, _NOISE)
        slopes = emphasis * errors / misses - chances * (regret - expected[problems]) * _SHARPNESS / len(best)
        return expected.mean() + emphasis @ misses, (slopes / estimates) @ matrix / scale

    # On one card, terms stand in for each other. Elsewhere they may not, so none is dropped at once.
    bounds = [(each / 2 + 1e-9, None) for each in start * scale]
    found = minimize(loss, start * scale + 1e-4, jac=True, method="SLSQP", bounds=bounds, options={"maxiter": 200}).x
    weights = np.where(found > 2e-4, found / scale, 0)
    for label, each in (("took", start), ("takes", weights)):
        first = {problems[at]: micros[at] for at in np.argsort(-matrix @ each)}
        ratio = np.mean([time / best[problem] for problem, time in first.items()])
        print(f"in {len(first)} problems, the first choice {label} {ratio:.3f} times the best", file=sys.stderr)
    return weights


def fit(args: argparse.Namespace) -> None:
    header, *lines = (json.loads(line) for line in args.samples.read_text().splitlines())
    info = GpuInfo(**{**header, **{name: tuple(value) for name, value in header.items() if isinstance(value, list)}})
    # By problem, and then by kind and variant.
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for size, kind, variant, micros in (line for line in lines if line[1] in _TERMS_OF):
        # Whatever disturbs a sample makes it slower.
        seen, name = times[json.dumps(size)], json.dumps([kind, variant])
        seen[name] = min(micros, seen.get(name, micros))
    samples = []
    for number, (problem, seen) in enumerate(times.items()):
        size = json.loads(problem)
        untimed = {json.dumps([type(each).__name__, each]): np.inf for each in _likely(size, info, args.among)}
        kinds = {json.loads(name)[0] for name in seen}
        for name, micros in (untimed | seen).items():
            kind, variant = json.loads(name)
            if kind in kinds and (row := _row(size, kind, variant, info)):
                samples.append((number, row, micros))
    problems, rows, all_micros = zip(*samples, strict=True)
    names = list(dict.fromkeys(name for row in rows for name in row))
    matrix = np.array([[row.get(name, 0) for name in names] for row in rows])
    start = np.array([WEIGHTS[kind].get(term, 0) for kind, term in names])
    found = _fit(matrix, np.array(all_micros), np.array(problems), start)
    matrix = matrix[np.isfinite(all_micros)]
    weights = {kind: dict(each) for kind, each in WEIGHTS.items()}
    # A term that no sample has keeps its weight.
    for (kind, term), weight, column in zip(names, found, matrix.T, strict=True):
        if column.any():
            weights[kind][term] = float(f"{weight:.3g}")
    weights = {kind: {term: weight for term, weight in each.items() if weight} for kind, each in weights.items()}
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
