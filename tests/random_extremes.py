"""Random float graphs with extreme constants, infinities and NaNs.

python tests/random_graphs.py --backend vk --seeds 0:2000 --jobs 16 --extreme

LiteRT's own kernels stop at the largest float, and XNNPACK's lose NaNs. So the judge is NumPy, one operator at a time,
which other tests hold to the rules of docs/operators.md. Each element has its own tolerance, since one huge value would
hide all others from a norm.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from random_graph_draft import STEPS, Draft
from random_graph_steps import convolution, dense, draft_graph, normalisation, per_channel, quantised

from litegpu.ops import OPS, evaluate
from litegpu.passes import lower
from litegpu.passes.families import ELEMENTWISE

SPECIAL = (np.nan, np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30, 0.0, -0.0)
SIZES = (0.0, 1e-30, 1e-12, 1e-7, 1e4, 12582912.0, 1e7, 1e12, 1e30, np.inf)
# Some 30 roundings.
NOISE = 2e-6
# Given the same operands, these give the same bits everywhere.
_EXACT = {"ABS", "ADD", "CAST", "MAXIMUM", "MINIMUM", "MUL", "NEG", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"}
_EXACT |= {"SELECT_V2", "SQUARE", "SQUARED_DIFFERENCE", "SUB"}
# These are good to a share of 1 where they are small.
_ABSOLUTE = {"COS", "GELU", "HARD_SWISH", "LOGISTIC", "SIN"}


class Undefined(Exception):
    """The graph meets a case that docs/operators.md leaves open, or its result is all rounding."""


def _size(b, x):
    shape = b.pick(((), x.shape[-1:]))
    sizes = b.rng.choice(SIZES, shape) if b.chance(0.3) else np.full(shape, b.pick(SIZES))
    return np.asarray(sizes * b.pick((1, -1)), np.float32)


def extreme_arithmetic(b):
    """Often with a layer on either side, into which it could be folded."""
    x, kind = b.ranked(), b.between(0, 5)
    size = _size(b, x)
    if kind == 0:
        first, second = b.pick((("ADD", "SUB"), ("SUB", "ADD"), ("MUL", "DIV"), ("DIV", "MUL")))
        x = b.op(second, b.exposed(b.op(first, x, size)), size)
    elif kind == 1:
        x = b.op("MUL", b.op("SUB", b.op("ADD", b.op("MUL", x, 1e-3), 100.0), 100.0), size)
    elif kind == 2:
        x = b.op("LOG", b.op("ADD", b.op("SUB", 1.0, b.op("RELU_0_TO_1", x)), np.abs(size)))
    else:
        name = b.pick(("ADD", "SUB", "MUL", "MUL", "DIV", "MAXIMUM", "MINIMUM"))
        x = b.op(name, *[x, size][:: b.pick((1, -1))])
    if b.chance():
        b.pool.append(x)
        return b.pick((convolution, dense, per_channel, normalisation))(b)
    return x


def unguarded(b):
    x, kind = b.ranked(), b.between(0, 3)
    if kind == 0:
        return b.op("DIV", x, b.op("RELU", b.broadcast_partner(x)))
    if kind == 1:
        return b.op("POW", x, b.pick((0.5, 2.0, -1.0, 3.0, 0.0, 1.5)))
    return b.op(b.pick(("LOG", "SQRT", "RSQRT", "EXP", "SQUARE", "SIN", "L2_NORMALIZATION")), x)


class ExtremeDraft(Draft):
    steps = [each for each in STEPS if each is not quantised] + [extreme_arithmetic] * 20 + [unguarded] * 8

    def random(self, *shape):
        values = super().random(*shape)
        if values.size and self.chance(0.25):
            values.flat[self.rng.integers(values.size, size=self.between(1, 2))] = self.pick(SPECIAL)
        return values


@dataclass
class Expected:
    values: np.ndarray
    # Infinite where rounding decides even whether the value is finite.
    tolerance: np.ndarray


@dataclass
class Noise:
    sign: int
    rng: np.random.Generator
    # A sum errs by a share of its terms. That may swamp a small result, so some trials go by the result alone.
    by_terms: bool


def make_extreme(seed):
    """The first graph from `seed` of which most can be judged: its file, inputs and expected outputs."""
    for attempt in itertools.count():
        b, outputs = draft_graph([seed, attempt], ExtremeDraft)
        graph = lower(b.graph(*outputs))
        try:
            with np.errstate(all="ignore"):
                trials = [Noise(sign, np.random.default_rng(k), k > 0) for k in range(4) for sign in (1, -1)]
                runs = [_run(graph, b.samples, noise) for noise in (None, *trials)]
                expected = [_expected(*each) for each in zip(*runs, strict=True)]
        except Undefined:
            continue
        if (
            np.mean(
                [np.mean(each.tolerance <= 0.01 * np.nan_to_num(abs(each.values) * 1.0) + 1e-3) for each in expected]
            )
            > 0.5
        ):
            return b.build(*outputs), b.samples, expected


def _expected(plain, *noisy):
    wide = plain.astype(np.float64)
    gaps = [
        np.where(_same(each, plain), 0, np.nan_to_num(abs(each - wide), nan=np.inf, posinf=np.inf)) for each in noisy
    ]
    return Expected(plain, 4 * np.max(gaps, 0) + np.where(np.isfinite(wide), 1e-5 * abs(wide) + 1e-36, 0))


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def assert_expected(results, expected, name):
    for position, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.values.shape, want.values.dtype)
        with np.errstate(invalid="ignore"):
            near = abs(got.astype(np.float64) - want.values) <= want.tolerance
        wrong = ~(near | _same(got, want.values) | np.isinf(want.tolerance))
        first = np.unravel_index(np.argmax(wrong), wrong.shape)
        assert not wrong.any(), (
            f"{name} {position} differs at {wrong.sum()} of {wrong.size} elements; at {tuple(map(int, first))} it is "
            f"{got[first]}, expected {want.values[first]} within {want.tolerance[first]:.2g}"
        )


def _run(graph, inputs, noise):
    """With `noise`, each inexact operator is off by about NOISE, and denormal floats are flushed."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arrays = [tensor and values.get(tensor, tensor.data) for tensor in node.inputs]
        if _is_open(node, arrays):
            raise Undefined
        results = _control_flow(node, arrays, noise) if node.subgraphs else evaluate(node, arrays)
        for tensor, result in zip(node.outputs, results, strict=True):
            if noise and result.dtype == np.float32:
                shares = noise.rng.choice([-1, 1], result.shape) * noise.rng.uniform(0.5, 1.5, result.shape)
                noisy = result + noise.sign * NOISE * shares * _error_scale(node, result, arrays, noise)
                result = np.asarray(np.where(abs(result) < 2.0**-126, 0 * result, noisy), np.float32)
            values[tensor] = result
    return [values.get(tensor, tensor.data) for tensor in graph.outputs]


def _is_open(node, arrays):
    if node.op in ("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN"):
        return np.isnan(arrays[0]).any()
    if node.op in ("SIN", "COS"):
        # No few trials would show how far rounding can move these.
        return (abs(arrays[0][np.isfinite(arrays[0])]) > 1e4).any()
    if node.op in ("SUB", "SQUARED_DIFFERENCE") and not any(tensor.is_constant for tensor in node.inputs):
        # Nor where a difference is mere rounding, which may be zero or of either sign.
        gap = abs(arrays[0] - arrays[1])
        return np.mean((gap > 0) & (gap < 8 * NOISE * abs(arrays[0]))) > 0.01
    if node.op == "RESIZE_BILINEAR":
        return not np.isfinite(arrays[0]).all()
    is_layer = node.op in ("BATCH_MATMUL", "FULLY_CONNECTED") or "CONV" in node.op
    if is_layer and math.prod(sorted(float(_sizes(each).max()) for each in arrays if each is not None)[-2:]) > 1e38:
        # Where a term overflows, the order of the sum decides between infinity and NaN.
        return True
    padded = node.op == "TRANSPOSE_CONV" or node.attrs.get("padding") == "SAME"
    if is_layer and not padded:
        return node.input(1).is_constant and np.isinf(arrays[1]).any()
    return is_layer and not np.isfinite(arrays[1]).all()


def _sizes(array):
    return np.where(np.isfinite(array), abs(array.astype(np.float64)), 0)


def _error_scale(node, result, arrays, noise):
    if node.subgraphs or node.op in _EXACT or OPS[node.op].moves_data:
        return 0
    if node.op in ELEMENTWISE or not noise.by_terms:
        return _sizes(result) + 0.2 * (node.op in _ABSOLUTE)
    floats = [array for array in [result, *arrays] if array is not None and array.dtype == np.float32]
    return _sizes(result) + max(_sizes(array).mean() for array in floats)


def _control_flow(node, arrays, noise):
    if node.op == "IF":
        return _run(node.subgraphs[0 if arrays[0] else 1], arrays[1:], noise)
    condition, body = node.subgraphs
    while _run(condition, arrays, noise)[0]:
        arrays = _run(body, arrays, noise)
    return arrays
