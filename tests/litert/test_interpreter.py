"""The same scripts run on LiteRT's interpreter and on litegpu's, and must see the same."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter as LiteRT
from ai_edge_litert.interpreter import OpResolverType
from conftest import BACKENDS

import litegpu
from litegpu.device.processor import HostContext
from litegpu.graph import ModelDef, Signature
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model, write_model

# LiteRT's own kernels: XNNPACK adds nothing to what a script can see.
PLAIN = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
QUICKEST = BACKENDS[-1]


def attempt(function, *args, **named):
    """The result, or the error."""
    try:
        return function(*args, **named)
    except (ValueError, RuntimeError, TypeError) as error:
        # LiteRT takes a traceback that holds it for a view of its memory.
        return error.with_traceback(None)


def assert_same(got, want, where):
    if isinstance(want, Exception):
        assert isinstance(got, type(want)) and isinstance(got, litegpu.Error), f"{where}: {got!r} for {want!r}"
        assert type(pickle.loads(pickle.dumps(got))) is type(got)
        return
    assert type(got) is type(want), f"{where}: {got!r} for {want!r}"
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for position, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    elif isinstance(want, np.ndarray | np.generic):
        assert_close(got, want, quantized=want.dtype.itemsize == 1, atol=1e-6, name=where)
    else:
        assert got == want, where


def compare(script, data, backend=QUICKEST, **arguments):
    """`script` takes an interpreter and yields what it sees."""
    arguments = {"model_content": data, **PLAIN, **arguments}
    want = list(script(LiteRT(**arguments)))
    with litegpu.Interpreter(**arguments, options=litegpu.Options(backend=backend)) as interpreter:
        assert_same(list(script(interpreter)), want, "step")
    assert want


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def small():
    """Tensors: 0 x[?, 4], 1 a scalar that is passed through, 2 a constant, 3 the sum, 4 the output."""
    b = GraphBuilder()
    x, scalar = b.input(b.random(1, 4), signature=(-1, 4)), b.input(np.int32(0))
    return b.build(b.op("TANH", b.op("ADD", x, b.random(4))), scalar)


def file_details(interpreter, data, subgraph=0):
    # LiteRT's kernels append scratch tensors to the file's.
    return interpreter.get_tensor_details(subgraph)[: len(read_model(data).subgraphs[subgraph].tensors)]


def test_everyday_script(backend):
    b = GraphBuilder()
    x = b.input(b.random(1, 6, 6, 3))
    y = b.op("CONV_2D", x, b.random(5, 3, 3, 3), b.random(5), fused_activation_function="RELU")
    data = b.build(b.op("RESHAPE", y, [-1, 5]), y, y)

    def script(it):
        yield it.get_input_details(), it.get_output_details(), it.num_subgraphs()
        # The file leaves no axis open, and LiteRT takes other shapes all the same.
        for shape in [(1, 6, 6, 3), (2, 5, 7, 3), (1, 6, 6, 3)]:
            it.resize_tensor_input(0, shape)
            yield it.get_input_details(), it.get_output_details()
            it.allocate_tensors()
            yield it.get_output_details(), file_details(it, data)
            kept = []
            for seed in range(2):
                value = noise(*shape, seed=seed)
                it.set_tensor(0, value)
                value[...] = 0
                it.invoke()
                kept += [it.get_tensor(detail["index"]) for detail in it.get_output_details()]
            yield kept, it.get_tensor(0)

    compare(script, data, backend)


def test_calls_out_of_order_and_bad_arguments():
    x = noise(1, 4)

    def script(it):
        yield attempt(it.set_tensor, 0, x), attempt(it.get_tensor, 0), attempt(it.get_tensor, 4)
        yield attempt(it.tensor(0)), attempt(it.invoke), it.get_tensor(2), it.reset_all_variables()
        it.allocate_tensors()
        for value in (x.astype(np.float64), x.tolist(), x[0], x[:, :2], None, [list(x[0])], x[:, ::-1]):
            yield attempt(it.set_tensor, 0, value)
        for index in (99, -1, "a", 0.0, None):
            yield attempt(it.set_tensor, index, x), attempt(it.get_tensor, index), attempt(it.tensor(index))
        yield attempt(it.set_tensor, 1, 3), it.set_tensor(np.int64(1), np.int32(3))
        yield attempt(it.get_tensor, 0, 5), attempt(it.get_tensor_details, 3)
        yield it.get_signature_list(), attempt(it.get_signature_runner), attempt(it.get_signature_runner, "a")
        it.invoke()
        yield it.get_tensor(4), it.get_tensor(1), it.tensor(1)()
        # Neither changes anything.
        it.resize_tensor_input(0, [1, 4])
        it.allocate_tensors()
        yield it.get_tensor(4), it.get_tensor(0)

    compare(script, small())


def test_resizing():
    def script(it):
        it.allocate_tensors()
        it.set_tensor(1, np.int32(7))
        for arguments in [(0, [2, 5], True), (0, [2, 4, 1], True), (99, [2, 4]), (0, [[2, 4]]), (0, 3)]:
            yield attempt(it.resize_tensor_input, *arguments)
        it.resize_tensor_input(0, [2, 4], strict=True)
        yield attempt(it.invoke), attempt(it.set_tensor, 0, noise(2, 4)), attempt(it.get_tensor, 0)
        # Scripts often resize the output too.
        it.resize_tensor_input(4, [2, 4])
        yield it.get_output_details()
        it.resize_tensor_input(0, [2, 5])
        yield attempt(it.allocate_tensors), attempt(it.invoke)
        for shape in [(3, 2, 4), (4,), (2, 1), (0, 4)]:
            it.resize_tensor_input(0, np.array(shape))
            it.allocate_tensors()
            it.set_tensor(0, noise(*shape))
            it.invoke()
            yield it.get_input_details(), it.get_output_details(), it.get_tensor(4)
        yield attempt(it.resize_tensor_input, 2, [8]), attempt(it.resize_tensor_input, 0, [-1, 4])

    compare(script, small())


def test_views_are_the_tensors_memory_and_block_calls_while_held():
    def script(it):
        source, result = it.tensor(0), it.tensor(4)
        for batch in (1, 3):
            it.resize_tensor_input(0, [batch, 4])
            it.allocate_tensors()
            source()[...] = noise(batch, 4)
            it.invoke()
            yield result().copy(), it.tensor(2)().copy()
        row = result()[1:][0]
        yield attempt(it.invoke), attempt(it.allocate_tensors), attempt(it.resize_tensor_input, 0, [1, 4])
        del row
        yield it.invoke()

    compare(script, small())


@pytest.mark.parametrize("name", ["lstm_sequence", "rnn_one_step"])
def test_variable_tensors(name):
    data, inputs = CASES[name].make()
    states = [tensor.index for tensor in read_model(data).subgraphs[0].tensors if tensor.is_variable]

    def step(it):
        it.set_tensor(0, inputs[0])
        it.invoke()
        return [it.get_tensor(index) for index in [it.get_output_details()[0]["index"], *states]]

    def script(it):
        yield attempt(it.get_tensor, states[0])
        it.allocate_tensors()
        yield step(it), step(it)
        it.allocate_tensors()
        yield step(it)
        it.reset_all_variables()
        yield it.get_tensor(states[0]), step(it)
        it.set_tensor(states[0], it.get_tensor(states[0]) + 1)
        it.tensor(states[-1])()[0] = 0.5
        yield step(it)
        it.resize_tensor_input(0, [1])
        it.resize_tensor_input(0, inputs[0].shape)
        it.allocate_tensors()
        yield step(it)

    compare(script, data)


@pytest.mark.parametrize("device", [True, False])
def test_variable_tensors_follow_a_new_batch(device, monkeypatch):
    if not device:
        monkeypatch.setattr("litegpu.runtime.engine.start_device", lambda *arguments: HostContext())
    data, (x,) = CASES["lstm_sequence"].make()
    states = [tensor for tensor in read_model(data).subgraphs[0].tensors if tensor.is_variable]

    def script(it):
        for factor in (1, 2, 1):
            it.resize_tensor_input(0, [len(x) * factor, *x.shape[1:]])
            for state in states:
                it.resize_tensor_input(state.index, [state.shape[0] * factor, state.shape[1]])
            it.allocate_tensors()
            for _ in range(2):
                it.set_tensor(0, np.concatenate([x, -x][:factor]))
                it.invoke()
            yield [it.get_tensor(index) for index in [it.get_output_details()[0]["index"], states[0].index]]

    compare(script, data)


def test_variable_tensors_stay_on_the_device(backend, monkeypatch):
    data, inputs = CASES["lstm_sequence"].make()
    with litegpu.Interpreter(model_content=data, options=litegpu.Options(backend=backend)) as it:
        it.allocate_tensors()
        it.set_tensor(0, inputs[0])
        it.invoke()
        first = it.get_tensor(it.get_output_details()[0]["index"])
        for crossing in ("read", "write"):
            monkeypatch.delattr(type(it._engine.variables), crossing)
        it.invoke()
        assert not np.allclose(it.get_tensor(it.get_output_details()[0]["index"]), first)
        (replay,) = it._main.runner.latest.replays
        assert len(replay.job.uploads) == len(replay.job.downloads) == 1


def test_resource_variables_outlive_a_reset():
    data, inputs = CASES["variables"].make()

    def script(it):
        it.allocate_tensors()
        for _ in range(3):
            it.set_tensor(0, inputs[0])
            it.invoke()
            yield [it.get_tensor(detail["index"]) for detail in it.get_output_details()]
            it.reset_all_variables()

    compare(script, data)


def test_shapes_that_depend_on_the_data():
    b = GraphBuilder()
    data = b.build(b.op("WHERE", b.input(np.ones((2, 3), bool)), dtype=np.int64, shape=(1, 2)))

    def script(it):
        it.allocate_tensors()
        yield attempt(it.get_tensor, 1)
        for limit in (0.0, 0.5):
            it.set_tensor(0, noise(2, 3) < limit)
            it.invoke()
            yield it.get_tensor(1), it.get_output_details()

    compare(script, data)


def test_strings():
    b = GraphBuilder()
    data = b.build(b.input(np.array([b"ab", b"c"], object)))

    def script(it):
        it.allocate_tensors()
        for value in (np.array(["x", "é"]), np.array([b"yy", b""], object)):
            it.set_tensor(0, value)
            it.invoke()
            yield it.get_tensor(0).tolist(), it.get_input_details()

    compare(script, data)


def test_preserved_intermediates():
    b = GraphBuilder()
    x = b.op("QUANTIZE", b.input(b.random(2, 6)), dtype=np.int8, quant=quantization(0.03, 2))
    y = b.op("DEQUANTIZE", b.op("ADD", x, x, quant=quantization(0.07, -3)), dtype=np.float32)
    data = b.build(b.op("ADD", b.op("ABS", b.op("MUL", y, 0.0)), b.op("NEG", b._inputs[0])))

    def script(it):
        it.allocate_tensors()
        it.set_tensor(0, b.samples[0])
        it.invoke()
        floats = it.get_tensor(3)
        yield [it.get_tensor(detail["index"]) for detail in file_details(it, data) if detail["index"] != 3]
        np.testing.assert_allclose(floats, (it.get_tensor(2) + np.float32(3)) * 0.07, rtol=1e-6)

    compare(script, data, experimental_preserve_all_tensors=True)


def two_signatures():
    graphs, signatures = [], {}
    for key, op in (("sum", "ADD"), ("product", "MUL")):
        b = GraphBuilder()
        x, y = b.input(b.random(1, 4), signature=(-1, 4)), b.input(b.random(4))
        result = b.op(op, x, y)
        negated = b.op("NEG", result)
        graphs.append(b.graph(result, negated))
        signatures[key] = Signature(graphs[-1], {"z": x, "self_": y}, {"plain": result, "negated": negated})
    return write_model(ModelDef(graphs, signatures))


def test_signatures():
    data = two_signatures()

    def script(it):
        yield it.get_signature_list(), attempt(it.get_signature_runner), attempt(it.get_signature_runner, "")
        yield it._get_full_signature_list()
        for key in ("product", "sum"):
            run = it.get_signature_runner(key)
            yield run.get_input_details(), run.get_output_details()
            yield [run(z=noise(batch, 4), self_=noise(4)) for batch in (3, 1, 3)]
            yield run.get_input_details(), run.get_output_details()
            yield attempt(run, z=noise(1, 4)), attempt(run, z=noise(1, 4), other=noise(4))
            yield attempt(run, z=noise(3, 4).astype(np.float64), self_=noise(4))
            yield attempt(run, z=noise(1, 5), self_=noise(4)), run(z=noise(2, 4), self_=noise(4))
        # The first signature is the main graph.
        yield it.get_input_details(), it.get_tensor(2), it.get_tensor(2, 1), file_details(it, data, 1)

    compare(script, data)


def test_a_signature_runner_keeps_its_interpreter_open():
    options = litegpu.Options(backend=QUICKEST)
    run = litegpu.Interpreter(model_content=two_signatures(), options=options).get_signature_runner("sum")
    gc.collect()
    assert_close(run(z=noise(1, 4), self_=noise(4))["plain"], noise(1, 4) + noise(4))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["conv_2d_int4", "fully_connected_blockwise", "variables_quantized", "while_nested"])
def test_details_and_constants(name, compress):
    data, _ = CASES[name].make()
    graphs = read_model(data).subgraphs

    def script(it):
        yield it._get_ops_details(), attempt(it._get_op_details, 999), it.experimental_compress_quantization_zero_points
        for number, graph in enumerate(graphs):
            yield file_details(it, data, number), it._get_tensor_details(0, number)
            yield [it.get_tensor(t.index, number).tolist() for t in graph.tensors if t.is_constant]

    compare(script, data, experimental_compress_quantization_zero_points=compress)


@pytest.mark.parametrize(
    "name", ["mp_face_detection_full_range_sparse", "mobilenet_v2_uint8", "toy_llm_kv_cache", "tiny_kws_int8"]
)
def test_details_of_real_files(shared, name):
    data = (shared / "models" / "published" / f"{name}.tflite").read_bytes()
    compare(lambda it: [it.get_signature_list(), file_details(it, data), it._get_ops_details()], data)


@pytest.mark.sweep
def test_details_of_every_file_before_and_after_allocation(shared):
    for path in sorted((shared / "models").glob("[pc]*/*.tflite")):
        data = path.read_bytes()

        def script(it, data=data):
            yield it.get_signature_list(), file_details(it, data)
            it.allocate_tensors()
            yield it.get_input_details(), it.get_output_details()

        compare(script, data, experimental_op_resolver_type=OpResolverType.AUTO)


def test_constructor(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(small())
    for arguments in [
        {},
        {"model_path": path, "model_content": small()},
        {"model_path": tmp_path / "missing"},
        {"model_content": b"abc" * 30},
        {"model_content": "text"},
        {"model_path": path, "num_threads": 0},
        {"model_path": path, "num_threads": 1.5},
        {"model_path": path, "experimental_op_resolver_type": "fast"},
    ]:
        want = attempt(LiteRT, **arguments)
        assert isinstance(want, Exception)
        assert_same(attempt(litegpu.Interpreter, **arguments), want, str(arguments))

    options = litegpu.Options(backend=QUICKEST)
    with pytest.warns(UserWarning, match="ignores experimental_delegates"):
        interpreter = litegpu.Interpreter(path, None, [object()], 4, options=options)
    want = LiteRT(path).get_input_details()
    path.unlink()
    interpreter.allocate_tensors()
    assert_same(interpreter.get_input_details(), want, "details")


def test_an_unknown_operator_fails_at_allocation():
    b = GraphBuilder()
    data = b.build(b.op("CUSTOM:Mystery", b.input(b.random(2)), shape=(2,)))
    compare(lambda it: [it.get_input_details(), attempt(it.allocate_tensors)], data)
    with pytest.raises(litegpu.UnsupportedError, match="Mystery"):
        litegpu.Interpreter(model_content=data).allocate_tensors()


def test_report_and_close():
    options = litegpu.Options(backend=QUICKEST, cpu_fallback=False)
    interpreter = litegpu.Interpreter(model_content=small(), options=options)
    assert interpreter.report.device.backend == QUICKEST
    context = interpreter._engine.context
    gc.collect()
    before = set(context.alive)
    interpreter.allocate_tensors()
    assert [op.op for op in interpreter.report.gpu_ops] == ["ADD", "TANH"] and context.alive > before
    interpreter.close()
    assert context.alive <= before and interpreter.report.dispatches == 1
    for call in (interpreter.invoke, interpreter.allocate_tensors, interpreter.tensor(0)):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_it_needs_no_litert(tmp_path):
    (tmp_path / "model.tflite").write_bytes(small())
    script = f"""
import sys
sys.modules["ai_edge_litert"] = None
import litegpu
from litegpu.device.processor import HostContext
it = litegpu.Interpreter("model.tflite", options=litegpu.Options(backend={QUICKEST!r}))
it.allocate_tensors()
it.invoke()
assert it.get_tensor(4).any()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path, check=True)
