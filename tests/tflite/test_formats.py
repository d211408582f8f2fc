"""Each way of storing things: LiteRT runs what is written, and the reader sees what LiteRT sees."""

import io
import zipfile

import numpy as np
import pytest
from reference import LiteRT, run_litert

from litegpu.graph import Origin
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.tflite import read_model, write_model
from litegpu.tflite.flatbuffer import decode, encode
from litegpu.verify.measures import relative_error


def tensors(data):
    return read_model(data).subgraphs[0].tensors


def test_graph(samples):
    data, inputs = samples["convolution"]
    model = read_model(data)
    graph = model.subgraphs[0]
    assert [node.origins for node in graph.nodes] == [(Origin(0, 0, "CONV_2D"),), (Origin(0, 1, "TANH"),)]
    assert [tensor.index for tensor in graph.tensors] == [0, 1, 2, 3, 4]
    assert [tensor.shape_signature for tensor in graph.tensors[:2]] == [(-1, 5, 5, 3), None]
    assert model.signatures["serve"].inputs == {"image": graph.inputs[0]}
    assert model.metadata == {"note": b"hello"}
    served = LiteRT(data).interpreter.get_signature_runner("serve")(image=inputs[0])
    assert_close(served["features"], run_litert(data, inputs)[0])


def test_constants_are_read_only_views(samples):
    data, _ = samples["convolution"]
    weights = tensors(data)[1].data
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))
    assert not weights.flags.writeable


def test_mutable_source_is_copied(samples):
    source = bytearray(samples["convolution"][0])
    weights = tensors(source)[1].data
    source[:] = bytes(len(source))
    assert weights.all()


def test_int4_per_channel(samples):
    data, inputs = samples["per_channel"]
    weights = tensors(data)[1]
    real = (inputs[0] - 3.0) * 0.1 @ (weights.data * weights.quant.scale[:, None]).T
    steps = np.clip(np.round(real / 0.5), -128, 127).astype(np.int8)
    assert_close(steps, run_litert(data, inputs)[0])


def test_blockwise(samples):
    data, inputs = samples["blockwise"]
    weights = tensors(data)[1]
    assert (weights.quant.block_size, weights.quant.zero_point.shape) == (32, (4, 2))
    real = weights.data * np.repeat(weights.quant.scale, 32, axis=1)
    # LiteRT rounds the input to eight bits.
    assert relative_error(inputs[0] @ real.T, run_litert(data, inputs)[0]) < 2e-2


@pytest.mark.parametrize("stored_type", ["INT4", "INT2", "UINT4", "BFLOAT16", "FLOAT16", "BOOL"])
def test_narrow_constants(stored_type):
    b = GraphBuilder()
    cast = b.op("CAST", np.zeros(7, np.int8), dtype=np.float32, shape=(7,))
    model = decode(b.build(cast))
    model["subgraphs"][0]["tensors"][0]["type"] = stored_type
    size = {"INT4": 4, "UINT4": 4, "INT2": 2, "BOOL": 7}.get(stored_type, 14)
    raw = b"\1\0\0\1\1\0\1" if stored_type == "BOOL" else b"\x9c\x3f\xe1\xc2\x78\x40\x05" * 2
    model["buffers"][1]["data"] = np.frombuffer(raw[:size], np.uint8)
    data = encode(model)
    np.testing.assert_array_equal(tensors(data)[0].data, run_litert(data, [])[0])


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 2, 3]])
def test_sparse_blocks(samples, order):
    data, inputs = samples["sparse"]
    model = decode(data)
    model["subgraphs"][0]["tensors"][1]["sparsity"]["traversal_order"] = order
    data = encode(model)
    dense = tensors(data)[1].data
    assert np.count_nonzero(dense) == 18
    np.testing.assert_array_equal(dense, run_litert(data, inputs)[0])


def test_strings(samples):
    data, inputs = samples["strings"]
    assert tensors(data)[1].data.tolist() == [b"one", b"", "três".encode()]
    assert run_litert(data, inputs)[0].tolist() == ["três".encode(), b"one", b""]


def test_subgraphs(samples):
    data, inputs = samples["loop"]
    assert run_litert(data, inputs)[0] == [192]
    main, cond, body = read_model(data).subgraphs
    assert main.nodes[0].subgraphs == (cond, body)
    assert main.nodes[0].attrs == {"cond_subgraph_index": 1, "body_subgraph_index": 2}


def test_resource_variable():
    def handle(b):
        return b.op("VAR_HANDLE", shared_name="total", dtype=object, shape=())

    b, init = GraphBuilder(), GraphBuilder()
    init.op("ASSIGN_VARIABLE", handle(init), [10.0], shape=[])
    b.op("CALL_ONCE", subgraphs=[init.graph()], shape=[])
    variable = handle(b)
    total = b.op("ADD", b.op("READ_VARIABLE", variable, dtype=np.float32, shape=(1,)), b.input([1.0]))
    b.op("ASSIGN_VARIABLE", variable, total, shape=[])
    model = LiteRT(write_model(read_model(b.build(total))))
    assert [model(b.samples)[0].item() for _ in range(2)] == [11, 12]


@pytest.mark.parametrize("misalignment", [0, 1])
def test_weights_after_the_flatbuffer(samples, misalignment):
    data, inputs = samples["convolution"]
    model = decode(data)
    weights = model["buffers"][1]["data"].tobytes()
    offset = 4096 + misalignment
    model["buffers"][1] = {"offset": offset, "size": len(weights)}
    moved = encode(model).ljust(offset, b"\0") + weights
    np.testing.assert_array_equal(tensors(moved)[1].data, tensors(data)[1].data)
    assert tensors(moved)[1].data.flags.aligned
    if not misalignment:
        assert_close(run_litert(moved, inputs), run_litert(data, inputs))


def test_padded_buffer(samples):
    data, inputs = samples["convolution"]
    model = decode(data)
    model["buffers"][2]["data"] = np.pad(model["buffers"][2]["data"], (0, 17))
    assert_close(run_litert(encode(model), inputs), run_litert(data, inputs))
    np.testing.assert_array_equal(tensors(encode(model))[2].data, tensors(data)[2].data)


def test_appended_archive(samples):
    file = io.BytesIO(samples["convolution"][0])
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    assert len(tensors(file.getvalue())) == 5


def test_empty_constant_and_scalar():
    b = GraphBuilder()
    joined = b.op("CONCATENATION", b.input(b.random(2, 3)), np.zeros((0, 3)), shape=(2, 3))
    data = b.build(b.op("MUL", joined, 2.0, shape=(2, 3)))
    assert [t.data.shape for t in tensors(data) if t.is_constant] == [(0, 3), ()]
    assert_close(run_litert(data, b.samples)[0], 2 * b.samples[0])


def test_shared_weights_stay_shared():
    b = GraphBuilder()
    weights = b.random(5)
    data = b.build(b.op("ADD", weights, weights, shape=(5,)))
    first, second, _ = tensors(data)
    assert first.data is second.data


def test_unknown_operators_are_read():
    b = GraphBuilder()
    state = b.variable((2,), np.int8, quantization(0.5, 1))
    y = b.op("CUSTOM:Mine", b.input([1.0]), None, state, custom_options=b"\1\2", shape=(1,))
    scratch = b.constant(np.zeros(0, np.int16), quantization(0.25))
    data = b.build(b.op("BUILTIN_9000", y, shape=(1,), intermediates=[scratch]))
    custom, newer = read_model(data).subgraphs[0].nodes
    assert (custom.op, custom.attrs, custom.inputs[1]) == ("CUSTOM:Mine", {"custom_options": b"\1\2"}, None)
    assert custom.inputs[2].is_variable
    assert newer.op == "BUILTIN_9000"
    assert newer.attrs["intermediates"][0].quant.scale == 0.25


def test_absent_options_take_defaults(samples):
    model = decode(samples["convolution"][0])
    model["subgraphs"][0]["operators"][0]["builtin_options"] = ("AddOptions", {})
    attrs = read_model(encode(model)).subgraphs[0].nodes[0].attrs
    assert (attrs["padding"], attrs["stride_h"], attrs["dilation_h_factor"]) == ("SAME", 0, 1)
