import random
import struct

import numpy as np
import pytest

from litegpu import Error, ModelError, UnsupportedError
from litegpu.testing import GraphBuilder
from litegpu.tflite import limits, read_model
from litegpu.tflite.flatbuffer import decode, encode


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull"),
        (b"PK\x03\x04\x14\0\0\0", "zip archive"),
        (b"\0\0PK\x03\x04\x14\0", r"\.task"),
        (b"\n\n<!DOCTYPE html>", "HTML"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x89PNG\r\n\x1a\n", "picture"),
        (b"hello", "TFL3"),
    ],
)
def test_other_files_are_named(data, message):
    with pytest.raises(ModelError, match=f"not a .tflite model.*{message}"):
        read_model(data)


def edited(data, path, value):
    """`path` leads through the file's tables; T and O stand for the main graph's tensors and operators."""
    parent = model = decode(data)
    steps = path.replace("T.", "subgraphs.0.tensors.").replace("O.", "subgraphs.0.operators.").split(".")
    *steps, last = (int(step) if step.isdigit() else step for step in steps)
    for step in steps:
        parent = parent[step]
    parent[last] = value
    return encode(model)


SPARSE_ROWS = "T.1.sparsity.dim_metadata.1"
DAMAGE = [
    ("convolution", "subgraphs", [], "no subgraph"),
    ("convolution", "subgraphs.0.inputs", [0, 0], "twice"),
    ("convolution", "subgraphs.0.inputs", [], "nothing defines"),
    ("convolution", "subgraphs.0.outputs", [-1], "tensor -1"),
    ("convolution", "subgraphs.0.operators", [], "nothing defines the output"),
    ("convolution", "O.0.opcode_index", 7, "operator code 7"),
    ("convolution", "O.0.inputs", [0, 1, 99], "tensor 99"),
    ("convolution", "O.0.inputs", [0, 1, -2], "tensor -2"),
    ("convolution", "O.0.inputs", [4, 1, 2], "before it is computed"),
    ("convolution", "O.1.inputs", [4], "before it is computed"),
    ("convolution", "O.1.outputs", [3], "already has a value"),
    ("convolution", "O.1.outputs", [1], "already has a value"),
    ("convolution", "O.0.builtin_options.1.padding", 2, "valid padding"),
    ("convolution", "T.0.type", -1, "valid type"),
    ("convolution", "T.0.shape", [1, -5, 5, 3], "negative shape"),
    ("convolution", "T.1.shape", [4, 3, 3, 4], "need 576"),
    ("convolution", "T.1.buffer", 50, "buffer 50"),
    ("convolution", "T.1.is_variable", True, "variable and a constant"),
    ("convolution", "buffers.1", {"offset": 2**63, "size": 2**63}, "past the end"),
    ("convolution", "metadata.0.buffer", 50, "buffer 50"),
    ("convolution", "signature_defs.0.subgraph_index", 1, "subgraph 1"),
    ("convolution", "signature_defs.0.inputs.0.tensor_index", 3, "signature 'serve'"),
    ("per_channel", "T.0.quantization.scale", [np.nan], "scale nan"),
    ("per_channel", "T.0.quantization.scale", [-1], "scale -1"),
    ("per_channel", "T.0.quantization.zero_point", [200], "range of int8"),
    ("per_channel", "T.1.quantization.zero_point", [0, 0], "zero point for each"),
    ("per_channel", "T.1.quantization.quantized_dimension", 1, "3 scales on axis 1"),
    ("per_channel", "T.1.quantization.quantized_dimension", 2, "3 scales on axis 2"),
    ("blockwise", "T.1.quantization.details.1.block_size", 0, "do not divide"),
    ("blockwise", "T.1.quantization.details.1.block_size", 16, "one for each block"),
    ("blockwise", "T.1.quantization.details.1.scales", 0, "constant scales"),
    ("loop", "O.0.builtin_options.1.body_subgraph_index", 0, "calls itself"),
    ("loop", "O.0.builtin_options.1.body_subgraph_index", -1, "subgraph -1"),
    ("loop", "subgraphs.2.outputs", [], "do not match"),
    ("strings", "T.1.shape", [2], "strings of tensor"),
    ("strings", "T.1.shape", [200], "too short"),
    ("sparse", "T.1.sparsity.traversal_order", [0, 1, 2, 2], "traversal order"),
    ("sparse", "T.1.sparsity.block_map", [0, 2], "block map"),
    ("sparse", "T.1.shape", [4, 7], "do not divide"),
    ("sparse", f"{SPARSE_ROWS}.array_segments.1.values", [0, 4, 3], "segments"),
    ("sparse", f"{SPARSE_ROWS}.array_indices.1.values", [1, 0, 2], "out of range"),
    ("sparse", "buffers.1.data", [0] * 8, "need 72"),
]
BEYOND = [
    ("convolution", "version", 4, "schema version 4"),
    ("convolution", "T.0.shape", [1] * 17, "rank"),
    ("convolution", "T.0.shape", [2**30] * 4, "size in bytes"),
    ("convolution", "T.0.shape", [0, 2**30, 2**30], "size in bytes"),
    ("convolution", "T.0.type", "BFLOAT16", "BFLOAT16"),
    ("convolution", "T.0.type", 100, "type 100"),
    ("convolution", "T.1.external_buffer", 1, "another file"),
    ("per_channel", "T.1.quantization.details", ("CustomQuantization", {}), "CustomQuantization"),
    ("sparse", "T.1.shape", [2**14, 2**14], "unpacked constants"),
]


@pytest.mark.parametrize(("sample", "path", "value", "message"), DAMAGE)
def test_damage_is_named(samples, sample, path, value, message):
    with pytest.raises(ModelError, match=message):
        read_model(edited(samples[sample][0], path, value))


@pytest.mark.parametrize(("sample", "path", "value", "message"), BEYOND)
def test_unsupported_is_named(samples, sample, path, value, message):
    with pytest.raises(UnsupportedError, match=message):
        read_model(edited(samples[sample][0], path, value))


def nested(depth, calls):
    """A file of `depth` levels of composites, each of which calls the next `calls` times."""
    b = GraphBuilder()
    inner = b.graph(b.input([1.0]))
    b = GraphBuilder()
    x = b.input([1.0])
    for _ in range(calls):
        x = b.op("STABLEHLO_COMPOSITE", x, subgraphs=[inner], shape=(1,))
    model = decode(b.build(x))
    levels = []
    for level in range(depth):
        options = ("StableHLOCompositeOptions", {"decomposition_subgraph_index": level + 1})
        operators = [op | {"builtin_options_2": options} for op in model["subgraphs"][0]["operators"]]
        levels.append(model["subgraphs"][0] | {"operators": operators})
    return encode(model | {"subgraphs": [*levels, model["subgraphs"][1]]})


def test_nesting_is_bounded():
    assert len(read_model(nested(limits.MAX_NESTING, 1)).subgraphs) == limits.MAX_NESTING + 1
    with pytest.raises(UnsupportedError, match="nesting"):
        read_model(nested(limits.MAX_NESTING + 1, 1))
    with pytest.raises(UnsupportedError, match="once inlined"):
        read_model(nested(30, 2))


def repeated_subgraph(times):
    """A file whose list of subgraphs leads to the same large one again and again."""
    large = encode({"version": 3, "buffers": [], "subgraphs": [{"name": "x" * 50_000}]})
    (root,) = struct.unpack_from("<I", large)
    vtable = root - struct.unpack_from("<i", large, root)[0]
    field = root + struct.unpack_from("<H", large, vtable + 8)[0]
    entry = field + struct.unpack_from("<I", large, field)[0] + 4
    subgraph = entry + struct.unpack_from("<I", large, entry)[0]
    # A root with only a version and subgraphs, their list, then the first file.
    head = struct.pack("<I4s6HiIII", 20, b"TFL3", 10, 12, 4, 0, 8, 0, 12, 3, 4, times)
    offsets = [4 * (times - i) + subgraph for i in range(times)]
    return head + struct.pack(f"<{times}I", *offsets) + large


def test_work_is_linear_in_the_file():
    assert len(read_model(repeated_subgraph(2)).subgraphs) == 2
    with pytest.raises(ModelError, match="over and over"):
        read_model(repeated_subgraph(10_000))
    with pytest.raises(UnsupportedError, match="number of subgraphs"):
        read_model(repeated_subgraph(limits.MAX_SUBGRAPHS + 1))


def test_every_truncation_is_refused(samples):
    data = samples["convolution"][0]
    # The last bytes are padding.
    for size in range(len(data) - 16):
        with pytest.raises(ModelError):
            read_model(data[:size])


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) - 4)
        word = at & ~3
        kind = rng.randrange(4)
        if kind == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 1:
            data[at] = rng.randrange(24)
        elif kind == 2:
            struct.pack_into("<i", data, word, rng.choice([0, 1, 2, -1, -2, 2**16, 2**31 - 1, -(2**31)]))
        else:
            source = rng.randrange(len(data) - 4) & ~3
            data[word : word + 4] = data[source : source + 4]
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [3_000, pytest.param(150_000, marks=pytest.mark.sweep)])
def test_mutations_give_a_model_or_an_error(samples, count):
    rng = random.Random(count)
    files = [data for data, _ in samples.values()]
    refused = 0
    for _ in range(count):
        try:
            model = read_model(mutated(rng.choice(files), rng))
        except Error:
            refused += 1
            continue
        for tensor in (t for graph in model.subgraphs for t in graph.tensors if t.is_constant):
            assert (tensor.data.shape, tensor.data.dtype) == (tensor.shape, tensor.dtype)
    assert count / 10 < refused < count * 0.9
