import io
import os
import select
import signal
import subprocess
import sys
import time

import pytest
from support.language import ANSWER, BOT, END, TALKER, Toy

pytestmark = pytest.mark.cached_plans


@pytest.fixture
def bundle(tmp_path):
    def save(toy=TALKER, **how):
        (tmp_path / "model.litertlm").write_bytes(toy.litertlm(**how))
        return "model.litertlm"

    return save


def test_a_prompt_as_an_argument(cli, bundle):
    done = cli("chat", bundle(), "hi")
    assert (done.code, done.out) == (0, ANSWER + "\n")
    assert "7 tokens at" in done.err and "tokens a second" in done.err
    assert cli("chat", bundle(), "x", "--raw", "--max-tokens", 2).out == "yz\n"


@pytest.mark.parametrize("data", ["é\na".encode(), "é\r\na\r\n".encode("utf-8-sig")])
def test_a_prompt_through_a_pipe(cli, bundle, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
    done = cli("chat", bundle())
    assert (done.code, done.out) == (0, ANSWER + "\n") and "prompt of 8," in done.err


def test_an_answer_cannot_steer_the_terminal(cli, bundle):
    assert cli("chat", bundle(Toy(script=(BOT, *b"\x1b[2J\n\ta", END))), "hi").out == "\\x1b[2J\n\ta\n"


def test_unused_parts_are_named(cli, bundle):
    assert "tf_lite_vision_encoder is unused" in cli("chat", bundle(more=["VISION_ENCODER"]), "hi").err


def test_refusals(cli, bundle, monkeypatch):
    cli("chat", bundle(), "x" * 99).assert_refused("too long")
    cli("chat", bundle(), " ").assert_refused("empty")
    cli("chat", "absent", "hi", "--top-p", 2).assert_refused("top_p")
    cli("chat", "absent", "hi").assert_refused("cannot read")
    cli("chat", bundle(), "hi", "--raw", "--system", "s").assert_refused("--system")
    cli("profile", bundle(), "--html", "page.html").assert_refused("--signature decode")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é".encode("utf-16"))))
    cli("chat", bundle()).assert_refused("not UTF-8")


def test_a_conversation_in_a_terminal(bundle):
    """The model says "abab…" for ever, in a cache too long to fill."""
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "litegpu", "chat", bundle(Toy(20_000, (), script=(BOT, *b"aba")))]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = subprocess.Popen(command, env=environment, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL), **ends)
    shown = bytearray()

    def wait_for(*texts):
        end = time.monotonic() + 120
        for text in texts:
            while text not in shown:
                assert select.select([ours], [], [], max(end - time.monotonic(), 0))[0], shown
                shown.extend(os.read(ours, 4096))
            del shown[: shown.index(text) + len(text)]

    try:
        wait_for(b"loading", b"Ctrl-D", b">")
        # Two letters are rubbed out.
        os.write(ours, b"hixx\x7f\x7f\r")
        wait_for(b"abab")
        chat.send_signal(signal.SIGINT)
        wait_for(b"tokens a second. The prompt of 6, 0 of them cached", b">")
        os.write(ours, b"/reset\r")
        wait_for(b"afresh", b">")
        os.write(ours, b"x" * 3 + b"\r")
        wait_for(b"abab")
        chat.send_signal(signal.SIGINT)
        wait_for(b"The prompt of 7, 2 of them cached", b">")
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


def test_bench_reports_prefill_and_decode(cli, bundle):
    rows = cli("bench", bundle(), "--runs", 1, "--json").json["results"]
    assert [(row["prefill_tokens"], row["tokens_before_decode"], row["cpu_ops"]) for row in rows[:1]] == [(43, 21, 0)]
    assert all(row["prefill_tokens_per_second"] > 0 < row["decode_tokens_per_second"] for row in rows)
    assert "decode tokens/s" in cli("bench", bundle(), "--runs", 1).out


def test_profile_reports_prefill_and_decode(cli, bundle):
    steps = cli("profile", bundle(), "--runs", 1, "--json").json["steps"]
    assert [(step["signature"], step["tokens"]) for step in steps] == [
        ("prefill_16", 16),
        ("prefill_4", 4),
        ("decode", 1),
    ]
    assert all(step["dispatches"] == sum(kernel["count"] for kernel in step["kernels"]) > 0 for step in steps)
    assert "decode: " in cli("profile", bundle(), "--runs", 1).out


def test_the_other_tools_open_the_main_model(cli, bundle):
    assert cli("check", bundle(), "--no-cpu-fallback").code == 0
    assert cli("profile", bundle(), "--signature", "decode", "--runs", 1, "--json").json["kernels"]
