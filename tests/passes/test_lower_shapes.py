"""Lowered graphs get their shapes: all at once from `specialize`, or in stages as values arrive."""

import numpy as np
import pytest
from reference import LiteRT

from litegpu import InputError, ModelError, UnsupportedError
from litegpu.passes import DynamicShape, lower, specialize
from litegpu.runtime import steps
from litegpu.runtime.stages import Staged
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.cases.control import assign, call, counts_to_limit, initialize, read
from litegpu.tflite import read_model


def lowered(data):
    return lower(read_model(data).subgraphs[0])


def specialized(name, variables=None):
    data, inputs = CASES[name].make()
    return specialize(lowered(data), [x.shape for x in inputs], {} if variables is None else variables)


def test_shape_arithmetic_folds():
    b = GraphBuilder()
    x = b.input(b.random(1, 6))
    size = b.op("SHAPE", b.op("EXP", x), dtype=np.int32)
    shape = b.op("MUL", size, [3, 0])
    y = b.op("RESHAPE", x, b.op("ADD", shape, [0, 2]), shape=(3, 2))
    static = specialize(lower(b.graph(y, size, x, y)), [(4, 6)], {})
    assert [node.op for node in static.nodes] == ["RESHAPE"]
    y, size, x, again = static.outputs
    assert (y.shape, size.data.tolist()) == ((12, 2), [4, 6])
    assert x is static.inputs[0] and again is y


def test_an_if_on_a_constant_is_inlined():
    assert [node.op for node in specialized("if_constant").nodes] == ["SUB"]


def test_weights_that_a_loop_carries_are_constant_inside():
    body = specialized("while").nodes[0].subgraphs[1]
    assert next(node for node in body.nodes if node.op == "FULLY_CONNECTED").input(1).is_constant
    assert body.outputs[3] is body.inputs[3]


def test_variables_get_their_shapes_from_call_once():
    variables = {}
    assert specialized("variables_quantized", variables).nodes[0].op == "CALL_ONCE"
    assert list(variables.values()) == [(1, 4, 3)]


@pytest.mark.parametrize(
    ("op", "shapes", "words"),
    [
        ("CONV_2D", [(1, 4, 4, 5), (2, 1, 1, 3), (2,)], "multiple of 3 channels"),
        ("CONV_2D", [(1, 4, 4, 6), (3, 1, 1, 3), (3,)], "groups"),
        ("CONV_2D", [(1, 4, 4, 3), (2, 1, 1, 3), (3,)], "bias must have 2"),
        ("CONV_2D", [(4, 4, 3), (2, 1, 1, 3), (2,)], "rank 4"),
        ("DEPTHWISE_CONV_2D", [(1, 4, 4, 3), (1, 1, 1, 4), (4,)], "multiple of 3 channels"),
        ("CONV_3D", [(1, 2, 2, 2, 3), (1, 1, 1, 4, 2)], "4 channels"),
        ("FULLY_CONNECTED", [(2, 5), (3, 4)], "rows of 4"),
        ("BATCH_MATMUL", [(2, 5), (4, 3)], "summed axes"),
        ("BATCH_MATMUL", [(2, 2, 5), (3, 5, 3)], "broadcast"),
    ],
)
def test_misfit_operands_are_a_model_error(op, shapes, words):
    b = GraphBuilder()
    data = b.build(b.op(op, *(b.input(b.random(*shape)) for shape in shapes), shape=()))
    with pytest.raises(ModelError, match=rf"{op} \(operator 0\).*{words}"):
        specialize(lowered(data), shapes, {})


def test_an_lstm_refuses_a_batch_that_its_state_lacks():
    with pytest.raises(ModelError, match="state must hold"):
        specialize(lowered(CASES["lstm_sequence"].make()[0]), [(3, 6, 5)], {})


def test_a_huge_tensor_is_refused_before_it_is_folded():
    b = GraphBuilder()
    with pytest.raises(UnsupportedError, match="limit"):
        specialize(lower(b.graph(b.op("FILL", [2**20, 2**20], 1.0, shape=()))), [], {})


def test_a_large_fill_is_left_to_run_time():
    b = GraphBuilder()
    small, large = (b.op("FILL", [n, n], 1.0) for n in (2**4, 2**14))
    assert [t.is_constant for t in specialize(lower(b.graph(small, large)), [], {}).outputs] == [True, False]


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(steps, "MAX_LOOP_TRIPS", 3)
    data, inputs = CASES["while"].make()
    with pytest.raises(UnsupportedError, match=r"WHILE.*3 trips"):
        run_graph(lowered(data), inputs, {})


class Programs:
    """Compiles to the host, with variables that all its programs share, as a device's do."""

    def __init__(self):
        self.made, self.closed, self.variables, self.shapes = [], [], {}, {}

    def __call__(self, graph, shapes, found):
        self.made.append(Program(specialize(graph, shapes, dict(self.shapes)), self))
        return self.made[-1]


class Program:
    def __init__(self, graph, owner):
        self.graph, self.owner = graph, owner

    def run(self, inputs):
        assert self not in self.owner.closed
        assert [x.shape for x in inputs] == [tensor.shape for tensor in self.graph.inputs]
        outputs = run_graph(self.graph, inputs, self.owner.variables)
        assert [x.shape for x in outputs] == [tensor.shape for tensor in self.graph.outputs]
        return outputs

    def close(self):
        self.owner.closed.append(self)


def staged(data, calls):
    """Holds the stages, and the host alone, to LiteRT."""
    graph, programs, judge, variables = lowered(data), Programs(), LiteRT(data), {}
    stages = Staged(graph, [x.shape for x in calls[0]], programs.shapes, programs)
    for inputs in calls:
        want = judge(inputs)
        assert_close(stages.run(inputs), want)
        assert_close(run_graph(graph, inputs, variables), want)
    return stages, programs


def integers(*values):
    return np.array(values, np.int32)


def slicing():
    """Slices by a run-time size, then uses a shape that was known from the start."""
    b = GraphBuilder()
    x, size = b.input(b.random(40)), b.input([2])
    whole = b.op("SHAPE", x, dtype=np.int32, out_type=np.int32)
    part = b.op("SLICE", b.op("ABS", x), [0], b.op("ADD", size, 1), shape=(3,))
    part.shape_signature = (-1,)
    total = b.op("BROADCAST_TO", b.op("SUM", part, [0]), whole, shape=(40,))
    return b.build(b.op("NEG", part), b.op("ADD", total, x)), b.samples[0]


def test_dynamic_shape_names_the_node_and_the_values():
    graph, variables = lowered(slicing()[0]), {}
    with pytest.raises(DynamicShape) as raised:
        specialize(graph, [(40,), (1,)], variables)
    node = graph.nodes[raised.value.position]
    assert (node.op, raised.value.tensors) == ("SLICE", (node.input(2),))


def test_a_run_time_size_is_compiled_once_for_each_value():
    data, x = slicing()
    stages, programs = staged(data, [[x, integers(size)] for size in (2, 7, 2, 7)])
    assert len(programs.made) == 3
    assert stages.parts and not stages.host_nodes
    with pytest.raises(InputError, match="SLICE"):
        stages.run([x, integers(99)])


def test_old_stages_are_closed():
    data, x = slicing()
    stages, programs = staged(data, [[x, integers(size)] for size in range(30)])
    assert len(stages.parts) == 16
    assert programs.made[0] not in programs.closed
    stages.close()
    assert sorted(map(id, programs.closed)) == sorted(map(id, programs.made))


def test_where_is_compiled_once_for_each_count():
    b = GraphBuilder()
    x = b.input(b.random(3, 2))
    found = b.op("WHERE", b.op("GREATER", x, 0.0, dtype=bool), dtype=np.int64, shape=(1, 2))
    data = b.build(b.op("NEG", b.op("GATHER_ND", x, found)))
    masks = [[1, 1, -1, -1, 1, -1], [-1, 1, 1, -1, -1, 1], [1] * 6]
    stages, programs = staged(data, [[np.float32(mask).reshape(3, 2)] for mask in masks])
    assert not stages.host_nodes
    assert len(programs.made) == 3


def test_branches_of_different_shapes_are_compiled_when_taken():
    b = GraphBuilder()
    branches = [lambda b, x: b.op("TILE", x, [2]), lambda b, x: b.op("NEG", x)]
    data = b.build(b.op("ABS", call(b, "IF", branches, b.input([True]), b.input(b.random(3)))))
    stages, programs = staged(data, [[np.array([flag]), b.samples[1]] for flag in (True, False, True)])
    assert not stages.host_nodes
    assert [[node.op for node in p.graph.nodes] for p in programs.made] == [["TILE", "ABS"], ["NEG", "ABS"]]


def test_a_growing_loop_runs_on_the_host_with_the_programs_variables():
    def body(b, count, limit, x):
        step = read(b, "step", b.constant([0.0]))
        assign(b, "step", b.op("ADD", step, 1.0))
        return [b.op("ADD", count, 1), limit, b.op("CONCATENATION", x, step)]

    b = GraphBuilder()
    start = b.constant([5.0])
    initialize(b, step=start)
    grown = call(b, "WHILE", [counts_to_limit, body], b.constant(0), b.input(2), b.input([1.0]))[2]
    data = b.build(b.op("MUL", grown, read(b, "step", start)))
    stages, _ = staged(data, [[np.array(trips, np.int32), b.samples[1]] for trips in (2, 3, 1)])
    assert [node.op for node in stages.host_nodes] == ["WHILE"]
