"""devices, check, bench, profile and conformance, and what all commands share."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import litegpu
from litegpu.cli import terminal
from litegpu.cli.commands.bench import Row, recommend
from litegpu.kernels.toolkit.expression import emit_copy
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.testing import GraphBuilder

HOSTILE = 'EVIL[/bold][red]:smile:\x1b[2J\x9b\n*/"><script>document.title="x"</script><img src=x>$model{0}\u202e'


@pytest.fixture
def hostile(save):
    b = GraphBuilder()
    x = b.input(b.random(1, 8), name=HOSTILE)
    y = b.op("FULLY_CONNECTED", x, b.random(3, 8), None)
    z = b.op("SOFTMAX", y)
    y.name, z.name = f"{HOSTILE}1", f"{HOSTILE}2"
    return save(b, y, z, name="[b]<i>.tflite")


def test_devices_are_ranked_with_reasons(cli):
    listed = cli("devices", "--json").json["devices"]
    assert [each["id"] for each in listed] == [device.id for device in litegpu.devices()]
    assert all(each["reason"] and each["info"]["max_work_group_size"] for each in listed)
    assert listed[0]["id"] in cli("devices").out


def test_a_missing_backend_has_a_remedy(cli, monkeypatch, one_backend):
    monkeypatch.setenv("LITEGPU_DISABLE", one_backend)
    missing = {each["backend"]: each for each in cli("devices", "--json").json["missing"]}
    assert "disabled" in missing[one_backend]["problem"]
    assert missing[one_backend]["remedy"] in cli("devices").out


def test_without_any_device(cli, classifier, photos, monkeypatch):
    monkeypatch.delenv("LITEGPU_BACKEND")
    monkeypatch.setenv("LITEGPU_DISABLE", ",".join(device.backend for device in litegpu.devices()))
    done = cli("run", classifier, photos / "red.png", "--json")
    assert (done.code, done.json["device"], done.err.count("warning: no GPU")) == (0, None, 1)
    assert "no device" in cli("devices").out
    assert cli("check", classifier, "--no-cpu-fallback").code == 1
    assert "Stay on the CPU" in cli("bench", classifier, "--runs", 1).out
    cli("profile", classifier).assert_refused("no device")


def test_check_says_what_runs_where(cli, classifier, monkeypatch):
    assert cli("check", classifier, "--no-cpu-fallback").code == 0
    monkeypatch.delitem(KERNELS, "SOFTMAX")
    found = cli("check", classifier, "--json").json
    assert [op["op"] for op in found["gpu_ops"]] == ["CONV_2D", "RELU", "MEAN"]
    assert [(op["op"], op["index"]) for op in found["cpu_ops"]] == [("SOFTMAX", 3)]
    assert found["inputs"][0]["shape"] == [1, 16, 16, 3] and found["arena_bytes"] > 0 and found["device_reason"]
    done = cli("check", classifier, "--no-cpu-fallback")
    assert done.code == 1 and re.search(r"SOFTMAX +1 +CPU +it has no GPU kernel \(#3\)", done.out)


def test_kernels_are_dumped_without_the_models_names(cli, hostile, backend):
    found = cli("check", hostile, "--backend", backend, "--dump-kernels", "kernels", "--json").json
    files = sorted(Path("kernels").iterdir())
    assert len(files) == found["dispatches"] > 0
    assert all("void" in file.read_text() and "EVIL" not in file.name + file.read_text() for file in files)
    cli("check", hostile, "--backend", backend, "--dump-kernels", "kernels").assert_refused("--overwrite")


@pytest.mark.parametrize("command", ["check", "verify", "run", "run with a wrong input"])
def test_names_stay_text_in_a_terminal(cli, hostile, monkeypatch, command):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "400")
    np.save("x.npy", np.zeros((1, 9 if "wrong" in command else 8), np.float32))
    done = cli(command.split()[0], hostile, "x.npy")
    text = done.out + done.err
    assert r"EVIL[/bold][red]:smile:\x1b[2J\x9b\n*/" in text
    assert not any(raw in text for raw in ("\x1b[2J", "\x9b", "\u202e"))


def test_bench_times_each_precision_beside_the_cpu(cli, classifier, one_backend):
    found = cli("bench", classifier, "--runs", 3, "--json").json
    assert {(row["device"].split(":")[0], row["precision"]) for row in found["results"]} == {
        ("cpu", "fp32"),
        (one_backend, "fp32"),
        (one_backend, "fp16"),
    }
    for row in found["results"]:
        assert row["agrees"] and row["runs"] == 3 and 0 < row["median_ms"] <= row["p99_ms"] and row["load_ms"] > 0
    assert found["recommendation"]["text"].startswith(("Stay on the CPU", "Use "))


def test_bench_marks_a_device_whose_results_differ(cli, classifier, monkeypatch):
    monkeypatch.setitem(KERNELS, "SOFTMAX", replace(KERNELS["SOFTMAX"], build=_copy))
    done = cli("bench", classifier, "--runs", 1)
    assert "DIFFER" in done.out and "Stay on the CPU" in done.out


def _copy(ctx, node):
    emit_copy(ctx, node.input(0), node.output)


@pytest.mark.parametrize(
    ("fp32", "fp16", "fp16_agrees", "want"),
    [
        (2, 1, True, ("vk:0", "fp16")),
        (2, 1.9, True, ("vk:0", "fp32")),
        (2, 1, False, ("vk:0", "fp32")),
        (9.5, 9.4, True, ("cpu", "fp32")),
        (20, 1, False, ("cpu", "fp32")),
    ],
)
def test_recommendation(fp32, fp16, fp16_agrees, want):
    best, text = recommend(
        [
            Row("cpu", "LiteRT, 1 thread", "cpu", "fp32", 30, agrees=True),
            Row("cpu", "LiteRT, 4 threads", "cpu", "fp32", 10, agrees=True),
            Row("gl:0", "card", "discrete", "fp32", error="it failed to start"),
            Row("vk:0", "card", "discrete", "fp32", fp32, agrees=True),
            Row("vk:0", "card", "discrete", "fp16", fp16, agrees=fp16_agrees),
        ]
    )
    assert (best.device, best.precision) == want
    assert text.startswith("Stay on the CPU (LiteRT, 4 threads" if want[0] == "cpu" else f"Use vk:0 in {want[1]}")


def test_profile_lists_fused_operators_and_writes_a_trace(cli, classifier, backend):
    found = cli("profile", classifier, "--backend", backend, "--runs", 2, "--trace", "trace.json", "--json").json
    fused = [[each["op"] for each in kernel["operators"]] for kernel in found["kernels"]]
    assert fused[0][:2] == ["CONV_2D", "RELU"] and fused[-1][-1] == "SOFTMAX"
    assert found["device_us"] == pytest.approx(sum(kernel["us"] for kernel in found["kernels"]))
    assert 0 < max(block["offset"] + block["size"] for block in found["memory"]) <= found["arena_bytes"]
    slices = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [each["name"] for each in slices] == [kernel["name"] for kernel in found["kernels"]]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    cli("profile", classifier, "--trace", "trace.json").assert_refused("--overwrite")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def check_page(text):
    page = Page(text)
    assert not page.tags & {"script", "img"}
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert terminal.printable(HOSTILE) in page.text
    assert "<title>[b]&lt;i&gt;.tflite: litegpu profile</title>" in text


def test_the_page_is_self_contained_and_names_stay_text(cli, hostile):
    assert cli("profile", hostile, "--runs", 1, "--html", "page.html").code == 0
    check_page(Path("page.html").read_text("utf-8"))


@pytest.mark.sweep
def test_the_page_in_a_browser(cli, hostile, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("no chromium")
    cli("profile", hostile, "--runs", 1, "--html", "page.html")
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, "--headless", "--no-sandbox", "--disable-gpu", *offline, f"--user-data-dir={tmp_path}/browser"]
    page = (tmp_path / "page.html").as_uri()
    check_page(subprocess.run([*command, "--dump-dom", page], capture_output=True, text=True, timeout=120).stdout)


def test_conformance(cli, one_backend, monkeypatch):
    done = cli("conformance", one_backend, "-k", "buffers", "--json")
    assert done.code == 0 and {check["group"] for check in done.json["checks"]} == {"buffers"}
    monkeypatch.setitem(KERNELS, "SOFTMAX", replace(KERNELS["SOFTMAX"], build=_copy))
    done = cli("conformance", one_backend, "-k", "operators/softmax*")
    assert done.code == 1 and re.search(r"failed +\d+ .*\bSOFTMAX", done.out) and "does NOT conform" in done.out
    cli("conformance", "metal").assert_refused("metal")


def test_long_work_leaves_lines_in_a_log(cli, classifier, photos, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LOG_LINES", 0)
    done = cli("run", classifier, photos, "--json")
    assert re.search(r"^3/3 .*red.png$", done.err, re.MULTILINE) and len(done.json["results"]) == 3


def test_native_chatter_is_silenced_unless_asked_for(process, classifier):
    quiet = process("verify", classifier, "--json")
    assert quiet.json["ok"]
    assert all(line.startswith(("warning: running on", "running on", "judging")) for line in quiet.err.splitlines())
    assert "XNNPACK" in process("--verbose", "verify", classifier).err


def test_a_failure_ends_the_process_with_one_line(process):
    done = process("check", "nowhere-é.tflite", PYTHONIOENCODING="ascii")
    done.assert_refused("nowhere")
    assert done.err.count("\n") == 1


def test_ctrl_c_ends_with_one_line(classifier):
    os.mkfifo("slow.npy")
    command = [sys.executable, "-m", "litegpu", "verify", classifier, "slow.npy"]
    # A shell's background jobs inherit an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    # Opening the pipe waits for the command to open its end.
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as child,
        open("slow.npy", "w"),
    ):
        child.send_signal(signal.SIGINT)
        assert (child.communicate(timeout=60)[1], child.returncode) == ("interrupted\n", 130)
