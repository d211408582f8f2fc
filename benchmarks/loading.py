"""Times loading, cold and warm, and shows how time and memory grow with the model.

python benchmarks/loading.py --backend vk [--only suite growth large batch] [--large FILE...]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import growth
import numpy as np
from models import SUITE, default_folder, model_bytes
from suite import WARM_UP, median_ms

import litegpu
from litegpu.api.model import Function

# Each in a new process; the median counts.
WARM_RUNS = 3


class Load(NamedTuple):
    # From the path to the first result of every signature, and to their being ready to call.
    seconds: float
    ready_seconds: float
    # How far loading raised the resident memory at its peak.
    host_bytes: int
    weight_bytes: int


def zeros_for(model: Function) -> list[np.ndarray]:
    return [np.zeros([abs(size) for size in spec.shape], spec.dtype) for spec in model.inputs]


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def _watching_memory(samples: list[int]) -> Iterator[None]:
    """The kernel's own high-water mark cannot be reset, and starting the device has set it."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(_resident())

    samples.append(_resident())
    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    samples.append(_resident())
    done.set()
    watcher.join()


def _measure(options: litegpu.Options, path: Path, watch: bool) -> Load:
    samples: list[int] = []
    start = time.perf_counter()
    with _watching_memory(samples) if watch else nullcontext():
        model = litegpu.load(path, options)
        functions = [model.signature(key) for key in model.signatures] or [model]
    ready = time.perf_counter() - start
    with model:
        for function in functions:
            function(*zeros_for(function))
        seconds = time.perf_counter() - start
        return Load(seconds, ready, max(samples, default=0) - sum(samples[:1]), functions[-1].report.weight_bytes)


def _in_this_process(backend: str, cache: Path, paths: list[Path], watch: bool) -> list[Load]:
    # The driver's own cache would hide a cold start.
    os.environ.update(__GL_SHADER_DISK_CACHE="0", CUDA_CACHE_DISABLE="1", MESA_SHADER_CACHE_DISABLE="true")
    # Opens the device, which a process does once.
    with litegpu.load(growth.operators(3, seed=1), backend=backend, cache_dir=False) as opener:
        opener(*zeros_for(opener))
    return [_measure(litegpu.Options(backend=backend, cache_dir=cache / path.name), path, watch) for path in paths]


def loads(backend: str, cache: Path, paths: list[Path], watch: bool = False) -> list[Load]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_this_process, backend, cache, paths, watch).result()


def _heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")


def show_suite(args: argparse.Namespace, folder: Path) -> None:
    paths = [folder / name for name in SUITE]
    for path in paths:
        path.write_bytes(model_bytes(path.name, args.data))
    runs = [loads(args.backend, folder / "cache", paths) for _ in range(1 + WARM_RUNS)]
    _heading("load to first result", "cold s", "warm s")
    for name, cold, *warm in zip(SUITE, *runs, strict=True):
        print(f"| {name} | {cold.seconds:.2f} | {median(load.seconds for load in warm):.3f} |")


def show_large(args: argparse.Namespace, folder: Path) -> None:
    _heading(
        "all signatures", "file MB", "weights on the device", "host's peak MB", "cold s", "warm s", "warm, called s"
    )
    for path in args.large:
        (cold,), size = loads(args.backend, folder / "cache", [path], watch=True), path.stat().st_size
        warm = [loads(args.backend, folder / "cache", [path])[0] for _ in range(WARM_RUNS)]
        ready, called = median(load.ready_seconds for load in warm), median(load.seconds for load in warm)
        print(
            f"| {path.stem} | {size / 1e6:.0f} | {cold.weight_bytes / size:.2f} times | {cold.host_bytes / 1e6:.0f} "
            f"| {cold.ready_seconds:.2f} | {ready:.2f} | {called:.2f} |"
        )


def show_growth(args: argparse.Namespace, folder: Path) -> None:
    _heading("ten times the", "cold s", "warm s", "host's peak MB", "weights on the device, MB")
    for family, count in growth.FAMILIES.items():
        found = []
        for size in (count, 10 * count):
            path = folder / f"{family.__name__}_{size}"
            path.write_bytes(family(size))
            (cold,), (warm,) = (loads(args.backend, folder / "cache", [path], watch) for watch in (True, False))
            found.append((cold.seconds, warm.seconds, cold.host_bytes / 1e6, cold.weight_bytes / 1e6))
            path.unlink()
        cells = [f"{a:.3g} to {b:.3g}" + (f" ({b / a:.1f}x)" if a else "") for a, b in zip(*found, strict=True)]
        print(f"| {family.__name__.replace('_', ' ')}, from {count} | {' | '.join(cells)} |")


def show_batch(args: argparse.Namespace, folder: Path) -> None:
    _heading("model@batch", "ms", "ms in map", "arena MB")
    names = [f"{network}@{batch}" for network in ("resnet50", "mobilenet_v2") for batch in (10, 1)]
    loaded = {name: litegpu.load(model_bytes(name, args.data), backend=args.backend) for name in names}
    for position, (name, model) in enumerate(loaded.items()):
        inputs = [np.random.default_rng(0).random(array.shape, np.float32) for array in zeros_for(model)]
        ms = median_ms(partial(model, *inputs), 0.3, 0 if position else WARM_UP)
        arrivals = [time.perf_counter() for _ in model.map([tuple(inputs)] * 100)]
        print(
            f"| {name} | {ms:.3f} | {np.median(np.diff(arrivals)) * 1e3:.3f} | {model.report.arena_bytes / 1e6:.3f} |"
        )


TABLES = {"suite": show_suite, "growth": show_growth, "large": show_large, "batch": show_batch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/")
    parser.add_argument("--backend", default="vk")
    parser.add_argument("--large", type=Path, nargs="*", default=[], help=".tflite files to measure memory on")
    parser.add_argument("--only", nargs="*", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            TABLES[name](args, Path(folder))


if __name__ == "__main__":
    main()
