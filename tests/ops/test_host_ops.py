"""Every operator case, through the CPU path, against LiteRT."""

import pytest
from reference import judge

from litegpu.passes import DynamicShape, lower, specialize
from litegpu.runtime.steps import run_graph
from litegpu.testing import assert_close
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model


@pytest.mark.parametrize("name", CASES)
def test_case_agrees_with_litert(name):
    data, inputs = CASES[name].make()
    graph = read_model(data).subgraphs[0]
    lowered = lower(graph)
    forms = [lowered]
    try:
        forms.append(specialize(lowered, [x.shape for x in inputs], {}))
    except DynamicShape as dynamic:
        assert not any(tensor.is_constant for tensor in dynamic.tensors)
    # State shows only in later calls.
    calls = 4 if any(node.op == "ASSIGN_VARIABLE" for node in lowered.walk()) else 1
    wanted = judge(data, inputs, calls)
    for form in forms:
        variables = {}
        for want in wanted:
            assert_close(run_graph(form, inputs, variables), want, 1e-5)
    for static in forms[1:]:
        assert [tensor.shape for tensor in static.outputs] == [array.shape for array in wanted[0]]
