import json
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import litegpu
from litegpu.cli import main
from litegpu.testing import GraphBuilder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def assert_refused(self, *words):
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.code, self.out, len(errors)) == (2, "", 1), self
        assert "Traceback" not in self.err
        assert all(word in self.err[self.err.index(errors[0]) :] for word in words), self.err


@pytest.fixture(autouse=True)
def one_backend(monkeypatch, tmp_path):
    """The command's own logic is the same on every backend. Each test has a working folder to itself."""
    allowed = os.environ.get("LITEGPU_TEST_BACKENDS", "gl,cl,vk").split(",")
    found = [device.backend for device in litegpu.devices() if device.backend in allowed]
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no device")
    monkeypatch.setenv("LITEGPU_BACKEND", found[0])
    for name in ("LITEGPU_DEVICE", "COLUMNS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return found[0]


@pytest.fixture
def cli(capsys):
    def call(*args):
        code = main([str(arg) for arg in args])
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture
def process():
    def call(*args, **env):
        command = [sys.executable, "-m", "litegpu", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=300)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return call


@pytest.fixture
def save(tmp_path):
    def write(builder, *outputs, name="model.tflite"):
        (tmp_path / name).write_bytes(builder.build(*outputs))
        return name

    return write


@pytest.fixture
def classifier(save):
    """Its three classes are red, green and blue."""
    b = GraphBuilder()
    x = b.input(b.random(1, 16, 16, 3), name="picture")
    weights = 8 * np.eye(3, dtype=np.float32).reshape(3, 1, 1, 3)
    y = b.op("RELU", b.op("CONV_2D", x, weights, np.zeros(3, np.float32), padding="SAME"))
    return save(b, b.op("SOFTMAX", b.op("MEAN", y, [1, 2])))


@pytest.fixture
def photos(tmp_path):
    """A folder with a picture of each of the classifier's classes, and their labels beside it."""
    (tmp_path / "photos").mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (30, 20), colour).save(tmp_path / "photos" / f"{colour}.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    return tmp_path / "photos"
