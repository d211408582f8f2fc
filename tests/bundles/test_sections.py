import contextlib
import pickle
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from support.language import PLAIN

import litegpu
from litegpu.bundles.sections import MAIN, find, read_sections
from litegpu.llm.contents import read_contents
from litegpu.tflite.source import Source

BUNDLES = pytest.mark.parametrize("data", [PLAIN.litertlm(), PLAIN.task()], ids=["litertlm", "task"])


@BUNDLES
def test_the_main_model_is_a_slice(data):
    model = find(read_sections(memoryview(data)), MAIN)
    assert model == PLAIN.tflite and model.obj is data
    assert Source(data).read() == PLAIN.tflite


@BUNDLES
@pytest.mark.cached_plans
def test_load_opens_the_main_model(data, tmp_path):
    (tmp_path / "bundle").write_bytes(data)
    with litegpu.load(PLAIN.tflite) as bare, litegpu.load(tmp_path / "bundle") as model:
        assert model.signatures == ("prefill_4", "prefill_16", "decode")
        inputs = [np.ones(spec.shape, spec.dtype) for spec in model.inputs]
        # The second load finds its weights by a stored plan.
        for each in (model, litegpu.load(data), pickle.loads(pickle.dumps(model))):
            np.testing.assert_equal(each(*inputs), bare(*inputs))


@BUNDLES
@pytest.mark.parametrize("kept", [9, 40, 20_000, -1])
def test_a_bundle_that_is_cut_short(data, kept, tmp_path):
    (tmp_path / "part").write_bytes(data[:kept])
    for load in (litegpu.load, litegpu.llm.load):
        with pytest.raises(litegpu.ModelError, match=r"part: .*cut short"):
            load(tmp_path / "part")


def test_only_the_major_version_matters():
    data = PLAIN.litertlm()
    assert Source(data[:12] + struct.pack("<I", 99) + data[16:]).read() == PLAIN.tflite
    with pytest.raises(litegpu.UnsupportedError, match=r"version 2\.\d+\.0, and litegpu reads 1\.x; update"):
        litegpu.load(data[:8] + struct.pack("<I", 2) + data[12:])


def test_a_changed_byte_in_a_task_is_found():
    data = bytearray(PLAIN.task())
    data[5000] ^= 1
    with pytest.raises(litegpu.ModelError, match="cannot unpack 'TF_LITE_PREFILL_DECODE'"):
        litegpu.load(data)


def test_damage_outside_the_model_gives_only_litegpus_errors():
    data, rng, refused = PLAIN.litertlm(), random.Random(0), 300
    starts = [8, 200, 400, *range(2**14, 2**16, 2**14)]
    for _ in range(refused):
        damaged = bytearray(data)
        damaged[rng.choice(starts) + rng.randrange(200)] = rng.randrange(256)
        with contextlib.suppress(litegpu.Error):
            read_contents(damaged, None)
            refused -= 1
    assert refused > 50


def test_the_extra_is_needed_only_for_a_bundle(tmp_path):
    (tmp_path / "bundle").write_bytes(PLAIN.litertlm())
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["jinja2", "litert_lm_builder", "prompt_toolkit", "sentencepiece", "tokenizers"]))
import litegpu
assert "litegpu.llm" not in sys.modules
from litegpu.cli import main
sys.exit(main(["chat", {str(tmp_path / "bundle")!r}, "hello"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "pip install '.[llm]'" in done.stderr, done.stderr
