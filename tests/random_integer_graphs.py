"""Seeded random graphs of quantised operators, held to LiteRT's reference kernels bit for bit.

python tests/random_integer_graphs.py FIRST LAST BACKEND...      "numpy" stands for the host
"""

import sys
import warnings
from contextlib import nullcontext

from random_graphs import as_another_device, with_any_variant
from random_integer_steps import ALL, STEPS, Draft

import litegpu
from litegpu.testing import assert_close
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model
from litegpu.verify.reference import LiteRT, NumPy

_COMMON = ["CONV_2D"] * 10 + ["DEPTHWISE_CONV_2D", "ADD", "FULLY_CONNECTED"] * 4


def make(seed, only=None, dtype=None):
    """A model, and the inputs of two calls. With `only`, it has just that step."""
    d = Draft(seed)
    dtype = dtype or d.pick("int8", *ALL)
    shape = (d.pick(1, 1, 2), d.pick(1, 3, 4, 7, 9), d.pick(2, 4, 5, 8), d.channels())
    x = d.input(d.values(dtype, shape), d.steps(dtype, d.pick(2, 6, 16)))
    for _ in range(1 if only else d.pick(1, 2, 3, 4, 6)):
        name = only or d.pick(*(name for name in [*STEPS, *_COMMON] if x.dtype.name in STEPS[name][1]))
        d.images.append(x)
        x = STEPS[name][0](d, name, x)
        if d.chance(0.3):
            d.ends.append(x)
        if x.size > 20_000:
            break
    return d.build(*dict.fromkeys([x, *d.ends])), [d.samples, [d.values(s.dtype, s.shape) for s in d.samples]]


def check(data, calls, backend, **options):
    """Raises AssertionError at the first bit that differs, or if an operator is left to the host."""
    wanted = map(LiteRT(data, reference=True), calls)
    if backend == "numpy":
        results = list(map(NumPy(read_model(data).subgraphs[0]), calls))
    else:
        with litegpu.load(data, backend=backend, cpu_fallback=False, **options) as model:
            results = [run_poisoned(model, inputs) for inputs in calls]
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want, 0)


def check_seed(seed, backend):
    """Some seeds take the kernels of another kind of device, or other variants than the likeliest."""
    with nullcontext() if backend == "numpy" else as_another_device(backend, seed), with_any_variant(seed):
        check(*make(seed), backend, cache_dir=False)


def main(first, last, *backends):
    warnings.simplefilter("ignore", litegpu.FallbackWarning)
    failures = 0
    for seed in range(int(first), int(last)):
        for backend in backends:
            try:
                check_seed(seed, backend)
            except Exception as error:
                failures += 1
                print(seed, backend, f"{type(error).__name__}: {error}"[:300], flush=True)
    print(f"seeds {first} to {last} on {', '.join(backends)}: {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
