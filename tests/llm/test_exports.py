"""What Google's exporter makes of checkpoints, against PyTorch's answers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from litegpu.llm.contents import read_contents
from litegpu.llm.prompts import Prompts

TINY = ["tiny_llama", "tiny_gemma3", "tiny_qwen2_embedder", "tiny_qwen3_gpu"]
REAL = ["smollm2_135m_int8", "smollm2_135m_gpu_int8", "smollm2_135m_int4"]


def cases(shared, name):
    return json.loads((shared / "chat/expected.json").read_text())[f"{name}.litertlm"]


def error(model, case):
    want = np.array(case["top_logits"])
    return np.linalg.norm(model.logits(case["prompt"])[case["top_ids"]] - want) / np.linalg.norm(want)


def assert_exact(model, cases):
    for case in cases:
        assert error(model, case) < 1e-3
        assert list(model.generate_ids(case["prompt"], len(case["ids"]))) == case["ids"]
        if "question" in case:
            assert "".join(model.chat().send(case["question"], max_tokens=len(case["ids"]))) == case["text"]


def assert_near(model, cases):
    same = []
    for case in cases:
        assert error(model, case) < 2e-2
        same += [model.logits(case["prompt"] + case["ids"][:at]).argmax() == id for at, id in enumerate(case["ids"])]
    assert np.mean(same) >= 0.95


@pytest.mark.parametrize("name", TINY)
def test_tiny(load, shared, backend, name):
    assert_exact(load(shared / f"chat/{name}.litertlm", backend=backend), cases(shared, name))


@pytest.mark.in_turn
@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.sweep) for name in TINY[:-1]), TINY[-1]])
def test_tiny_in_half_precision(load, shared, backend, name):
    model = load(shared / f"chat/{name}.litertlm", backend=backend, precision_loss_allowed=True)
    assert_near(model, cases(shared, name))


@pytest.fixture(scope="session")
def filled(shared, tmp_path_factory):
    """Downloads the checkpoint from huggingface.co, and puts its weights into the export."""
    folder = tmp_path_factory.mktemp("filled")

    def fill(name):
        if not (path := folder / f"{name}.litertlm").exists():
            command = [sys.executable, shared / "large/fill", folder, shared / f"large/{path.name}.npz"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no checkpoint: {done.stderr[-300:]}")
        return path

    return fill


@pytest.mark.parametrize("name", REAL)
def test_a_question_gives_its_prompt(shared, name):
    contents = read_contents(np.load(shared / f"large/{name}.litertlm.npz")["data"].data, None)
    prompts = Prompts(contents.tokenizer, contents.text, contents.tokenizer.size)
    for case in cases(shared, name):
        assert prompts.of_chat([{"role": "user", "content": case["question"]}]) == case["prompt"]


def test_real_weights_once(load, shared, filled):
    assert_exact(load(filled(REAL[0])), cases(shared, REAL[0])[:1])


@pytest.mark.sweep
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", REAL)
def test_real_weights(load, shared, filled, backend, name, half):
    model = load(filled(name), backend=backend, precision_loss_allowed=half)
    (assert_near if half else assert_exact)(model, cases(shared, name))


@pytest.mark.parametrize(("name", "layers"), list(zip(TINY, (2, 3, 2, 2), strict=True)))
def test_dispatches_of_a_decode_step(load, shared, name, layers):
    assert load(shared / f"chat/{name}.litertlm").report.dispatches <= 7 * layers + 6
