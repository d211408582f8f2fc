"""Times calls whose arrays stay on the device, beside the same calls through NumPy, and looks for leaks.

python benchmarks/on_device.py --backend vk [--calls 100000] [--cuda cupy]

The card's memory is counted for all processes, so nothing else may use it meanwhile.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from models import default_folder, model_bytes
from suite import WARM_UP, median_ms

import litegpu
from litegpu.testing import GraphBuilder

# Calls between two waits.
RUN = 50


def cache_updater(caches: int = 1, rows: int = 4096, width: int = 64) -> bytes:
    b = GraphBuilder()
    olds = [b.input(np.zeros((rows, width), np.float32)) for _ in range(caches)]
    row, at = b.input(b.random(1, width)), b.input([7, 0])
    return b.build(*(b.op("DYNAMIC_UPDATE_SLICE", old, row, at) for old in olds))


def ms_a_call(call: Callable[[], object], done: litegpu.DeviceArray) -> float:
    """Reading any array waits for all that was submitted before."""

    def run() -> None:
        for _ in range(RUN):
            call()
        done.numpy()

    return median_ms(run, 0.3) / RUN


def show(name: str, data: bytes, in_place: int, backend: str, calls: int) -> None:
    """The first input lies on the device, or the first `in_place`, which are then the outputs too."""
    with litegpu.load(data, backend=backend) as model:
        inputs = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs]
        done, *placed = (litegpu.to_device(each, backend=backend) for each in [0.0, *inputs[: in_place or 1]])

        def call() -> object:
            return model.on_device(*placed, *inputs[len(placed) :], out=placed if in_place else None)

        through_numpy = median_ms(lambda: model(*inputs), 0.3, WARM_UP)
        results = model.map(itertools.repeat(tuple(inputs)))
        mapped = median_ms(lambda: next(results), 0.3)
        waited, queued = median_ms(lambda: (call(), done.numpy()), 0.3), ms_a_call(call, done)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(calls):
            call()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        moved = model.report.bytes_up + model.report.bytes_down
        times = " | ".join(f"{ms:.3f}" for ms in (through_numpy, mapped, waited, queued))
        print(f"| {name} | {times} | {moved} | {grown:.1f} |", flush=True)


def show_cuda(data: bytes, library: str, backend: str, calls: int) -> None:
    """`library` is cupy or torch."""
    xp = importlib.import_module(library)
    free_memory = xp.cuda.runtime.memGetInfo if library == "cupy" else xp.cuda.mem_get_info
    with litegpu.load(data, backend=backend) as model:
        pixels = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
        image = xp.asarray(pixels) if library == "cupy" else xp.asarray(pixels, device="cuda")

        def call() -> Any:
            return xp.from_dlpack(model.on_device(image)[0])

        def used() -> np.ndarray:
            return np.array([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, -free_memory()[0]]) / 2**20

        alone, among = median_ms(call, 0.3, WARM_UP), median_ms(lambda: (image * 2, call()), 0.3)
        before = used()
        for _ in range(calls):
            call()
        host, card = used() - before
        result = call()
        notes = model.report.notes
        right = np.array_equal(result.get() if library == "cupy" else result.cpu(), model(pixels)[0])
        print(f"DeepLab, {library} to {library}: {alone:.3f} ms, and {among:.3f} with a CUDA kernel before each call")
        print(f"{calls} calls took {host:.1f} MB on the host and {card:.1f} on the card; right: {right}", *notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/")
    parser.add_argument("--backend", default="vk")
    parser.add_argument("--calls", type=int, default=100_000, help="for the growth of the host's memory")
    parser.add_argument("--cuda", choices=["cupy", "torch"], help="time its tensors in and out instead")
    args = parser.parse_args()
    if args.cuda:
        return show_cuda(model_bytes("deeplabv3_257_f32", args.data), args.cuda, args.backend, args.calls)
    print("| ms a call | NumPy | map | on the device, waited for | on the device, queued | bytes moved | growth, MB |")
    print("| --- " * 7 + "|")
    show("DeepLab", model_bytes("deeplabv3_257_f32", args.data), 0, args.backend, args.calls)
    show("one row of a 1 MB cache", cache_updater(), 1, args.backend, args.calls)
    show("one row of each of 60 such caches", cache_updater(60), 60, args.backend, args.calls)


if __name__ == "__main__":
    main()
