"""What changing sizes cost: programs, the first call at a size, and later calls beside a model baked for that size.

python benchmarks/changing_sizes.py --backend vk [--half] [NAME ...]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from models import default_folder, model_bytes
from suite import WARM_UP, median_ms

import litegpu
from litegpu.testing import assert_close, resizable


@dataclass
class Sweep:
    data: Callable[[Path], bytes]
    # The inputs' shape for a size.
    shape: Callable[[int], tuple[int, ...]]
    sizes: Sequence[int]
    # Those that are also baked, to compare with.
    timed: Sequence[int]


def _batches(name: str, side: int, most: int, *timed: int) -> tuple[str, Sweep]:
    return name, Sweep(partial(model_bytes, name), lambda n: (n, side, side, 3), range(1, most + 1), timed)


SWEEPS = dict(
    [
        _batches("tiny_resnet8_f32", 32, 40, 2, 5, 8, 9, 20, 40),
        _batches("keras_unet_dynamic_batch", 64, 20, 2, 8, 9, 20),
        _batches("keras_mobilenet_v2_float32", 224, 20, 2, 8, 9, 20),
    ],
    encoder=Sweep(lambda _: resizable.encoder(384, 12, 6), lambda n: (1, n), range(1, 101), (1, 17, 50, 100)),
    long_encoder=Sweep(lambda _: resizable.encoder(384, 12, 6), lambda n: (1, n), range(116, 513, 4), (132, 300, 512)),
    segmenter=Sweep(
        lambda _: resizable.segmenter(32), lambda n: (1, n, n * 4 // 3, 3), range(50, 400, 7), (50, 106, 155, 393)
    ),
)


def inputs_of(model: litegpu.Model, shape: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    special = {"ids": rng.integers(resizable.VOCABULARY, size=shape), "mask": np.ones(shape)}
    return [special.get(spec.name, rng.random(shape)).astype(spec.dtype) for spec in model.inputs]


def load_all(sweep: Sweep, folder: Path, **options: Any) -> tuple[list[litegpu.Model], list[int]]:
    """A model that has seen all sizes, one baked for each timed size, and the programs of one size and of all."""
    data = sweep.data(folder)
    model = litegpu.load(data, cache_dir=False, **options)
    programs = [model.report.programs_compiled]
    for size in sweep.sizes:
        model(*inputs_of(model, sweep.shape(size)))
    programs.append(model.report.programs_compiled)
    fixed = ({spec.name: sweep.shape(size) for spec in model.inputs} for size in sweep.timed)
    return [model, *(litegpu.load(data, shapes=shapes, **options) for shapes in fixed)], programs


def first_calls(sweep: Sweep, folder: Path, **options: Any) -> list[float]:
    """How many ms longer each size's first call takes than its second, with the programs at hand."""
    extra = []
    with litegpu.load(sweep.data(folder), cache_dir=False, **options) as model:
        for size in sweep.sizes:
            inputs, times = inputs_of(model, sweep.shape(size)), []
            for _ in range(2):
                start = time.perf_counter()
                model(*inputs)
                times.append(time.perf_counter() - start)
            extra.append((times[0] - times[1]) * 1e3)
    return extra


def show(name: str, sweep: Sweep, models: list[litegpu.Model], programs: list[int], extra: list[float]) -> None:
    model, *baked = models
    pairs = []
    for size, fixed in zip(sweep.timed, baked, strict=True):
        inputs = inputs_of(model, sweep.shape(size))
        assert_close(model(*inputs), fixed(*inputs), 2e-2 if model.options.precision_loss_allowed else 1e-4)
        rounds = [[median_ms(partial(each, *inputs), 0.012) for each in (model, fixed)] for _ in range(3)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        pairs.append(f"{size}: {ours:.3f} / {theirs:.3f} = {ours / theirs:.2f}")
    slow = sum(ms > 20 for ms in extra)
    first = f"{median(extra):.1f}; {slow} of {len(extra)} over 20, at most {max(extra):.0f}"
    print(f"| {name} | {programs[0]} | {programs[1]} | {first} | {'; '.join(pairs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SWEEPS), help=", ".join(SWEEPS))
    parser.add_argument("--data", type=Path, default=default_folder(), help="a folder with models/*/")
    parser.add_argument("--backend", default="vk")
    parser.add_argument("--half", action="store_true", help="allow fp16")
    args = parser.parse_args()
    options = {"backend": args.backend, "precision_loss_allowed": args.half}
    print("| | programs of one size | of all | a new size, ms | size: ms a call / baked |")
    print("| --- " * 5 + "|")
    for name in args.names:
        sweep = SWEEPS[name]
        models, programs = load_all(sweep, args.data, **options)
        extra = first_calls(sweep, args.data, **options)
        median_ms(partial(models[1], *inputs_of(models[1], sweep.shape(sweep.timed[0]))), 0, WARM_UP)
        show(name, sweep, models, programs, extra)
        for model in models:
            model.close()


if __name__ == "__main__":
    main()
