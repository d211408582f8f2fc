"""A plugin's own graph passes and kernels, and the manual of the plugin API."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu import plugin
from litegpu.backend.choice import find_devices
from litegpu.ops import OPS
from litegpu.plugin import Backend, GpuInfo, SharedArray, Unsupported, hookimpl, register_backend, unregister_backend
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "plugins.md").read_text()


@pytest.fixture
def extended(backend):
    """Registers the backend's devices again, with a pass or kernels."""

    def register(passes=(), kernels=None):
        class Plugin:
            @hookimpl
            def litegpu_backend(self):
                return Backend("extended", 1)

            @hookimpl
            def litegpu_adapters(self):
                return [entry.adapter for entry in find_devices(backend)]

            @hookimpl
            def litegpu_passes(self, info):
                return passes

            @hookimpl
            def litegpu_kernels(self, info):
                return kernels

        return register_backend(Plugin())

    yield register
    unregister_backend("extended")


def from_manual(name):
    scope = dict(vars(plugin))
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if f"def {name}(" in block]
    exec(source, scope)
    return scope[name]


def kernel_names(model):
    return [each.name for replay in model._runner.latest.replays for each in replay.dispatches]


def test_a_pass_sees_known_shapes_and_only_its_own_backends_graphs(backend, extended):
    seen = []

    def watch(graph):
        seen.append([(node.op, node.output.shape) for node in graph.nodes])
        return graph

    b = GraphBuilder()
    data = b.build(b.op("SQUARE", b.input(b.random(1, 5), signature=(-1, 5))))
    x = b.random(3, 5)
    name = extended([from_manual("square_as_product"), watch])
    with litegpu.load(data, backend=name, cpu_fallback=False) as model:
        assert_close(model(x), [x * x])
        assert [op.op for op in model.report.gpu_ops] == ["SQUARE"]
    litegpu.load(data, backend=backend).close()
    assert seen == [[("MUL", (1, 5))], [("MUL", (3, 5))]]


def test_an_own_kernel_comes_first_and_may_decline(extended):
    b = GraphBuilder()
    floats, ints = b.random(3, 50), np.arange(-3, 4, dtype=np.int32)
    data = b.build(b.op("RELU", b.op("NEG", b.input(floats))), b.op("NEG", b.input(ints)))
    name = extended(kernels={"NEG": from_manual("negate")})
    for half in (False, True):
        with litegpu.load(data, backend=name, cpu_fallback=False, precision_loss_allowed=half) as model:
            assert_close(model(floats, ints), [np.maximum(-floats, 0), -ints], 1e-3 if half else 0)
            assert kernel_names(model).count("negate") == 1


def test_an_own_kernel_of_several_dispatches_with_constants_and_shared_memory(extended):
    def mirror_and_scale(emitter, node):
        between = emitter.scratch((2, 4))
        mirror = "row[LOCAL_ID] = args.src.Read(LOCAL_ID); BARRIER; args.dst.Write(row[7 - LOCAL_ID], LOCAL_ID);"
        args = {"src": emitter.read(node.input(0)), "dst": emitter.write(between)}
        emitter.emit("mirror", mirror, args, 1, 8, [SharedArray("float", "row", 8)])
        scale = "args.dst.Write4(args.src.Read4(GROUP_ID, 0) * args.scales.Read(0) + args.shift, GROUP_ID, 0);"
        args = {"src": emitter.read(between), "dst": emitter.write(node.output, (2, 4)), "shift": 0.5}
        emitter.emit("scale", scale, {**args, "scales": emitter.linear([1, 2, 3, 4])}, 2, 1)

    def gives_up(emitter, node):
        mirror_and_scale(emitter, node)
        raise Unsupported("on second thoughts")

    b = GraphBuilder()
    x = b.random(8)
    data = b.build(b.op("ABS", b.input(x)))
    with litegpu.load(data, backend=extended(kernels={"ABS": mirror_and_scale})) as model:
        assert_close(model(x), [x[::-1] * np.float32([1, 2, 3, 4] * 2) + 0.5], 1e-6)
        assert kernel_names(model) == ["mirror", "scale"]
    with litegpu.load(data, backend=extended(kernels={"ABS": gives_up})) as model:
        assert_close(model(x), [np.abs(x)], 0)
        assert model.report.dispatches == 1


def test_an_own_kernel_for_a_custom_operator(extended):
    b = GraphBuilder()
    with mock.patch.dict(OPS):
        litegpu.register_op("Flip", lambda inputs, options: [-inputs[0]])
        data = b.build(b.op("CUSTOM:Flip", b.input(b.random(9)), shape=(9,)))
        name = extended(kernels={"CUSTOM:Flip": from_manual("negate")})
        with litegpu.load(data, backend=name, cpu_fallback=False) as model:
            assert_close(model(*b.samples), [-b.samples[0]], 0)


@pytest.mark.parametrize("own", ["pass", "kernel", "kernel for another operator"])
def test_own_passes_and_kernels_get_floats_for_quantised_operators(extended, own):
    seen = []

    def note(graph):
        seen.extend(node for node in graph.nodes if node.op == "ADD")
        return graph

    def refuse(emit, node):
        seen.append(node)
        raise Unsupported("it only looks")

    data, inputs = CASES["quantized_add_int8"].make()
    name = extended([note]) if own == "pass" else extended(kernels={"ADD" if own == "kernel" else "NEG": refuse})
    with litegpu.load(data, backend=name, cpu_fallback=False) as model:
        assert_close(model(*inputs), run_litert(data, inputs), quantized=bool(seen))
    types = {tensor.dtype.name for node in seen for tensor in node.inputs + node.outputs}
    assert types == ({"float32"} if own in ("pass", "kernel") else set())


def test_the_manual_names_the_whole_api():
    names = [*plugin.__all__, *vars(GpuInfo(name="", kind="software", driver_version=""))]
    assert [name for name in names if not re.search(rf"[`@]{name}\b", MANUAL)] == []
