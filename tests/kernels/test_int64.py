"""int64 tensors hold 64 bits on the device, in every operator that takes them."""

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.compiler import Settings, compile_graph
from litegpu.graph import ModelDef
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.ops import InvalidNode
from litegpu.passes import lower, specialize
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES, control
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model, write_model

LIMITS = np.iinfo(np.int64)
EDGES = [1, 2, 7, 31, 32, 33, 63, 64, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**53 + 1, LIMITS.max]


def long(values):
    return np.array(values, np.int64)


def of_every_size(b, *shape):
    return b.rng.integers(LIMITS.min, LIMITS.max, shape) >> b.rng.integers(0, 63, shape)


def check(b, outputs, backend):
    """NumPy's int64 is the judge, since LiteRT lacks the type in many operators."""
    graph = specialize(lower(b.graph(*outputs)), [x.shape for x in b.samples], {})
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, b.samples), run_graph(graph, b.samples, {}), 0)


def test_arithmetic_of_any_two_values(backend):
    b = GraphBuilder()
    values = np.concatenate([EDGES, -long(EDGES), [LIMITS.min], of_every_size(b, 33) | 1])
    x, y = (b.input(each.copy()) for each in np.broadcast_arrays(np.append(values, 0)[:, None], values))
    names = ["ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "STABLEHLO_REMAINDER", "SQUARED_DIFFERENCE"]
    names += ["MAXIMUM", "MINIMUM", "BITWISE_XOR", "STABLEHLO_AND", "RIGHT_SHIFT", "STABLEHLO_SHIFT_LEFT"]
    outputs = [b.op(name, x, y) for name in names]
    outputs += [b.op(name, y) for name in ("ABS", "NEG", "SIGN", "SQUARE")]
    outputs += [b.op("POW", x, b.op("MAXIMUM", y, long(0))), b.op("ADD_N", y, y, b.op("MUL", y, long(-(2**40))))]
    outputs += [b.op("ADD", x, y, fused_activation_function=name) for name in ("RELU", "RELU6")]
    tests = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    outputs += [b.op(name, x, y, dtype=bool) for name in tests]
    check(b, [*outputs, b.op("SELECT_V2", outputs[-1], x, long(2**40))], backend)


def test_a_hash_of_ids_equals_litert_s(backend):
    b = GraphBuilder()
    ids = b.input(b.rng.integers(0, 2**30, 24))
    mixed = b.op("ADD", b.op("MUL", ids, long(2654435761)), long(2**40 + 3))
    bucket = b.op("FLOOR_MOD", mixed, long(97))
    data = b.build(mixed, b.op("SUM", b.op("NEG", ids), [0]), b.op("GATHER", b.random(97, 4), bucket))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), run_litert(data, b.samples), 0)
        results = model.on_device(litegpu.to_device(b.samples[0], backend=backend))
        assert model.report.bytes_up < ids.size and not model.report.notes
        assert_close([each.numpy() for each in results], run_litert(data, b.samples), 0)


def test_casts_round_once_and_saturate(backend):
    b = GraphBuilder()
    ties = [(2**24 + odd << by) + nudge for odd in (1, 3) for by in (7, 8, 9, 20, 38) for nudge in (-1, 0, 1)]
    x = b.input(np.concatenate([EDGES, -long(EDGES), ties, -long(ties), [0, LIMITS.min], of_every_size(b, 400)]))
    special = [0, 0.5, 1e-40, 2.0**31, 2.0**63, 1e30, np.inf, np.nan]
    floats = b.input(np.concatenate([special, np.negative(special), b.samples[0] * 0.7]))
    outputs = [b.op("CAST", x, dtype=each) for each in (np.float32, np.int32, np.uint32, np.int8, bool)]
    outputs += [b.op("CAST", each, dtype=np.int64) for each in [floats, *outputs[1:]]]
    pieces = [b.op("BITCAST", x, dtype=each) for each in (np.int32, np.uint8)]
    check(b, [*outputs, *pieces, *(b.op("BITCAST", each, dtype=np.int64) for each in pieces)], backend)


@pytest.mark.parametrize("shape", [(6, 4), pytest.param((2, 70000), marks=pytest.mark.sweep), (2500, 1)])
def test_reductions(shape, backend):
    b = GraphBuilder()
    x, axis = b.input(b.rng.choice(of_every_size(b, 9) | 1, shape)), int(np.argmax(shape))
    outputs = [b.op(name, x, axis) for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "CUMSUM")]
    outputs += [b.op("ARG_MAX", x, axis, dtype=np.int64, output_type=np.int64)]
    outputs += [b.op("ARG_MIN", x, axis, dtype=np.int32, output_type=np.int32)]
    check(b, outputs + b.op("TOPK_V2", b.op("RESHAPE", x, [-1]), 5, dtype=[np.int64, np.int32]), backend)


def test_a_variable_and_a_loop(backend):
    def body(b, count, limit, value):
        return [b.op("ADD", count, 1), limit, b.op("MUL", value, long(1000))]

    b = GraphBuilder()
    x = b.input(long([1, -2, 3, 4]))
    control.initialize(b, total=b.constant(long([2**40, 0, 0, -(2**40)])))
    grown = control.call(b, "WHILE", [control.counts_to_limit, body], b.constant(0), b.input(5), x)[2]
    total = b.op("ADD", control.read(b, "total", x), grown)
    control.assign(b, "total", total)
    with litegpu.load(b.build(total, b.op("GATHER", b.random(9), b.op("ABS", x))), backend=backend) as model:
        for calls in (1, 2):
            assert (model(*b.samples)[0] == long([2**40, 0, 0, -(2**40)]) + calls * 10**15 * b.samples[0]).all()
        assert model.report.cpu_ops == []


def retyped(name, kinds):
    """The case with int64 for its tensors of these types. Floats become values that need both words."""
    data, inputs = CASES[name].make()
    graph = read_model(data).subgraphs[0]

    def widened(array):
        array = np.asarray(array)
        return (np.nan_to_num(array).clip(-99, 99) * 2.0**50 if array.dtype.kind == "f" else array).astype(np.int64)

    tensors = {tensor for node in graph.nodes for tensor in node.present_inputs + node.outputs} | {*graph.inputs}
    changed = [tensor for tensor in tensors if tensor.dtype.name in kinds]
    if not changed or any(tensor.quant or tensor.dtype.kind == "c" for tensor in tensors):
        return None
    inputs = [widened(x) if tensor in changed else x for tensor, x in zip(graph.inputs, inputs, strict=True)]
    for tensor in changed:
        tensor.dtype, tensor.data = np.dtype(np.int64), None if tensor.data is None else widened(tensor.data)
    try:
        data = write_model(ModelDef([graph]))
        graph = lower(read_model(data).subgraphs[0])
        want = run_graph(graph, inputs, {})
    except (litegpu.Error, InvalidNode):
        # The operator takes no int64 there.
        return None
    has_kernels = all(node.op in KERNELS and "int64" in KERNELS[node.op].types for node in graph.nodes)
    return (data, inputs, want) if has_kernels else None


@pytest.mark.parametrize("backend", ["vk"], indirect=True)
def test_indexing_cases_with_int64_values_and_indices(backend):
    check_family("indexing", backend)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "family", ["indexing", "stablehlo", "layout", "views", "reduce", "shapes", "pool", "resize", "elementwise"]
)
def test_all_cases_with_int64_values_and_indices(family, backend):
    check_family(family, backend)


def check_family(family, backend):
    cases = {}
    for name in (name for name, case in CASES.items() if case.family == family):
        found = (retyped(name, kinds) for kinds in (["float32", "int32"], ["float32"], ["int32"]))
        if case := next(filter(None, found), None):
            cases[name] = case
    assert cases
    for name, (data, inputs, want) in cases.items():
        with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
            assert_close(run_poisoned(model, inputs), want, name=name)


def test_ids_and_indices_cost_no_more_dispatches_than_int32():
    def dispatches(dtype):
        b = GraphBuilder()
        ids, mask = (b.input(np.zeros((1, 16), dtype)) for _ in range(2))
        ids = b.op("SELECT_V2", b.op("LESS", ids, dtype(0), dtype=bool), b.op("ADD", ids, dtype(50)), ids)
        rows = b.op("GATHER", b.random(50, 16), ids)
        scores = b.op("MUL", rows, b.op("CAST", b.op("EXPAND_DIMS", mask, -1), dtype=np.float32))
        best = b.op("ARG_MAX", scores, -1, dtype=dtype, output_type=dtype)
        plan = compile_graph(lower(b.graph(best)), GpuInfo(name="card", kind="discrete", driver_version=""), Settings())
        (batch,) = plan.steps
        return len(batch.launches)

    assert dispatches(np.int64) == dispatches(np.int32)
