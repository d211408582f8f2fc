"""Composites join their neighbours' partitions, and give what LiteRT's run of their decompositions gives."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from delegated import Delegated, one_backend, only_in_litert
from reference import LiteRT, run_litert

import litegpu
from litegpu.bundles.sections import MAIN, model_named, read_sections
from litegpu.graph import ModelDef, Quantization, Signature
from litegpu.litert import subgraph_ends
from litegpu.litert.delegated_node import Partition
from litegpu.litert.graph_reader import COMPOSITE
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases.control import call, counts_to_limit, subgraph
from litegpu.tflite import read_model, write_model
from litegpu.tflite.flatbuffer import decode, encode
from litegpu.verify.twin import dequantized_twin

ATTRIBUTES = {"name": "test.part", "composite_attributes": b"\x00\x01\x00\x00\x24\x01"}


@contextmanager
def counting_trips():
    """Of the interpreters that are made meanwhile."""
    trips, invoke = [], Partition.invoke
    with mock.patch.object(Partition, "invoke", lambda self: trips.append(self) or invoke(self)):
        yield trips


def composite(b, body, *inputs):
    """`body` is a graph, or a function that builds one."""
    graph = subgraph(body, inputs) if callable(body) else body
    types = {key: [getattr(t, key) for t in graph.outputs] for key in ("shape", "dtype", "quant")}
    return b.op(COMPOSITE, *inputs, subgraphs=[graph], **types, **ATTRIBUTES)


def lopsided(b, x, y):
    return b.op("SUB", b.op("MUL", x, b.random(3)), b.op("TANH", y))


def model_of(build):
    """Each build takes two inputs of one shape, so that only their order tells them apart."""
    b = GraphBuilder()
    x, y = (b.op("NEG", b.input(b.random(2, 3))) for _ in range(2))
    return b.build(*build(b, x, y)), b.samples


def called_thrice(b, x, y):
    body = subgraph(lopsided, [x, y])
    once = composite(b, body, x, y)
    return composite(b, body, y, once), composite(b, body, once, once)


def shared_by_two_shapes(b, x, y):
    body, tall = subgraph(lopsided, [x, y]), b.op("CONCATENATION", x, y, axis=0)
    second = b.op(COMPOSITE, tall, b.op("ABS", tall), subgraphs=[body], shape=(4, 3), **ATTRIBUTES)
    return composite(b, body, x, y), second


def nested(b, x, y):
    innermost = subgraph(lopsided, [x, y])
    middle = subgraph(lambda b, x, y: b.op("ADD", composite(b, innermost, y, x), x), [x, y])
    return [composite(b, lambda b, x, y: composite(b, middle, composite(b, innermost, x, y), y), x, y)]


def permuted(b, x, y):
    return composite(b, lambda b, x, y, z: (b.op("SUB", z, x), lopsided(b, y, z), b.op("EXP", y)), x, y, b.op("ABS", x))


def unused_inputs_and_outputs(b, x, y):
    results = composite(b, lambda b, _, x, __, y: (b.op("EXP", x), lopsided(b, y, x)), y, x, b.constant([7]), y)
    return results[1:]


def passed_through(b, x, y):
    results = composite(b, lambda b, x, y: (y, b.constant(b.random(2, 3)), b.op("EXP", x)), x, y)
    return *results, *composite(b, lambda b, x, y: (y, x), x, y)


def constant_arguments(b, x, y):
    weights, bias = b.constant(b.random(5, 3)), composite(b, lambda b, c: b.op("EXP", c), b.constant(b.random(5)))
    return [composite(b, lambda b, w, x, c: b.op("FULLY_CONNECTED", x, w, c), weights, b.op("ADD", x, y), bias)]


def picked(b, x, columns):
    """Alone, it has a shape that depends on the data."""
    return b.op("GATHER", x, b.op("UNIQUE", columns, dtype=np.int32, shape=[(2,), (3,)])[0], axis=1)


def a_constant_that_settles_a_shape(b, x, y):
    return [composite(b, picked, b.op("ADD", x, y), b.constant(np.int32([2, 0, 2])))]


def steps_of(scale):
    return Quantization(np.float32([scale]), np.int64([3]))


def quantized(b, x, y):
    x, y = (b.op("QUANTIZE", each, dtype=np.int8, quant=steps_of(0.0625)) for each in (x, y))
    return [b.op("DEQUANTIZE", composite(b, lambda b, x, y: b.op("MAXIMUM", x, y), x, y), dtype=np.float32)]


WHOLE = [
    *(called_thrice, shared_by_two_shapes, nested, permuted, unused_inputs_and_outputs, passed_through),
    *(constant_arguments, a_constant_that_settles_a_shape, quantized),
]


def renumbered(data):
    """The same model, with each subgraph's tensors stored in reverse, and callees before their callers."""
    model = decode(data)
    graphs = model["subgraphs"]
    for graph in graphs:
        last = len(graph["tensors"]) - 1
        graph["tensors"] = graph["tensors"][::-1]
        for each in (graph, *(graph["operators"] or ())):
            for side in ("inputs", "outputs"):
                each[side] = np.where(each[side] < 0, -1, last - each[side])
            if options := each.get("builtin_options_2"):
                options[1]["decomposition_subgraph_index"] = len(graphs) - options[1]["decomposition_subgraph_index"]
    return encode(model | {"subgraphs": [graphs[0], *graphs[:0:-1]]})


def run_counted(data, inputs, **fields):
    """The model, and the round trips of a call."""
    with counting_trips() as trips:
        model = Delegated(data, **fields)
    for scale in (1, -2):
        trips.clear()
        scaled = [each * scale for each in inputs]
        assert_close(model(scaled), run_litert(data, scaled))
    return model, len(trips)


def check_whole(build, **fields):
    data, inputs = model_of(build)
    for form in (data, renumbered(data)):
        model, trips = run_counted(form, inputs, cpu_fallback=False, **fields)
        assert (trips, model.delegate.report.cpu_ops) == (1, [])


@one_backend
@pytest.mark.parametrize("build", WHOLE)
def test_a_call_is_one_round_trip(build, backend):
    check_whole(build, backend=backend)


def test_the_report_is_that_of_the_model_alone(backend):
    data, inputs = model_of(nested)
    model, _ = run_counted(data, inputs, backend=backend)
    with litegpu.load(data, backend=backend) as alone:
        assert model.delegate.report == alone.report


@one_backend
def test_a_resize_reaches_the_decompositions(backend):
    data, inputs = model_of(nested)
    with counting_trips() as trips:
        model = Delegated(data, backend=backend, cpu_fallback=False)
    for rows in (2, 5, 1):
        resized = [np.resize(each, (rows, 3)) for each in inputs]
        assert_close(model(resized), run_litert(data, resized))
    assert len(trips) == 3


def kept(model):
    return [(op.op, op.subgraph) for op in model.delegate.report.cpu_ops]


@one_backend
def test_only_the_composites_around_what_litert_must_run_stay(backend):
    def build(b, x, y):
        clean = subgraph(lopsided, [x, y])
        mixed = subgraph(lambda b, x, y: only_in_litert(b, composite(b, clean, x, y)), [x, y])
        outer = composite(b, lambda b, x, y: composite(b, mixed, y, x), composite(b, clean, x, y), y)
        return [composite(b, clean, outer, x)]

    data, inputs = model_of(build)
    model, trips = run_counted(data, inputs, backend=backend)
    assert trips == 3 and kept(model) == [(COMPOSITE, 0), (COMPOSITE, 2), ("HASHTABLE_LOOKUP", 3)]
    assert "it holds HASHTABLE_LOOKUP (hash tables stay on the CPU)" in model.delegate.report.cpu_ops[0].reason
    with pytest.raises(RuntimeError, match="would run on the CPU: HASHTABLE_LOOKUP"):
        Delegated(data, backend=backend, cpu_fallback=False)


@one_backend
def test_a_decomposition_that_one_caller_needs_litert_for_is_reported(backend):
    def build(b, x, y):
        fixed, found = (
            b.constant(np.int32([2, 0, 2])),
            b.op("ARG_MAX", x, 0, dtype=np.int32, output_type=np.dtype(np.int32)),
        )
        body = subgraph(picked, [x, fixed])
        return composite(b, body, x, fixed), composite(b, body, y, found)

    data, inputs = model_of(build)
    model, trips = run_counted(data, inputs, backend=backend)
    assert trips == 2 and kept(model) == [(COMPOSITE, 0), ("UNIQUE", 1)]
    with pytest.raises(RuntimeError, match="would run on the CPU: UNIQUE"):
        Delegated(data, backend=backend, cpu_fallback=False)


@one_backend
def test_a_composite_with_a_loop_stays_and_one_in_a_loop_does_not(backend):
    def step(b, count, limit, x):
        return b.op("ADD", count, 1), limit, composite(b, lopsided, b.op("NEG", x), x)

    def loop(b, x):
        return call(b, "WHILE", [counts_to_limit, step], b.constant(np.int32(0)), b.constant(np.int32(3)), x)[2]

    model, trips = run_counted(*model_of(lambda b, x, y: [composite(b, loop, x)]), backend=backend)
    # Before the composite, four conditions and three steps.
    assert trips == 1 + 4 + 3 and kept(model) == [(COMPOSITE, 0), ("WHILE", 1)]


@one_backend
def test_a_decomposition_that_reads_its_argument_by_another_scale_stays(backend):
    def build(b, x, y):
        fine, coarse = (b.op("QUANTIZE", x, dtype=np.int8, quant=steps_of(scale)) for scale in (0.0625, 0.5))
        return [composite(b, subgraph(lambda b, x: b.op("DEQUANTIZE", x, dtype=np.float32), [coarse]), fine)]

    model, trips = run_counted(*model_of(build), backend=backend, cpu_fallback=False)
    assert trips == 2 and "another type or scale" in model.delegate.report.cpu_ops[0].reason


@one_backend
def test_a_decomposition_that_is_a_signature_too_runs_as_both(backend):
    b = GraphBuilder()
    x, y = b.input(b.random(2, 3)), b.input(b.random(2, 3))
    graphs = {"part": subgraph(lopsided, [x, y])}
    graphs = {"main": b.graph(composite(b, graphs["part"], y, x))} | graphs
    ends = {key: (dict(zip("xy", g.inputs, strict=True)), {"z": g.outputs[0]}) for key, g in graphs.items()}
    data = write_model(ModelDef([*graphs.values()], {key: Signature(graphs[key], *ends[key]) for key in graphs}))
    model, inputs = Delegated(data, backend=backend, cpu_fallback=False), dict(zip("xy", b.samples, strict=True))
    dispatches = []
    for key in graphs:
        got, want = (each.interpreter.get_signature_runner(key)(**inputs) for each in (model, LiteRT(data)))
        assert_close(got["z"], want["z"])
        dispatches.append(model.delegate.report.dispatches)
    assert 0 < 2 * dispatches[0] == dispatches[1]


def members(*fields):
    known = dict(subgraph_ends._Members._fields_)
    return type("Members", (ctypes.Structure,), {"_fields_": [(f, known.get(f, ctypes.c_size_t)) for f in fields]})


@one_backend
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_Members", members("nodes", "consistent", "new", "inputs", "outputs")),
        ("_Members", members("nodes", "new", "consistent", "inputs", "outputs")),
        ("_Members", members("nodes", "consistent", "outputs", "inputs")),
        ("_MOST_WORDS_BETWEEN", 1),
        ("_MOST_BYTES_BEFORE", 0),
    ],
)
def test_composites_stay_with_a_release_that_is_laid_out_otherwise(name, value, backend, monkeypatch):
    monkeypatch.setattr(subgraph_ends, name, value)
    model, trips = run_counted(*model_of(permuted), backend=backend, cpu_fallback=False)
    assert trips == 2 and kept(model) == [(COMPOSITE, 0)]


@one_backend
@pytest.mark.parametrize(("callee", "complaint"), [(9, "subgraph_index <"), (1, r"num_inputs != .*\(2 != 1\)")])
def test_a_composite_that_fits_no_subgraph_gets_litert_s_error(callee, complaint, backend):
    data, inputs = model_of(lambda b, x, y: [composite(b, lopsided, composite(b, lambda b, x: b.op("EXP", x), x), y)])
    model = decode(data)
    model["subgraphs"][0]["operators"][-1]["builtin_options_2"][1]["decomposition_subgraph_index"] = callee
    with pytest.raises(RuntimeError, match=complaint):
        Delegated(encode(model), backend=backend)(inputs)


@one_backend
def test_a_composite_that_calls_itself_stays(backend):
    model = decode(model_of(lambda b, x, y: [composite(b, lambda b, x, y: composite(b, lopsided, x, y), x, y)])[0])
    model["subgraphs"][1]["operators"][0]["builtin_options_2"][1]["decomposition_subgraph_index"] = 1
    report = Delegated(encode(model), backend=backend).delegate.report
    assert ["as it calls itself" in op.reason for op in report.cpu_ops] == [False, True]


@one_backend
@pytest.mark.parametrize("name", ["tiny_llama", "tiny_gemma3", "tiny_qwen2_embedder", "tiny_qwen3_gpu"])
def test_a_language_model_s_step_is_one_round_trip(name, backend, shared):
    data = bytes(model_named(read_sections(memoryview((shared / f"chat/{name}.litertlm").read_bytes())), MAIN))
    delegate, rng = litegpu.Delegate(backend=backend, cpu_fallback=False), np.random.default_rng(0)
    with counting_trips() as trips:
        interpreter = Interpreter(model_content=data, experimental_delegates=[delegate])
    for key, signature in read_model(data).signatures.items():
        inputs = {name: rng.normal(size=t.shape).astype(t.dtype) for name, t in signature.inputs.items()}
        length = inputs["input_pos"].size
        numbers = {"tokens": rng.integers(100, size=length), "input_pos": range(3, 3 + length)}
        numbers["param_tensor"] = [3, 3 + length, 3 + length]
        for role in numbers.keys() & inputs.keys():
            inputs[role][...] = 0
            inputs[role].flat[: len(numbers[role])] = numbers[role]
        trips.clear()
        got = interpreter.get_signature_runner(key)(**inputs)
        assert len(trips) == 1 and not delegate.report.cpu_ops
        graph, names = signature.graph, {t: name for name, t in signature.outputs.items()}
        by_tensor = {signature.inputs[name]: value for name, value in inputs.items()}
        want = run_litert(write_model(ModelDef([dequantized_twin(graph)])), [by_tensor[t] for t in graph.inputs])
        assert_close([got[names[t]] for t in graph.outputs], want)
