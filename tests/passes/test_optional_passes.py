"""Each optional pass applies where it should, and not where it would be wrong."""

from dataclasses import dataclass

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.ops import OPS
from litegpu.passes import lower, specialize
from litegpu.passes.optional import optimize
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.cases.control import call, counts_to_limit
from litegpu.tflite import read_model

INFO = GpuInfo(name="any", kind="discrete", driver_version="")
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
EXAMPLES = {}


@dataclass
class Example:
    define: object
    # The operators that are left, in order, without the reshapes.
    ops: list
    dispatches: int | None

    def make(self):
        b = GraphBuilder()
        outputs = self.define(b)
        return b.build(*(outputs if isinstance(outputs, tuple) else [outputs])), b.samples


def leaves(ops, dispatches=None):
    """An example with a dispatch count also runs on the devices by default."""

    def register(define):
        EXAMPLES[define.__name__] = Example(define, ops.split(), dispatches)

    return register


def specialized(data):
    graph = lower(read_model(data).subgraphs[0])
    return specialize(graph, [tensor.shape for tensor in graph.inputs], {})


def image(b, channels=4):
    return b.input(b.random(2, 5, 7, channels))


def conv(b, x, units=4, size=1, **attrs):
    return b.op("CONV_2D", x, b.random(units, size, size, x.shape[3]) / size, b.random(units), **attrs)


def depthwise(b, x, multiplier=1, **attrs):
    units = x.shape[3] * multiplier
    return b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, units), b.random(units), depth_multiplier=multiplier, **attrs)


def pool(b, x, size=2, stride=2, op="MAX_POOL_2D", padding="SAME"):
    return b.op(op, x, filter_height=size, filter_width=size, stride_h=stride, stride_w=stride, padding=padding)


def pad(b, x, rows=(0, 0), columns=(0, 0), channels=(0, 0), value=None):
    margins = [(0, 0), rows, columns, channels]
    return b.op("PAD", x, margins) if value is None else b.op("PADV2", x, margins, [float(value)])


def channels(b, x, start, count):
    return b.op("SLICE", x, [0, 0, 0, start], [-1, -1, -1, count])


@leaves("ABS", dispatches=1)
def no_ops(b):
    x = b.op("TRANSPOSE", b.op("RESHAPE", image(b), [2, 5, 7, 4]), [0, 1, 2, 3])
    x = b.op("RESIZE_BILINEAR", pad(b, channels(b, x, 0, 4)), [5, 7], half_pixel_centers=True)
    x = b.op("ADD", 0.0, b.op("MUL", b.op("CAST", x), np.ones(4)))
    return b.op("ABS", b.op("CONCATENATION", x, axis=1))


@leaves("", dispatches=0)
def no_ops_from_an_input_to_two_outputs(b):
    x = image(b)
    return b.op("MUL", x, 1.0), b.op("SUB", x, 0.0)


@leaves("MUL SUB DIV STRIDED_SLICE CAST TRANSPOSE")
def lookalikes_of_no_ops(b):
    x = b.op("DIV", 1.0, b.op("SUB", 0.0, b.op("MUL", b.input(b.random(3, 1)), np.ones(3))))
    x = b.op("STRIDED_SLICE", x, [0, 0], [0, 0], [1, -1], begin_mask=3, end_mask=3)
    return b.op("CAST", b.op("TRANSPOSE", x, [1, 0]), dtype=np.int32)


@leaves("CONV_2D SLICE ABS CONCATENATION")
def slices_put_back_together(b):
    x = conv(b, image(b), 8)
    second = channels(b, x, 4, 4)
    return b.op("CONCATENATION", channels(b, x, 0, 4), second, b.op("ABS", second), axis=-1)


@leaves("SLICE")
def two_of_three_parts(b):
    return b.op("CONCATENATION", *b.op("SPLIT", 3, image(b, 6), num_splits=3)[1:], axis=3)


@leaves("SPLIT CONCATENATION CONCATENATION")
def parts_swapped_or_joined_along_another_axis(b):
    first, second = b.op("SPLIT", 3, image(b), num_splits=2)
    return b.op("CONCATENATION", second, first, axis=3), b.op("CONCATENATION", first, second, axis=1)


@leaves("CONV_2D DEPTHWISE_CONV_2D", dispatches=2)
def padding_into_convolutions(b):
    x = conv(b, pad(b, image(b), (2, 0), (1, 4)), size=3, stride_h=2, stride_w=2, padding="SAME")
    return depthwise(b, pad(b, x, (1, 1), (0, 3), value=0), padding="VALID", dilation_w_factor=2)


@leaves("TRANSPOSE CONV_2D CONV_2D")
def padding_through_a_transposition_or_a_reshape(b):
    planes = b.op("PAD", b.input(b.random(1, 3, 5, 6)), [[0, 0], [0, 0], [1, 2], [0, 1]])
    signal = b.op("PAD", b.input(b.random(2, 9, 3)), [[0, 0], [2, 1], [0, 0]])
    return conv(b, b.op("TRANSPOSE", planes, TO_NHWC), size=3), conv(b, b.op("EXPAND_DIMS", signal, 1))


@leaves("PADV2 CONV_2D PAD CONV_2D PAD CONV_2D")
def padding_that_is_no_border_of_zeros(b):
    x = conv(b, pad(b, image(b), (1, 1), value=0.5), size=3)
    x = conv(b, pad(b, x, (1, 1), channels=(0, 2)), size=3)
    return conv(b, b.op("RESHAPE", pad(b, x, (1, 0)), [2, 7, 10, 4]), size=3)


@leaves("RELU MAX_POOL_2D MAX_POOL_2D")
def padding_that_cannot_win_a_max_pool(b):
    x = image(b)
    rectified = pool(b, pad(b, b.op("RELU", x), (1, 1), (1, 1)), 3, padding="VALID")
    return rectified, pool(b, pad(b, x, (1, 1), (2, 0), value=-np.inf), 3, padding="VALID")


@leaves("PAD MAX_POOL_2D RELU PAD MAX_POOL_2D PADV2 MAX_POOL_2D PAD AVERAGE_POOL_2D")
def padding_that_a_pool_would_see(b):
    x = image(b)
    signed = pool(b, pad(b, x, (1, 1)))
    x = b.op("RELU", x)
    outside, positive = pool(b, pad(b, x, (0, 3))), pool(b, pad(b, x, (1, 1), value=1))
    return signed, outside, positive, pool(b, pad(b, x, (1, 1)), op="AVERAGE_POOL_2D")


@leaves("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED")
def arithmetic_after_layers(b):
    x = b.op("SUB", b.random(4), b.op("MUL", conv(b, image(b), size=3), b.random(1, 1, 4)))
    x = b.op("DIV", b.op("ADD", 2.0, depthwise(b, x, 2)), b.rng.uniform(1, 2, 8))
    x = b.op("TRANSPOSE_CONV", [2, 10, 7, 3], b.random(3, 2, 2, 8), x, stride_h=2)
    return b.op("SUB", b.op("FULLY_CONNECTED", b.op("MUL", x, b.random(3)), b.random(5, 3), None), b.random(5))


@leaves("CONV_2D RELU MUL ABS CONV_2D MUL ABS CONV_2D DIV ABS CONV_2D ADD")
def arithmetic_that_is_not_affine_in_each_channel(b):
    x = b.op("ABS", b.op("MUL", conv(b, image(b), fused_activation_function="RELU"), b.random(4)))
    x = b.op("ABS", b.op("MUL", conv(b, x, 7), b.random(7, 1)))
    x = b.op("ABS", b.op("DIV", 2.0, b.op("CONV_2D", x, np.ones((4, 1, 1, 7)), np.ones(4))))
    return b.op("ADD", conv(b, x, 1), b.random(3))


@leaves("CONV_2D MUL CONV_2D ADD MUL")
def arithmetic_after_a_result_that_others_need(b):
    x = image(b)
    output = conv(b, x)
    scaled = b.op("MUL", output, 2.0)
    twice = conv(b, x)
    return output, scaled, b.op("MUL", b.op("ADD", twice, 1.0), twice)


@leaves("CONV_2D ABS DEPTHWISE_CONV_2D ABS CONV_2D")
def arithmetic_before_layers(b):
    x = conv(b, b.op("SUB", b.op("DIV", image(b), 4.0), b.random(4)), size=2, padding="VALID")
    x = depthwise(b, b.op("ADD", b.op("ABS", x), b.random(4)), 2, padding="VALID")
    return conv(b, b.op("MUL", b.op("ABS", x), b.random(8)), size=3, padding="SAME")


@leaves("ADD CONV_2D ADD DEPTHWISE_CONV_2D ADD TRANSPOSE_CONV ADD CONV_2D")
def shifts_before_padding(b):
    x = image(b)
    return (
        conv(b, b.op("ADD", x, 1.0), size=3, padding="SAME"),
        depthwise(b, pad(b, b.op("ADD", x, 2.0), (0, 1)), padding="VALID"),
        b.op("TRANSPOSE_CONV", [2, 10, 7, 3], b.random(3, 3, 3, 4), b.op("ADD", x, 3.0), stride_h=2),
        conv(b, b.op("ADD", x, 4.0), size=2, padding="SAME"),
    )


@leaves("SUB CONV_2D")
def shift_that_cancels_most_of_the_input(b):
    return conv(b, b.op("SUB", b.input(b.random(1, 2, 2, 4) + 1e5), 1e5))


@leaves("CONV_2D ADD_SHORTCUT RELU CONV_2D ADD_SHORTCUT", dispatches=2)
def shortcuts(b):
    x = image(b)
    y = conv(b, x, 12, stride_h=2, stride_w=2)
    x = b.op("ADD", pad(b, pool(b, x), channels=(4, 4)), y, fused_activation_function="RELU")
    return b.op("ADD", conv(b, x, 16), pool(b, pad(b, x, channels=(1, 3)), 3, 1))


@leaves("PAD ADD PADV2 ADD PAD ADD MAX_POOL_2D ADD")
def shortcuts_that_must_stay(b):
    x, y = image(b, 2), image(b)
    output = pad(b, x, channels=(0, 2))
    y = b.op("ADD", b.op("ADD", y, output), pad(b, x, channels=(0, 2), value=1))
    y = b.op("ADD", y, pad(b, b.input(b.random(2, 4, 7, 4)), (1, 0)))
    return output, b.op("ADD", y, pool(b, y, 3, 7))


@leaves("CONV_2D MUL RELU CONV_2D", dispatches=2)
def transpositions_that_cancel(b):
    x = b.op("MUL", b.op("TRANSPOSE", conv(b, image(b)), TO_NCHW), b.random(4, 5, 1))
    x = b.op("RESHAPE", b.op("RELU", b.op("RESHAPE", x, [2, 4, 35])), [2, 4, 5, 7])
    return conv(b, b.op("TRANSPOSE", b.op("PAD", x, [[0, 0], [0, 0], [1, 0], [0, 2]]), TO_NHWC), size=3)


@leaves("CONV_2D TRANSPOSE ADD TRANSPOSE")
def transposition_past_a_residual(b):
    x = b.input(b.random(2, 4, 5, 7))
    return b.op("ADD", x, b.op("TRANSPOSE", conv(b, image(b)), TO_NCHW))


@leaves("ABS NEG CONCATENATION TRANSPOSE PACK TRANSPOSE")
def transpositions_past_joins(b):
    x = image(b)
    parts = [b.op("TRANSPOSE", b.op(name, x), TO_NCHW) for name in ("ABS", "NEG")]
    return b.op("CONCATENATION", *parts, b.random(2, 1, 5, 7), axis=1), b.op("PACK", *parts, axis=2, values_count=2)


@leaves("ABS TRANSPOSE SOFTMAX TRANSPOSE")
def transposition_before_an_operator_with_an_axis(b):
    return b.op("TRANSPOSE", b.op("SOFTMAX", b.op("TRANSPOSE", b.op("ABS", image(b)), TO_NCHW)), TO_NHWC)


@leaves("CONV_2D ABS MUL MUL TANH TANH CONCATENATION", dispatches=3)
def followers_of_a_concatenation(b):
    x = image(b)
    x = b.op("CONCATENATION", b.op("CONCATENATION", conv(b, x), b.random(2, 5, 7, 1), axis=3), b.op("ABS", x), axis=-1)
    return b.op("TANH", b.op("MUL", b.random(7, 9), x))


@leaves("CONCATENATION TANH CONCATENATION CONCATENATION")
def concatenations_that_must_stay(b):
    x = image(b)
    output = b.op("CONCATENATION", x, x, axis=3)
    y = b.op("TANH", output)
    return output, b.op("CONCATENATION", b.op("CONCATENATION", x, x, axis=3), y, axis=1)


@leaves("WHILE CONV_2D")
def passes_inside_a_loop(b):
    def body(b, count, limit, x, y, kept):
        grown = b.op("MUL", conv(b, pad(b, y, (1, 1), (1, 1)), size=3, padding="VALID"), 0.5)
        return b.op("ADD", count, 1), limit, grown, b.op("MUL", x, 1.0), kept

    counters = [b.input(np.array([start], np.int32)) for start in (0, 3)]
    results = call(b, "WHILE", [counts_to_limit, body], *counters, image(b), image(b), image(b))
    return results[2], results[3], conv(b, results[4])


@pytest.mark.parametrize(("zero_point", "folds"), [(-128, True), (-127, False)])
def test_a_pool_takes_the_zeros_around_dequantised_values_only_if_none_is_negative(zero_point, folds):
    b = GraphBuilder()
    x = b.op("DEQUANTIZE", b.input(np.full((1, 4, 4, 2), -128, np.int8), quantization(0.5, zero_point)), dtype="f")
    data = b.build(pool(b, b.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]])))
    graph = optimize(specialized(data), INFO)
    assert [node.op for node in graph.nodes] == ["DEQUANTIZE", *["PAD"] * (not folds), "MAX_POOL_2D"]
    assert_close(run_graph(graph, b.samples, {}), run_litert(data, b.samples))


def origins(graph):
    return {origin for node in graph.walk() for origin in node.origins}


@pytest.mark.parametrize("name", EXAMPLES)
def test_what_is_left(name):
    data, inputs = EXAMPLES[name].make()
    plain = specialized(data)
    before = [(node, dict(vars(node)), list(node.inputs)) for node in plain.walk()]
    graph = optimize(plain, INFO)
    assert [node.op for node in graph.nodes if node.op != "RESHAPE"] == EXAMPLES[name].ops
    assert (graph.inputs, graph.outputs, origins(graph)) == (plain.inputs, plain.outputs, origins(plain))
    assert all(vars(node) == fields and node.inputs == operands for node, fields, operands in before)
    for node in graph.nodes:
        assert node.subgraphs or list(OPS[node.op].infer(node)) == [tensor.shape for tensor in node.outputs]
    assert_close(run_graph(graph, inputs, {}), run_litert(data, inputs))


@pytest.mark.in_turn
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sweep] * (each.dispatches is None)) for name, each in EXAMPLES.items()],
)
def test_on_the_device(name, backend):
    data, inputs = EXAMPLES[name].make()
    options = litegpu.Options(backend=backend, cpu_fallback=False)
    with litegpu.Model(data, options) as model, litegpu.Model(data, options, optimized=False) as plain:
        got = model(*inputs)
        assert_close(got, run_litert(data, inputs))
        assert_close(got, plain(*inputs))
        assert model.report.gpu_ops == plain.report.gpu_ops
        assert EXAMPLES[name].dispatches in (None, model.report.dispatches)


def test_a_loop_keeps_its_inputs_and_what_it_hands_on():
    plain = specialized(EXAMPLES["passes_inside_a_loop"].make()[0])
    old, new = (graph.nodes[0].subgraphs[1] for graph in (plain, optimize(plain, INFO, half=True)))
    assert [node.op for node in new.nodes] == ["CONV_2D", "ADD", "RESHAPE"]
    assert new.inputs == old.inputs
    assert [x is y for x, y in zip(new.inputs, new.outputs, strict=True)] == [False, True, False, False, True]


def test_quantised_weights_take_a_shift_but_no_scale():
    b = GraphBuilder()
    weights = b.constant(b.rng.integers(-127, 128, (4, 8), np.int8), quantization(0.01))
    x = b.op("FULLY_CONNECTED", b.input(b.random(3, 8)), weights, None)
    layer, product = optimize(specialized(b.build(b.op("MUL", b.op("ADD", x, 1.0), 2.0))), INFO).nodes
    assert layer.input(1).value.stored.dtype == np.int8
    assert (layer.input(2).data.tolist(), product.op) == ([1] * 4, "MUL")


def test_weights_that_will_be_halves_take_no_tiny_scale():
    b = GraphBuilder()
    graph = specialized(b.build(conv(b, b.op("MUL", image(b), 1e-4))))
    assert [len(optimize(graph, INFO, half).nodes) for half in (False, True)] == [1, 2]


def wide_results(data):
    return [node.op for node in optimize(specialized(data), INFO, half=True).nodes if node.output.needs_fp32]


def test_large_values_stay_wide_until_they_are_tamed():
    b = GraphBuilder()
    x = b.op("NEG", b.op("SQUARE", b.op("ABS", image(b))))
    assert wide_results(b.build(b.op("ABS", b.op("TANH", pad(b, x, (1, 1)))))) == ["SQUARE", "NEG", "PAD"]


def test_the_mark_reaches_the_owner_of_a_view():
    b = GraphBuilder()
    x = channels(b, b.op("REVERSE_V2", conv(b, b.op("ABS", image(b)), 8), [1]), 0, 4)
    graph = specialized(b.build(b.op("SIN", x)))
    assert wide_results(b.build(b.op("SIN", x))) == ["CONV_2D", "REVERSE_V2", "SLICE", "SIN"]
    optimize(graph, INFO, half=True)
    assert not any(node.output.needs_fp32 for node in graph.nodes)


def test_half_precision_keeps_what_halves_cannot_hold(backend):
    """Each value is reversed before its reader, so that it must pass through memory."""
    b = GraphBuilder()
    x, counts = b.input(b.rng.uniform(300, 900, (2, 8))), b.input(b.rng.integers(3000, 9000, (2, 8), np.int32))
    coarse = b.input(b.rng.integers(-128, 128, (2, 8), np.int8), quantization(4096))

    def then(name, value, *others, **attrs):
        return b.op(name, b.op("REVERSE_V2", value, [0]), *others, **attrs)

    outputs = [
        then("DIV", b.op("SQUARE", x), x),
        then("DIV", b.op("MUL", x, x), x),
        then("DIV", b.op("FULLY_CONNECTED", x, np.eye(8) * 1e5, None), x),
        then("DIV", b.op("DEQUANTIZE", coarse, dtype=np.float32), x),
        then("SIN", b.op("MUL", x, 3.0)),
        then("DIV", b.op("MUL", x, 1e6), x),
        then("CAST", b.op("CAST", counts, dtype=np.float32), dtype=np.int32),
    ]
    data = b.build(*outputs)
    with litegpu.load(data, backend=backend, precision_loss_allowed=True, cpu_fallback=False) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples), 1e-3)
