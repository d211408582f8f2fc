"""Compares a backend with LiteRT on random graphs, with the optional passes and fusion on and off.

python tests/random_graphs.py --backend vk --seeds 0:2000 --jobs 16
python tests/random_graphs.py --backend vk --seeds 17:18 --show
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
from random_extremes import assert_expected, make_extreme
from random_graph_sizes import check_other_sizes
from random_graph_steps import draft_graph
from reference import LiteRT

import litegpu
from litegpu.errors import FallbackWarning
from litegpu.graph import ModelDef
from litegpu.kernels.toolkit.context import Lowering
from litegpu.ops import evaluate
from litegpu.passes import lower
from litegpu.runtime.engine import start_device
from litegpu.testing import assert_close
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model, write_model

TOLERANCE = 1e-4
HALF_TOLERANCE = 2e-2
# A graph is kept only if an error of this size in every tensor stays within the tolerance: some 30 roundings.
NOISE = 2e-6
HALF_NOISE = 1e-3
SMALL_DEVICE = {"max_work_group_size": 256, "shared_memory_bytes": 16384, "max_storage_buffers": 8}


@dataclass
class Example:
    data: bytes
    # Of each of two calls; the second finds what the first left in the arena.
    inputs: list
    want: list


def make_example(seed, half=False):
    """The first graph from `seed` that LiteRT runs and that does not amplify rounding."""
    for attempt in itertools.count():
        b, outputs = draft_graph([seed, attempt])
        data = b.build(*outputs)
        inputs = [
            b.samples,
            [np.array(np.flip(x)) * (-1 if x.dtype.kind == "f" else x.dtype.type(1)) for x in b.samples],
        ]
        try:
            judge = LiteRT(data)
            example = Example(data, inputs, [judge(arrays) for arrays in inputs])
        except RuntimeError:
            # LiteRT's kernels have limits of their own, mostly on rank.
            continue
        if all(_is_well_conditioned(b.graph(*outputs), arrays, half) for arrays in inputs):
            return example


def _is_well_conditioned(graph, inputs, half):
    """Only the graph decides: both sides of this comparison are computed alike."""
    plain = _run_with_noise(lower(graph), inputs, 0)
    try:
        for trial in range(3):
            noisy = _run_with_noise(lower(graph), inputs, HALF_NOISE if half else NOISE, trial)
            assert_close(noisy, plain, (HALF_TOLERANCE if half else TOLERANCE) / 2)
    except AssertionError:
        return False
    return all(np.isfinite(array).all() and np.abs(array.astype(float)).max() < 1e4 for array in plain)


def _run_with_noise(graph, inputs, noise, seed=0):
    """Errors scale with a tensor's typical value and its operands', as those of sums do."""
    rng, values = np.random.default_rng(seed), dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arrays = [tensor and values.get(tensor, tensor.data) for tensor in node.inputs]
        results = _run_control_flow(node, arrays, noise, rng) if node.subgraphs else evaluate(node, arrays)
        for tensor, result in zip(node.outputs, results, strict=True):
            if result.dtype == np.float32 and node.op != "DEQUANTIZE":
                size = max(np.abs(a).mean() for a in [result, *arrays] if a is not None and a.dtype == np.float32)
                result = (result + noise * size * rng.uniform(-1, 1, result.shape)).astype(np.float32)
            values[tensor] = result
    return [values.get(tensor, tensor.data) for tensor in graph.outputs]


def _run_control_flow(node, arrays, noise, rng):
    if node.op == "IF":
        return _run_with_noise(node.subgraphs[0 if arrays[0] else 1], arrays[1:], noise, rng)
    condition, body = node.subgraphs
    while _run_with_noise(condition, arrays, noise, rng)[0]:
        arrays = _run_with_noise(body, arrays, noise, rng)
    return arrays


@contextmanager
def as_another_device(backend, seed):
    """Half of the seeds take the kernels meant for a large card or for a Raspberry Pi, whatever the device is."""
    context = start_device(litegpu.Options(backend=backend))
    info = context.info
    if seed % 4 == 2:
        info = replace(info, kind="discrete", compute_units=128)
    elif seed % 4 == 3:
        limits = {name: min(limit, getattr(info, name)) for name, limit in SMALL_DEVICE.items()}
        info = replace(info, kind="integrated", compute_units=2, subgroup_size=0, matrix_shape=None, **limits)
        info = replace(info, integer_dot=False, integer_matrix_shape=None)
    with mock.patch.object(context, "info", info):
        yield


def with_any_variant(seed):
    """A third of the seeds take any kernel variant that tuning might, rather than the likeliest."""
    rng = np.random.default_rng(seed)

    def choose(ctx, key, variants):
        return variants[rng.integers(len(variants))]

    return mock.patch.object(Lowering, "choose", choose) if seed % 3 == 2 else nullcontext()


def check_seed(seed, backend, half=False):
    """Returns the number of dispatches with the passes on."""
    example = make_example(seed, half)
    priority = "min_memory_usage" if seed % 5 == 4 else "auto"
    options = litegpu.Options(
        backend=backend, cpu_fallback=False, precision_loss_allowed=half, inference_priority=priority
    )
    for optimized in (False, True):
        with (
            as_another_device(backend, seed),
            with_any_variant(seed),
            litegpu.Model(example.data, options, optimized=optimized) as model,
        ):
            for call, (inputs, want) in enumerate(zip(example.inputs, example.want, strict=True)):
                name = f"passes {'on' if optimized else 'off'}, call {call}: output"
                assert_close(model(*inputs), want, HALF_TOLERANCE if half else TOLERANCE, name=name)
            dispatches = model.report.dispatches
            _check_on_device(model, example, seed, half)
    return dispatches


def check_extreme(seed, backend):
    """As `check_seed`, with extreme constants, infinities and NaNs."""
    data, inputs, expected = make_extreme(seed)
    options = litegpu.Options(backend=backend, cpu_fallback=False)
    for optimized in (False, True):
        with (
            as_another_device(backend, seed),
            with_any_variant(seed),
            litegpu.Model(data, options, optimized=optimized) as model,
        ):
            assert_expected(run_poisoned(model, inputs), expected, f"passes {'on' if optimized else 'off'}: output")
    return model.report.dispatches


def _check_on_device(model, example, seed, half):
    """Some inputs lie on the device, and outputs go over those that they fit."""
    rng, device = np.random.default_rng(seed), model.report.device.id
    inputs, want = example.inputs[0], example.want[0]
    arrays = [litegpu.to_device(x, device) if rng.random() < 0.8 else x for x in inputs]
    left, out = {at: array for at, array in enumerate(arrays) if array is not inputs[at]}, []
    for result in want:
        fitting = [at for at, array in left.items() if (array.shape, array.dtype) == (result.shape, result.dtype)]
        out.append(left.pop(fitting[0]) if fitting and rng.random() < 0.7 else None)
    results = [result.numpy() for result in model.on_device(*arrays, out=out)]
    assert_close(results, want, HALF_TOLERANCE if half else TOLERANCE, name="on the device: output")
    for at, array in left.items():
        np.testing.assert_array_equal(array.numpy(), inputs[at], "an input has changed")


def check_chosen_outputs(seed, backend):
    """Any of the graph's outputs, in any order."""
    example, rng = make_example(seed), np.random.default_rng(seed)
    outputs = read_model(example.data).subgraphs[0].outputs
    chosen = rng.integers(len(outputs), size=rng.integers(1, len(outputs) + 1))
    with litegpu.load(example.data, backend=backend, outputs=[outputs[at].index for at in chosen]) as model:
        assert_close(model(*example.inputs[0]), [example.want[0][at] for at in chosen], TOLERANCE)


def check_run_time_sizes(seed, backend, half=False):
    """Returns how many other sizes the graph has run at."""
    example = make_example(seed, half)
    options = litegpu.Options(backend=backend, precision_loss_allowed=half)
    tolerance, is_fit = HALF_TOLERANCE if half else TOLERANCE, partial(_is_well_conditioned, half=half)
    with as_another_device(backend, seed), with_any_variant(seed):
        return check_other_sizes(example.data, example.inputs[0], options, seed, tolerance, is_fit)


def check_folded(seed, backend):
    """Many of the inputs are constants, so that much of the graph folds."""
    example, rng = make_example(seed), np.random.default_rng(seed)
    graph = read_model(example.data).subgraphs[0]
    values = dict(zip(graph.inputs, example.inputs[0], strict=True))
    graph = graph.with_nodes(graph.nodes, {t: t.like(data=x) for t, x in values.items() if rng.random() < 0.6})
    used = {*graph.readers(), *graph.outputs}
    graph.inputs = [tensor for tensor in values if tensor in used]
    with as_another_device(backend, seed), litegpu.load(write_model(ModelDef([graph])), backend=backend) as model:
        assert_close(model(*map(values.get, graph.inputs)), example.want[0], TOLERANCE)


def describe(data):
    graph, names = read_model(data).subgraphs[0], {}

    def name(tensor):
        if tensor is None:
            return "-"
        if tensor.is_constant:
            return str(tensor.data.tolist()) if tensor.size <= 12 else f"constant{list(tensor.shape)}"
        return f"t{names.setdefault(tensor, len(names))}{list(tensor.shape)}"

    lines = [f"inputs {' '.join(map(name, graph.inputs))}"]
    for node in graph.nodes:
        attrs = {key: value for key, value in node.attrs.items() if value not in (0, "NONE", None, ())}
        lines.append(f"{' '.join(map(name, node.outputs))} = {node.op} {' '.join(map(name, node.inputs))} {attrs}")
    return "\n".join([*lines, f"outputs {' '.join(map(name, graph.outputs))}"])


def _attempt(seed, backend, half, extreme):
    """(dispatches, problem)"""
    warnings.simplefilter("ignore", FallbackWarning)
    try:
        if extreme:
            return check_extreme(seed, backend), None
        check_chosen_outputs(seed, backend)
        check_folded(seed, backend)
        check_run_time_sizes(seed, backend, half)
        return check_seed(seed, backend, half), None
    except Exception as error:
        return 0, f"{type(error).__name__}: {error}"[:400]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--seeds", default="0:100", help="first:end")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--half", action="store_true", help="allow fp16")
    parser.add_argument("--extreme", action="store_true", help="draw extreme constants, infinities and NaNs")
    parser.add_argument("--show", action="store_true", help="print each failing graph")
    args = parser.parse_args()
    seeds = range(*map(int, args.seeds.split(":")))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    failed, dispatches = [], 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(_attempt, backend=args.backend, half=args.half, extreme=args.extreme), seeds)
        for seed, (count, problem) in zip(seeds, results, strict=True):
            dispatches += count
            if problem:
                failed.append(seed)
                print(f"seed {seed}: {problem}", flush=True)
                if args.show:
                    data = make_extreme(seed)[0] if args.extreme else make_example(seed, args.half).data
                    print(describe(data), flush=True)
    passed = len(seeds) - len(failed)
    print(f"{args.backend}: {passed} of {len(seeds)} graphs pass, in {dispatches} dispatches; failing seeds: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
