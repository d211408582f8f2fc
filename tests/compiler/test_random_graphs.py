"""Random graphs against LiteRT. `python tests/random_graphs.py --show` prints the graph of a failing seed."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from random_graphs import (
    check_chosen_outputs,
    check_extreme,
    check_folded,
    check_run_time_sizes,
    check_seed,
    make_example,
)

from litegpu.backend.info import GpuInfo
from litegpu.ops import OPS
from litegpu.passes import lower, specialize
from litegpu.passes.optional import optimize
from litegpu.runtime.steps import run_graph
from litegpu.testing import assert_close
from litegpu.tflite import read_model


def over_seeds(count):
    """The same seeds in every run. A smaller seed is no smaller graph, so nothing is shrunk."""
    options = settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: options(given(seed=st.integers(0, 2**31))(test))


def origins(graph):
    return {origin for node in graph.walk() for origin in node.origins}


@over_seeds(200)
def test_passes_keep_results_shapes_and_origins(seed):
    example = make_example(seed)
    inputs = example.inputs[0]
    plain = specialize(lower(read_model(example.data).subgraphs[0]), [x.shape for x in inputs], {})
    graph = optimize(plain, GpuInfo(name="any", kind="discrete", driver_version=""), half=seed % 2 == 1)
    assert graph.inputs == plain.inputs
    assert origins(graph) == origins(plain)
    for node in graph.nodes:
        assert node.subgraphs or list(OPS[node.op].infer(node)) == [tensor.shape for tensor in node.outputs]
        # Else its falling back to the CPU would go unreported.
        assert node.origins or node.op in ("RESHAPE", "TRANSPOSE", "SLICE")
    assert_close(run_graph(graph, inputs, {}), example.want[0])


@over_seeds(5)
def test_a_few_graphs(backend, seed):
    check_chosen_outputs(seed, backend)
    check_seed(seed, backend)


@pytest.mark.in_turn
@over_seeds(30)
def test_graphs_that_mostly_fold(backend, seed):
    check_folded(seed, backend)


@over_seeds(6)
def test_graphs_at_other_sizes(backend, seed):
    check_run_time_sizes(seed, backend, half=seed % 5 == 0)


@pytest.mark.sweep
@over_seeds(500)
def test_many_graphs_at_other_sizes(backend, seed):
    check_run_time_sizes(seed, backend, half=seed % 5 == 0)


@over_seeds(4)
def test_a_few_graphs_with_extreme_values(backend, seed):
    check_extreme(seed, backend)


@pytest.mark.sweep
@over_seeds(1000)
def test_many_graphs_with_extreme_values(backend, seed):
    check_extreme(seed, backend)


@pytest.mark.sweep
@over_seeds(2000)
def test_many_graphs(backend, seed):
    check_seed(seed, backend)


@pytest.mark.sweep
@over_seeds(300)
def test_many_graphs_in_half_precision(backend, seed):
    check_seed(seed, backend, half=True)
