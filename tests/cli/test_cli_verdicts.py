"""Open sizes, signatures, and what the commands say when there is nothing to go by."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.models import layer, shift, with_signatures

import litegpu
from litegpu.cli.commands import bench
from litegpu.cli.sampling import parse_shapes
from litegpu.graph import ModelDef, Signature
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.testing import GraphBuilder, quantization
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model, write_model
from litegpu.verify.reference import LiteRT
from litegpu.verify.subject import Subject

COMMANDS = [["bench", "--runs", 1], ["verify"], ["check", "--no-cpu-fallback"], ["check"], ["profile", "--runs", 1]]


@pytest.fixture(params=["frames", "their sum"])
def windows(request, save):
    """Its stored length is less than one window."""
    b = GraphBuilder()
    x = b.input(b.random(1, 1, 1, 1), name="audio", signature=(1, 1, -1, 1))
    y = b.op("CONV_2D", x, b.random(4, 1, 8, 1), b.random(4), padding="VALID", stride_w=8, shape=(1, 1, 1, 4))
    return save(b, y if request.param == "frames" else b.op("SUM", y, [2], shape=(1, 1, 4)))


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_a_verdict_on_nothing_is_refused(cli, windows, command):
    cli(*command, windows).assert_refused("nothing to judge", "real input", "--shape audio=1,1,N,1")
    cli(*command, windows, "--shape", "1,1,2,1").assert_refused("nothing to judge")
    np.save("x.npy", np.ones((1, 1, 64, 1), np.float32))
    for remedy in (["x.npy"], ["--shape", "audio=1,1,64,1"]):
        assert cli(*command, windows, *remedy).code == 0


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_so_is_one_on_results_that_turn_out_empty(cli, save, command):
    b = GraphBuilder()
    model = save(
        b, b.op("WHERE", b.op("GREATER", b.input(b.random(8)), 99.0, dtype=bool), dtype=np.int64, shape=(1, 1))
    )
    cli(*command, model).assert_refused("only empty outputs")


@pytest.mark.parametrize("text", ["2,16", "2x16", "[2, 16]", "(2, 16,)", " 2 16"])
def test_shapes_as_people_type_them(text):
    assert parse_shapes([text, f"a=b:0={text}"]) == [(None, (2, 16)), ("a=b:0", (2, 16))]


@pytest.mark.parametrize(
    ("shapes", "word"),
    [
        (["-1,16,16,3"], "sizes such as"),
        (["1.5"], "sizes such as"),
        (["16,16"], "4 sizes"),
        (["other=1,16,16,3"], "'picture'"),
        (["1,16,16,3"] * 2, "no input 1"),
        (["1,16,16,3", "picture=1,8,8,3"], "one shape"),
        (["1,16,16,5"], "cannot run"),
        (["99999,99999,99999,3"], "picture"),
    ],
)
def test_a_wrong_shape_is_refused(cli, classifier, shapes, word):
    cli("bench", classifier, *(f"--shape={shape}" for shape in shapes)).assert_refused(word)


def test_bench_takes_any_shape_and_a_priority(cli, classifier, monkeypatch):
    seen, load = [], bench.load
    monkeypatch.setattr(bench, "load", lambda data, options: seen.append(options) or load(data, options))
    found = cli(
        "bench", classifier, "--runs", 1, "--shape", "3,20,20,3", "--priority", "min_memory_usage", "--json"
    ).json
    assert found["shapes"] == {"picture": [3, 20, 20, 3]} and all(row["agrees"] for row in found["results"])
    assert {options.inference_priority for options in seen} == {"min_memory_usage"}
    cli("bench", classifier, "--priority", "fast").assert_refused("min_latency")


def test_bench_tells_a_litert_that_fails_from_one_that_is_missing(cli, save, monkeypatch):
    b = GraphBuilder()
    model = save(b, shift(b, b.input(b.random(2, 3)), 1))
    advice = cli("bench", model, "--runs", 1, "--json").json["recommendation"]["text"]
    assert "LiteRT is installed, but failed" in advice and "TestShift" in advice and "install ai-edge" not in advice
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert "install ai-edge-litert" in cli("bench", model, "--runs", 1).out


def test_check_covers_every_signature(cli, monkeypatch):
    Path("two.tflite").write_bytes(with_signatures(first=layer, second=lambda b, x: b.op("SOFTMAX", x)))
    monkeypatch.delitem(KERNELS, "SOFTMAX")
    done = cli("check", "two.tflite", "--no-cpu-fallback")
    assert done.code == 1 and "Signature second: 0 operators on the GPU, 1 on the CPU" in done.out
    found = cli("check", "two.tflite", "--json").json
    assert {key: len(each["cpu_ops"]) for key, each in found["by_signature"].items()} == {"first": 0, "second": 1}
    assert [op["op"] for op in found["gpu_ops"] + found["cpu_ops"]] == ["FULLY_CONNECTED", "SOFTMAX"]
    assert cli("check", "two.tflite", "--no-cpu-fallback", "--signature", "first").code == 0


def test_check_groups_like_tensors(cli, save):
    b = GraphBuilder()
    caches = [b.input(b.random(2, 4), name=f"kv_cache_{kind}_{i}") for i in range(12) for kind in "kv"]
    others = [b.input(b.random(3), name="kv_cache_k_12"), b.input(np.int8([1]), quantization(0.5), name="ids")]
    done = cli("check", save(b, *(b.op("NEG", x) for x in caches), *others))
    for row in (r"12 inputs +kv_cache_k_\{0\.\.11\} +float32 +\[2, 4\]", r"input 24 +kv_cache_k_12", "24 outputs"):
        assert re.search(row, done.out)
    assert len(done.out.splitlines()) < 24


def test_a_signature_is_judged_on_the_files_own_bytes():
    """Written anew, four-bit weights would take eight, and LiteRT would be timed on another model."""
    data, inputs = CASES["fully_connected_int4"].make()
    (graph,), b = read_model(data).subgraphs, GraphBuilder()
    first = b.graph(b.op("NEG", b.input(b.random(2))))
    graphs = {"first": first, "second": graph}
    signatures = {key: Signature(each, {"x": each.inputs[0]}, {"y": each.outputs[0]}) for key, each in graphs.items()}
    both = write_model(ModelDef([first, graph], signatures, {"about": b"first"}), int4=[graph.nodes[0].input(1)])
    subject = Subject(both, "second")
    assert len(subject.data) == len(both) and not subject.definition.metadata
    np.testing.assert_array_equal(LiteRT(subject.data)(inputs), LiteRT(data)(inputs))


def test_profile_shows_shapes_rates_and_copies(cli, save):
    b = GraphBuilder()
    x = b.input(b.random(1, 8, 8, 4))
    model = save(b, b.op("CONV_2D", x, b.random(12, 3, 3, 4), b.random(12), padding="SAME"))
    found = cli("profile", model, "--runs", 2, "--shape", "2,8,8,4", "--json").json
    assert found["kernels"][-1]["shape"] == [2, 8, 8, 12]
    assert sum(kernel["operations"] for kernel in found["kernels"]) == pytest.approx(2 * 2 * 64 * 12 * 36, abs=3)
    for kernel in found["kernels"]:
        assert kernel["operations_per_second"] == pytest.approx(kernel["operations"] / kernel["us"] * 1e6)
        assert kernel["bytes_per_second"] == pytest.approx(kernel["bound_bytes"] / kernel["us"] * 1e6)
    assert {way: each["bytes"] for way, each in found["copies"].items()} == {"up": 2 * 64 * 16, "down": 2 * 64 * 48}
    shown = cli("profile", model, "--runs", 1).out
    assert all(word in shown for word in ("Gop/s", "GB/s", "1x8x8x12")) and re.search(r"down +1 +3 KiB", shown)


def test_tensors_go_by_their_signatures_names(cli):
    b = GraphBuilder()
    x = b.input(b.random(2, 3), name="serving_default_audio:0")
    first, second = b.op("ABS", x), b.op("NEG", x)
    first.name, second.name = "StatefulPartitionedCall:2", "StatefulPartitionedCall:0"
    graph = b.graph(first, second, first)
    signature = Signature(graph, {"audio": x}, {"contour": second, "note": first, "onset": first})
    Path("model.tflite").write_bytes(write_model(ModelDef([graph], {"serve": signature})))
    for _ in ("cold", "cached"):
        with litegpu.load("model.tflite") as model:
            for function in (model, model.signature("serve")):
                assert [spec.key for spec in function.inputs + function.outputs] == [
                    "audio",
                    "note",
                    "contour",
                    "onset",
                ]
            assert model.outputs[0].name == "StatefulPartitionedCall:2"
            with pytest.raises(litegpu.InputError, match="input 'audio' must have shape"):
                model(b.random(5))
    for command in ("check", "verify"):
        shown = cli(command, "model.tflite").out
        assert "onset" in shown and "Stateful" not in shown
        output = cli(command, "model.tflite", "--shape", "audio=4,3", "--json").json["outputs"][1]
        assert (output["key"], output["name"]) == ("contour", second.name)
