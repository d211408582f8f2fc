"""What the operator cases cannot show: views, refusals, and operators that LiteRT's CPU kernels lack."""

import numpy as np
import pytest
from reference import run_litert

from litegpu import InputError
from litegpu.graph import ModelDef
from litegpu.ops import InvalidNode, evaluate
from litegpu.passes import lower
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model, write_model

X = np.arange(12, dtype=np.float32).reshape(3, 4) - 5.5
IMAGE = X.reshape(1, 3, 4, 1)


def run(data, inputs):
    return run_graph(lower(read_model(data).subgraphs[0]), inputs, {})


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.family == "views"])
def test_results_are_views_of_the_input(name):
    data, inputs = CASES[name].make()
    graph = read_model(data).subgraphs[0]
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arrays = [values.get(tensor, tensor.data) for tensor in node.inputs]
        for result in evaluate(node, arrays):
            assert result.size == 0 or np.shares_memory(result, arrays[node.op == "SPLIT"])


@pytest.mark.parametrize(
    ("name", "inputs", "attrs"),
    [
        ("GATHER", [X, [3]], {}),
        ("GATHER", [X, [-1]], {}),
        ("GATHER_ND", [X, [[2, 4]]], {}),
        ("EMBEDDING_LOOKUP", [[3], X], {}),
        ("REVERSE_SEQUENCE", [X, [5, 1, 2]], {"seq_dim": 1}),
        ("DIV", [[4, 5], [2, 0]], {}),
        ("FLOOR_DIV", [[4, 5], [2, 0]], {}),
        ("FLOOR_MOD", [[4, 5], [2, 0]], {}),
        ("POW", [[4, 5], [2, -1]], {}),
    ],
)
def test_values_that_litert_refuses_raise(name, inputs, attrs):
    b = GraphBuilder()
    data = b.build(b.op(name, *map(b.input, inputs), **attrs))
    with pytest.raises(RuntimeError):
        run_litert(data, b.samples)
    with pytest.raises(InputError, match=name):
        run(data, b.samples)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "problem"),
    [
        ("ADD", [X, X.T], {}, "do not broadcast"),
        ("ADD", [X, 1], {}, "one type"),
        ("ADD", [X, X], {"dtype": np.int32}, "cannot have type int32"),
        ("SIN", [[1]], {}, "cannot have type int32"),
        ("RESHAPE", [X, [5, -1]], {}, "cannot become"),
        ("TRANSPOSE", [X, [1, -1]], {}, "no permutation"),
        ("SLICE", [X, [2, 0], [2, 4]], {}, "outside"),
        ("STRIDED_SLICE", [X, [3], [4], [1]], {"shrink_axis_mask": 1}, "outside"),
        ("STRIDED_SLICE", [X, [0], [1], [0]], {}, "stride"),
        ("SPLIT_V", [X, [-1, 5], 1], {"num_splits": 2}, "does not split"),
        ("UNPACK", [X], {"num": 2}, "2 outputs"),
        ("CONCATENATION", [X, X.T], {}, "cannot be joined"),
        ("PAD", [X, [[0, -1], [0, 0]]], {}, "negative"),
        ("MIRROR_PAD", [X, [[3, 0], [0, 0]]], {"mode": "REFLECT"}, "mirrored"),
        ("DEPTH_TO_SPACE", [IMAGE], {"block_size": 2}, "blocks"),
        ("GATHER", [X, [0.0]], {}, "integers"),
        ("GATHER_ND", [X, [[0, 0, 0]]], {}, "cannot address"),
        ("DYNAMIC_UPDATE_SLICE", [X, X.T, [0, 0]], {}, "does not fit"),
        ("SUM", [X, [2]], {}, "axis 2"),
        ("TOPK_V2", [X, 5], {"dtype": [np.float32, np.int32]}, "top 5"),
        ("RANGE", [0, 5, 0], {}, "steps of 0"),
        ("RESIZE_BILINEAR", [IMAGE, [0, 2]], {}, "cannot resize"),
        ("CUSTOM:MaxUnpooling2D", [IMAGE, IMAGE], {"custom_options": b"\1"}, "cut short"),
        ("CUSTOM:TFLite_Detection_PostProcess", [X, X, X], {"dtype": [np.float32] * 4}, "damaged"),
    ],
)
def test_inference_refuses_what_does_not_fit(name, inputs, attrs, problem):
    with pytest.raises(InvalidNode, match=problem):
        GraphBuilder().op(name, *inputs, **attrs)


def clamp(b, x):
    return b.op("STABLEHLO_CLAMP", -1.0, x, X[::-1]), b.op("MINIMUM", b.op("MAXIMUM", x, -1.0), X[::-1])


def cube_root(b, x):
    return b.op("STABLEHLO_CBRT", x), b.op("MUL", b.op("SIGN", x), b.op("POW", b.op("ABS", x), 1 / 3))


def remainder(b, x):
    n = b.op("CAST", x, dtype=np.int32)
    return b.op("STABLEHLO_REMAINDER", n, -3), b.op("SUB", n, b.op("MUL", b.op("DIV", n, -3), -3))


def broadcast_in_dim(b, x):
    spread = b.op("BROADCAST_TO", b.op("EXPAND_DIMS", b.op("TRANSPOSE", x, [1, 0]), 1), [4, 2, 3])
    return b.op("STABLEHLO_BROADCAST_IN_DIM", x, broadcast_dimensions=[2, 0], shape=(4, 2, 3)), spread


@pytest.mark.parametrize("define", [clamp, cube_root, remainder, broadcast_in_dim])
def test_stablehlo_operators_match_their_builtin_equivalents(define):
    b = GraphBuilder()
    direct, equivalent = define(b, b.input(X))
    judged = b.graph(equivalent)
    judged.nodes = [node for node in judged.nodes if not node.op.startswith("STABLEHLO_")]
    assert_close(run(b.build(direct), [X]), run_litert(write_model(ModelDef([judged])), [X]))
