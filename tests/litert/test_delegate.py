"""What the delegate claims, how it follows LiteRT's shapes and state, and how it fails."""

import _thread
import signal
from functools import partial
from operator import methodcaller

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from delegated import Delegated, one_backend, only_in_litert
from ops.test_host_ops import judge
from reference import LiteRT, run_litert

import litegpu
from litegpu.device.processor import HostContext
from litegpu.graph import ModelDef, Signature
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.litert import delegated_node as partition
from litegpu.ops import OPS
from litegpu.runtime import engine
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.cases.control import call, counts_to_limit
from litegpu.tflite import read_model, write_model


def half_weights(b, *shape):
    return b.op("DEQUANTIZE", b.constant(b.random(*shape).astype(np.float16)), dtype=np.float32)


def split_model():
    """Two convolutions with the same float16 weights, around an operator that only LiteRT has."""
    b = GraphBuilder()
    weights, bias = half_weights(b, 4, 3, 3, 4), b.random(4)
    x = b.op("CONV_2D", b.input(b.random(2, 5, 5, 4)), weights, bias)
    return b.build(b.op("CONV_2D", only_in_litert(b, x), weights, bias)), b.samples


def listed(ops):
    return [(op.op, op.index) for op in ops]


@pytest.mark.parametrize("fp16", [False, True])
def test_an_operator_that_only_litert_has(backend, fp16):
    data, inputs = split_model()
    model = Delegated(data, backend=backend, precision_loss_allowed=fp16)
    for scale in (1, 2):
        scaled = [inputs[0] * scale]
        assert_close(model(scaled), run_litert(data, scaled), 2e-2 if fp16 else 1e-4)
    report = model.delegate.report
    assert listed(report.gpu_ops) == [("CONV_2D", 1), ("CONV_2D", 3)]
    assert [(op.op, op.index, op.reason) for op in report.cpu_ops] == [
        ("HASHTABLE_LOOKUP", 2, "hash tables stay on the CPU")
    ]

    b = GraphBuilder()
    half = b.build(b.op("CONV_2D", b.input(inputs[0]), half_weights(b, 4, 3, 3, 4), b.random(4)))
    alone = litegpu.load(half, backend=backend, precision_loss_allowed=fp16).report
    assert (report.dispatches, report.weight_bytes) == (2 * alone.dispatches, alone.weight_bytes)


@one_backend
def test_without_fallback_an_operator_for_litert_is_an_error(backend, monkeypatch):
    monkeypatch.delitem(litegpu.ops.OPS, "HASHTABLE_LOOKUP")
    with pytest.raises(RuntimeError, match=r"litegpu: cpu_fallback is off.*HASHTABLE_LOOKUP \(litegpu lacks"):
        Delegated(split_model()[0], backend=backend, cpu_fallback=False)


def custom_model(name):
    b = GraphBuilder()
    x = b.op("ABS", b.input(b.random(2, 4)))
    return b.build(b.op("NEG", b.op(f"CUSTOM:{name}", x, shape=(2, 4)))), b.samples


@one_backend
def test_an_unknown_custom_operator_is_left_to_litert(backend):
    model = Delegated(custom_model("Unheard")[0], backend=backend)
    assert listed(model.delegate.report.gpu_ops) == [("ABS", 0), ("NEG", 2)]
    assert listed(model.delegate.report.cpu_ops) == [("Unheard", 1)]
    with pytest.raises(RuntimeError, match="unresolved custom op: Unheard"):
        model.interpreter.allocate_tensors()


@pytest.fixture
def register():
    before = dict(OPS)
    yield litegpu.register_op
    OPS.clear()
    OPS.update(before)


@one_backend
def test_a_registered_operator_runs_where_litert_has_none(backend, register):
    register("Halve", lambda inputs, options: [inputs[0] / 2])
    data, (x,) = custom_model("Halve")
    model = Delegated(data, backend=backend)
    assert_close(model([x]), [-np.abs(x) / 2])
    assert model.left == ["Halve"]


@one_backend
def test_what_the_device_cannot_run_is_left_with_its_reason(backend):
    b = GraphBuilder()
    x = b.input(b.random(3, 4))
    wide = b.op("CAST", b.op("ABS", x), dtype=np.float64)
    where = b.op("WHERE", b.op("LESS", x, 0.0, dtype=bool), shape=(1, 2), dtype=np.int64)
    words = b.op("GATHER", b.constant([b"no", b"yes"]), b.input([1, 0, 1]), shape=(3,))
    unique = b.op(
        "UNIQUE", b.op("RESHAPE", x, [-1]), shape=[(1,), (12,)], dtype=[np.float32, np.int32], idx_out_type=np.int32
    )
    data = b.build(wide, b.op("CAST", where, dtype=np.float32), words, *unique)
    model = Delegated(data, backend=backend)
    for sign in (1, -1):
        inputs = [b.samples[0] * sign, b.samples[1]]
        for got, want in zip(model(inputs), run_litert(data, inputs), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    reasons = {op.op: op.reason for op in model.delegate.report.cpu_ops}
    assert reasons.keys() == {"CAST", "UNIQUE", "GATHER"}
    assert "float64" in reasons["CAST"] and "data" in reasons["UNIQUE"] and "strings" in reasons["GATHER"]
    assert listed(model.delegate.report.gpu_ops) == [("ABS", 0), ("LESS", 2), ("WHERE", 3), ("RESHAPE", 5), ("CAST", 7)]


@one_backend
def test_constants_that_litert_reads_stay_with_it(backend):
    b = GraphBuilder()
    table, spare = half_weights(b, 2, 4), half_weights(b, 3)
    x = b.op("MUL", b.input(b.random(2, 4)), table)
    data = b.build(b.op("ADD", x, only_in_litert(b, table)), spare)
    model = Delegated(data, backend=backend)
    assert_close(model(b.samples), run_litert(data, b.samples))
    assert listed(model.delegate.report.cpu_ops) == [("DEQUANTIZE", 0), ("HASHTABLE_LOOKUP", 3)]


@one_backend
def test_partitions_with_nothing_to_run(backend):
    b = GraphBuilder()
    weights, x = half_weights(b, 4), b.input(b.random(2, 4))
    data = b.build(b.op("MUL", only_in_litert(b, x), weights))
    assert_close(Delegated(data, backend=backend)(b.samples), run_litert(data, b.samples))

    b = GraphBuilder()
    assert_close(Delegated(b.build(b.input(b.random(3))), backend=backend)(b.samples), b.samples)


@one_backend
def test_xnnpack_takes_what_is_left_across_resizes(backend, monkeypatch):
    monkeypatch.delitem(KERNELS, "LOGISTIC")
    b = GraphBuilder()
    weights = half_weights(b, 4, 4)
    x = b.op("FULLY_CONNECTED", b.input(b.random(1, 4), signature=(-1, 4)), weights, None)
    data = b.build(b.op("FULLY_CONNECTED", b.op("LOGISTIC", x), weights, None))
    model = Delegated(data, backend=backend)
    for rows in (1, 3, 1):
        inputs = [b.random(rows, 4)]
        assert_close(model(inputs), run_litert(data, inputs))
        assert listed(model.delegate.report.gpu_ops) == [("FULLY_CONNECTED", 1), ("FULLY_CONNECTED", 3)]
        assert model.left == ["LOGISTIC"]
    assert [op["op_name"] for op in model.interpreter._get_ops_details()].count("DELEGATE") == 3


@one_backend
def test_a_loop_whose_value_grows(backend):
    def body(b, count, limit, x):
        return [b.op("ADD", count, 1), limit, b.op("CONCATENATION", x, b.op("NEG", x))]

    b = GraphBuilder()
    data = b.build(call(b, "WHILE", [counts_to_limit, body], b.constant(0), b.input(0), b.input(b.random(4)))[2])
    model = Delegated(data, backend=backend, cpu_fallback=False)
    for trips in (3, 1):
        inputs = [np.int32(trips), b.random(4)]
        assert_close(model(inputs), run_litert(data, inputs))


@one_backend
def test_a_branch_that_is_meant_for_other_shapes(backend):
    def padded(b, x):
        missing = b.op("SUB", 5, b.op("SHAPE", x, dtype=np.int32, out_type=np.int32))
        return b.op("PAD", x, b.op("MUL", b.op("RESHAPE", missing, [1, 1]), [[0, 1]]), shape=(5,))

    b = GraphBuilder()
    branches = [padded, lambda b, x: b.op("SLICE", x, [0], [5])]
    data = b.build(call(b, "IF", branches, b.input(True), b.input(b.random(5), signature=(-1,))))
    model, x = Delegated(data, backend=backend, cpu_fallback=False), b.random(7)
    assert_close(model([False, x]), [x[:5]], 0)
    with pytest.raises(RuntimeError, match="PAD"):
        model([True, x])
    assert_close(model([True, x[:3]]), [np.pad(x[:3], (0, 2))], 0)


@one_backend
def test_without_a_gpu_litert_runs_everything(backend, monkeypatch):
    monkeypatch.setattr(engine, "start_device", lambda *args: HostContext())
    data, inputs = split_model()
    model = Delegated(data)
    assert_close(model(inputs), run_litert(data, inputs))
    report = model.delegate.report
    assert (report.device, report.gpu_ops, len(report.cpu_ops)) == (None, [], 4)


def test_resizing_carries_shape_values_across_partitions(backend):
    b = GraphBuilder()
    x = b.input(b.random(2, 1, 4), signature=(2, -1, 4))
    shape = b.op("REVERSE_V2", b.op("SHAPE", x, dtype=np.int32, out_type=np.int32), [0])
    data = b.build(b.op("RESHAPE", b.op("NEG", only_in_litert(b, b.op("ABS", x))), shape, shape=(4, 1, 2)))
    model = Delegated(data, backend=backend)
    for width in (3, 1, 3):
        inputs = [b.random(2, width, 4)]
        model.interpreter.resize_tensor_input(0, inputs[0].shape, strict=True)
        model.interpreter.allocate_tensors()
        assert model.interpreter.get_output_details()[0]["shape"].tolist() == [4, width, 2]
        assert_close(model(inputs), run_litert(data, inputs))
    assert listed(model.delegate.report.gpu_ops) == [("ABS", 2), ("NEG", 4), ("RESHAPE", 5)]


@one_backend
def test_more_shapes_than_are_kept(backend):
    b = GraphBuilder()
    x = b.input(b.random(2, 1), signature=(2, -1))
    shape = b.op("REVERSE_V2", b.op("SHAPE", x, dtype=np.int32, out_type=np.int32), [0])
    data = b.build(b.op("RESHAPE", only_in_litert(b, x), shape, shape=(1, 2)))
    model = Delegated(data, backend=backend)
    for width in [*range(1, 13), 1]:
        inputs = [b.random(2, width)]
        assert_close(model(inputs), run_litert(data, inputs))


@one_backend
def test_shapes_that_come_from_an_input(backend):
    b = GraphBuilder()
    padded = b.op("PAD", b.op("ABS", b.input(b.random(2, 3))), b.input([[0, 0], [1, 2]]), shape=(2, 1))
    data = b.build(b.op("NEG", only_in_litert(b, padded)), padded)
    model = Delegated(data, backend=backend)
    for after in (2, 300, 2, 0):
        inputs = [b.random(2, 3), np.array([[0, 0], [1, after]], np.int32)]
        assert_close(model(inputs), run_litert(data, inputs))
    assert model.left == ["HASHTABLE_LOOKUP"]


@one_backend
def test_placeholder_shapes_need_not_fit(backend):
    b = GraphBuilder()
    x = b.input(b.random(1, 1, 1, 4), signature=(1, -1, -1, 4))
    data = b.build(b.op("SPACE_TO_DEPTH", x, block_size=2, shape=(1, 1, 1, 16)))
    inputs = [b.random(1, 4, 2, 4)]
    assert_close(Delegated(data, backend=backend, cpu_fallback=False)(inputs), run_litert(data, inputs))


@one_backend
def test_an_input_may_be_empty_for_a_while(backend):
    b = GraphBuilder()
    data = b.build(b.op("CONCATENATION", b.input(b.random(0, 4), signature=(-1, 4)), b.input(b.random(1, 4))))
    model = Delegated(data, backend=backend, cpu_fallback=False)
    for rows in (0, 2, 0):
        inputs = [b.random(rows, 4), b.random(1, 4)]
        assert_close(model(inputs), [np.concatenate(inputs)])


@one_backend
def test_signatures_share_their_weights(backend):
    weights, graphs = GraphBuilder().random(8, 16), {}
    for key, op in (("plain", "NEG"), ("positive", "ABS")):
        b = GraphBuilder()
        x = b.input(b.random(1, 16), signature=(-1, 16))
        graphs[key] = b.graph(b.op(op, b.op("FULLY_CONNECTED", x, weights, None)))
    signatures = {key: Signature(g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for key, g in graphs.items()}
    model = Delegated(write_model(ModelDef(list(graphs.values()), signatures)), backend=backend, cpu_fallback=False)
    plain, positive = (model.interpreter.get_signature_runner(key) for key in graphs)
    x = b.random(1, 16)
    assert_close(plain(x=x)["y"], -x @ weights.T)
    first = model.delegate.report.weight_bytes
    assert_close(positive(x=x)["y"], np.abs(x @ weights.T))
    report = model.delegate.report
    assert 0 < report.weight_bytes == first
    assert [(op.subgraph, op.index) for op in report.gpu_ops] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    x = b.random(3, 16)
    assert_close(positive(x=x)["y"], np.abs(x @ weights.T))


@one_backend
@pytest.mark.parametrize(
    "name",
    [
        *("while", "while_nested", "if_else", "variables", "fully_connected_blockwise", "conv_2d_int4", "rnn_sequence"),
        *(
            "stablehlo_arithmetic",
            "stablehlo_case",
            "stablehlo_gather",
            "stablehlo_pad_and_dilate",
            "hadamard_rotation",
        ),
    ],
)
def test_cases_without_fallback(name, backend):
    data, inputs = CASES[name].make()
    model = Delegated(data, backend=backend, cpu_fallback=False)
    for want in judge(data, inputs, 3):
        assert_close(model(inputs), want)
    assert model.delegate.report.gpu_ops and not model.left


@one_backend
@pytest.mark.parametrize("name", ["stablehlo_scatter", "reduce_window"])
def test_operators_with_a_region_are_left_to_litert(name, backend):
    data, inputs = CASES[name].make()
    model = Delegated(data, backend=backend)
    assert_close(model(inputs), run_litert(data, inputs))
    assert set(model.left) & {"STABLEHLO_SCATTER", "STABLEHLO_REDUCE_WINDOW"}


def rnn(b, x, state):
    return b.op("RNN", x, b.random(4, 4) / 2, b.random(4, 4) / 2, b.random(4), state, fused_activation_function="TANH")


@one_backend
@pytest.mark.parametrize("split", [False, True])
def test_a_variable_tensor_with_several_users_keeps_their_order(split, backend):
    b = GraphBuilder()
    x, state = b.input(b.random(2, 4)), b.variable((2, 4), np.float32)
    data = b.build(rnn(b, only_in_litert(b, x) if split else x, state), rnn(b, x, state), b.op("ABS", x))
    model, reference = Delegated(data, backend=backend), LiteRT(data)
    for reset in (False, True, False):
        assert_close(model(b.samples), reference(b.samples))
        np.testing.assert_allclose(
            *(each.interpreter.get_tensor(state_index(data)) for each in (model, reference)), atol=1e-5
        )
        for each in (model, reference) if reset else ():
            each.interpreter.reset_all_variables()
    assert split or not model.left


def state_index(data):
    return next(tensor.index for tensor in read_model(data).subgraphs[0].tensors if tensor.is_variable)


@one_backend
@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
def test_each_operator_alone_when_litert_preserves_all_tensors(backend):
    data, inputs = split_model()
    model = Delegated(data, backend=backend)
    model.interpreter = Interpreter(
        model_content=data, experimental_delegates=[model.delegate], experimental_preserve_all_tensors=True
    )
    assert_close(model(inputs), run_litert(data, inputs))


def test_a_failure_on_the_device_reaches_the_caller(backend):
    b = GraphBuilder()
    table = b.random(5, 4)
    model = Delegated(b.build(b.op("GATHER", table, b.input([0, 4]))), backend=backend, cpu_fallback=False)
    with pytest.raises(RuntimeError, match=r"litegpu: .*GATHER"):
        model([np.array([0, 5], np.int32)])
    assert_close(model([np.array([3, 1], np.int32)]), [table[[3, 1]]])


@one_backend
def test_shapes_that_do_not_fit_reach_the_caller(backend):
    data, inputs = split_model()
    model = Delegated(data, backend=backend)
    with pytest.raises(RuntimeError, match=r"litegpu: CONV_2D \(operator 1\)"):
        model([np.zeros((2, 5, 5, 3), np.float32)])
    with pytest.raises(RuntimeError, match="not ready"):
        model.interpreter.invoke()
    assert_close(model(inputs), run_litert(data, inputs))


@one_backend
@pytest.mark.parametrize("method", ["__init__", "prepare", "invoke"])
@pytest.mark.parametrize("kind", [litegpu.DeviceError, KeyboardInterrupt])
def test_any_exception_becomes_litert_s_error(method, kind, backend, monkeypatch):
    message = "100%s %n " + "long " * 500 + "end"

    def fail(*args):
        raise kind(message)

    monkeypatch.setattr(partition.Partition, method, fail)
    data, inputs = split_model()
    with pytest.raises(RuntimeError) as caught:
        Delegated(data, backend=backend)(inputs)
    assert message in str(caught.value)


@one_backend
def test_an_interrupt_that_is_pending_when_litert_calls_fails_the_call(backend, request):
    data, inputs = split_model()
    model = Delegated(data, backend=backend)
    want = model(inputs)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, previous))
    # With no Python between the two calls, the delegate's callback is the first to see the signal.
    calls = [_thread.interrupt_main, partial(model.interpreter._interpreter.Invoke, 0)]
    with pytest.raises(RuntimeError, match="litegpu: KeyboardInterrupt"):
        list(map(methodcaller("__call__"), calls))
    del calls
    assert_close(model(inputs), want)


def test_wrong_arguments():
    with pytest.raises(litegpu.DeviceError, match="unknown backend 'metal'"):
        litegpu.Delegate(backend="metal")
    with pytest.raises(litegpu.InputError, match="unknown option 'fp16'"):
        litegpu.Delegate(fp16=True)
    with pytest.raises(litegpu.InputError, match=r"must be a litegpu\.Options"):
        litegpu.Delegate("model.tflite")


@one_backend
def test_buffers_are_mapped_once(backend, monkeypatch):
    data, inputs = split_model()
    model = Delegated(data, backend=backend)
    want = model(inputs)
    monkeypatch.setattr(partition, "bytes_at", None)
    monkeypatch.setattr(partition.Subgraph, "shape", None)
    assert_close(model(inputs), want)


@one_backend
@pytest.mark.parametrize("first", [0, 0.5])
def test_a_first_state_that_is_stored_as_halves(first, backend):
    b = GraphBuilder()
    state = b.op("DEQUANTIZE", np.full((2, 4), first, np.float16), dtype=np.float32)
    state.is_variable = True
    data = b.build(rnn(b, b.input(b.random(2, 4)), state))
    want = list(map(LiteRT(data), [b.samples] * 2))
    assert not np.allclose(*want)
    assert_close(list(map(Delegated(data, backend=backend, cpu_fallback=False), [b.samples] * 2))[1], want[1])
    if first:
        with pytest.raises(litegpu.UnsupportedError, match="starts from other values than zeros"):
            litegpu.load(data, backend=backend)
        return
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for outputs in want:
            assert_close(model(*b.samples), outputs)
