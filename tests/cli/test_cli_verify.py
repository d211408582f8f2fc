"""Operators are broken on purpose, and `verify` must name them."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from litegpu.kernels.toolkit.expression import emit_expression
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.ops.quantized.rules import RULES
from litegpu.runtime.executable import Executable
from litegpu.testing import GraphBuilder, quantization
from litegpu.testing.cases import CASES
from litegpu.verify.reference import LiteRT


@pytest.fixture
def break_kernel(monkeypatch):
    def patch(op, expression):
        def build(ctx, node):
            emit_expression(ctx, expression, node.present_inputs, node.output)

        monkeypatch.setitem(KERNELS, op, replace(KERNELS[op], build=build))

    return patch


@pytest.fixture
def chain(save):
    """CONV_2D, TANH, ABS and MUL, which fuse into one kernel."""
    b = GraphBuilder()
    y = b.op("CONV_2D", b.input(b.random(1, 5, 5, 4)), b.random(4, 1, 1, 4), b.random(4), padding="SAME")
    y = b.op("ABS", b.op("TANH", y))
    return save(b, b.op("MUL", y, y))


@pytest.fixture
def quantized(save):
    b = GraphBuilder()
    x = b.input(np.zeros((1, 64), np.int8), quantization(0.05, 3))
    y = b.op("ADD", x, x, quant=quantization(0.13, -2))
    y = b.op("MUL", y, x, quant=quantization(0.7, -100))
    return save(b, b.op("LOGISTIC", y, quant=quantization(1 / 256, -128)))


def test_a_right_model_passes(cli, chain, backend):
    done = cli("verify", chain, "--backend", backend, "--json")
    assert (done.code, done.json["ok"], done.json["reference"]) == (0, True, "LiteRT")
    assert done.json["device"]["backend"] == backend
    assert [each["op"] for each in done.json["operators"]] == ["CONV_2D", "TANH", "ABS", "MUL"]


@pytest.mark.parametrize("litert", [True, False])
def test_the_broken_operator_is_named_inside_a_fused_kernel(cli, chain, break_kernel, monkeypatch, litert):
    if not litert:
        monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    break_kernel("TANH", "clamp({0}, -1.0f, 1.0f)")
    assert cli("check", chain, "--json").json["dispatches"] == 1
    done = cli("verify", chain, "--json")
    assert (done.code, done.json["reference"]) == (1, "LiteRT" if litert else "NumPy")
    assert (done.json["first_wrong"]["op"], done.json["first_wrong"]["index"]) == ("TANH", 1)
    assert [each["ok"] for each in done.json["operators"]] == [True, False, True, True]
    assert "first operator out of bounds is TANH #1" in cli("verify", chain).out


def test_an_error_that_the_outputs_hide_is_found(cli, chain, break_kernel):
    break_kernel("ABS", "-abs({0})")
    done = cli("verify", chain, "--json")
    assert (done.code, done.json["outputs"][0]["ok"], done.json["first_wrong"]["op"]) == (1, True, "ABS")


def test_nan_never_passes(cli, chain, break_kernel):
    break_kernel("ABS", "sqrt({0})")
    done = cli("verify", chain, "--json")
    assert (done.code, done.json["first_wrong"]["op"], done.json["first_wrong"]["error"]) == (1, "ABS", None)


def test_a_fault_of_the_optimiser_is_charged_to_its_kernel(cli, chain, monkeypatch):
    def optimize(graph, *_):
        return graph.with_nodes([node.like(op="LOGISTIC") if node.op == "TANH" else node for node in graph.nodes])

    monkeypatch.setattr("litegpu.compiler.compile.optimize", optimize)
    done = cli("verify", chain, "--json")
    assert done.code == 1 and "not as optimised" in done.json["verdict"]
    assert "TANH" in [each["op"] for each in done.json["first_wrong"]["operators"]]


def test_a_fault_that_no_kernel_shows_still_fails(cli, save, monkeypatch):
    b = GraphBuilder()
    x = b.input(b.random(2, 8))
    model = save(b, b.op("SOFTMAX", b.op("FULLY_CONNECTED", x, b.random(8, 8), None)))
    run = Executable.run

    def spoiled(self, *args):
        results = run(self, *args)
        return [results[0][::-1]] if len(results) == 1 else results

    monkeypatch.setattr(Executable, "run", spoiled)
    done = cli("verify", model)
    assert done.code == 1 and "the whole is not" in done.out


def test_quantised_operators_may_not_be_a_step_off(cli, quantized, monkeypatch):
    assert cli("verify", quantized).code == 0
    add = RULES["ADD"]
    monkeypatch.setitem(RULES, "ADD", add._replace(compute=lambda *args: add.compute(*args) & -2))
    wrong = cli("verify", quantized, "--json").json["first_wrong"]
    assert (wrong["op"], wrong["measure"]) == ("ADD", "steps") and wrong["error"] == 1


def test_pooling_indices_are_judged_by_what_is_made_of_them(cli):
    Path("pool.tflite").write_bytes(CASES["max_unpooling"].make()[0])
    done = cli("verify", "pool.tflite", "--json")
    assert (done.code, done.json["reference"]) == (0, "LiteRT")
    assert "MaxPoolingWithArgmax2D" in [each["op"] for each in done.json["operators"][-1]["operators"]]


def test_fp16_is_safe_for_a_tame_model(cli, chain):
    done = cli("verify", chain, "--fp16")
    assert done.code == 0 and "fp16 is SAFE" in done.out


def test_fp16_overflow_is_located(cli, save):
    b = GraphBuilder()
    y = b.input(b.random(1, 8, 8, 8))
    for gain in (100, 1000, 1e-3, 1e-2):
        y = b.op("CONV_2D", y, gain * b.random(8, 3, 3, 8) / 8, np.zeros(8, np.float32), padding="SAME")
    model = save(b, y)
    assert cli("verify", model).code == 0
    done = cli("verify", model, "--fp16", "--json")
    assert (done.code, done.json["fp16"]["safe"]) == (1, False)
    assert [(each["where"], each["kind"]) for each in done.json["fp16"]["out_of_range"]] == [("CONV_2D #1", "overflow")]
    assert "NOT SAFE" in done.json["verdict"] and "overflows at CONV_2D #1" in done.json["verdict"]


def test_inputs_that_give_nan_on_the_cpu_judge_nothing(cli, save):
    b = GraphBuilder()
    model = save(b, b.op("LOG", b.input(b.random(8))))
    cli("verify", model).assert_refused("NaN on the CPU too")
    np.save("positive.npy", np.arange(1, 9, dtype=np.float32))
    assert cli("verify", model, "positive.npy").code == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "mww_okay_nabu_int8",
        "tflm_mnist_lstm_f32",
        "tiny_resnet8_int8",
        "ssd_mobilenet_v1_uint8",
        "mp_pose_landmark_full",
    ],
)
def test_published_models_raise_no_false_alarm(cli, shared, name):
    done = cli("verify", shared / f"models/published/{name}.tflite")
    assert done.code == 0, done.out


def test_a_small_fault_beside_quantised_weights_is_found(cli, save, break_kernel):
    b = GraphBuilder()
    weights = b.constant(b.rng.integers(-127, 128, (8, 64), np.int8), quantization(0.001))
    model = save(b, b.op("TANH", b.op("FULLY_CONNECTED", b.input(b.random(2, 64)), weights, None)))
    found = cli("verify", model, "--json").json
    assert found["ok"] and found["dequantised_twin"]
    assert {each["limit"] for each in found["outputs"] + found["operators"]} == {1e-4}
    break_kernel("TANH", "1.002f * tanh({0})")
    assert not cli("verify", model, "--json").json["outputs"][0]["ok"]


def test_no_pass_where_the_cpu_disagrees_with_itself(cli, chain, monkeypatch):
    """Each of LiteRT's paths is given its own error in the whole model, but not in single operators."""
    call, gains = LiteRT.__call__, iter([1.25, 1.25, 0.8, 0.8])

    def skewed(self, inputs):
        outputs = call(self, inputs)
        return [outputs[0] * np.float32(next(gains))] if len(outputs) == 1 else outputs

    monkeypatch.setattr(LiteRT, "__call__", skewed)
    done = cli("verify", chain, "--json")
    assert (done.code, done.json["ok"], done.json["cannot_tell"], done.json["outputs"][0]["limit"]) == (
        1,
        False,
        True,
        0.15,
    )
    assert done.json["verdict"].startswith("CANNOT TELL")
