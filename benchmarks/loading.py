"""Times loading, and shows how time and memory grow with the batch and with the number of operators.

python benchmarks/loading.py --backend vk
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from models import SUITE, default_folder, model_bytes
from suite import WARM_UP, median_ms

import litegpu
from litegpu.testing import GraphBuilder

# Each in a new process; the median counts.
WARM_RUNS = 3


def chain(blocks: int, seed: int = 0) -> bytes:
    """Three operators a block. Each block has a constant of its own, and so a kernel of its own."""
    b = GraphBuilder(seed)
    x = b.input(b.random(1, 16, 16, 16))
    for _ in range(blocks):
        y = b.op("CONV_2D", x, b.random(16, 3, 3, 16) / 48, b.random(16) / 16, padding="SAME")
        x = b.op("ADD", x, b.op("LEAKY_RELU", y, alpha=float(b.rng.random())))
    return b.build(x)


def zeros_for(model: litegpu.Model) -> list[np.ndarray]:
    return [np.zeros([abs(size) for size in spec.shape], spec.dtype) for spec in model.inputs]


def first_results(backend: str, cache: str, models: list[bytes]) -> list[tuple[float, int]]:
    """Seconds from each file's bytes to its first result with the device open, and the kernels compiled."""
    # The driver's own cache would hide a cold start.
    os.environ.update(__GL_SHADER_DISK_CACHE="0", CUDA_CACHE_DISABLE="1", MESA_SHADER_CACHE_DISABLE="true")
    with litegpu.load(chain(1, seed=1), backend=backend, cache_dir=False) as opener:
        context = opener._engine.context
    assert context is not None
    found = []
    for position, data in enumerate(models):
        start, compiled = time.perf_counter(), context.compiled
        with litegpu.load(data, backend=backend, cache_dir=Path(cache, str(position))) as model:
            model(*zeros_for(model))
            found.append((time.perf_counter() - start, context.compiled - compiled))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/")
    parser.add_argument("--backend", default="vk")
    args = parser.parse_args()

    models = {name: model_bytes(name, args.data) for name in SUITE if name.startswith("mp_")}
    models |= {f"{3 * blocks} operators": chain(blocks, blocks) for blocks in (30, 300)}
    runs = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + WARM_RUNS):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs.append(pool.submit(first_results, args.backend, cache, list(models.values())).result())
    print("| load to first result | cold s | kernels compiled | warm s | kernels compiled |\n" + "| --- " * 5 + "|")
    for name, (cold, built), *again in zip(models, *runs, strict=True):
        warm, rebuilt = median(seconds for seconds, _ in again), max(count for _, count in again)
        print(f"| {name} | {cold:.2f} | {built} | {warm:.3f} | {rebuilt} |")

    print("\n| model@batch | ms | ms in map | arena MB |\n| --- | --- | --- | --- |")
    names = [f"{network}@{batch}" for network in ("resnet50", "mobilenet_v2") for batch in (10, 1)]
    loaded = {name: litegpu.load(model_bytes(name, args.data), backend=args.backend) for name in names}
    for position, (name, model) in enumerate(loaded.items()):
        inputs = [np.random.default_rng(0).random(array.shape, np.float32) for array in zeros_for(model)]
        ms = median_ms(lambda model=model, inputs=inputs: model(*inputs), 0.3, 0 if position else WARM_UP)
        arrivals = [time.perf_counter() for _ in model.map([tuple(inputs)] * 100)]
        print(
            f"| {name} | {ms:.3f} | {np.median(np.diff(arrivals)) * 1e3:.3f} | {model.report.arena_bytes / 1e6:.3f} |"
        )


if __name__ == "__main__":
    main()
