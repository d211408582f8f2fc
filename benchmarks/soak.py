"""Runs a backend as a service would, and fails on a wrong result, on growth or on a device object left behind.

python benchmarks/soak.py --backend vk
"""

import argparse
import gc
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import litegpu
from litegpu.testing import GraphBuilder

MAX_GROWTH_MB = 10
MODELS = 40
THREADS = 8


class Sample:
    """Two dense layers, and the same sums in NumPy. Each seed has its own weights."""

    def __init__(self, seed: int) -> None:
        b = GraphBuilder(seed)
        self.layers = [(b.random(64, 48) / 7, b.random(64)), (b.random(10, 64) / 8, b.random(10))]
        x = b.input(b.random(4, 48))
        for weights, bias in self.layers:
            x = b.op("FULLY_CONNECTED", x, weights, bias, fused_activation_function="TANH")
        self.data = b.build(x)
        self.inputs = [b.random(4, 48) for _ in range(16)]
        self.wanted = [self.expected(x) for x in self.inputs]

    def expected(self, x: np.ndarray) -> np.ndarray:
        for weights, bias in self.layers:
            x = np.tanh(x @ weights.T + bias)
        return x

    def is_wrong(self, model: litegpu.Model, call: int) -> bool:
        (got,) = model(self.inputs[call % len(self.inputs)])
        return not np.abs(got - self.wanted[call % len(self.inputs)]).max() < 1e-4


Load = Callable[[Sample], litegpu.Model]
# Wrong results, and megabytes gained if they were measured.
Outcome = tuple[int, float | None]


def resident_mb() -> float:
    gc.collect()
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024


def growth(step: Callable[[int], bool], count: int) -> Outcome:
    """Wrong results, and megabytes gained over `count` steps after a tenth as many."""
    wrong = sum(map(step, range(count // 10)))
    before = resident_mb()
    wrong += sum(map(step, range(count)))
    return wrong, resident_mb() - before


def many_calls(load: Load, count: int) -> Outcome:
    sample = Sample(0)
    with load(sample) as model:
        return growth(lambda call: sample.is_wrong(model, call), count)


def many_cycles(load: Load, count: int) -> Outcome:
    sample = Sample(0)

    def cycle(number: int) -> bool:
        model = load(sample)
        wrong = sample.is_wrong(model, number)
        # The others are left to the garbage collector.
        if number % 2:
            model.close()
        return wrong

    return growth(cycle, count)


def many_models(load: Load, count: int) -> Outcome:
    pairs = [(sample, load(sample)) for sample in map(Sample, range(count))]
    wrong = sum(sample.is_wrong(model, call) for call in range(8) for sample, model in pairs)
    for _, model in pairs:
        model.close()
    return wrong, None


def many_threads(load: Load, count: int) -> Outcome:
    """Each thread calls one common model, and one of its own that it keeps replacing."""
    common = Sample(0)

    def serve(thread: int) -> int:
        own, wrong = Sample(1 + thread), 0
        for _ in range(4):
            with load(own) as model:
                for call in range(thread, thread + count // THREADS // 8):
                    wrong += common.is_wrong(shared, call) + own.is_wrong(model, call)
        return wrong

    with load(common) as shared, ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(serve, range(THREADS))), None


def soak(backend: str, calls: int, cycles: int) -> bool:
    def load(sample: Sample) -> litegpu.Model:
        return litegpu.load(sample.data, backend=backend, cpu_fallback=False)

    with load(Sample(0)) as model:
        context = model._engine.context
    assert context is not None
    print(f"{context.entry.id}: {context.info.name}")
    threaded = max(calls // 20, 8 * THREADS)
    passed = True
    for title, part, count in (
        (f"{calls:,} calls", many_calls, calls),
        (f"{cycles:,} load-and-close cycles", many_cycles, cycles),
        (f"{MODELS} models open at once", many_models, MODELS),
        (f"{threaded:,} calls from {THREADS} threads", many_threads, threaded),
    ):
        start = time.perf_counter()
        wrong, grown = part(load, count)
        good = not wrong and not context.alive and (grown or 0) < MAX_GROWTH_MB
        memory = "" if grown is None else f"{grown:+.1f} MB, "
        figures = f"{wrong} wrong, {memory}{len(context.alive)} device objects left"
        print(f"  {'ok  ' if good else 'FAIL'} {title}: {figures}, {time.perf_counter() - start:.1f} s", flush=True)
        passed = passed and good
    return passed


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", action="append", help="may be repeated; by default each one that has a device")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=500)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", litegpu.FallbackWarning)
    backends = arguments.backend or sorted({device.backend for device in litegpu.devices()})
    if not backends:
        return "there is no device; `litegpu devices` says why"
    passed = [soak(backend, arguments.calls, arguments.cycles) for backend in backends]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
