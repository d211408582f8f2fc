"""Runs a graph at other sizes than its own, so that its kernels take run-time sizes, and holds it to NumPy."""

import itertools
from contextlib import nullcontext
from unittest import mock

import numpy as np

import litegpu
from litegpu.errors import Error
from litegpu.graph import ModelDef
from litegpu.passes import DynamicShape, lower, specialize
from litegpu.runtime.steps import run_graph
from litegpu.testing import assert_close
from litegpu.tflite import read_model, write_model

# The first few share a plan, if its guards allow.
SIZES = (7, 12, 1, 3, 16, 2, 21, 40)
MOST_ELEMENTS = 200_000
# Devices may take smaller floats for zero.
_FLUSHED = float(np.finfo(np.float32).tiny)


def resized(samples, axes, sizes):
    """`axes` maps (input, axis) to a position in `sizes`."""
    shapes = (
        [sizes[axes[at, axis]] if (at, axis) in axes else n for axis, n in enumerate(x.shape)]
        for at, x in enumerate(samples)
    )
    return [np.resize(x, shape) for x, shape in zip(samples, shapes, strict=True)]


def _specialized(graph, inputs):
    try:
        static = specialize(graph, [x.shape for x in inputs], {})
    except (Error, DynamicShape):
        return None
    return static if all(0 < t.size <= MOST_ELEMENTS for t in [*static.producers(), *static.outputs]) else None


def free_axes(graph, samples, rng):
    """Up to two sets of axes of one length each that the graph lets change."""
    places = [(at, axis) for at, x in enumerate(samples) for axis in range(x.ndim)]
    axes = {}
    for first in (places[i] for i in rng.permutation(len(places))):
        length, number = samples[first[0]].shape[first[1]], len(set(axes.values()))
        alike = [(at, axis) for at, axis in places if samples[at].shape[axis] == length and (at, axis) not in axes]
        from_end = [(at, axis) for at, axis in alike if axis - samples[at].ndim == first[1] - samples[first[0]].ndim]
        for chosen in ([first], from_end, alike) if first not in axes and number < 2 else ():
            tried = axes | dict.fromkeys(chosen, number)
            if _specialized(graph, resized(samples, tried, (21, 12))):
                axes = tried
                break
    return axes


def _is_steady(static, inputs):
    """Whether the float results keep still when the inputs move by a rounding. A long recurrence may not."""
    nudged = [np.nextafter(x, 2 * x) if x.dtype == np.float32 else x for x in inputs]
    pairs = zip(run_graph(static, inputs, {}), run_graph(static, nudged, {}), strict=True)
    with np.errstate(all="ignore"):
        return not any(np.linalg.norm(a - b) > 2e-5 * np.linalg.norm(a) for a, b in pairs if a.dtype == np.float32)


def check_other_sizes(data, samples, options, seed, tolerance, is_fit=_is_steady, count=4):
    """Returns how many sizes it ran. `is_fit` may turn down a specialised graph, as too sensitive to rounding."""
    rng, main = np.random.default_rng(seed), read_model(data).subgraphs[0]
    graph = lower(main)
    axes = free_axes(graph, samples, rng)
    for tensor in main.inputs:
        tensor.shape_signature = (-1,) * tensor.rank
    calls = []
    for sizes in (
        zip(*(rng.permutation(SIZES[:6]).tolist() + list(SIZES[6:]) for _ in "ab"), strict=True) if axes else ()
    ):
        inputs = resized(samples, axes, sizes)
        if static := _specialized(graph, inputs):
            try:
                calls.append((inputs, run_graph(static, inputs, {})))
            except litegpu.InputError:
                # An index has no place at this size.
                continue
            if not is_fit(static, inputs):
                calls.pop()
    calls = [*itertools.islice(calls, count - 1), *calls[count - 1 :][-1:]]
    if not calls:
        return 0
    quantized = [tensor.quant is not None for tensor in main.outputs]
    # Half of the seeds take the kernels of large tensors.
    fours = mock.patch("litegpu.graph.sizes._WORTH_FOURS", 0) if rng.random() < 0.5 else nullcontext()
    with fours, litegpu.load(write_model(ModelDef([main])), options) as model:
        for inputs, want in calls:
            name = f"at {[x.shape for x in inputs]}: output"
            for call in (model, lambda *arrays: [each.numpy() for each in model.on_device(*arrays)]):
                model.reset()
                assert_close(call(*inputs), want, tolerance, quantized=quantized, atol=_FLUSHED, name=name)
            assert not [note for note in model.report.notes if "compiled anew" in note], model.report.notes
    return len(calls)
