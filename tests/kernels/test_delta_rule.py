"""The gated delta rule, which LiteRT's interpreter lacks, against its form as products of matrices."""

import numpy as np
import pytest

import litegpu
from litegpu.ops.delta_rule import DELTA_RULE
from litegpu.passes import lower
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model

# The batch, the heads of keys and of values, the steps, and the channels of keys and of values.
SIZES = [(1, 2, 4, 1, 16, 8), (2, 2, 6, 9, 21, 7), (1, 1, 1, 40, 128, 12), (1, 3, 3, 5, 3, 4), (1, 1, 2, 3, 300, 4)]


def example(batch, key_heads, heads, steps, depth, width):
    b = GraphBuilder()
    q, k = b.random(2, batch, key_heads, steps, depth) / np.float32(depth**0.5)
    rates, decays = b.rng.random((2, batch, heads, steps), np.float32)
    return [q, k, b.random(batch, heads, steps, width), rates, -decays / 4, b.random(batch, heads, depth, width)]


def built(arrays):
    b = GraphBuilder()
    shapes = [arrays[2].shape, arrays[5].shape]
    return b.build(*b.op(DELTA_RULE, *map(b.input, arrays), shape=shapes))


def by_matrices(q, k, v, rates, decays, state):
    state, answers = state.astype(np.float64), np.zeros(v.shape)
    for item, head, step in np.ndindex(rates.shape):
        query, key = (each[item, head * q.shape[1] // v.shape[1], step] for each in (q, k))
        at = item, head, step
        forgetting = np.exp(decays[at]) * (np.eye(len(key)) - rates[at] * np.outer(key, key))
        state[item, head] = forgetting @ state[item, head] + rates[at] * np.outer(key, v[at])
        answers[at] = query @ state[item, head]
    return [answers.astype(np.float32), state.astype(np.float32)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_answers_and_state(sizes, backend):
    inputs = example(*sizes)
    data, want = built(inputs), by_matrices(*inputs)
    assert_close(run_graph(lower(read_model(data).subgraphs[0]), inputs, {}), want, 1e-5)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, inputs), want, 1e-5)


def test_the_state_stays_on_the_device(backend):
    *sequences, state = inputs = example(1, 2, 4, 6, 16, 8)
    steps = [[each[:, :, at : at + 2].copy() for each in sequences] for at in (0, 2, 4)]
    with litegpu.load(built([*steps[0], state]), backend=backend, cpu_fallback=False) as model:
        kept = litegpu.to_device(state, device=model.report.device.id)
        answers = [model.on_device(*step, kept, out=[None, kept])[0].numpy() for step in steps]
        assert_close([np.concatenate(answers, 2), kept.numpy()], by_matrices(*inputs), 1e-5)


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("axis", [1, 2])
def test_shapes_that_do_not_fit_are_refused(position, axis):
    inputs = example(1, 2, 4, 3, 8, 4)
    inputs[position] = np.delete(inputs[position], 0, axis)
    with pytest.raises(litegpu.ModelError, match="gated_delta_update"):
        litegpu.load(built(inputs))
