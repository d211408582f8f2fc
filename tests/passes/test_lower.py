"""What `lower` promises of the graphs it returns, and what it refuses."""

import numpy as np
import pytest
from reference import LiteRT, run_litert

from litegpu import InputError, ModelError, UnsupportedError
from litegpu.ops import OPS
from litegpu.ops.custom import register_op
from litegpu.passes import DynamicShape, lower, specialize
from litegpu.passes.required import without_integer_arithmetic
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.cases import CASES
from litegpu.testing.cases.control import assign, call, counts_to_limit, handle, initialize, read
from litegpu.testing.cases.recurrent import lstm_states, lstm_weights
from litegpu.tflite import read_model
from litegpu.verify.measures import relative_error


def graph_of(name):
    data, inputs = CASES[name].make()
    return read_model(data).subgraphs[0], inputs


def ops(graph):
    return [node.op for node in graph.nodes]


def in_floats(graph):
    return without_integer_arithmetic(lower(graph))


def on_host(data, inputs):
    return run_graph(lower(read_model(data).subgraphs[0]), inputs, {})


def test_lowered_cases_have_the_promised_form():
    for name in CASES:
        graph, inputs = graph_of(name)
        before = [(n.op, list(n.inputs), list(n.outputs), dict(n.attrs), n.origins) for n in graph.walk()]
        lowered = lower(graph)
        assert before == [(n.op, n.inputs, n.outputs, n.attrs, n.origins) for n in graph.walk()], name
        assert [t.dtype for t in lowered.outputs] == [t.dtype for t in graph.outputs], name
        for node in lowered.walk():
            assert node.origins, name
            assert node.op not in ("VAR_HANDLE", "STABLEHLO_COMPOSITE"), name
            if not any(kind in node.op for kind in ("LSTM", "RNN", "SVDF", "INTEGER:")):
                assert node.attrs.get("fused_activation_function", "NONE") == "NONE", name
        for node in without_integer_arithmetic(lowered).walk():
            assert not node.op.startswith("INTEGER:"), name
            if not (OPS[node.op].keeps_quantization or OPS[node.op].moves_data or node.op == "CAST"):
                assert not any(t.quant or t.dtype == np.float16 for t in node.present_inputs), name
        try:
            static = specialize(lowered, [x.shape for x in inputs], {})
        except DynamicShape:
            continue
        assert not set(static.producers()) & set(lowered.producers()), name


def test_one_error_lists_every_missing_operator():
    b = GraphBuilder()

    def branch(b, x):
        return b.op("CUSTOM:FlexErf", b.op("CUSTOM:Warp", x, shape=x.shape), shape=x.shape)

    y = call(b, "IF", [branch, branch], b.input([True]), b.input(b.random(3)))
    with pytest.raises(UnsupportedError) as refusal:
        lower(b.graph(b.op("STABLEHLO_SORT", y, shape=(3,))))
    flex, custom, builtin = str(refusal.value).splitlines()[1:]
    assert "FlexErf (2 uses)" in flex and "Reconvert" in flex
    assert "Warp" in custom and "litegpu.register_op" in custom and "litegpu.Delegate" in custom
    assert "STABLEHLO_SORT" in builtin and "litegpu.Delegate" in builtin


@pytest.mark.parametrize("inputs", [[1.0], [1.0, None], [1.0, 2.0, 3.0]])
def test_wrong_arity_is_a_model_error(inputs):
    b = GraphBuilder()
    with pytest.raises(ModelError, match=r"MUL.*inputs"):
        lower(b.graph(b.op("MUL", *inputs, shape=())))


def test_a_branch_of_another_type_is_a_model_error():
    b = GraphBuilder()
    branches = [lambda b, x: b.op("CAST", x, dtype=np.int32), lambda b, x: b.op("ABS", x)]
    with pytest.raises(ModelError, match="outputs do not fit"):
        lower(b.graph(call(b, "IF", branches, b.input([True]), b.input(b.random(3)))))


def test_in_floats_weights_stay_packed():
    graph, _ = graph_of("conv_2d_int8")
    assert ops(lower(graph)) == ["INTEGER:CONV_2D"]
    lowered = in_floats(graph)
    assert ops(lowered) == ["DEQUANTIZE", "CONV_2D", "RELU6", "QUANTIZE"]
    assert {node.origins for node in lowered.nodes} == {graph.nodes[0].origins}
    assert lowered.nodes[1].input(1).value.stored is graph.nodes[0].input(1).value


def test_each_quantised_result_is_rounded_once():
    b = GraphBuilder()
    x = b.input(b.rng.integers(-128, 128, (4, 6), np.int8), quantization(0.1, 3))
    coarse = b.op("ADD", x, x, quant=quantization(1.7, -5))
    data = b.build(b.op("MUL", b.op("TRANSPOSE", coarse, [1, 0]), b.op("RESHAPE", x, [6, 4])))
    lowered = in_floats(read_model(data).subgraphs[0])
    assert ops(lowered) == ["DEQUANTIZE", "ADD", "QUANTIZE", "DEQUANTIZE", "TRANSPOSE", "RESHAPE", "MUL", "QUANTIZE"]
    assert_close(run_graph(lowered, b.samples, {}), run_litert(data, b.samples), quantized=True)


def test_a_quantize_between_floats_still_rounds():
    b = GraphBuilder()
    stored = b.op("QUANTIZE", b.input([-9.0, -0.75, 0.24, 0.25, 99.0]), dtype=np.int8, quant=quantization(0.5))
    graph = read_model(b.build(b.op("DEQUANTIZE", stored, dtype=np.float32))).subgraphs[0]
    assert [origin.op for node in in_floats(graph).nodes for origin in node.origins] == ["QUANTIZE", "DEQUANTIZE"]
    for form in (lower(graph), in_floats(graph)):
        assert run_graph(form, b.samples, {})[0].tolist() == [-9, -1, 0, 0.5, 63.5]


def test_sixteen_bit_activations_need_fp32():
    for name, wanted in (("conv_2d_int16", True), ("conv_2d_int8", False)):
        conv = in_floats(graph_of(name)[0]).nodes[1]
        assert [t.needs_fp32 for t in (conv.input(0), conv.input(2), conv.output)] == [wanted] * 3


def test_uint8_weights_of_a_float_operator_are_signed():
    b = GraphBuilder()
    weights = b.constant(np.array([[255, 2]], np.uint8), quantization(0.5))
    data = b.build(b.op("FULLY_CONNECTED", b.input([[127.0, 10.0]]), weights, [0.0]))
    assert_close(on_host(data, b.samples), run_litert(data, b.samples))


@pytest.mark.parametrize(("op", "weights"), [("CONV_2D", (6, 3, 3, 3)), ("DEPTHWISE_CONV_2D", (1, 3, 3, 6))])
def test_an_omitted_bias_is_zero(op, weights):
    def model(*bias):
        b = GraphBuilder()
        return b.build(b.op(op, b.input(b.random(1, 4, 5, 3)), b.random(*weights), *bias)), b.samples

    want = run_litert(*model(np.zeros(6)))
    assert_close(on_host(*model()), want)
    assert_close(on_host(*model(None)), want)


def test_mediapipes_transposed_convolution_follows_the_input():
    lowered = lower(graph_of("mediapipe_transpose_conv")[0])
    static = specialize(lowered, [(2, 7, 4, 4)], {})
    assert ops(static) == ["TRANSPOSE_CONV"] * 2
    assert [tensor.shape for tensor in static.outputs] == [(2, 14, 8, 3), (2, 15, 12, 4)]


def test_exposed_variables_carry_the_state():
    graph, inputs = graph_of("lstm_projection_norm")
    kept, exposed = lower(graph), lower(graph, expose_variables=True)
    assert ops(kept) == ["READ_VARIABLE"] * 2 + ops(graph) + ["ASSIGN_VARIABLE"] * 2
    assert ops(exposed) == ops(graph)
    assert exposed.inputs[1:] == graph.nodes[0].inputs[18:20]
    variables, state = {}, [np.zeros(tensor.shape, np.float32) for tensor in exposed.inputs[1:]]
    for _ in range(3):
        output, *state = run_graph(exposed, inputs + state, {})
        assert_close([output, *state], [*run_graph(kept, inputs, variables), *variables.values()], 0)


def as_int8(b, weights):
    scale = np.abs(weights).max() / 127
    return b.constant(np.round(weights / scale).astype(np.int8), quantization(scale))


def test_lstm_with_quantised_weights():
    b = GraphBuilder()
    x, features = b.input(b.random(2, 5, 6)), "peephole projection"
    operands = lstm_weights(b, 6, 9, features, lambda w: as_int8(b, w)) + lstm_states(b, 2, 9, features)
    data = b.build(b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, fused_activation_function="TANH"))
    assert relative_error(on_host(data, b.samples)[0], run_litert(data, b.samples)[0]) < 5e-2


def test_lstm_with_quantised_activations_and_state():
    b = GraphBuilder()
    quant = quantization(1 / 128, -3)
    x = b.input(b.rng.integers(-128, 128, (2, 5, 6), np.int8), quantization(0.02, 9))
    operands = lstm_weights(b, 6, 8, "", lambda w: as_int8(b, w))
    for gate in range(4):
        scale = x.quant.scale * operands[gate].quant.scale
        operands[11 + gate] = b.constant((operands[11 + gate] / scale).astype(np.int32), quantization(scale))
    states = [b.variable((2, 8), np.int8, quant), b.variable((2, 8), np.int16, quantization(2**-11))]
    inner = [states[0].like(shape=(0,), is_variable=False) for _ in range(5)]
    options = {"quant": quant, "fused_activation_function": "TANH", "intermediates": inner}
    data = b.build(b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, *states, *[None] * 4, **options))
    graph, judge, variables = read_model(data).subgraphs[0], LiteRT(data), {}
    for _ in range(3):
        (got,), (want,) = run_graph(lower(graph), b.samples, variables), judge(b.samples)
        assert relative_error(got + 3.0, want + 3.0) < 5e-2
    assert [t.dtype for t in lower(graph, expose_variables=True).outputs] == [np.int8, np.int8, np.int16]


def test_handles_are_followed_into_loops():
    b = GraphBuilder()

    def body(b, count, limit, variable):
        value = b.op("READ_VARIABLE", variable, shape=(2,), dtype=np.float32)
        b.op("ASSIGN_VARIABLE", variable, b.op("MUL", value, 2.0))
        return [b.op("ADD", count, 1), limit, variable]

    start = b.constant([1.0, 3.0])
    initialize(b, v=start)
    call(b, "WHILE", [counts_to_limit, body], b.constant(0), b.input(3), handle(b, "v"))
    lowered, variables = lower(b.graph(read(b, "v", start))), {}
    assert all(t.dtype != object for node in lowered.walk() for t in node.present_inputs)
    assert [run_graph(lowered, b.samples, variables)[0].tolist() for _ in range(2)] == [[8, 24], [64, 192]]


def test_a_handle_chosen_at_run_time_is_refused():
    b = GraphBuilder()
    branches = [lambda b, u, v: u, lambda b, u, v: v]
    chosen = call(b, "IF", branches, b.input([True]), handle(b, "u"), handle(b, "v"))
    b.op("ASSIGN_VARIABLE", chosen, [1.0])
    with pytest.raises(UnsupportedError, match="only known at run time"):
        lower(b.graph())


def test_state_and_results_share_no_memory():
    b = GraphBuilder()
    x = b.input([1.0, 2.0])
    assign(b, "v", x)
    variables = {}
    (result,) = run_graph(lower(b.graph(read(b, "v", x))), b.samples, variables)
    result[0] = b.samples[0][1] = 0
    assert [value.tolist() for value in variables.values()] == [[1, 2]]


@pytest.fixture
def scaled_twice(monkeypatch):
    """A graph with the custom operator Twice, whose registration ends with the test."""
    monkeypatch.setitem(OPS, "CUSTOM:Twice", None)
    b = GraphBuilder()
    x = b.input(np.array([1, 2], np.int8), quantization(0.5))
    y = b.op("CUSTOM:Twice", x, shape=(4,), custom_options=b"\x03")
    return b.graph(b.op("DEQUANTIZE", y, dtype=np.float32))


def twice(inputs, options):
    return [np.tile(inputs[0], 2) * options[0]]


def test_a_registered_operator_sees_stored_values(scaled_twice):
    register_op("Twice", twice, shapes=lambda shapes, options: [[2 * shapes[0][0]]])
    static = specialize(lower(scaled_twice), [(3,)], {})
    assert static.outputs[0].shape == (6,)
    assert run_graph(static, [np.array([1, 2, 4], np.int8)], {})[0].tolist() == [1.5, 3, 6] * 2


@pytest.mark.parametrize(
    ("run", "error", "words"),
    [
        (twice, InputError, r"shape \[6\] where \[4\] is due"),
        (lambda inputs, options: inputs[0], InputError, "a list of 1"),
        (lambda inputs, options: inputs[0].fill(0), ModelError, "Twice failed.*read-only"),
    ],
)
def test_a_faulty_registered_operator_is_named(run, error, words, scaled_twice):
    register_op("Twice", run)
    with pytest.raises(error, match=words):
        run_graph(lower(scaled_twice), [np.zeros(3, np.int8)], {})
