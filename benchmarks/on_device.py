"""Times calls whose arrays stay on the device, beside the same calls through NumPy, and looks for leaks.

python benchmarks/on_device.py --backend vk [--calls 100000] [--cuda]
"""

from __future__ import annotations

import argparse
import importlib
import resource
from collections.abc import Callable
from pathlib import Path

import numpy as np
from models import default_folder, model_bytes
from suite import WARM_UP, median_ms

import litegpu
from litegpu.testing import GraphBuilder

# Calls between two waits.
RUN = 50


def cache_updater(rows: int = 4096, width: int = 64) -> bytes:
    b = GraphBuilder()
    return b.build(
        b.op("DYNAMIC_UPDATE_SLICE", b.input(b.random(rows, width)), b.input(b.random(1, width)), b.input([7, 0]))
    )


def ms_a_call(call: Callable[[], object], done: litegpu.DeviceArray) -> float:
    """Reading any array waits for all that was submitted before."""

    def run() -> None:
        for _ in range(RUN):
            call()
        done.numpy()

    return median_ms(run, 0.3) / RUN


def show(name: str, data: bytes, in_place: bool, backend: str, calls: int) -> None:
    with litegpu.load(data, backend=backend) as model:
        inputs = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs]
        first, done = litegpu.to_device(inputs[0], backend=backend), litegpu.to_device(0.0, backend=backend)

        def call() -> object:
            return model.on_device(first, *inputs[1:], out=[first] if in_place else None)

        through_numpy = median_ms(lambda: model(*inputs), 0.3, WARM_UP)
        waited, queued = median_ms(lambda: (call(), done.numpy()), 0.3), ms_a_call(call, done)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(calls):
            call()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        moved = model.report.bytes_up + model.report.bytes_down
        print(f"| {name} | {through_numpy:.3f} | {waited:.3f} | {queued:.3f} | {moved} | {grown:.1f} |", flush=True)


def show_cuda(data: bytes, backend: str, calls: int) -> None:
    cupy = importlib.import_module("cupy")
    with litegpu.load(data, backend=backend) as model:
        image = cupy.asarray(np.zeros(model.inputs[0].shape, np.float32))

        def call() -> object:
            return cupy.from_dlpack(model.on_device(image)[0])

        def used() -> np.ndarray:
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            return np.array([host, -cupy.cuda.runtime.memGetInfo()[0]]) / 2**20

        ms, before = median_ms(call, 0.5, WARM_UP), used()
        for _ in range(calls):
            call()
        print(f"DeepLab, CUDA to CUDA: {ms:.3f} ms; host and card grew by {used() - before} MB {model.report.notes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/")
    parser.add_argument("--backend", default="vk")
    parser.add_argument("--calls", type=int, default=100_000, help="for the growth of the host's memory")
    parser.add_argument("--cuda", action="store_true", help="time CuPy's arrays in and out instead")
    args = parser.parse_args()
    if args.cuda:
        return show_cuda(model_bytes("deeplabv3_257_f32", args.data), args.backend, args.calls)
    print("| ms a call | NumPy | on the device, waited for | on the device, queued | bytes moved | growth, MB |")
    print("| --- " * 6 + "|")
    show("DeepLab", model_bytes("deeplabv3_257_f32", args.data), False, args.backend, args.calls)
    show("one row of a 1 MB cache", cache_updater(), True, args.backend, args.calls)


if __name__ == "__main__":
    main()
