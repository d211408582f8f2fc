"""Plugins with only passes or kernels, which serve every backend."""

import json

import numpy as np
import pytest
from delegated import Delegated
from support import child
from support.models import dense

import litegpu
from litegpu.plugin import Unsupported, hookimpl, register_backend, unregister_backend
from litegpu.runtime import fitting
from litegpu.testing import GraphBuilder, assert_close

DOUBLING = """
from litegpu.plugin import hookimpl, register_op

register_op("Twice", lambda inputs, options: [2 * inputs[0]], shapes=lambda shapes, options: shapes)

def twice(emitter, node):
    args = {"src": emitter.read(node.input(0)), "dst": emitter.write(node.output)}
    emitter.emit("twice", "args.dst.Write(2.0f * args.src.Read(GROUP_ID), GROUP_ID);", args, node.output.size, 1)

@hookimpl
def litegpu_kernels():
    return {"CUSTOM:Twice": twice}
"""


def doubling_model():
    b = GraphBuilder()
    return b.build(b.op("ABS", b.op("CUSTOM:Twice", b.input(b.random(9)), shape=(9,)))), b.samples[0]


@pytest.fixture
def register():
    names = []

    def add(name, **hooks):
        names.append(register_backend(type(name, (), {k: staticmethod(hookimpl(f)) for k, f in hooks.items()})))

    yield add
    for name in names:
        unregister_backend(name)


@pytest.fixture
def doubling(register, monkeypatch):
    monkeypatch.setitem(litegpu.ops.OPS, "CUSTOM:Twice", None)
    scope = {}
    exec(DOUBLING, scope)
    register("doubling", litegpu_kernels=scope["litegpu_kernels"])
    return scope["twice"]


def test_a_kernel_has_int64_as_ints_and_never_gets_a_cut_one(backend, register):
    def negate(emitter, node):
        args = {"src": emitter.read(node.input(0)), "dst": emitter.write(node.output)}
        emitter.emit("negate", "args.dst.Write4(-args.src.Read4(0), 0);", args, 1, 1)

    register("negating", litegpu_kernels=lambda: {"NEG": negate})
    b = GraphBuilder()
    with litegpu.load(b.build(b.op("NEG", b.input(np.array([1, -2, 0, 2**31 - 1])))), backend=backend) as model:
        assert_close(model(*b.samples), [-b.samples[0]])
        with pytest.raises(litegpu.InputError, match="32 bits"):
            model(b.samples[0] + 1)


def test_a_kernel_for_a_custom_operator(backend, doubling):
    data, x = doubling_model()
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(x), [abs(2 * x)], 0)
    assert_close(Delegated(data, backend=backend, cpu_fallback=False)([x]), [abs(2 * x)], 0)


def test_one_that_declines_leaves_the_node_to_the_next(backend, doubling, register):
    def declines(emitter, node):
        doubling(emitter, node)
        raise Unsupported("on second thoughts")

    register("a_first", litegpu_kernels=lambda: {"CUSTOM:Twice": declines})
    with litegpu.load(doubling_model()[0], backend=backend, cpu_fallback=False) as model:
        assert [each.name for each in model._runner.latest.replays[0].dispatches].count("twice") == 1


def test_a_pass(backend, register):
    def abs_as_neg(graph):
        return graph.with_nodes([node.like(op="NEG") for node in graph.nodes])

    b = GraphBuilder()
    data = b.build(b.op("ABS", b.input(b.random(9))))
    litegpu.load(data, backend=backend).close()
    register("negating", litegpu_passes=lambda: [abs_as_neg])
    with litegpu.load(data, backend=backend) as model:
        assert_close(model(*b.samples), [-b.samples[0]], 0)


@pytest.mark.cached_plans
def test_other_models_plans_are_still_cached(backend, doubling, monkeypatch, tmp_path):
    litegpu.load(dense(), backend=backend, cache_dir=tmp_path).close()
    monkeypatch.setattr(fitting, "compile_graph", pytest.fail)
    litegpu.load(dense(), backend=backend, cache_dir=tmp_path).close()


@pytest.mark.in_turn
def test_an_installed_one_needs_no_import_and_can_be_disabled(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doubling.py").write_text(DOUBLING)
    (tmp_path / "doubling-1.dist-info").mkdir()
    (tmp_path / "doubling-1.dist-info/METADATA").write_text("Name: doubling\nVersion: 1\n")
    (tmp_path / "doubling-1.dist-info/entry_points.txt").write_text("[litegpu]\ndoubling = doubling\n")
    (tmp_path / "model.tflite").write_bytes(doubling_model()[0])
    done = child.python("-m", "litegpu", "verify", "model.tflite", "--backend", backend)
    assert done.returncode == 0, done.stdout + done.stderr
    check = ("-m", "litegpu", "check", "model.tflite", "--backend", backend, "--json")
    assert [op["op"] for op in json.loads(child.python(*check).stdout)["gpu_ops"]] == ["Twice", "ABS"]
    assert "Custom operators: Twice" in child.python(*check, LITEGPU_DISABLE="doubling").stderr
